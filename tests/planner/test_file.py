"""A plan's JSON."""

import dataclasses
import json

import pytest
import torch

from rematch import Plan


@pytest.fixture(scope="module")
def plan(stack, squeezed):
    return squeezed(stack(), torch.empty(1, 256, 64))


def test_a_saved_plan_loads_as_it_was(plan, tmp_path):
    path = tmp_path / "plan für 8.json"
    plan.save(path)
    assert Plan.load(path) == plan
    assert json.loads(path.read_text())["schema"] == 1
    for encoding in "utf-8-sig", "utf-16":  # as Windows tools save it
        path.write_text(plan.to_json(), encoding=encoding, newline="\r\n")
        assert Plan.load(path) == plan


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "not whole JSON"),
        (lambda text: "", "not whole JSON"),
        (lambda text: "[" * 100_000, "not whole JSON"),
        (lambda text: "[]", "not a plan"),
        (lambda text: '{"schema": 1, "findings": []}', "not a plan"),
        (lambda text: text.replace('"schema": 1', '"schema": 2'), "format version 2"),
        (lambda text: text.replace('"schema": 1', '"schema": "1"'), "`schema` is not a whole number"),
        (lambda text: text.replace('"micro_batch": 8', '"micro_batch": 9', 1), "not among the candidates"),
        (lambda text: text.replace('"blocks"', '"blocs"'), "`blocks` is missing"),
        (lambda text: text.replace('"headroom"', '"room"'), "`setup.headroom` is missing"),
        (lambda text: text.replace('"keep": [', '"keep": ["rm.0"], "was": ['), "names no op"),
    ],
)
def test_a_damaged_file_is_named_with_its_fault(plan, tmp_path, damage, message):
    (tmp_path / "plan.json").write_text(damage(plan.to_json()))
    with pytest.raises(ValueError, match=f"plan.json: .*{message}"):
        Plan.load(tmp_path / "plan.json")


def test_only_fields_with_defaults_may_be_absent(plan):
    document = json.loads(plan.to_json())
    del document["stock"], document["notes"]
    assert Plan.from_json(json.dumps(document)) == dataclasses.replace(plan, stock=(), notes=())


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_no_damage_to_one_value_gives_anything_but_a_clear_error(plan, stack):
    document, model, refused = json.loads(plan.to_json()), stack(), 0
    for holder, key in list(places(document)):
        original = holder[key]
        for holder[key] in (None, "x", -1, 0, 1e999, 10**400, [], {}):
            try:
                loaded = Plan.from_json(json.dumps(document))
                loaded.apply(model)
                assert "Predicted" in str(loaded)
            except ValueError as error:
                assert "plan" in str(error)
                refused += 1
        holder[key] = original
    assert refused > 300

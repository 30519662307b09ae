"""Plans and planned models that releases wrote. The files must never be written again.

`plan.json` keeps a matrix product and protects batch norm's buffers. `planned_model.pickle` is a model of `models.py`
with that plan applied, and with the `Plan` as its attribute `plan`.
"""

import dataclasses
import json
import pickle
import pickletools
from pathlib import Path

import pytest
import torch

import rematch
from release.models import Switchable, build

FILES = Path(__file__).parent / "files"
RELEASES = pytest.mark.parametrize("folder", [FILES, FILES / "89cb040"], ids=["1cf5fe3", "89cb040"])
keeps_ops = pytest.mark.skipif(torch.__version__ < "2.4", reason="keeping chosen ops needs torch 2.4")


def train(model):
    """Take two steps. Returns how often the blocks' layers ran."""
    runs = []
    for layer in (layer for block in getattr(model, "blocks", model) for layer in block):
        layer.register_forward_pre_hook(lambda *_: runs.append(1))
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(torch.randn(16, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return len(runs)


def assert_recomputes_and_trains_as_without_a_plan(planned):
    plain = Switchable() if isinstance(planned, Switchable) else build()
    plain.load_state_dict(planned.state_dict())
    assert train(planned) > train(plain)
    torch.testing.assert_close(planned.state_dict(), plain.state_dict(), rtol=0, atol=0)


def holds_all_of(new, old):
    if isinstance(old, dict):
        return all(key in new and holds_all_of(new[key], old[key]) for key in old)
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds_all_of, new, old))
    return new == old


@RELEASES
def test_a_released_plan_loads_prints_and_is_saved_with_all_its_fields(folder):
    plan, document = rematch.Plan.load(folder / "plan.json"), json.loads((folder / "plan.json").read_text())
    (row,) = document["candidates"]
    for name in "micro_batch", "accumulation", "peak_bytes", "step_seconds":
        assert getattr(plan, name) == row[name]
    assert f"Use micro-batch {plan.micro_batch}" in str(plan)
    assert holds_all_of(json.loads(plan.to_json()), document)


def test_a_released_plan_loads_after_a_field_is_added():
    @dataclasses.dataclass(frozen=True)
    class Later(rematch.Plan):
        added: int = 3
        also_added: tuple[str, ...] = dataclasses.field(default_factory=tuple)

    plan = Later.load(FILES / "plan.json")
    assert (plan.added, plan.also_added) == (3, ())


@keeps_ops
def test_a_released_plan_applies():
    assert_recomputes_and_trains_as_without_a_plan(rematch.Plan.load(FILES / "plan.json").apply(build()))


@keeps_ops
@RELEASES
@pytest.mark.parametrize("times", [0, 1], ids=["as written", "pickled again"])
def test_a_released_pickle_trains_under_its_plan(folder, times):
    model = pickle.loads((folder / "planned_model.pickle").read_bytes())
    model = pickle.loads(pickle.dumps(model)) if times else model
    assert model.plan == rematch.Plan.load(folder / "plan.json")
    assert_recomputes_and_trains_as_without_a_plan(model)


def test_a_new_pickle_names_one_public_function():
    plan = rematch.Plan.load(FILES / "89cb040" / "plan.json")
    model = plan.apply(Switchable())
    model.plan = plan
    pickled = pickle.dumps(model, protocol=2)
    named = {name for op, name, _ in pickletools.genops(pickled) if op.name == "GLOBAL"}
    assert {name for name in named if "rematch" in name} == {"rematch unpickle_plan"}
    loaded = pickle.loads(pickled).train()
    assert loaded.plan == plan
    with pytest.warns(UserWarning, match="It stays off"):
        loaded._set_gradient_checkpointing(True)
    loaded(torch.randn(16, 8), use_cache=True)
    assert_recomputes_and_trains_as_without_a_plan(loaded)

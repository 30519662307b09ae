"""Plans and planned models that release 0.1.0 wrote. The files must never be written again.

`plan.json` is a plan for `build()` that keeps a matrix product and protects batch norm's buffers.
`planned_model.pickle` is `build()` with that plan applied, and with the `Plan` as its attribute `plan`.
"""

import dataclasses
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import rematch
import rematch.planner

FILES = Path(__file__).parent / "files"
keeps_ops = pytest.mark.skipif(torch.__version__ < "2.4", reason="keeping chosen ops needs torch 2.4")


def build():
    def block():
        layers = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 8)
        return nn.Sequential(*layers)

    return nn.Sequential(block(), block(), block())


def train(model):
    """Take two steps. Returns how often the blocks' layers ran."""
    runs = []
    for layer in (layer for block in model for layer in block):
        layer.register_forward_pre_hook(lambda *_: runs.append(1))
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(torch.randn(16, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return len(runs)


def assert_recomputes_and_trains_as_without_a_plan(planned):
    plain = build()
    plain.load_state_dict(planned.state_dict())
    assert train(planned) > train(plain)
    torch.testing.assert_close(planned.state_dict(), plain.state_dict(), rtol=0, atol=0)


def holds_all_of(new, old):
    if isinstance(old, dict):
        return all(key in new and holds_all_of(new[key], old[key]) for key in old)
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds_all_of, new, old))
    return new == old


def test_a_released_plan_loads_prints_and_is_saved_with_all_its_fields():
    plan, document = rematch.Plan.load(FILES / "plan.json"), json.loads((FILES / "plan.json").read_text())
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
def test_a_released_pickle_trains_under_its_plan():
    model = pickle.loads((FILES / "planned_model.pickle").read_bytes())
    assert model.plan == rematch.Plan.load(FILES / "plan.json")
    assert_recomputes_and_trains_as_without_a_plan(model)


def test_the_hook_that_a_pickled_transformers_model_names_is_there():
    assert callable(pickle.loads(b"crematch.planner.checkpointing\n_train_without_cache\n."))


def test_the_planners_released_names():
    assert {"NothingFits", "Plan", "plan"} <= set(rematch.planner.__all__)
    assert (rematch.plan, rematch.Plan) == (rematch.planner.plan, rematch.planner.Plan)
    assert issubclass(rematch.planner.NothingFits, ValueError)

"""What works, and what is said, on an old torch or without the optional packages."""

import sys

import pytest
import torch
import torch.utils.checkpoint

import rematch
from processes import python
from rematch.planner.model import identity
from rematch.planner.records import Block, Candidate, Memory, Model, RecomputedModule, Setup


def plan_made_elsewhere(model, region):
    prints = identity.fingerprints(model, ["0"])
    row = Candidate(1, 1, True, 1, Memory(*[0] * 8), 0, 0, 1, 1.0, 0.0, 0.0, 0.0, 0.0)
    setup = Setup(
        "A40", False, 1, 1 << 30, 0.1, "single", True, "32-true", "AdamW", None, None, 1.0, 1.0, 1.0
    )
    blocks = (Block("0", prints["0"], (region,)),)
    return rematch.Plan(1, Model("stack", prints[""], 1, 1), setup, blocks, (row,), (), ()).to_json()


def test_a_plan_of_whole_blocks_applies_on_any_torch(stack, assert_same_gradients):
    model, runs = stack(), []
    rematch.Plan.from_json(plan_made_elsewhere(model, RecomputedModule("", (), ()))).apply(model)
    model[0].norm.register_forward_hook(lambda *_: runs.append(1))
    assert_same_gradients(stack(), model, lambda each: each(torch.randn(4, 64)).sum())
    assert len(runs) == 2


def test_keeping_chosen_ops_needs_a_newer_torch(stack, monkeypatch):
    monkeypatch.delattr(torch.utils.checkpoint, "create_selective_checkpoint_contexts", raising=False)
    with pytest.raises(ValueError, match=r"needs torch 2\.4 or newer"):
        rematch.Plan.from_json(plan_made_elsewhere(stack(), RecomputedModule("", ("mm.0",), ()))).apply(
            stack()
        )


def test_planning_says_what_it_lacks(stack, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    lacking = "torch 2.5 or newer" if torch.__version__ < "2.5" else "pip install scipy"
    with pytest.raises(ImportError, match=lacking):
        rematch.plan(stack(), torch.ones(1, 64), gpu="A40")


def test_a_config_needs_transformers(monkeypatch):
    from rematch.planner.model import huggingface

    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="pip install transformers"):
        huggingface.build("some/model")


def test_the_options_load_without_torch_and_a_plan_without_scipy():
    code = (
        "import sys, rematch.cli.plan; assert 'torch' not in sys.modules;"
        "from rematch import Plan; import rematch.planner.display.html;"
        "assert not {'scipy', 'transformers'} & set(sys.modules)"
    )
    done = python("-c", code)
    assert done.returncode == 0, done.stdout

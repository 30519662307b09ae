"""Collectives in recomputations, on two real ranks."""

import pytest

from core.parts import needs_torch
from processes import TWO_RANKS

SCRIPT = """
    import sys, torch, torch.distributed as dist, torch.distributed._functional_collectives as functional
    from torch.utils.checkpoint import checkpoint

    dist.init_process_group("gloo")
    weight = torch.nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([weight], lr=0.1)

    def scaled(x):
        energy = x.square()
        dist.all_reduce(energy)
        return (x * weight * energy).sin()

    def gathered(x):
        everyones = functional.all_reduce(x, "sum", dist.group.WORLD)
        return (x * weight).sin() + everyones

    for step in range(3):
        sizes = (4, 6) if sys.argv[1] == "sizes" else (4, 4)
        block = gathered if sys.argv[1] == "unawaited" else scaled
        outputs = [checkpoint(block, torch.rand(size), use_reentrant=False) for size in sizes]
        for output in outputs[:: -1 if dist.get_rank() and sys.argv[1] in ("values", "sizes") else 1]:
            output.sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(("command", "fault"), [("explain", "sizes"), ("run", "values")])
def test_ranks_that_recompute_in_different_orders(desk, command, fault):
    text = desk.rematch(command, *TWO_RANKS, desk.write("train.py", SCRIPT), fault, status=1)
    assert "error[collective-order]" in text and "`all_reduce` in `scaled`" in text
    assert "error[unknown]" not in text


@needs_torch("2.11")
def test_a_collective_that_the_recomputation_never_waits_for(desk):
    text = desk.rematch("explain", *TWO_RANKS, desk.write("train.py", SCRIPT), "unawaited", status=0)
    assert "note[ineffective]" in text and "functional.all_reduce(x" in text

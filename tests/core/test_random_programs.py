"""Random correct programs, made of the parts in correct.py: `run` must leave each as it is."""

import random

import pytest
import torch
from torch import nn

import rematch
from core import correct
from core.parts import call
from core.programs import program
from trials import heard, outcome, small_heap, unequal

CASES = correct.cases(correct.KINDS)
# Rows in a batch. The copies that rematch may hold have a fixed budget, so activations must outweigh it.
ROWS = 1 << 15


def draw(number, cases):
    """At most one part that takes a thread or a signal, as two would disturb each other."""
    chooser = random.Random(number)
    chosen = chooser.sample(cases, chooser.randint(2, 4))
    shared = [case for case in chosen if case[0].startswith(("thread", "signal"))]
    return [case for case in chosen if case not in shared[1:]]


PROGRAMS = {
    **{f"seed {number}": draw(number, CASES) for number in range(12)},
    "a labelled ring before other blocks": [
        ("labelled ring, small, data.copy_", True),
        ("labelled slots, small, copy_", False),
        ("replay by grad mode", True),
    ],
    "a labelled ring between other blocks": [
        ("actnorm, attribute, reset", True),
        ("labelled ring, large, rebinding", True),
        ("actnorm, buffer", True),
        ("prefetch by flag, large, copy_", True),
    ],
}


@pytest.mark.parametrize("name", PROGRAMS)
@small_heap()
def test_equal_to_stock_and_silent(name, notices, capsys):
    chosen = PROGRAMS[name]
    job = program(chosen)
    changed = unequal(outcome(job), outcome(job, around=rematch.enabled()))
    told = heard(notices, capsys)
    assert not (changed or told), f"{chosen}: changed {sorted(changed)[:3]}; run said {told!r}"


STEADY = [case for case in CASES if not case[0].startswith(("thread", "signal", "inner"))]
MEASURED = {
    **{f"seed {number}": draw(number, STEADY) for number in range(100, 103)},
    "a stash": [("replay by stash", False)],
    "an unread teacher": [("teacher by mul_, small", False)],
    "rebound slots": [("ring, large, rebinding", False)],
}


@pytest.mark.cpu_only("measures the CPU's allocator")
@pytest.mark.parametrize("name", MEASURED)
@small_heap()
def test_peak_memory(name):
    import torch._dynamo  # noqa: F401  An experiment would import it, which leaves its frames to the collector.

    from harness import peak_bytes

    # A checked call holds its region's activations to the forward's end, and an experiment a second working set.
    # Either is a few activations, so the model needs a real one's depth.
    chosen = [("plain blocks", False), *MEASURED[name]]
    job = program(chosen, steps=3, rows=ROWS)
    stock = peak_bytes(lambda: outcome(job))
    found = peak_bytes(lambda: outcome(job, around=rematch.enabled()))
    assert found <= 1.05 * stock, f"{found / 2**20:.1f} MiB against {stock / 2**20:.1f}: {chosen}"


@pytest.mark.cpu_only("measures the CPU's allocator")
def test_weights_that_are_loaded_anew_for_each_block_are_not_kept():
    from harness import peak_bytes

    def train():
        blocks, shared = [nn.Linear(512, 512) for _ in range(24)], nn.Module()

        def block(index, x):
            if shared.index != index:
                shared.weight, shared.index = torch.full((1024, 512), index / 1e3), index
            return blocks[index](x) @ shared.weight[:512]

        shared.index = None
        for _ in range(3):
            x = torch.ones(4, 512)
            for index in range(24):
                x = call(True, block, index, x)
            x.sum().backward()

    stock = peak_bytes(train)
    with rematch.enabled():
        assert peak_bytes(train) <= 1.05 * stock

"""Random correct programs, made of the parts in correct.py: `run` must leave each as it is."""

import random

import pytest

import rematch
from core import correct
from core.parts import batch

CASES = correct.cases(correct.KINDS)
# Rows in a batch. The copies that rematch may hold have a fixed budget, so activations must outweigh it.
ROWS = 1 << 15


def draw(number, cases):
    """At most one part that takes a thread or a signal, as two would disturb each other."""
    chooser = random.Random(number)
    chosen = chooser.sample(cases, chooser.randint(2, 4))
    shared = [case for case in chosen if case[0].startswith(("thread", "signal"))]
    return [case for case in chosen if case not in shared[1:]]


@pytest.mark.parametrize("number", range(20))
@correct.small_heap()
def test_equal_to_stock_and_silent(number, notices, capsys):
    chosen = draw(number, CASES)
    job = correct.program(chosen)
    changed = correct.unequal(correct.outcome(job), correct.outcome(job, around=rematch.enabled()))
    told = correct.heard(notices, capsys)
    assert not (changed or told), f"{chosen}: changed {sorted(changed)[:3]}; run said {told!r}"


@pytest.mark.parametrize("number", range(100, 104))
@correct.small_heap()
def test_peak_memory(number):
    from harness import peak_bytes

    if not batch().is_cpu:
        pytest.skip("measures the CPU's allocator")
    chosen = draw(number, [case for case in CASES if not case[0].startswith(("thread", "signal", "inner"))])
    job = correct.program(chosen, steps=3, rows=ROWS)
    stock = peak_bytes(lambda: correct.outcome(job))
    found = peak_bytes(lambda: correct.outcome(job, around=rematch.enabled()))
    assert found <= 1.05 * stock, f"{found / 2**20:.1f} MiB against {stock / 2**20:.1f}: {chosen}"

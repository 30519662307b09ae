"""State that a script manages for its own recomputation is left to it."""

import signal

import pytest

import rematch
from core import correct
from core.programs import assert_left_alone, program
from trials import heard, outcome, unequal


@pytest.mark.parametrize(("name", "reentrant"), correct.alternating(correct.STAGING))
def test_a_staging_buffer(name, reentrant, notices, capsys):
    assert_left_alone((name, reentrant), notices, capsys)


@pytest.mark.parametrize(("name", "reentrant"), correct.alternating(correct.SWAPPING))
def test_block_swapping(name, reentrant, notices, capsys):
    assert_left_alone((name, reentrant), notices, capsys)


@pytest.mark.parametrize(("name", "reentrant"), correct.cases(correct.ON_CTX))
def test_a_tensor_kept_on_ctx(name, reentrant, notices, capsys):
    assert_left_alone((name, reentrant), notices, capsys)


@pytest.mark.parametrize(("name", "reentrant"), correct.cases(correct.REPLAY))
def test_replayed_routing_and_counters(name, reentrant, notices, capsys):
    assert_left_alone((name, reentrant), notices, capsys)


@pytest.mark.parametrize("size", correct.SIZES)
def test_a_labelled_ring_with_every_call_checked(size, notices, capsys):
    job = program([(f"labelled ring, {size}, copy_", False)])
    changed = unequal(outcome(job), outcome(job, around=rematch.enabled(check_rate=1)))
    assert (changed, heard(notices, capsys)) == ([], "")


def test_cursors_beside_a_signal_handler(notices, capsys):
    earlier = signal.signal(signal.SIGUSR1, lambda *_: None)
    try:
        assert_left_alone(("replay by cursors", False), notices, capsys)
    finally:
        signal.signal(signal.SIGUSR1, earlier)

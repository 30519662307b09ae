"""State that a script manages for its own recomputation is left to it."""

import signal

import pytest

import rematch
from core import correct


@pytest.mark.parametrize(("name", "reentrant"), correct.alternating(correct.STAGING))
def test_a_staging_buffer(name, reentrant, notices, capsys):
    correct.assert_left_alone((name, reentrant), notices, capsys)


@pytest.mark.parametrize(("name", "reentrant"), correct.alternating(correct.SWAPPING))
def test_block_swapping(name, reentrant, notices, capsys):
    correct.assert_left_alone((name, reentrant), notices, capsys)


@pytest.mark.parametrize(("name", "reentrant"), correct.cases(correct.ON_CTX))
def test_a_tensor_kept_on_ctx(name, reentrant, notices, capsys):
    correct.assert_left_alone((name, reentrant), notices, capsys)


@pytest.mark.parametrize(("name", "reentrant"), correct.cases(correct.REPLAY))
def test_replayed_routing_and_counters(name, reentrant, notices, capsys):
    correct.assert_left_alone((name, reentrant), notices, capsys)


@pytest.mark.parametrize("size", correct.SIZES)
def test_a_labelled_ring_with_every_call_checked(size, notices, capsys):
    job = correct.program([(f"labelled ring, {size}, copy_", False)])
    changed = correct.unequal(
        correct.outcome(job), correct.outcome(job, around=rematch.enabled(check_rate=1))
    )
    assert (changed, correct.heard(notices, capsys)) == ([], "")


def test_cursors_beside_a_signal_handler(notices, capsys):
    earlier = signal.signal(signal.SIGUSR1, lambda *_: None)
    try:
        correct.assert_left_alone(("replay by cursors", False), notices, capsys)
    finally:
        signal.signal(signal.SIGUSR1, earlier)

"""State that a script manages for its own recomputation is left to it."""

import pytest

from core import correct


@pytest.mark.parametrize(("name", "reentrant"), correct.cases(correct.STAGING))
def test_a_staging_buffer(name, reentrant, notices, capsys):
    correct.assert_left_alone((name, reentrant), notices, capsys)


@pytest.mark.parametrize(("name", "reentrant"), correct.cases(correct.SWAPPING))
def test_block_swapping(name, reentrant, notices, capsys):
    correct.assert_left_alone((name, reentrant), notices, capsys)


@pytest.mark.parametrize(("name", "reentrant"), correct.cases(correct.ON_CTX))
def test_a_tensor_kept_on_ctx(name, reentrant, notices, capsys):
    correct.assert_left_alone((name, reentrant), notices, capsys)


@pytest.mark.parametrize(("name", "reentrant"), correct.cases(correct.REPLAY))
def test_replayed_routing_and_counters(name, reentrant, notices, capsys):
    correct.assert_left_alone((name, reentrant), notices, capsys)

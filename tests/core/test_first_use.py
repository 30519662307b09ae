"""What a region sets up on first use stays set up."""

import pytest

from core import correct


@pytest.mark.parametrize(("name", "reentrant"), correct.alternating(correct.FIRST_USE))
def test_initialisation_and_caches(name, reentrant, notices, capsys):
    correct.assert_left_alone((name, reentrant), notices, capsys)

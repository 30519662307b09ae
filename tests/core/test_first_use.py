"""What a region sets up on first use stays set up."""

import pytest

from core import correct
from core.programs import assert_left_alone


@pytest.mark.parametrize(("name", "reentrant"), correct.alternating(correct.FIRST_USE))
def test_initialisation_and_caches(name, reentrant, notices, capsys):
    assert_left_alone((name, reentrant), notices, capsys)

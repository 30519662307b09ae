"""Regions that differentiate something themselves."""

import pytest

from core import correct
from core.programs import assert_left_alone


@pytest.mark.parametrize(("name", "reentrant"), correct.cases(correct.INNER_AUTOGRAD))
def test_a_transform_or_backward_inside_a_region(name, reentrant, notices, capsys):
    assert_left_alone((name, reentrant), notices, capsys)

"""Regions that differentiate something themselves."""

import pytest

from core import correct


@pytest.mark.parametrize(("name", "reentrant"), correct.cases(correct.INNER_AUTOGRAD))
def test_a_transform_or_backward_inside_a_region(name, reentrant, notices, capsys):
    correct.assert_left_alone((name, reentrant), notices, capsys)

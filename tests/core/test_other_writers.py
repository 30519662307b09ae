"""What threads, signal handlers and the training loop write beside a region stands."""

import pytest

from core import correct
from core.programs import assert_left_alone


@pytest.mark.parametrize(("name", "reentrant"), correct.alternating(correct.OTHER_WRITERS))
def test_a_write_that_is_not_the_regions(name, reentrant, notices, capsys):
    assert_left_alone((name, reentrant), notices, capsys)

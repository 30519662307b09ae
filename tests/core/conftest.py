import pytest

import rematch
from rematch.policies import guardian


@pytest.fixture(autouse=True)
def torch_is_left_unpatched():
    yield
    left = guardian.current()
    rematch.disable()
    assert left is None

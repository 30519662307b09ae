import pytest

import rematch
from rematch.policies import active


@pytest.fixture(autouse=True)
def torch_is_left_unpatched():
    yield
    left = active.current()
    rematch.disable()
    assert left is None

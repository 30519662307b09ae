import os

os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

from rematch import api
from rematch._support.session import DEFAULT_CHECK_RATE
from rematch.policies.notices import Notices
from rematch.policies.repair import Repairer

pytest.register_assert_rewrite("trials")


@pytest.fixture(autouse=True)
def notices():
    """Each test starts with nothing learned, and the lines meant for exit go to its own captured output."""
    notices = Notices()
    api.adopt(Repairer(DEFAULT_CHECK_RATE, notices))
    yield notices
    notices.flush()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")

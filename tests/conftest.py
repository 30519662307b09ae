import os

os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

from rematch._support.session import DEFAULT_CHECK_RATE
from rematch.policies import call_site
from rematch.policies.notices import Notices, own_faults
from rematch.policies.repair import Repair

pytest.register_assert_rewrite("trials")


@pytest.fixture(autouse=True)
def notices():
    """Each test starts with nothing learned, and the lines meant for exit go to its own captured output."""
    notices = Notices()
    call_site.adopt(Repair(DEFAULT_CHECK_RATE, notices))
    yield notices
    notices.flush()
    faults = [own_faults.pop() for _ in range(len(own_faults))]
    assert not faults, f"rematch caught a fault in its own code:\n{faults[-1]}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")

import os
import signal

os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

import simulated
from rematch import api
from rematch._support.session import DEFAULT_CHECK_RATE
from rematch.policies.notices import Notices, own_faults
from rematch.policies.short_path import Run

pytest.register_assert_rewrite("trials")
# A shell starts a background job with Ctrl-C ignored, which the tests of Ctrl-C and their children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def notices():
    """Each test starts with nothing learned, and the lines meant for exit go to its own captured output."""
    notices = Notices()
    api.adopt(Run(DEFAULT_CHECK_RATE, notices))
    yield notices
    notices.flush()
    faults = [own_faults.pop() for _ in range(len(own_faults))]
    assert not faults, f"rematch caught a fault in its own code:\n{faults[-1]}"


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "sim", "cuda"],
        default="cpu",
        help="where the tests in tests/core run; sim is the simulated accelerator in tests/simulated",
    )


NO_DEVICE = pytest.StashKey[str]()


def pytest_configure(config):
    """Autograd counts the devices at its first backward, so `sim` must be there before any test."""
    if config.getoption("device") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError(f"--device cuda: torch {torch.__version__} sees no CUDA device")
    if config.getoption("device") == "sim":
        try:
            simulated.load()
        except simulated.Unavailable as reason:
            config.stash[NO_DEVICE] = str(reason)


def pytest_terminal_summary(terminalreporter, config):
    if NO_DEVICE in config.stash:
        terminalreporter.write_line(f"Skipped: {config.stash[NO_DEVICE]}", yellow=True)


def pytest_runtest_setup(item):
    device = item.config.getoption("device")
    if NO_DEVICE in item.config.stash:
        pytest.skip(item.config.stash[NO_DEVICE])
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("accelerator") and device == "cpu":
        pytest.skip("needs --device sim or cuda")
    if item.get_closest_marker("counts") and device != "sim":
        pytest.skip("needs the counters of --device sim")
    if marker := item.get_closest_marker("cpu_only"):
        reason = marker.kwargs.get("reason") or marker.args[0]
        if device != "cpu":
            pytest.skip(reason)

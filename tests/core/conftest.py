import sys

import pytest

import rematch
from rematch.policies import active
from rematch.recompute.region import running
from simulated.placement import placed_on


@pytest.fixture(autouse=True)
def device(request):
    """The choice of `--device`. The files in this folder make their tensors and modules there."""
    chosen = request.config.getoption("device")
    if chosen == "cpu":
        yield chosen
        return
    helpers = [module for name, module in list(sys.modules.items()) if name.startswith("core.")]
    with placed_on(chosen, [request.module, *helpers]):
        yield chosen


@pytest.fixture(autouse=True)
def torch_is_left_unpatched():
    yield
    left = active.current()
    rematch.disable()
    assert left is None
    assert not running.signal_holds

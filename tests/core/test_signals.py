"""A signal handler never sees the state that a repaired recomputation runs on."""

import ctypes
import signal

import pytest
import torch

import rematch
from core.home_made import Plain
from core.parts import WIDTH, Block, Scale, batch, call

pytestmark = pytest.mark.cpu_only("an accelerator's backward runs in a thread that gets no signals")


class Signalling(Scale):
    def __init__(self, number):
        super().__init__()
        self.number, self.is_due = number, ctypes.c_bool()
        self.register_buffer("shift", torch.zeros(WIDTH))

    def forward(self, x):
        if self.is_due.value:
            signal.raise_signal(self.number)
        return x * self.scale + self.shift


def step(model, engine):
    model.middle.is_due.value = False
    loss = (call(True, model, batch()) if engine == "torch" else Plain.apply(model, batch())).sum()
    model.middle.scale += 1
    model.middle.shift += 1
    model.middle.is_due.value = True
    loss.backward()


@pytest.fixture
def handle():
    earlier = signal.getsignal(signal.SIGTERM)
    yield lambda handler: signal.signal(signal.SIGTERM, handler)
    signal.signal(signal.SIGTERM, earlier)


@pytest.mark.parametrize("engine", ["torch", "home-made"])
def test_a_job_that_saves_on_sigterm_saves_todays_values(engine, handle):
    model, saved = Block(Signalling(signal.SIGTERM)), []
    handle(handler := lambda *_: saved.append((model.middle.scale, model.middle.shift[0].item())))
    with rematch.enabled(check_rate=0):
        for number in range(1, 5):
            step(model, engine)
            assert set(saved) == {(1.0 + number, number)}
            saved.clear()
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.parametrize("engine", ["torch", "home-made"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_what_a_handler_raises_reaches_the_script_with_todays_state(engine, error, handle):
    def handler(*_):
        raise error

    handle(handler)
    model = Block(Signalling(signal.SIGINT if error is KeyboardInterrupt else signal.SIGTERM))
    with rematch.enabled(), pytest.raises(error):
        step(model, engine)
    assert (model.middle.scale, model.middle.shift[0].item()) == (2.0, 1.0)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

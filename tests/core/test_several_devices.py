"""What only an accelerator has: a second device, side streams, graph capture, and state inside its libraries."""

import contextlib
import ctypes

import pytest
import torch
from torch import nn

import rematch
import simulated
from core.home_made import Plain
from core.parts import BOTH_MODES, WIDTH, Block, batch, call, stack, stack_job, through
from rematch import api
from trials import heard, train, trial


@pytest.mark.counts
@BOTH_MODES
@pytest.mark.parametrize("start", [0, 3])
def test_dropout_on_a_device_that_holds_no_input(reentrant, start):
    """As under `device_map="auto"`, the input is moved inside the checkpoint."""

    def job(on):
        model, steps = Block(nn.Dropout(0.0)).to("sim:1"), iter(range(9))

        def loss_of(model):
            model.middle.p = 0.5 * (next(steps) >= start)
            return call(on, lambda x: model(x.to("sim:1")), batch(), reentrant=reentrant).square().mean()

        return train(model, loss_of, steps=start + 2)

    trial(job).assert_repaired("gradient", "randomness", "GPU's default generator")


@pytest.mark.counts
@pytest.mark.parametrize("engine", ["torch", "home-made"])
def test_a_side_branch_that_is_joined_after_the_region(engine, notices, capsys):
    side = torch.sim.Stream()

    def job(on):
        def loss_of(model):
            def branch(x):
                side.wait_stream(torch.sim.current_stream())
                with torch.sim.stream(side):
                    return model(x).tanh()

            y = Plain.apply(branch, batch()) if on and engine == "home-made" else call(on, branch, batch())
            torch.sim.current_stream().wait_stream(side)
            return y.square().mean()

        return train(Block(), loss_of)

    with torch.sim.stream(side):
        early = torch.ones(4) * 2
    assert not torch.equal(early + 0, torch.full((4,), 2.0))  # The control: an early read sees garbage.
    trial(job).assert_healthy()
    assert heard(notices, capsys) == ""


@pytest.mark.counts
def test_a_captured_optimizer_step_reads_nothing_and_its_replays_leave_nothing_unread():
    model = stack()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    with rematch.enabled(check_rate=0):
        for _ in range(4):
            through(model, True).backward()
            optimizer.step()
        through(model, True).backward()
        assert len(api._shared.ledger.unread) > 0
        with simulated.capturing():
            optimizer.step()
        for _ in range(3):  # A replay of the step runs no hook.
            through(model, True).backward()
        assert len(api._shared.ledger.unread) == 0


@pytest.mark.accelerator
@pytest.mark.parametrize("engine", ["reentrant", "home-made"])
def test_the_default_device_is_restored(engine, device):
    def job(on):
        def loss_of(model):
            def block(x):
                return model(x * torch.linspace(1, 2, WIDTH, device=None))

            with torch.device(device):
                x = batch()
                y = (
                    Plain.apply(block, x)
                    if on and engine == "home-made"
                    else call(on, block, x, reentrant=True)
                )
                return y.square().mean()

        return train(Block(), loss_of)

    trial(job).assert_repaired("same device", "ambient-mode", "torch.device")


@pytest.mark.skipif(not hasattr(torch._C, "_get_sdp_priority_order"), reason="this torch has no such order")
@BOTH_MODES
def test_an_order_of_backends_that_the_first_attention_call_sets_stays(reentrant):
    """On Hopper, that call puts cuDNN first, once for the process."""
    usual, is_set = torch._C._get_sdp_priority_order(), ctypes.c_bool()
    hoppers = [3, *(backend for backend in usual if backend != 3)]

    def attention(x):
        if not is_set.value:
            is_set.value = True
            torch._C._set_sdp_priority_order(hoppers)
        return x.tanh() if torch.is_grad_enabled() else torch.tanh(x)

    try:
        with rematch.enabled():
            stack_job(lambda: attention, reentrant=reentrant)(True)
        assert torch._C._get_sdp_priority_order() == hoppers
    finally:
        torch._C._set_sdp_priority_order(usual)


@pytest.mark.counts
def test_cudnns_own_dropout_state(monkeypatch):
    """Imitates RNN.cpp: it is seeded from the device's generator at the first call after each `set_rng_state`."""
    hidden, needs_seed, stock = (
        rematch.exclude(torch.Generator("cpu")),
        ctypes.c_bool(),
        torch.sim.set_rng_state,
    )
    masks = rematch.exclude([])

    def set_rng_state(*args):
        needs_seed.value = True
        stock(*args)

    class Recurrent(nn.LSTM):
        def forward(self, x):
            if needs_seed.value:
                needs_seed.value = False
                hidden.manual_seed(torch.randint(1 << 30, ()).item())
            masks.append(torch.rand(x.shape, generator=hidden, device="cpu") > 0.5)
            return x * masks[-1].to(x.device)

    def uses_forwards_masks(around):
        needs_seed.value = True
        model = stack(lambda: Recurrent(WIDTH, WIDTH, 2, dropout=0.5))
        with around as report:
            loss, forwards = through(model, True), masks[-2:]
            loss.backward()
        return all(any(mask.equal(later) for later in masks[-2:]) for mask in forwards), report

    monkeypatch.setattr(torch.sim, "set_rng_state", set_rng_state)
    assert not uses_forwards_masks(contextlib.nullcontext())[0]
    assert uses_forwards_masks(rematch.enabled())[0]
    (finding,) = uses_forwards_masks(rematch.explain())[1].errors
    assert finding.cause == "randomness" and "cuDNN RNN" in finding.subject and finding.repaired_by_run

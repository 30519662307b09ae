"""A module's attributes, buffers, hooks, flags and parameters."""

import contextlib

import pytest
import torch
from torch import nn

import rematch
from core.parts import BOTH_MODES, WIDTH, Block, Scale, batch, call, source_of, stack, stack_job, through
from trials import train, trial


@contextlib.contextmanager
def rescaled_afterwards(model):
    yield
    for block in model:
        block.middle.scale *= 0.5


@BOTH_MODES
def test_an_attribute(reentrant):
    result = trial(stack_job(Scale, rescaled_afterwards, reentrant=reentrant))
    finding = result.assert_repaired("gradient", "module-state", "middle.scale")
    assert (finding.forward_value, finding.recomputed_value) == ("1.0", "0.5")
    assert (finding.gradients, finding.occurrences) == ("wrong", 8)
    assert "mul" in finding.first_op
    assert source_of(finding, "read here") == "return x * self.scale"
    assert source_of(finding, "changed here") == "block.middle.scale *= 0.5"
    assert len(str(finding).splitlines()) <= 25


def test_an_attribute_that_nothing_reads_is_no_fault():
    @contextlib.contextmanager
    def counting(model):
        yield
        model[0].seen = getattr(model[0], "seen", 0) + 1

    trial(stack_job(Scale, counting)).assert_healthy()


def test_training_mode():
    @contextlib.contextmanager
    def evaluating_afterwards(model):
        model.train()
        yield
        model.eval()

    trial(stack_job(nn.Dropout, evaluating_afterwards)).assert_repaired("raises", "module-state", "training")


def test_requires_grad():
    @contextlib.contextmanager
    def frozen(model):
        model[1].requires_grad_(False)
        yield
        model[1].requires_grad_(True)

    trial(stack_job(around=frozen)).assert_repaired("raises", "module-state", "requires_grad")


def test_a_hook_removed_before_backward():
    def steered(model):
        return model[0].up.register_forward_hook(lambda module, args, output: output + 1)

    trial(stack_job(around=steered)).assert_repaired("gradient", "module-state", "hook")


def test_a_child_swapped_before_backward():
    @contextlib.contextmanager
    def swapped(model):
        model[0].middle = nn.Sigmoid()
        yield
        model[0].middle = nn.Tanh()

    trial(stack_job(around=swapped)).assert_repaired("gradient", "module-state", "middle")


class DelayedScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.ones(()))

    def forward(self, x):
        scaled = x / self.largest.clone()
        self.largest.copy_(x.detach().abs().max())
        return scaled


@BOTH_MODES
def test_a_buffer_that_the_forward_reads_and_then_writes(reentrant):
    trial(stack_job(DelayedScale, reentrant=reentrant)).assert_repaired("gradient", "module-state", "largest")


def test_spectral_norm():
    job = stack_job(lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)))
    trial(job).assert_repaired("gradient", "module-state", "weight_u")


def test_parameters_swapped_by_functional_call():
    class Model(nn.Module):
        def __init__(self, on):
            super().__init__()
            self.on, self.block = on, Block()

        def forward(self, x):
            return call(self.on, self.block, x).square().mean()

    def adapted_loss(model):
        weights = {name: weight * 0.5 for name, weight in model.named_parameters()}
        return torch.func.functional_call(model, weights, batch())

    trial(lambda on: train(Model(on), adapted_loss)).assert_repaired("gradient", "parameter-swap", "block.")


@pytest.mark.parametrize("steps_before", [0, 3], ids=["checked call", "unchecked call"])
def test_weights_updated_before_backward_stop_the_run(steps_before):
    model = stack()
    with rematch.enabled(check_rate=0):
        for _ in range(steps_before):
            through(model, True).backward()
        loss = through(model, True)
        with torch.no_grad():
            model[1].up.weight.mul_(2)
        with pytest.raises(rematch.RecomputationError) as stop:
            loss.backward()
    assert stop.value.finding.cause == "parameter-swap"
    assert stop.value.finding.subject.endswith("up.weight")


def test_a_fault_that_begins_after_the_checked_calls_is_repaired():
    def job(on):
        model = stack(Scale)
        for _ in range(5):
            through(model, on).backward()

        def loss_of(model):
            with rescaled_afterwards(model):
                return through(model, on)

        return train(model, loss_of)

    trial(job, check_rate=0).assert_repaired("gradient", "module-state", "scale")


def test_an_observers_two_buffers_are_one_finding():
    class Range(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("low", torch.zeros(()))
            self.register_buffer("high", torch.ones(()))

        def forward(self, x):
            self.low.lerp_(x.detach().min(), 0.5)
            self.high.lerp_(x.detach().max(), 0.5)
            return (x - self.low) / (self.high - self.low)

    trial(stack_job(Range)).assert_repaired("gradient", "module-state", "low")


def test_a_frozen_weight_that_is_offloaded_after_the_forward():
    @contextlib.contextmanager
    def loaded(model):
        weight = model[0].middle.weight.requires_grad_(False)
        weight.data = torch.eye(WIDTH) * 2
        yield
        weight.data = torch.empty(0)

    class Frozen(nn.Linear):
        def forward(self, x):
            return x @ self.weight.clone()

    job = stack_job(lambda: Frozen(WIDTH, WIDTH), loaded)
    trial(job).assert_repaired("raises", "parameter-swap", "middle.weight")


def test_a_write_after_the_last_saved_tensor_is_shown_on_its_own_line():
    class Balanced(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(WIDTH, WIDTH)
            self.register_buffer("shift", torch.zeros(WIDTH))

        def forward(self, x):
            y = (self.linear(x) + self.shift).tanh()
            self.shift += 0.5
            return y

    def job(on):
        return train(nn.ModuleList([Balanced(), Balanced()]), lambda model: through(model, on))

    finding = trial(job).assert_repaired("grad", "module-state", "shift")
    assert source_of(finding, "by the forward itself") == "self.shift += 0.5"

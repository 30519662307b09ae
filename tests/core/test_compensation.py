"""A script that allows for the recomputation's second write keeps its results."""

import math

import pytest
import torch
from torch import nn

import rematch
from core.parts import BOTH_MODES, WIDTH, stack, through
from trials import faults, heard, reference, small_heap, train, trial


@pytest.fixture(autouse=True)
def quick_scans():
    with small_heap():
        yield


class Counting(nn.Module):
    """Each test counts under a name of its own, since the evidence is any code that halves that name."""

    def __init__(self, name):
        super().__init__()
        self.register_buffer("by_floor", torch.zeros(2))
        self.register_buffer("decayed", torch.zeros(2))
        self.register_buffer("now_and_then", torch.zeros(2))
        self.name, self.by_divisor, self.by_factor, self.in_stack = name, 0, 0.0, torch.zeros(2)
        self.by_setting = 0

    def forward(self, x):
        setattr(self, self.name, getattr(self, self.name) + 4)
        return x


def by_floor(module, on, step):
    count = module.by_floor
    if on:
        count = count // 2
    return count


def by_divisor(module, on, step):
    passes = 2 if on else 1
    return module.by_divisor / passes


def configure(module, on):
    module.share = 0.5 if on else 1


def by_setting(module, on, step):
    configure(module, on)
    return module.by_setting * module.share


def by_factor(module, on, step):
    return module.by_factor * (0.5 if on else 1)


def in_stack(module, on, step):
    counts = torch.stack([each.in_stack for each in [module]]).float()
    return counts.div(2) if on else counts


def decayed(module, on, step):
    module.decayed = module.decayed * 0.5
    return module.decayed


def now_and_then(module, on, step):
    if step % 2 == 1:
        module.now_and_then = module.now_and_then // 2
    return module.now_and_then


def job_of(read):
    def job(on):
        model, seen = stack(lambda: Counting(read.__name__), 1), []

        def backward(loss):
            loss.backward()
            seen.append(torch.as_tensor(read(model[0].middle, on, len(seen))).sum().item())

        result = train(model, lambda model: through(model, on), backward=backward)
        return {name: value for name, value in result.items() if "buffer" not in name} | {
            "read": torch.tensor(seen)
        }

    return job


@pytest.mark.parametrize("read", [by_floor, by_divisor, by_setting, by_factor, in_stack])
def test_a_count_that_the_script_halves(read, notices, capsys):
    found = trial(job_of(read))
    assert (found.stock, found.repaired, found.report.errors) == ([], [], [])
    assert f"{read.__name__}` a second time, since test_compensation.py" in heard(notices, capsys)


@pytest.mark.parametrize("read", [decayed, now_and_then])
def test_a_count_that_merely_decays_is_still_repaired(read):
    trial(job_of(read)).assert_repaired("read", "repeated-side-effect", read.__name__)


@BOTH_MODES
@pytest.mark.parametrize("meant", [0.1, 0.01, 0.25])
def test_a_momentum_whose_double_step_is_the_one_that_was_meant(meant, reentrant):
    def job(on):
        model = stack(lambda: nn.BatchNorm1d(WIDTH, momentum=1 - math.sqrt(1 - meant) if on else meant))
        result = train(model, lambda model: through(model, on, reentrant=reentrant))
        return {name: value for name, value in result.items() if "num_batches" not in name}

    found = trial(job)
    assert (found.stock, found.repaired, found.report.errors) == ([], [], [])


@pytest.mark.parametrize("momentum", [0.1, 0.05, 0.19, 0.0003, 1 / 7, 1 - 0.997])
def test_any_other_momentum_is_repaired(momentum):
    def job(on):
        return train(
            stack(lambda: nn.BatchNorm1d(WIDTH, momentum=momentum)), lambda model: through(model, on)
        )

    expected = reference(job)
    assert faults(job, expected) != [] == faults(job, expected, rematch.enabled())


class Windowed(nn.Module):
    def __init__(self, size, counts):
        super().__init__()
        self.size, self.counts, self.window, self.calls = size, counts, [], 0
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        if self.counts:
            self.calls += 1
        else:
            self.window.append(None)
        if (self.calls or len(self.window)) % self.size == 0:
            self.mean.lerp_(x.detach().mean(0), 0.1)
            self.window.clear()
        return x


@pytest.mark.parametrize("counts", [False, True], ids=["list", "counter"])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_window_that_the_repeat_fills_is_no_way_of_steering(size, counts):
    def job(on):
        return train(stack(lambda: Windowed(size, counts)), lambda model: through(model, on), steps=9)

    expected = reference(job)
    assert faults(job, expected) != [] == faults(job, expected, rematch.enabled())

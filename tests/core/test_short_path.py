"""A settled site's calls skip the diagnosis, and a guard that fails there hands the same call back to it."""

import itertools
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

import rematch
from core.parts import WIDTH, Scale, batch, call, stack, through
from rematch import api
from trials import faults, outcome, reference, small_heap, train, unequal

STEPS, LATE = 7, 5


@pytest.fixture(autouse=True)
def quick_scans():
    with small_heap():
        yield


def short_calls():
    return [site.short_calls for site, _ in api._shared.sites._known.values()]


class Masked(Scale):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(WIDTH))

    def forward(self, x, mask=None, rotary=(1.0, 0.0)):
        return super().forward(x) * self.gain * (1 if mask is None else mask) * rotary[0] + rotary[1]


def closing_over(block):
    return lambda x, mask: block(x, mask)


CALLS = {
    "a module": lambda on, block, x, mask: call(on, block, x, mask),
    "a method": lambda on, block, x, mask: call(on, block.forward, x, mask=mask),
    "a partial": lambda on, block, x, mask: call(on, partial(block.__call__, rotary=(mask, mask + 1)), x),
    "a closure": lambda on, block, x, mask: call(on, closing_over(block), x, mask),
    "reentrant": lambda on, block, x, mask: call(on, block, x, mask, reentrant=True),
}
FAULTS = {
    "an attribute": lambda model, mask: setattr(model[0].middle, "scale", 2.0),
    "a buffer": lambda model, mask: model[1].middle.gain.mul_(2),
    "an argument": lambda model, mask: mask.mul_(2),
    "a hook": lambda model, mask: model[0].up.register_forward_hook(lambda _, __, output: output * 2),
}


def job_of(way, fault=None, models=None):
    def job(on):
        steps, model = itertools.count(), stack(Masked)
        (models if models is not None else []).append(model)

        def loss_of(model):
            x, mask = batch(), torch.rand(WIDTH)
            for block in model:
                x = CALLS[way](on, block, x, mask)
            if fault and next(steps) == LATE:
                FAULTS[fault](model, mask)
            return x.square().mean()

        return train(model, loss_of, steps=STEPS)

    return job


@pytest.mark.parametrize("way", CALLS)
def test_a_healthy_site_settles_after_three_steps(way):
    job = job_of(way, models=[])
    assert unequal(reference(job), outcome(job, around=rematch.enabled(check_rate=0))) == []
    assert short_calls() == [STEPS - 3] * 2


@pytest.mark.parametrize("way", ["a module", "a closure"])
@pytest.mark.parametrize("fault", ["an attribute", "a hook"])
def test_a_failed_guard_is_repaired_in_that_call(way, fault):
    job = job_of(way, fault, models=[])
    expected = reference(job)
    assert faults(job, expected) != [] == faults(job, expected, rematch.enabled(check_rate=0))
    assert min(short_calls()) > LATE - 3


@pytest.mark.parametrize("fault", ["a buffer", "an argument"])
def test_a_tensor_that_changes_late_is_given_back(fault):
    """Without checkpointing this write would reach backward too, so the reference makes it afterwards."""
    job = job_of("a partial", fault, models=[])
    name = f"gradient 1.up.weight in step {LATE}"
    expected = outcome(job_of("a partial"), on=False)[name]
    assert not outcome(job)[name].equal(expected)
    assert outcome(job, around=rematch.enabled(check_rate=0))[name].equal(expected)
    assert min(short_calls()) > LATE - 3


def test_batch_norms_second_update_is_undone_there():
    models = []

    def job(on):
        models.append(stack(lambda: nn.BatchNorm1d(WIDTH)))
        return train(models[-1], lambda model: through(model, on), steps=STEPS)

    expected = reference(job)
    assert faults(job, expected) != []
    assert unequal(expected, outcome(job, around=rematch.enabled(check_rate=0))) == []
    assert min(short_calls()) >= STEPS - 4


@pytest.mark.same_on_any_device
def test_debug_prints_each_sites_record(monkeypatch):
    monkeypatch.setenv("REMATCH_DEBUG", "1")
    script = (
        "import rematch, torch\n"
        "block = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))\n"
        "for _ in range(6): rematch.checkpoint(block, torch.randn(3, 4)).square().sum().backward()"
    )
    told = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "rematch: site `Sequential`: 6 calls, 2 checked, 3 on the short path" in told
    assert (
        "undoes the write to `BatchNorm1d.running_mean`: each further pass moves it further (call 1)" in told
    )

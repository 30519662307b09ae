"""Random models of stateful parts, with random nesting and backward patterns."""

import contextlib
import contextvars
import random
from dataclasses import dataclass

import numpy
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.overrides import TorchFunctionMode

import rematch
from core.parts import WIDTH, Block, backward_in_another_thread, batch, call
from trials import faults, reference, seed, small_heap, snapshot

quick = settings(
    max_examples=15, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

level = 1.0
VOLUME = contextvars.ContextVar("volume", default=1.0)


class Part(nn.Module):
    """`cause` is what a diagnosis should call it, and `during_forward` what the script does around the forward."""

    cause, is_active = None, True

    def __call__(self, x, extra):
        return super().__call__(x, extra) if self.is_active else x

    def during_forward(self):
        return contextlib.nullcontext()


class Dropout(Part):
    def forward(self, x, extra):
        return nn.functional.dropout(x, 0.2)


class Norm(Part):
    def forward(self, x, extra):
        return nn.functional.layer_norm(x, [WIDTH])


class Gate(Part):
    def forward(self, x, extra):
        return x * x.sigmoid()


class Statistics(Part):
    cause = "repeated-side-effect"

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x, extra):
        return self.norm(x) + x


class Annealed(Part):
    cause, scale = "module-state", 1.0

    def forward(self, x, extra):
        return x * self.scale

    @contextlib.contextmanager
    def during_forward(self):
        yield
        self.scale *= 0.8


class Delayed(Part):
    cause = "module-state"

    def __init__(self):
        super().__init__()
        self.register_buffer("spread", torch.ones(()))

    def forward(self, x, extra):
        result = x / self.spread.clone()
        self.spread.add_(x.detach().std())
        return result


class Global(Part):
    cause = "outer-variable"

    def forward(self, x, extra):
        return x * level

    @contextlib.contextmanager
    def during_forward(self):
        global level
        level = 1.5
        yield
        level = 1.0


class Contextual(Part):
    cause = "ambient-mode"

    def forward(self, x, extra):
        return x * VOLUME.get()

    @contextlib.contextmanager
    def during_forward(self):
        token = VOLUME.set(0.5)
        yield
        VOLUME.reset(token)


class SoftSign(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result * 0.5 if func is torch.atan else result


class Moded(Part):
    cause = "ambient-mode"

    def forward(self, x, extra):
        return torch.atan(x)

    def during_forward(self):
        return SoftSign()


class Drawing(Part):
    cause = "randomness"

    def forward(self, x, extra):
        return x * (0.5 + random.random())


class NumpyDrawing(Part):
    cause = "randomness"

    def forward(self, x, extra):
        return x * (0.5 + numpy.random.rand())


class OwnGenerator(Part):
    cause = "randomness"

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(3)

    def forward(self, x, extra):
        return x * torch.rand(WIDTH, generator=self.generator)


class Caching(Part):
    cause = "mutated-argument"

    def forward(self, x, extra):
        extra["seen"] = extra.get("seen", 0) + 1
        return x * (1 + extra["seen"] / 4)


HEALTHY = [Dropout, Norm, Gate]
FAULTY = [
    Statistics,
    Annealed,
    Delayed,
    Global,
    Contextual,
    Moded,
    Drawing,
    NumpyDrawing,
    OwnGenerator,
    Caching,
]


@dataclass
class Region:
    inner: list
    reentrant: bool


class Tree(nn.Module):
    def __init__(self, region, on):
        super().__init__()
        self.on, self.reentrant = on, region.reentrant
        self.inner = nn.ModuleList(
            Tree(one, on) if isinstance(one, Region) else Block(one()) for one in region.inner
        )

    def body(self, x, extra):
        for child in self.inner:
            x = child(x, extra)
        return x

    def forward(self, x, extra):
        return call(self.on, self.body, x, extra, reentrant=self.reentrant)


def regions(parts, reentrant):
    def around(inner):
        return st.builds(Region, st.lists(inner, min_size=1, max_size=3), reentrant)

    return around(st.recursive(st.sampled_from(parts), around, max_leaves=3))


def once(forward, backward):
    backward(forward())


def twice(forward, backward):
    loss = forward()
    backward(loss, retain_graph=True)
    backward(loss)


def two_forwards(forward, backward):
    backward(forward() + forward())


def out_of_order(forward, backward):
    first, second = forward(), forward()
    backward(first)
    backward(second)


def penalty(forward, backward):
    x = batch()
    (slope,) = torch.autograd.grad(forward(x), x, create_graph=True)
    backward(slope.square().sum())


PATTERNS = [once, twice, two_forwards, out_of_order]


def job_of(region, pattern, backward=torch.Tensor.backward, steps=2, start=0):
    """Faulty parts do nothing before step `start`."""

    def job(on):
        model, result = Tree(region, on), {}
        parts = [part for part in model.modules() if isinstance(part, Part)]

        def forward(x=None):
            with contextlib.ExitStack() as entered:
                for part in filter(lambda part: part.is_active, parts):
                    entered.enter_context(part.during_forward())
                return model(batch() if x is None else x, {}).square().mean()

        for step in range(steps):
            model.zero_grad()
            for part in parts if start else []:
                part.is_active = part.cause is None or step >= start
            pattern(forward, backward)
            result |= snapshot(model, step)
        own = [torch.rand((), generator=part.generator) for part in parts if isinstance(part, OwnGenerator)]
        return result | {
            "streams": torch.tensor([torch.rand(()), random.random(), numpy.random.rand(), *own])
        }

    return job


@pytest.mark.parametrize("backward", [torch.Tensor.backward, backward_in_another_thread])
@quick
@given(
    regions(HEALTHY + FAULTY, st.booleans()), st.sampled_from([*PATTERNS, penalty]), st.sampled_from([0, 1])
)
@small_heap()
def test_repaired_training_equals_training_without_checkpointing(backward, region, pattern, check_rate):
    job = job_of(region, pattern, backward, steps=3)
    assert faults(job, reference(job), rematch.enabled(check_rate=check_rate)) == []


def diagnosis(job):
    seed()
    with rematch.explain() as report:
        job(True)
    return report


@quick
@given(regions(HEALTHY, st.booleans()), st.sampled_from(PATTERNS))
def test_healthy_models_get_no_finding(region, pattern):
    report = diagnosis(job_of(region, pattern, steps=1))
    assert report.findings == [], str(report)
    assert report.regions_checked > 0


def plant(fault, region, data):
    host = region
    while inner := [one for one in host.inner if isinstance(one, Region) and data.draw(st.booleans())]:
        host = inner[0]
    host.inner.insert(data.draw(st.integers(0, len(host.inner))), fault)


@pytest.mark.parametrize("fault", FAULTY)
@settings(quick, max_examples=3)
@given(regions(HEALTHY, st.just(False)), st.sampled_from(PATTERNS), st.data())
@small_heap()
def test_a_planted_fault_is_given_its_cause(fault, region, pattern, data):
    plant(fault, region, data)
    job = job_of(region, pattern, steps=1)
    assert faults(job, reference(job)) != []
    report = diagnosis(job)
    assert [(found.cause, found.confirmed) for found in report.errors] == [(fault.cause, True)], str(report)


@pytest.mark.parametrize("fault", FAULTY)
@settings(quick, max_examples=3)
@given(regions(HEALTHY, st.booleans()), st.sampled_from(PATTERNS), st.integers(2, 5), st.data())
@small_heap()
def test_a_fault_that_starts_late_is_repaired(fault, region, pattern, start, data):
    plant(fault, region, data)
    job = job_of(region, pattern, steps=start + 2, start=start)
    expected = reference(job)
    assert faults(job, expected) != []
    assert faults(job, expected, rematch.enabled(check_rate=0)) == []

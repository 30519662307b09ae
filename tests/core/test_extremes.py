"""Sizes, shapes and failures beyond the usual. Speed is measured in benchmarks/overhead.py."""

import contextlib
import logging
import queue
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import rematch
from core.parts import WIDTH, Block, Scale, batch, call, stack, stack_job, through
from rematch.state.search import bounds
from trials import differences, faults, reference, snapshot, train, trial

CONTEXTS = pytest.mark.parametrize("context", [rematch.enabled, rematch.explain])


@contextlib.contextmanager
def rescaled(model):
    yield
    for module in model.modules():
        if isinstance(module, Scale):
            module.scale *= 0.9


@pytest.mark.same_on_any_device
def test_a_thousand_regions_in_a_step():
    def job(on):
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Scale())
        with rescaled(model):
            loss = through([lambda x: x + model(x).sin() / 100] * 1000, on)
        loss.backward()
        return snapshot(model, 0)

    assert trial(job).assert_repaired("gradient", "module-state", "scale").occurrences == 1000


@pytest.mark.same_on_any_device
def test_nesting_ten_deep():
    def job(on):
        def descend(blocks, x):
            return blocks[0](call(on, descend, blocks[1:], x).sin()) if blocks else x

        model = stack(Scale, 10)
        with rescaled(model):
            loss = call(on, descend, list(model), batch()).square().mean()
        loss.backward()
        return snapshot(model, 0)

    trial(job).assert_repaired("gradient", "module-state", "scale")


class Link:
    def __init__(self, previous):
        self.previous, self.gain = previous, 1.0


@pytest.mark.same_on_any_device
def test_a_long_cyclic_chain_of_objects():
    def job(on):
        first = last = Link(None)
        for _ in range(5000):
            last = Link(last)
        first.previous = last
        model = stack(lambda: lambda x, link: x * link.previous.previous.gain, 1)
        loss = through(model, on, link=last)
        last.previous.previous.gain = 2.0
        loss.backward()
        return snapshot(model, 0)

    trial(job).assert_repaired("gradient", "mutated-argument", "gain")


@pytest.mark.parametrize("excluded", [False, True])
def test_past_the_limit_on_objects_a_healthy_job_runs_and_a_fault_still_stops(monkeypatch, excluded):
    monkeypatch.setattr(bounds, "MOST_OBJECTS", 2000)
    table = [[[1.0] for _ in range(100)] for _ in range(30)]
    model = stack(lambda: lambda x, table: x * table[-1][-1][0])
    with rematch.enabled():
        through(model, True, table=rematch.exclude(table) if excluded else table).backward()
        loss = through(model, True, table=table)
        table[-1][-1][0] = 2.0
        with pytest.raises(rematch.RecomputationError) as stop:
            loss.backward()
    assert ("more objects than rematch searches" in str(stop.value)) != excluded


def test_a_long_table_of_numbers_is_restored_once_a_checked_call_has_seen_it_change():
    def job(on):
        table = dict.fromkeys(range(bounds.MOST_ITEMS + 1), 1.0)

        def loss_of(model):
            loss = through(model, on, table=table)
            table[7] *= 0.9
            return loss

        return train(stack(lambda: lambda x, table: x * table[7]), loss_of)

    trial(job, check_rate=0).assert_repaired("gradient", "mutated-argument", "table[7]")


class Awkward(Scale):
    __slots__ = ("scale",)

    @property
    def broken(self):
        raise AssertionError("a property was run")

    def __eq__(self, other):
        raise AssertionError("__eq__ was run")

    def __repr__(self):
        raise AssertionError("__repr__ was run")

    __hash__ = Scale.__hash__

    def forward(self, x):
        return x * self.scale if x is not None else self.broken


def test_slots_and_members_that_raise():
    trial(stack_job(Awkward, rescaled)).assert_repaired("gradient", "module-state", "scale")


class Tagged(torch.Tensor):
    pass


def test_a_tensor_subclass():
    def job(on):
        def loss_of(model):
            with rescaled(model):
                return through(model, on, x=batch().as_subclass(Tagged)).as_subclass(torch.Tensor)

        return train(stack(Scale), loss_of)

    trial(job).assert_repaired("gradient", "module-state", "scale")


@pytest.mark.parametrize("is_service", [True, False])
def test_a_trainer_that_a_region_is_handed_is_never_rewound(is_service):
    """The search for a fault rewinds all of an ordinary argument, and another thread may be reading this one."""
    trainer, seen = types.SimpleNamespace(batches=0), rematch.exclude([])
    if is_service:
        trainer.inbox, trainer.log = queue.Queue(), logging.getLogger("trainer")

    def gate(x, trainer):
        return x

    model = stack(lambda: gate, 1)
    model[0].down = nn.Sequential(Scale(), model[0].down)
    model[0].up.register_forward_hook(rematch.exclude(lambda *_: seen.append(trainer.batches)))
    with rematch.enabled():
        with rescaled(model):
            loss = through(model, True, trainer)
        trainer.batches += 1
        loss.backward()
    assert (0 in seen[1:]) != is_service
    assert trainer.batches == 1


@CONTEXTS
def test_two_threads_train_two_models(context):
    def prepared():
        torch.manual_seed(0)
        return [(stack(Scale), batch()) for _ in range(2)]

    def work(model, x, on):
        for _ in range(12):
            with rescaled(model):
                loss = through(model, on, x=x)
            loss.backward()
        return snapshot(model, 0)

    expected = [work(*one, False) for one in prepared()]
    assert differences(expected[0], work(*prepared()[0], True)) != []
    with context(), ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda one: work(*one, True), prepared()))
    assert list(map(differences, expected, found)) == [[], []]


@CONTEXTS
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("in_recomputation", [False, True])
def test_state_is_whole_after_an_exception(device, context, error, in_recomputation):
    def fail(x):
        if rematch.is_recomputing() == in_recomputation:
            raise error
        return x

    model = Block(nn.Sequential(Scale(), nn.BatchNorm1d(WIDTH)))
    model.down.register_forward_pre_hook(lambda module, args: fail(*args))
    job = stack_job(Scale, rescaled)
    expected = reference(job)
    with context():
        with pytest.raises(error):
            try:
                with torch.autocast(device, torch.bfloat16):
                    loss = through([model], True)
            finally:
                model.middle[0].scale = 5.0
            loss.backward()
        assert (model.middle[0].scale, model.middle[1].num_batches_tracked) == (5.0, 1)
        assert (
            torch.is_grad_enabled()
            and (batch() @ batch().T).dtype is torch.float32
            and not rematch.is_recomputing()
        )
        assert faults(job, expected) == []

"""Faults that start after the calls that are checked in full."""

import itertools
import random

import pytest
import torch
from torch import nn

import rematch
from core.parts import BOTH_MODES, WIDTH, Scale, batch, call, stack, through
from trials import faults, heard, reference, small_heap, train, trial

START = 3


@pytest.fixture(autouse=True)
def quick_scans():
    with small_heap():
        yield


class Late(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.effect, self.active = effect, False
        self.count, self.total, self.log, self.table, self.seen = 0, 0.0, [], {}, set()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("usage", torch.zeros(WIDTH))

    def forward(self, x):
        if self.active:
            EFFECTS[self.effect](self, x.detach())
        return x

    def summary(self):
        return [self.count, self.total, len(self.log), self.table.get("tokens", 0), getattr(self, "fresh", 0)]


def count(self, x):
    self.count += 1


def total(self, x):
    self.total += x.abs().mean().item()


def fresh(self, x):
    self.fresh = getattr(self, "fresh", 0) + 1


def table(self, x):
    self.table["tokens"] = self.table.get("tokens", 0) + len(x)


def usage(self, x):
    self.usage += x.abs().sum(0)


def usage_through_data(self, x):
    self.usage.data.add_(x.abs().sum(0))


def log(self, x):
    self.log.append(x.mean())


def statistics(self, x):
    self.norm(x)


def draw(self, x):
    random.random()


EFFECTS = {
    one.__name__: one
    for one in (count, total, fresh, table, usage, usage_through_data, log, statistics, draw)
}


@BOTH_MODES
@pytest.mark.parametrize("effect", EFFECTS)
def test_a_side_effect(effect, reentrant, notices, capsys):
    def job(on):
        model, steps = stack(lambda: Late(effect), 1), itertools.count()

        def loss_of(model):
            model[0].middle.active = next(steps) >= START
            return through(model, on, reentrant=reentrant)

        result = train(model, loss_of, steps=START + 2)
        return result | {"summary": torch.tensor(model[0].middle.summary())}

    expected = reference(job)
    assert faults(job, expected) != []
    assert faults(job, expected, rematch.enabled(check_rate=0)) == []
    assert "rematch: repaired" in heard(notices, capsys)


class Branches(nn.Module):
    """`scale` bears on one branch only."""

    def __init__(self, shape):
        super().__init__()
        self.shape, self.scale, self.layers = shape, 1.0, stack(depth=3)

    def forward(self, x):
        main, side, last = self.layers
        if self.shape == "side output":
            return main(x), side(x * self.scale)
        if self.shape == "early side output":
            return side(x * self.scale), last(main(x))
        if self.shape == "faint branch":
            return (last(main(x) + 1e-5 * side(x * self.scale)),)
        if self.shape == "closed gate":  # as LoRA's second matrix, or ReZero's gain, at the start
            return (last(main(x) + (self.gate - self.gate.detach()) * side(x * self.scale)),)
        if self.shape == "last op":
            return (main(x) * x.new_full((), self.scale),)
        soft = (side(x) * self.scale).softmax(-1)
        return (last(main(x) + (soft - soft.detach())),)

    @property
    def gate(self):
        return self.layers[0].up.bias


@pytest.mark.parametrize("schedule", ["attribute", "unseen"])
@pytest.mark.parametrize(
    "shape",
    ["side output", "early side output", "faint branch", "closed gate", "last op", "straight through"],
)
def test_a_fault_on_one_branch(shape, schedule, tmp_path):
    """What cannot be seen cannot be restored, but it must stop the job."""
    file = tmp_path / "scale"

    class FromFile(Branches):
        scale = property(lambda _: float(file.read_text()), lambda _, value: file.write_text(str(value)))

    def job(on):
        steps = itertools.count()

        def loss_of(model):
            outputs = call(on, model, batch())
            if next(steps) >= START:
                model.scale *= 0.5
            return sum(output.square().mean() for output in outputs)

        return train((FromFile if schedule == "unseen" else Branches)(shape), loss_of, steps=START + 2)

    expected = reference(job)
    assert faults(job, expected) != []
    found = faults(job, expected, rematch.enabled(check_rate=0))
    if schedule == "attribute":
        assert found == []
    else:
        assert found == [] or "RecomputationError" in found[0], found


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.spare = stack(Scale, 2), nn.ModuleList(Scale() for _ in range(70))
        self.norm, self.gain, self.late = nn.BatchNorm1d(WIDTH), 1.0, None

    def layer(self, x, index):
        x = self.blocks[index](x * self.gain * self.spare[1].scale)
        if self.late == "a module that was idle":
            x = self.spare[0](x).sin()
        return self.norm(x).sin() if self.late == "statistics" else x


@pytest.mark.parametrize(
    "late", ["the model", "a block", "a module that is only read", "a module that was idle", "statistics"]
)
def test_a_region_that_is_a_method_of_a_large_model(late):
    def job(on):
        steps = itertools.count()

        def loss_of(model):
            x, model.late = batch(), late if next(steps) >= START else None
            for index in range(2):
                x = call(on, model.layer, x, index)
            if model.late == "the model":
                model.gain *= 0.5
            holders = {
                "a block": model.blocks[1].middle,
                "a module that is only read": model.spare[1],
                "a module that was idle": model.spare[0],
            }
            if model.late in holders:
                holders[late].scale *= 0.5
            return x.square().mean()

        return train(Wide(), loss_of, steps=START + 2)

    expected = reference(job)
    assert faults(job, expected) != []
    assert faults(job, expected, rematch.enabled(check_rate=0)) == []


def test_a_penalty_that_starts_after_warm_up():
    def job(on):
        penalties, steps = [], itertools.count()

        def block(model, x, step):
            hidden = model.up(x)
            if step >= START:
                penalties.append(hidden.square().mean())
            return model.down(hidden.relu())

        def loss_of(model):
            loss = call(on, block, model[0], batch(), next(steps)).square().mean() + sum(penalties)
            penalties.clear()
            return loss

        return train(stack(depth=1), loss_of, steps=START + 2)

    trial(job).assert_repaired("loss", "repeated-side-effect", "penalties")

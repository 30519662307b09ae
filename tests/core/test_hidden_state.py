"""Faults whose state lies off the beaten path: on tensors, behind operators, on `ctx`."""

import collections
import itertools

import pytest
import torch
from torch import nn

import rematch
from core.correct import KeepsWeight, Middle, Part
from core.parts import BOTH_MODES, WIDTH, batch, call, needs_torch, stack, through
from core.programs import program
from trials import faults, heard, outcome, reference, small_heap, train, trial

NAMES = (f"op{number}" for number in itertools.count())


@pytest.fixture(autouse=True)
def quick_scans():
    with small_heap():
        yield


class EasyDict(dict):
    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        super().__setitem__(name, value)


class Plain(dict):
    pass


class Ordered(collections.OrderedDict):
    pass


class ItemsAsAttributes(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


class OwnNamespace(dict):
    def __init__(self):
        self.__dict__ = self


class Listed(list):
    pass


HOLDERS = {
    **{kind.__name__: kind for kind in (EasyDict, Plain, Ordered, ItemsAsAttributes, OwnNamespace, Listed)},
    "tensor": lambda: batch().detach(),
    "parameter": lambda: nn.Parameter(batch().detach()),
}


def annealing(read, lower, start, **options):
    model, steps = stack(lambda: lambda x: x * read(), 1), itertools.count()

    def backward(loss):
        if next(steps) >= start:
            lower()
        loss.backward()

    return train(model, lambda model: through(model, **options), backward=backward, steps=start + 2)


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("holder", HOLDERS)
def test_an_attribute_of_a_tensor_or_a_container(holder, start, notices, capsys):
    def job(on):
        config = HOLDERS[holder]()
        config.temperature = 1.0

        def lower():
            config.temperature *= 0.5

        return annealing(lambda: config.temperature, lower, start, on=on)

    trial(job).assert_repaired("gradient", "outer-variable", "temperature")
    assert "temperature" in heard(notices, capsys)


class CountsOnWeight(nn.Linear):
    def forward(self, x):
        self.weight.uses = getattr(self.weight, "uses", 0) + 1
        return super().forward(x)


@BOTH_MODES
def test_a_count_kept_on_a_weight(reentrant):
    def job(on):
        model = stack(lambda: CountsOnWeight(WIDTH, WIDTH))
        result = train(model, lambda model: through(model, on, reentrant=reentrant), steps=4)
        return result | {"uses": torch.tensor([block.middle.weight.uses for block in model])}

    trial(job).assert_repaired("uses", "repeated-side-effect", "uses")


def operator(body, registered_by):
    """`body` as an operator whose gradient is that of the identity."""
    name = next(NAMES)
    if registered_by == "custom_op":
        made = torch.library.custom_op(
            f"hidden::{name}", body, mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        made.register_autograd(lambda ctx, gradient: gradient)
    else:
        torch.library.define(f"hidden::{name}", "(Tensor x) -> Tensor")
        torch.library.impl(f"hidden::{name}", "CompositeImplicitAutograd", body)
    return lambda x: getattr(torch.ops.hidden, name)(x)


runtime = {"booked": 0, "shift": 0.0}
REGISTRARS = pytest.mark.parametrize("registered_by", ["custom_op", "impl"])


@needs_torch("2.4")
@REGISTRARS
@pytest.mark.parametrize("kept_in", ["global", "closure"])
def test_a_side_effect_behind_an_operator(registered_by, kept_in):
    def job(on):
        booked = runtime["booked"] = 0

        def in_global(x):
            runtime["booked"] += len(x)
            return x.clone()

        def in_closure(x):
            nonlocal booked
            booked += len(x)
            return x.clone()

        book = operator(in_global if kept_in == "global" else in_closure, registered_by)
        result = train(stack(lambda: book), lambda model: through(model, on), steps=4)
        return result | {"booked": torch.tensor(booked + runtime["booked"])}

    trial(job).assert_repaired("booked", "repeated-side-effect", "booked")


@needs_torch("2.4")
@REGISTRARS
@pytest.mark.parametrize("start", [0, 3])
def test_a_value_read_behind_an_operator(registered_by, start):
    def job(on):
        schedule, steps = {"shift": 0.0}, itertools.count()
        shifted = operator(lambda x: x + schedule["shift"], registered_by)

        def backward(loss):
            schedule["shift"] += 0.5 * (next(steps) >= start)
            loss.backward()

        return train(
            stack(lambda: shifted), lambda model: through(model, on), backward=backward, steps=start + 2
        )

    trial(job).assert_repaired("gradient", "outer-variable", "shift")


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("rows", [1, 4200], ids=["small", "large"])
def test_a_ring_slot_that_a_function_keeps_on_ctx(rows, start):
    """Backward reads the forward's slot, and the recomputation has filled the other."""

    def job(on):
        host = [batch(rows * WIDTH).detach() for _ in range(4)]
        ring, step = [torch.zeros_like(host[0]) for _ in range(2)], [-1]

        def block(layer, x, index):
            weight = host[index]
            if on and step[0] >= start:
                ring.reverse()
                weight = ring[0].copy_(weight)
            return KeepsWeight.apply(layer(x), weight[:WIDTH]).tanh()

        def loss_of(model):
            x, step[0] = batch(), step[0] + 1
            for index, layer in enumerate(model):
                x = call(on, block, layer, x, index)
            return x.square().mean()

        return train(stack(depth=4), loss_of, steps=start + 2)

    found = trial(job)
    assert any("gradient" in fault for fault in found.stock)
    assert found.repaired == [] or "RecomputationError" in found.repaired[0], found.repaired
    assert found.report.errors, "explain sees nothing"
    assert all(one.repaired_by_run for one in found.report.errors) == (found.repaired == []), str(
        found.report
    )


class Cooling(nn.Module):
    """Its first call rescales a weight, which must stay. Its temperature must go back."""

    def __init__(self):
        super().__init__()
        self.gain, self.ready, self.temperature = nn.Parameter(torch.ones(WIDTH)), False, 1.0

    def forward(self, x):
        if not self.ready:
            self.gain.data.div_(x.detach().std())
            self.ready = True
        return x * self.gain / self.temperature


@BOTH_MODES
def test_a_schedule_goes_back_and_an_initialisation_stays(reentrant):
    def job(on):
        def loss_of(model):
            loss = through(model, on, reentrant=reentrant)
            for block in model:
                block.middle.temperature *= 0.8
            return loss

        return train(stack(Cooling), loss_of, steps=4)

    trial(job).assert_repaired("gradient", "module-state", "temperature")


@BOTH_MODES
@pytest.mark.parametrize(
    "name",
    ["labelled slots, small, copy_", "labelled ring, large, copy_", "replay by queues", "replay by stash"],
)
def test_a_schedule_goes_back_and_managed_state_stays(name, reentrant, monkeypatch):
    def forward(self, x):
        return self.part.forward(self, x) / self.temperature

    def middle(self, index):
        made = vars(self).setdefault("made", {})[index] = Middle(self, index)
        made.temperature = 1.0
        return made

    def cool(self, index, x):
        self.made[index].temperature *= 0.8

    monkeypatch.setattr(Part, "middle", middle)
    monkeypatch.setattr(Middle, "forward", forward)
    monkeypatch.setattr(Part, "after_block", cool)
    job = program([(name, reentrant)], steps=4)
    expected = outcome(job, on=False)
    assert faults(job, expected) != []
    assert faults(job, expected, rematch.enabled()) == []


def test_a_stale_overwrite_with_two_forwards():
    class Recording(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("latest", torch.zeros(WIDTH))

        def forward(self, x):
            self.latest.copy_(x.detach().mean(0))
            return x

    def job(on):
        return train(stack(Recording), lambda model: through(model, on) + through(model, on), steps=4)

    expected = reference(job)
    assert any("latest" in fault for fault in faults(job, expected))
    assert faults(job, expected, rematch.enabled()) == []


@pytest.mark.parametrize(("default_on", "start"), [("instance", 0), ("instance", 3), ("class", 0)])
def test_early_stop_leaves_a_flag_set(default_on, start):
    class Guarded(nn.Module):
        busy, step = False, 0

        def forward(self, x):
            if self.step >= start:
                self.busy = True
            x = x.sin().cos()
            self.busy = False
            return x

    def job(on):
        model, seen = nn.Sequential(stack(depth=1)[0], Guarded()), []
        if default_on == "instance":
            model[1].busy = False

        def backward(loss):
            loss.backward()
            seen.append(model[1].busy)
            model[1].step += 1

        result = train(model, lambda model: through([model], on), backward=backward, steps=start + 2)
        return result | {"busy": torch.tensor(seen)}

    found = trial(job)
    assert (found.stock, found.repaired) == (["busy"], [])
    assert [(one.confirmed, one.repaired_by_run) for one in found.report.errors] == [(True, True)]
    assert "busy" in found.report.errors[0].subject

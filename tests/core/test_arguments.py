"""Arguments that change between the passes."""

import dataclasses
import functools

import numpy
import pytest
import torch
from torch import nn

import rematch
from core.parts import WIDTH, batch, call, source_of, stack, through
from trials import train, trial


@dataclasses.dataclass
class Options:
    gain: float = 1.0


@dataclasses.dataclass(slots=True)
class SlottedOptions:
    gain: float = 1.0


# How to make the argument, read it and change it.
ARGUMENTS = {
    "dict": (lambda: {"gain": 1.0}, lambda a: a["gain"], lambda a: a.update(gain=3.0)),
    "new key": (dict, lambda a: a.get("gain", 1.0), lambda a: a.update(gain=3.0)),
    "nested list": (
        lambda: ({"gains": [1.0]},),
        lambda a: a[0]["gains"][-1],
        lambda a: a[0]["gains"].append(3.0),
    ),
    "set": (lambda: {1}, len, lambda a: a.add(2)),
    "object": (Options, lambda a: a.gain, lambda a: setattr(a, "gain", 3.0)),
    "slots": (SlottedOptions, lambda a: a.gain, lambda a: setattr(a, "gain", 3.0)),
    "tensor": (lambda: torch.ones(WIDTH), lambda a: a + 0, lambda a: a.add_(2)),
    "array": (lambda: numpy.ones(1), lambda a: float(a[0]), lambda a: a.fill(3)),
}


@pytest.mark.parametrize("hidden", [False, True], ids=["keyword", "in a partial"])
@pytest.mark.parametrize("kind", ARGUMENTS)
def test_an_argument_changed_before_backward(kind, hidden):
    make, read, change = ARGUMENTS[kind]

    def job(on):
        def loss_of(model):
            options = make()
            if hidden:
                loss = through([functools.partial(block, options=options) for block in model], on)
            else:
                loss = through(model, on, options=options)
            change(options)
            return loss

        return train(stack(lambda: lambda x, options: x * read(options)), loss_of)

    trial(job).assert_repaired("gradient", "mutated-argument", "options")


def test_a_cache_that_the_forward_extends_grows_once():
    def attend(x, cache):
        cache.append(x)
        return x * sum(cache)

    def job(on):
        cache = []

        def loss_of(model):
            cache.clear()
            return through(model, on, cache=cache)

        return train(stack(lambda: attend), loss_of) | {"cached": torch.tensor(len(cache))}

    finding = trial(job).assert_repaired("cached", "mutated-argument", "cache")
    assert source_of(finding, "by the forward itself") == "cache.append(x)"
    assert "a copy of `cache`" in finding.fix  # This is no model that has a `use_cache`.


def test_an_input_that_the_first_op_overwrites():
    def job(on):
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH))
        return train(model, lambda model: call(on, model[1:], model[0](batch())).square().mean())

    trial(job).assert_repaired("modified by an inplace operation", "mutated-argument", "relu_")


@pytest.mark.parametrize("steps_before", [0, 3], ids=["checked call", "unchecked call"])
def test_a_tensor_too_large_to_copy_stops_the_run(steps_before):
    model, mask = stack(lambda: lambda x, mask: x * mask[:WIDTH].clone()), torch.ones(1 << 19)
    with rematch.enabled(check_rate=0):
        for _ in range(steps_before):
            through(model, True, mask=mask).backward()
        loss = through(model, True, mask=mask)
        mask.mul_(2)
        with pytest.raises(rematch.RecomputationError) as stop:
            loss.backward()
    assert (stop.value.finding.cause, stop.value.finding.subject) == ("mutated-argument", "mask")

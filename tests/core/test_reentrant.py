"""Reentrant calls get the right gradients, and those that were right stay right."""

import collections
import copy
import functools
import itertools

import numpy
import pytest
import torch
from torch import nn

import rematch
from core.parts import WIDTH, Block, batch, call, stack, stack_job, through
from trials import faults, reference, train, trial

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs")


def test_an_ordinary_call_is_no_error():
    trial(stack_job(nn.GELU, reentrant=True)).assert_healthy()


def test_no_input_requires_grad():
    def job(on):
        def loss_of(model):
            return model[1](call(on, model[0], torch.randn(4, WIDTH), reentrant=True)).square().mean()

        return train(stack(), loss_of)

    finding = trial(job).assert_repaired("is missing", "reentrant", "no input")
    assert finding.gradients == "missing"


@pytest.mark.parametrize("weight", [None, 0.5], ids=["only logged", "in the loss"])
def test_a_tensor_inside_a_returned_dict(weight):
    def job(on):
        def with_penalty(block, x):
            return block(x), {"penalty": block.up(x).abs().mean()}

        def loss_of(model):
            output, extra = call(on, with_penalty, model, batch(), reentrant=True)
            return output.square().mean() + (weight * extra["penalty"] if weight else 0)

        return train(Block(), loss_of)

    if weight:
        trial(job).assert_repaired("gradient", "reentrant", "penalty")
    else:
        trial(job).assert_healthy()


def test_autograd_grad():
    def job(on):
        def loss_of(model):
            x = batch()
            (slope,) = torch.autograd.grad(through(model, on, x=x, reentrant=True), x, create_graph=True)
            return slope.square().sum()

        return train(stack(), loss_of)

    trial(job).assert_repaired("raises", "reentrant", "use_reentrant")


class ReadsTwice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[1], gradient * ctx.saved_tensors[0]


def reading_twice(reentrant):
    def job(on):
        model = stack(lambda: lambda x: ReadsTwice.apply(x, x.cos()))
        for _ in range(3):  # The calls after these are not checked.
            through(model, on, reentrant=reentrant).backward()
        return train(model, lambda model: through(model, on, reentrant=reentrant))

    return job


def test_a_double_unpack_goes_on_working():
    trial(reading_twice(True), check_rate=0).assert_healthy()


def test_a_double_unpack_is_a_fault_only_without_reentrance():
    trial(reading_twice(False), check_rate=0).assert_repaired("raises", "double-unpack", "saved_tensors")


@pytest.mark.parametrize(
    "last", [torch.neg, torch.sin, torch.tanh], ids=["unsaved", "input saved", "output saved"]
)
def test_an_output_changed_in_place_goes_on_working(last):
    def job(on):
        def loss_of(model):
            output = call(on, lambda x: last(model(x)), batch(), reentrant=True)
            # Without checkpointing autograd forbids overwriting an output that the op saved.
            return (output.mul_(2) if on else output * 2).square().mean()

        return train(Block(), loss_of)

    trial(job).assert_healthy()


def test_a_path_that_is_kept_for_inference():
    job = stack_job(lambda: lambda x: x if torch.is_grad_enabled() else x.round(), reentrant=True)
    trial(job).assert_repaired("gradient", "reentrant", "is_grad_enabled")


def test_a_backward_that_would_never_end():
    def loss_of(on, model):
        bias = model.up.bias * 2
        return call(on, lambda x: (model(x) * bias, bias), batch(), reentrant=True)[0].sum(), bias

    def job(on):
        return train(Block(), lambda model: loss_of(on, model)[0])

    _, bias = loss_of(True, Block())
    assert "Checkpoint" in bias.grad_fn.name(), "stock PyTorch would recompute from its own output, for ever"
    assert faults(job, reference(job), rematch.enabled()) == []
    with pytest.raises(AssertionError, match=r"\[reentrant\].*without end"):
        rematch.assert_consistent(lambda: job(True))


def test_a_backward_to_the_weights_alone():
    def job(on):
        model = stack()
        return train(
            model,
            lambda model: call(on, model[0], batch(), reentrant=True).sum() + through(model[1:], False),
            backward=lambda loss: loss.backward(inputs=list(model.parameters())),
        )

    trial(job).assert_repaired("is missing", "reentrant", "use_reentrant")


def test_an_input_overwritten_before_backward():
    def job(on):
        def loss_of(model):
            positions = torch.arange(WIDTH)
            loss = through(model, on, positions, reentrant=True)
            positions += 1
            return loss

        return train(stack(lambda: lambda x, positions: x * positions.cos()), loss_of)

    trial(job).assert_repaired(
        "modified by an inplace operation", "mutated-argument", "args[1]", explain_cures=False
    )


def test_code_that_tells_the_passes_apart_by_grad_mode_goes_on_working():
    class Counting(nn.Module):
        def __init__(self, checkpointed):
            super().__init__()
            self.checkpointed = checkpointed
            self.register_buffer("calls", torch.zeros(()))
            self.register_buffer("calls_with_gradients", torch.zeros(()))

        def forward(self, x):
            if not (self.checkpointed and torch.is_grad_enabled()):
                self.calls += 1
            if torch.is_grad_enabled():
                self.calls_with_gradients += 1
            return x

    def job(on):
        model = stack(lambda: Counting(on))
        for _ in range(3):
            through(model, on, reentrant=True).backward()
        return train(model, lambda model: through(model, on, reentrant=True))

    trial(job, check_rate=0).assert_healthy()


@pytest.mark.parametrize("kind", [collections.UserDict, collections.ChainMap])
def test_keys_and_values_that_leave_through_a_standard_container(kind):
    """Gemma 4 shares them between its layers in a `UserDict`."""

    def job(on):
        def loss_of(model):
            def sharing(shared, x):
                shared["keys"] = (model.up(x),)
                return model(x)

            shared = kind()
            output = call(on, functools.partial(sharing, shared), batch(), reentrant=True)
            return (output * shared["keys"][0]).mean()

        return train(Block(), loss_of)

    trial(job).assert_repaired("gradient", "reentrant", "['keys']")


class Hooked(nn.Module):
    """Its gradient hook keeps a call from being converted."""

    def forward(self, x):
        if x.grad_fn is not None:
            x.register_hook(lambda gradient: gradient.clamp(-9, 9))
        self.penalty = x.abs().mean()
        return x


@pytest.mark.parametrize("lost", ["no input with grad", "side output"])
def test_a_gradient_that_is_lost_late_stops_the_job(lost):
    def job(on):
        steps = itertools.count()

        def loss_of(model):
            is_late = next(steps) >= 5
            x = batch().requires_grad_(not (is_late and lost == "no input with grad"))
            loss = model[1](call(on, model[0], x, reentrant=True)).square().mean()
            return loss + model[0].middle.penalty if is_late and lost == "side output" else loss

        return train(stack(Hooked), loss_of, steps=6)

    expected = reference(job)
    assert {fault.partition("step ")[2][:1] for fault in faults(job, expected)} == {"5"}
    assert "error[reentrant]" in faults(job, expected, rematch.enabled(check_rate=0))[0]


class Mapped(nn.Module):
    def forward(self, x):
        self.attention = x.softmax(-1)
        return x * self.attention


@pytest.mark.parametrize(
    "middle", [Mapped, lambda: nn.Sequential(Mapped(), Hooked())], ids=["converted", "as written"]
)
def test_a_script_may_rely_on_side_tensors_having_no_grad(middle):
    def job(_):
        maps = []

        def loss_of(model):
            loss = through(model, True, reentrant=True)
            mapped = next(one for one in copy.deepcopy(model).modules() if isinstance(one, Mapped))
            live = next(one for one in model.modules() if isinstance(one, Mapped))
            maps.extend(
                [
                    numpy.asarray(live.attention.cpu()),
                    live.attention[0].cpu().numpy(),
                    mapped.attention.cpu().numpy(),
                ]
            )
            return loss

        return train(stack(middle), loss_of) | {"maps": torch.tensor([each.sum() for each in maps])}

    trial(job).assert_healthy()

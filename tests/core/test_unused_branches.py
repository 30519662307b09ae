"""Only what backward uses can be a fault."""

import numpy
import pytest
import torch
from torch import nn

import rematch
from core.home_made import Plain
from core.parts import Block, batch, call, stack_job
from trials import faults, heard, reference, train, trial


def some_rows(x):
    """Other rows in each pass, from a generator that nothing can rewind."""
    return (
        x[numpy.random.default_rng().permutation(len(x))[:3].tolist()] * numpy.random.default_rng().random()
    )


class Logged(nn.Module):
    def __init__(self, keeps):
        super().__init__()
        self.keeps, self.spread = keeps, None

    def forward(self, x):
        spread = some_rows(x).std()
        self.spread = spread if self.keeps else spread.item()
        return x


@pytest.mark.parametrize("keeps", [False, True], ids=["freed at once", "kept with its graph"])
def test_a_logged_statistic_may_differ(keeps, notices, capsys):
    found = trial(stack_job(lambda: Logged(keeps)))
    assert (found.stock, found.repaired, found.report.errors) == ([], [], [])
    assert heard(notices, capsys) == ""


@pytest.mark.parametrize("start", [0, 3])
def test_the_same_statistic_is_a_fault_once_the_loss_uses_it(start):
    model, steps = Block(Logged(keeps=True)), iter(range(9))

    def loss_of(model):
        penalty = lambda: model.middle.spread if next(steps) >= start else 0  # noqa: E731
        return call(True, model, batch()).square().mean() + penalty()

    with pytest.raises(rematch.RecomputationError), rematch.enabled(check_rate=0):
        train(model, loss_of, steps=start + 1)


def test_an_output_without_grad_may_differ():
    class WithSpread(Plain):
        @staticmethod
        def backward(ctx, gradient, _):
            x = ctx.saved_tensors[0].detach().requires_grad_()
            with torch.enable_grad():
                output, _ = ctx.block(x)
            torch.autograd.backward(output, gradient)
            return None, x.grad

    def job(on):
        def loss_of(model):
            both = lambda x: (model(x), some_rows(x.detach()).std())  # noqa: E731
            return (WithSpread.apply(both, batch()) if on else both(batch()))[0].square().mean()

        return train(Block(), loss_of)

    assert faults(job, reference(job), rematch.enabled()) == []

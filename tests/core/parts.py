"""Small models for the library's own tests."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trials import train

WIDTH = 8
BOTH_MODES = pytest.mark.parametrize("reentrant", [False, True], ids=["plain", "reentrant"])


def needs_torch(version):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs torch {version}")


# Before that, an error in a non-reentrant forward leaves the checkpoint's hooks in place until a collection.
ENDS_FAILED_FORWARDS = needs_torch("2.13")


class Block(nn.Module):
    """A residual block with `middle`, the part under test, between its layers."""

    def __init__(self, middle=None):
        super().__init__()
        self.up, self.middle, self.down = (
            nn.Linear(WIDTH, WIDTH),
            middle or nn.Identity(),
            nn.Linear(WIDTH, WIDTH),
        )

    def forward(self, x, *args, **kwargs):
        return x + self.down(torch.tanh(self.middle(self.up(x), *args, **kwargs)))


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 1.0

    def forward(self, x):
        return x * self.scale


def stack(make_middle=nn.Identity, depth=2):
    return nn.ModuleList(Block(make_middle()) for _ in range(depth))


def batch(rows=6):
    return torch.randn(rows, WIDTH, dtype=torch.float32, requires_grad=True)


def call(on, function, *args, reentrant=False, **kwargs):
    """`function(*args)`, checkpointed if `on`. Keywords that are torch's own go to `checkpoint` alone."""
    if on:
        return checkpoint(function, *args, use_reentrant=reentrant, **kwargs)
    own = ("preserve_rng_state", "context_fn")
    return function(*args, **{name: value for name, value in kwargs.items() if name not in own})


def through(blocks, on, *args, x=None, **kwargs):
    x = batch() if x is None else x
    for block in blocks:
        x = call(on, block, x, *args, **kwargs)
    return x.square().mean()


def stack_job(
    make_middle=nn.Identity,
    around=lambda model: contextlib.nullcontext(),
    backward=torch.Tensor.backward,
    **kwargs,
):
    """A job whose forward, and not its backward, runs inside `around(model)`."""

    def job(on):
        def loss_of(model):
            with around(model):
                return through(model, on, **kwargs)

        return train(stack(make_middle), loss_of, backward=backward)

    return job


def backward_in_another_thread(loss, **options):
    """As on a GPU, where backward sees none of the forward's thread-local state."""
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(threading.get_ident).result() != threading.get_ident()
        pool.submit(loss.backward, **options).result()


def source_of(finding, label):
    """The text of the line that the finding labels so."""
    (place,) = [place for place in finding.locations if label in place.label]
    with open(place.file) as file:
        return file.read().splitlines()[place.line - 1].strip()

"""Checkpointing as scripts and libraries write it for themselves. Each takes a function and its inputs."""

import contextlib
import threading

import torch
from torch import nn

from rematch._torch.functions import CATCHES_ALIASES
from simulated.placement import device


def leaves(tensors):
    return [one.detach().requires_grad_(one.is_floating_point()) for one in tensors]


class Recompute(torch.autograd.Function):
    """As diffusion repositories have it: no random state, no autocast, and the weights as inputs."""

    @staticmethod
    def forward(ctx, function, x, *weights):
        ctx.function, ctx.x, ctx.weights = function, x, weights
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = leaves([ctx.x])
        with torch.enable_grad():
            output = ctx.function(x)
        return None, *torch.autograd.grad(output, [x, *ctx.weights], gradient)


class Plain(torch.autograd.Function):
    """Its forward has no grad, and it is never converted."""

    @staticmethod
    def forward(ctx, block, x):
        ctx.block = block
        ctx.save_for_backward(x)
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            output = ctx.block(x)
        torch.autograd.backward(output, gradient)
        return None, x.grad


class Offload(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.device = function, x.device
        ctx.save_for_backward(x.to("cpu", copy=True))
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = leaves([ctx.saved_tensors[0].to(ctx.device)])
        with torch.enable_grad():
            ctx.function(x).backward(gradient)
        return None, x.grad


def offload(function, x):
    return Offload.apply(function, x)


def generators():
    return [
        torch,
        *([] if str(device()).startswith("cpu") else [getattr(torch, torch.device(device()).type)]),
    ]


@contextlib.contextmanager
def rewound(states):
    present = [one.get_rng_state() for one in generators()]
    for one, state in zip(generators(), states, strict=True):
        one.set_rng_state(state)
    yield
    for one, state in zip(generators(), present, strict=True):
        one.set_rng_state(state)


phase = threading.local()


class Careful(torch.autograd.Function):
    """It rewinds the generators, and says which pass is running, as TransformerEngine's does."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.states, phase.name = (
            function,
            [one.get_rng_state() for one in generators()],
            "first",
        )
        ctx.save_for_backward(x)
        output, phase.name = function(x), None
        return output

    @staticmethod
    def backward(ctx, gradient):
        (x,), phase.name = leaves(ctx.saved_tensors), "second"
        with torch.enable_grad(), rewound(ctx.states):
            output, phase.name = ctx.function(x), None
        output.backward(gradient)
        return None, x.grad


class Tiled(torch.autograd.Function):
    """Two tiles of rows. With `again`, backward cuts that many."""

    @staticmethod
    def forward(ctx, function, x, again=2):
        ctx.function, ctx.again = function, again
        ctx.save_for_backward(x)
        return torch.cat([function(tile) for tile in x.chunk(2)])

    @staticmethod
    def backward(ctx, gradient):
        tiles = leaves(ctx.saved_tensors[0].chunk(ctx.again))
        for tile, part in zip(tiles, gradient.chunk(ctx.again), strict=True):
            with torch.enable_grad():
                ctx.function(tile).backward(part)
        return None, torch.cat([tile.grad for tile in tiles]), None


class Coupling(nn.Module):
    def __init__(self, f, g):
        super().__init__()
        self.f, self.g = f, g

    def forward(self, a, b):
        a = a + self.f(b)
        return a, b + self.g(a)

    def backward_pass(self, a, b, da, db):
        (a,) = leaves([a])
        with torch.enable_grad():
            (added := self.g(a)).backward(db)
        (b,), da = leaves([b - added]), da + a.grad
        with torch.enable_grad():
            (added := self.f(b)).backward(da)
        return a.detach() - added, b.detach(), da, db + b.grad


class Reversible(torch.autograd.Function):
    """It keeps no input: backward computes each block's from its outputs."""

    @staticmethod
    def forward(ctx, blocks, a, b):
        for block in blocks:
            a, b = block(a, b)
        ctx.blocks = blocks
        ctx.save_for_backward(a, b)
        return a, b

    @staticmethod
    def backward(ctx, da, db):
        a, b = ctx.saved_tensors
        for block in reversed(ctx.blocks):
            a, b, da, db = block.backward_pass(a, b, da, db)
        return None, da, db


ENGINES = {
    "recompute": lambda block, x: Recompute.apply(block, x, *block.parameters()),
    "offload": Offload.apply if CATCHES_ALIASES else offload,  # bound before rematch starts
    "offload a method": lambda block, x: Offload.apply(block.forward, x),
    "offload a closure": lambda block, x: Offload.apply(lambda x: block(x), x),
}


class Invertible(nn.Module):
    """It couples its halves once or twice. Its inverse runs those steps in the opposite order."""

    def __init__(self, *steps):
        super().__init__()
        self.steps = nn.ModuleList(steps)

    def forward(self, x):
        a, b = x.chunk(2, -1)
        for step in self.steps:
            a, b = b, a + step(b)
        return torch.cat([a, b], -1)

    def inverse(self, y):
        a, b = y.chunk(2, -1)
        for step in reversed(self.steps):
            a, b = b - step(a), a
        return torch.cat([a, b], -1)


class Inverting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, inverse, x):
        ctx.function, ctx.inverse, output = function, inverse, function(x)
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx, gradient):
        (x,) = leaves([ctx.inverse(*ctx.saved_tensors)])
        with torch.set_grad_enabled(True):
            ctx.function(x).backward(gradient)
        return None, None, x.grad

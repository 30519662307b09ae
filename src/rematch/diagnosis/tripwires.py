"""Finding the tensors that leave a region, and learning whether backward sends them a gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rematch._torch import side_tensors
from rematch._torch import tensors as internals
from rematch._torch.threadstate import Unobserved
from rematch.recompute.call import top_level
from rematch.recompute.region import Region
from rematch.recompute.rounding import is_float
from rematch.state.change import Aspect, Label, Path, Root
from rematch.state.containers import tensors_in

_OUTPUT = Path(Root.OUTER, "output")


def leaving(region: Region, args: Sequence[Any], output: Any) -> dict[Label, tuple[Tensor, Path]]:
    """The tensors that leave the region other than as top-level outputs: nested ones, and side effects."""
    seen = {id(value) for value in (*args, *top_level(output))}
    found = list(tensors_in(output, _OUTPUT, seen))
    for change in region.state.changes():
        if change.path.aspect is not Aspect.PARAMETER and not (
            change.in_tensor and change.now.grad_fn is None
        ):
            # Add the place's earlier tensors to `seen`: the forward did not make them.
            if not change.in_tensor:
                list(tensors_in(change.then, change.path, seen))
            found += tensors_in(change.now, change.path, seen)
    floats = (pair for pair in found if is_float(pair[0].dtype) and not isinstance(pair[0], nn.Parameter))
    return {path.key: (tensor, path) for tensor, path in floats}


def lacks_input_with_grad(args: Sequence[Any]) -> bool:
    return not any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)


class _Tripwire(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor, alarm: Callable[[], None]) -> Tensor:
        ctx.alarm = alarm
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        if gradient is not None:
            ctx.alarm()
        return gradient, None, None


def wire(tensor: Tensor, alarm: Callable[[], None]) -> None:
    """Call `alarm` if a gradient comes back from any later use of `tensor`. Its values stay as they are."""
    side_tensors.note_given_grad()
    if internals.base(tensor) is not None:  # Autograd refuses `mark_dirty` on many views, so use a hook.
        if not tensor.requires_grad:
            tensor.requires_grad_().register_hook(lambda _: alarm())
        return
    version = internals.version(tensor)
    with Unobserved():
        anchor = torch.zeros((), requires_grad=True)
    _Tripwire.apply(tensor, anchor, alarm)
    internals.set_version(tensor, version)

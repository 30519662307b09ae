"""Finding the tensors that leave a region, and learning whether backward sends them a gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rematch._torch import side_tensors
from rematch._torch import tensors as internals
from rematch._torch.threadstate import Unobserved
from rematch.recompute.call import top_level
from rematch.recompute.region import Region
from rematch.state.change import ATOMS, Aspect, Label, Path, Root
from rematch.state.search import bounds
from rematch.state.search.walk import attributes_of, slots_of

_OUTPUT = Path(Root.OUTER, "output")


def _tensors_in(value: Any, path: Path, seen: set[int], depth: int = 6) -> Iterator[tuple[Tensor, Path]]:
    kind = type(value)
    if kind in ATOMS or id(value) in seen or not depth or issubclass(kind, nn.Module | nn.Parameter):
        return
    seen.add(id(value))
    if issubclass(kind, Tensor):
        if value.is_floating_point() or value.is_complex():
            yield value, path
        return
    parts: list[tuple[Any, Path]] = []
    if issubclass(kind, dict):
        parts = [(item, path.item(key)) for key, item in dict.items(value)]
    elif issubclass(kind, list | tuple):
        parts = [(item, path.item(index)) for index, item in enumerate(value)]
    elif not bounds.is_opaque(kind):
        parts = [(item, path.attribute(name)) for name, item in attributes_of(value).items()]
        parts += [(getattr(value, name, None), path.attribute(name)) for name, _ in slots_of(value)]
    for item, where in parts:
        yield from _tensors_in(item, where, seen, depth - 1)


def leaving(region: Region, args: Sequence[Any], output: Any) -> dict[Label, tuple[Tensor, Path]]:
    """The tensors that leave the region other than as top-level outputs: nested ones, and side effects."""
    seen = {id(value) for value in (*args, *top_level(output))}
    found = list(_tensors_in(output, _OUTPUT, seen))
    for change in region.state.changes():
        if change.path.aspect is not Aspect.PARAMETER and not (
            change.in_tensor and change.now.grad_fn is None
        ):
            if not change.in_tensor:  # What was there before the forward did not come from it.
                list(_tensors_in(change.then, change.path, seen))
            found += _tensors_in(change.now, change.path, seen)
    return {path.key: (tensor, path) for tensor, path in found}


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
    """Sound `alarm` if a gradient comes back from any later use of `tensor`. Its values stay as they are."""
    side_tensors.note_given_grad()
    if internals.base(tensor) is not None:  # Autograd lets few views be marked as written in place.
        if not tensor.requires_grad:
            tensor.requires_grad_().register_hook(lambda _: alarm())
        return
    version = internals.version(tensor)
    with Unobserved():
        anchor = torch.zeros((), requires_grad=True)
    _Tripwire.apply(tensor, anchor, alarm)
    internals.set_version(tensor, version)

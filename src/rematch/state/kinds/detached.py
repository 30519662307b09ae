"""Python attributes of input tensors, which `detach` leaves behind."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from rematch._torch.tensors import is_dense
from rematch.state.change import MISSING, Aspect, Change, Path, Root

Attributes = dict[tuple[int, str], Any]  # by the input's position and the attribute's name


def attributes(args: Sequence[Any]) -> Attributes:
    tensors = (
        (at, tensor)
        for at, tensor in enumerate(args)
        if isinstance(tensor, Tensor) and vars(tensor) and is_dense(tensor)
    )
    return {(at, name): value for at, tensor in tensors for name, value in vars(tensor).items()}


def lost(known: Attributes, args: Sequence[Any]) -> list[Change]:
    return [
        Change(
            Path(Root.AMBIENT, name, Aspect.DETACHED), value, MISSING, partial(_lend, args[at], name, value)
        )
        for (at, name), value in known.items()
        if isinstance(args[at], Tensor) and name not in vars(args[at])
    ]


def _lend(tensor: Tensor, name: str, value: Any, stack: ExitStack) -> None:
    vars(tensor)[name] = value
    stack.callback(vars(tensor).pop, name, None)

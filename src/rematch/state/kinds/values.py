"""State that is read as a value and written back whole: the kinds that users register, and NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from rematch.state.change import Change, Path, Snapshot, same


class Value(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]
    path: Path


REGISTERED: list[Value] = []


def array(source: Any, path: Path) -> Value:
    return Value(source.copy, partial(source.__setitem__, ...), path)


class Values(Snapshot):
    def __init__(self, values: list[Value]) -> None:
        self.seen = [(value, value.read()) for value in values]

    def changes(self) -> list[Change]:
        return [
            Change(value.path, then, now, partial(_write, value, then))
            for value, then in self.seen
            if not equal(then, now := value.read())
        ]

    def again(self) -> Values:
        return Values([value for value, _ in self.seen])


def equal(a: Any, b: Any) -> bool:
    """Equality by content, through containers, tensors and arrays."""
    if same(a, b):
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(equal(value, b[key]) for key, value in a.items())
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(equal, a, b))
    if isinstance(a, torch.Tensor):
        return a.device == b.device and a.dtype == b.dtype and torch.equal(a, b)
    if hasattr(a, "tobytes"):
        return bool(a.tobytes() == b.tobytes())
    return (a == b) is True


def _write(value: Value, then: Any, _: object) -> None:
    value.write(then)

"""A value reduced to something that can be compared later without keeping the value alive."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from rematch._torch.tensors import local
from rematch._torch.threadstate import Unobserved
from rematch.recompute import fingerprint
from rematch.state.change import ATOMS, same
from rematch.state.kinds.references import Detached
from rematch.state.kinds.streams import Position
from rematch.state.search import bounds
from rematch.state.search.walk import attributes_of

_DEEPEST = 4
_LAST_ITEMS = 32


@dataclass(slots=True, eq=False)
class Digest:
    kind: str
    plain: Any = None
    size: int | None = None
    print: Tensor | None = None
    parts: tuple[Digest, ...] = ()
    few: Tensor | None = None  # the values themselves, where they are few enough to show

    def matches(self, other: Digest) -> bool:
        if (self.kind, self.size, len(self.parts)) != (other.kind, other.size, len(other.parts)):
            return False
        if not (self.plain == other.plain if self.kind == "Position" else same(self.plain, other.plain)):
            return False
        if self.kind == "Tensor":
            gap = fingerprint.distance(*fingerprint.fetch([self.print, other.print]))
            return gap <= (1e-6 if self.plain[1].is_floating_point else 0.0)
        return all(a.matches(b) for a, b in zip(self.parts, other.parts, strict=True))


def digest(value: Any, depth: int = _DEEPEST) -> Digest:
    if type(value) is Detached:
        value = value.values
    kind = type(value)
    if kind in ATOMS or kind is Position:
        return Digest(kind.__name__, value)
    if issubclass(kind, Tensor):
        form = (() if value.is_nested else tuple(value.shape), value.dtype)
        with Unobserved():
            is_few = value.numel() <= 4 and local(value) is value
            few = value.detach().clone() if is_few else None
        return Digest("Tensor", form, print=fingerprint.fingerprints([value])[0], few=few)
    if kind.__module__ == "numpy" and hasattr(value, "tobytes"):
        return Digest(kind.__name__, hash(value.tobytes()))
    if issubclass(kind, dict | list | tuple | deque | set | frozenset):
        items: list[Any] = list(dict.values(value) if issubclass(kind, dict) else value)
    elif issubclass(kind, nn.Module) or bounds.is_opaque(kind):
        # Made anew by each pass, such objects differ in nothing that can be seen.
        return Digest(kind.__name__)
    else:
        items = list(attributes_of(value).values())
    parts = tuple(digest(item, depth - 1) for item in items[-_LAST_ITEMS:]) if depth else ()
    return Digest(kind.__name__, size=len(items), parts=parts)

"""A value reduced to something that can be compared later without keeping the value alive."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rematch._torch.threadstate import Unobserved, without_autocast
from rematch.recompute import fingerprint
from rematch.recompute.fingerprint import Fingerprint
from rematch.state.change import ATOMS, MISSING, same
from rematch.state.containers import children
from rematch.state.kinds.references import Detached, Unkept
from rematch.state.kinds.streams import Position

_DEEPEST = 4
_LAST_ITEMS = 32


@dataclass(slots=True, eq=False)
class Digest:
    kind: type
    plain: Any = None  # an atom or a stream's position; for a tensor, its shape and dtype
    size: int | None = None
    print: Fingerprint | None = None
    parts: tuple[Digest, ...] = ()

    def matches(self, other: Digest) -> bool:
        """On an accelerator this waits for the device."""
        if Unkept in (self.kind, other.kind):
            return False
        if (self.kind, self.size, len(self.parts)) != (other.kind, other.size, len(other.parts)):
            return False
        if not (self.plain == other.plain if self.kind is Position else same(self.plain, other.plain)):
            return False
        if self.kind is Tensor:
            return not fingerprint.gap(*fingerprint.fetch([self.print, other.print]))
        return all(a.matches(b) for a, b in zip(self.parts, other.parts, strict=True))


def digest(value: Any, depth: int = _DEEPEST) -> Digest:
    if type(value) is Detached:
        value = value.values
    kind = type(value)
    if kind in ATOMS or kind is Position or value is MISSING:
        return Digest(kind, value)
    if issubclass(kind, Tensor):
        with Unobserved(), without_autocast():
            form = (() if value.is_nested else tuple(value.shape), value.dtype)
            return Digest(Tensor, form, print=fingerprint.take(value))
    if kind.__module__ == "numpy" and hasattr(value, "tobytes"):
        return Digest(kind, hash(value.tobytes()))
    if kind is Unkept or (found := children(value)) is None:
        return Digest(kind)  # Made anew by each pass, such objects differ in nothing that can be seen.
    items = list(found.values())
    parts = tuple(digest(item, depth - 1) for item in items[-_LAST_ITEMS:]) if depth else ()
    return Digest(kind, size=len(items), parts=parts)

"""The vocabulary that every kind of state shares: a place, a change at that place, and a snapshot."""

from __future__ import annotations

import abc
import enum
import inspect
import math
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from types import BuiltinMethodType, MethodType
from typing import Any

import torch

from rematch.report.finding import Cause

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, slice, type(...)}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
)


class _Missing:
    def __repr__(self) -> str:
        return "not set"


MISSING: Any = _Missing()


class Root(enum.Enum):
    """Where a path starts, which decides the cause that a change there is given."""

    MODULE = Cause.MODULE_STATE
    ARGUMENT = Cause.MUTATED_ARGUMENT
    OUTER = Cause.OUTER_VARIABLE
    AMBIENT = Cause.AMBIENT_MODE
    DISPATCH = Cause.DISPATCH_STATE


class Aspect(enum.Enum):
    """What kind of thing a place holds, where that changes the cause or the advice."""

    VALUE = enum.auto()
    BUFFER = enum.auto()
    PARAMETER = enum.auto()
    REQUIRES_GRAD = enum.auto()
    HOOK = enum.auto()
    STREAM = enum.auto()
    MODE = enum.auto()
    SETTING = enum.auto()
    DETACHED = enum.auto()  # an attribute of an input, which the engine's copy of that input lacks


_CAUSES = {
    Aspect.PARAMETER: Cause.PARAMETER_SWAP,
    Aspect.STREAM: Cause.RANDOMNESS,
    Aspect.HOOK: Cause.MODULE_STATE,
    Aspect.DETACHED: Cause.REENTRANT,
}
Label = tuple[Hashable, ...]


class Path:
    """How the region reaches a place: a root, then attributes and items. It never changes.

    A root's `step` is a name, a weak reference to a module, or `(function, index)` for a positional argument.
    Three labels tell paths apart, each coarser than the last: `key`, `pattern` and `group`.
    """

    __slots__ = ("_key", "_pattern", "aspect", "is_item", "parent", "root", "step")

    def __init__(
        self,
        root: Root,
        step: Any,
        aspect: Aspect = Aspect.VALUE,
        parent: Path | None = None,
        is_item: bool = False,
    ) -> None:
        self.root, self.step, self.aspect, self.parent, self.is_item = root, step, aspect, parent, is_item
        self._key: Label = ()
        self._pattern: Label = ()

    def attribute(self, name: str, aspect: Aspect = Aspect.VALUE) -> Path:
        return Path(self.root, name, aspect, self)

    def item(self, key: Any) -> Path:
        return Path(self.root, key, Aspect.VALUE, self, True)

    def seen_as(self, aspect: Aspect) -> Path:
        return Path(self.root, self.step, aspect, self.parent, self.is_item)

    def unbound(self) -> Path:
        """The same path with its argument's name in place of the function, which it then no longer keeps alive."""
        step = (
            (self.start_name, self.step[1]) if self.parent is None and type(self.step) is tuple else self.step
        )
        return Path(self.root, step, self.aspect, self.parent and self.parent.unbound(), self.is_item)

    @property
    def start_name(self) -> str:
        """The name of the variable or the argument at which the path starts."""
        step = self.chain()[0].step
        if type(step) is not tuple or type(step[0]) is str:
            return str(step[0] if type(step) is tuple else step)
        function, index = step
        try:
            found = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
            names = [p.name for p in found.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        except (TypeError, ValueError):
            names = []
        return names[index] if index < len(names) else f"args[{index}]"

    def chain(self) -> list[Path]:
        chain = [self]
        while chain[-1].parent is not None:
            chain.append(chain[-1].parent)
        return chain[::-1]

    @property
    def module(self) -> torch.nn.Module | None:
        return self.chain()[0].step() if self.root is Root.MODULE else None

    @property
    def cause(self) -> Cause:
        return _CAUSES.get(self.aspect) or Cause(self.root.value)

    @property
    def name(self) -> str | None:
        """The last name on the way to the place, by which code would mention it."""
        return next((link.step for link in self.chain()[::-1] if isinstance(link.step, str)), None)

    @property
    def key(self) -> Label:
        """Equal for two paths to one place, whichever snapshot made them."""
        if not self._key:
            first, *rest = self.chain()
            steps = (link.step if type(link.step) in ATOMS else id(link.step) for link in rest)
            self._key = (id(self.module) if self.root is Root.MODULE else _start(first), *steps)
        return self._key

    @property
    def pattern(self) -> Label:
        """Equal for places that play one part, such as one attribute on every module of a class.

        What is learned about a place is remembered under this label.
        """
        if not self._pattern:
            first, *rest = self.chain()
            start = type(self.module).__qualname__ if self.root is Root.MODULE else _start(first)
            steps = (
                ... if type(link.step) is not str else (link.step,) if link.is_item else link.step
                for link in rest
            )
            self._pattern = (self.root.name, start, *steps)
        return self._pattern

    @property
    def group(self) -> Label:
        """Equal for the places that make one suspect, and so one finding."""
        if self.aspect in (Aspect.PARAMETER, Aspect.REQUIRES_GRAD, Aspect.HOOK):
            return (self.cause.value, self.aspect.name)
        first, *rest = self.chain()[:2]
        if self.root is Root.MODULE:
            return (self.cause.value, *(link.step for link in rest))
        if self.root is Root.ARGUMENT:
            return (self.cause.value, _start(first))
        return (self.cause.value, first.step, *(link.step for link in rest if not link.is_item))


def _start(first: Path) -> Hashable:
    return first.step[1] if isinstance(first.step, tuple) else first.step


def _nothing() -> None:
    return None


@dataclass(eq=False, slots=True)
class Change:
    """A place that held `then` at the snapshot and holds `now`.

    `restore` puts `then` back, and may leave on the stack what must be undone afterwards. It is None
    for a change that was noticed but cannot be reversed.
    """

    path: Path
    then: Any
    now: Any
    restore: Callable[[ExitStack], object] | None
    place: Hashable = None  # equal for one place, also where two paths lead to it
    peek: Callable[[], Any] = _nothing  # its result changes when the place is written again
    is_container: bool = False  # `then` and `now` list what one container holds
    in_tensor: bool = False  # `now` is a tensor, whose contents or storage changed
    unannounced: bool = False  # the tensor was written without a new version

    def now_is(self, value: Any) -> bool:
        """For a container, `value` lists its items."""
        if self.is_container and isinstance(value, list):
            return len(self.now) == len(value) and all(map(same, self.now, value))
        return same(self.now, value)


class Snapshot(abc.ABC):
    """One kind of state, as it was at one moment. Taking a snapshot changes nothing."""

    @abc.abstractmethod
    def changes(self) -> list[Change]:
        """How the present differs. The usual answer is "not at all", and it must come fast."""

    @abc.abstractmethod
    def again(self) -> Snapshot:
        """The same places as they are now, from which the present can be put back after a pass."""


class Scoped(Snapshot):
    """State that is restored for the length of a `with` block, or not at all. It has no present to put back."""

    def again(self) -> Snapshot:
        return self


def same(a: Any, b: Any) -> bool:
    """Whether two references are interchangeable. Never runs a user's `__eq__`."""
    if a is b:
        return True
    kind = type(a)
    if kind is not type(b):
        return False
    if kind is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    if kind is float and math.isnan(a):
        return math.isnan(b)
    return (kind in ATOMS or kind in (MethodType, BuiltinMethodType)) and kind is not slice and bool(a == b)

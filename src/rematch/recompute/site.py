"""The places in a program that make checkpointed calls, and what their calls have shown."""

from __future__ import annotations

import enum
import functools
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rematch.recompute.frames import Stack
from rematch.recompute.remedy import NO_REMEDY, Remedy
from rematch.recompute.rounding import Rounding
from rematch.recompute.witness import Witnesses
from rematch.state.change import Label
from rematch.state.watchlist import Watchlist

_WHILE = 64  # calls


class Habit(enum.Enum):
    """Something that a site's calls have been seen to do. Once seen, it is expected of all."""

    __hash__ = object.__hash__  # Enum hashes in Python, and these are looked up at every call.

    FORWARD_COMMUNICATES = enum.auto()
    RECOMPUTATION_COMMUNICATES = enum.auto()
    EXCHANGES_UNSEEN = enum.auto()  # it may communicate without c10d, as DeepEP's kernels do
    RECOMPUTES_ALONE = enum.auto()  # its recomputation issues no collective, though its forward does
    RECOMPUTES_IN_FORWARD = enum.auto()
    UNPACKS_TWICE = enum.auto()
    REFILLS_CTX = enum.auto()  # it writes to a tensor that a Function keeps on `ctx`
    DECIDES_UNEVENLY = (
        enum.auto()
    )  # its passes match although they do not make the same decisions in the same order
    STOPS_HALF_DONE = enum.auto()  # early stop skips the resetting of something that it sets
    READS_IDLE_MODULES = enum.auto()  # it depends on a module that it does not run
    GETS_OTHER_INPUTS = enum.auto()  # its engine's backward calls it with inputs that its forward never had
    UNCOVERED = enum.auto()  # rematch failed here, and leaves its calls to the engine


class SideOutputs(NamedTuple):
    """For a forward without grad: which of the tensors that leave it would have had a gradient."""

    asked: tuple[frozenset[Label], bool]  # those tensors' patterns, and whether no input required grad
    patterns: set[Label]
    is_connected: Callable[[int], bool]  # for the top-level output at an index


@dataclass(eq=False)
class Site:
    """One function and module that a program checkpoints. It lives as long as they do, and holds neither."""

    stack: Stack = field(default_factory=Stack)  # of a recent call
    watchlist: Watchlist = field(default_factory=Watchlist)
    witnesses: Witnesses = field(default_factory=Witnesses)
    habits: set[Habit] = field(default_factory=set)
    remedy: Remedy = NO_REMEDY
    rounding: Rounding | None = None
    input_noise: float = 0.0  # by how much a hook that stores its inputs has been seen to round them
    tried: set[Label] = field(default_factory=set)  # suspects with which a pass has been compared
    told: set[Label] = field(default_factory=set)  # repeated writes that have had their finding
    engine_owned: set[Label] = field(default_factory=set)  # places that its engine sets around a pass
    checks_due: int = 0  # so many of its next calls are checked, since witnesses could miss what it does
    modules_run: set[int] | None = None  # in its latest observed forward
    steering: Counter[Label] = field(
        default_factory=Counter
    )  # how often each place was seen to steer its passes
    unused: set[int] = field(
        default_factory=set
    )  # saved tensors that differed, and that backward did not take
    side_outputs: SideOutputs | None = None

    def adopt(self, remedy: Remedy) -> None:
        self.remedy, self.watchlist.needed = remedy, remedy.patterns

    def also_restore(self, patterns: set[Label]) -> None:
        if not patterns <= self.remedy.patterns:
            self.adopt(replace(self.remedy, patterns=self.remedy.patterns | patterns))

    def check_for_a_while(self) -> None:
        self.checks_due = _WHILE


class Sites:
    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], tuple[Site, list[weakref.ref[Any]]]] = {}

    def of(self, anchors: list[Any]) -> Site:
        key = tuple(map(id, anchors))
        if key not in self._known:
            evict = functools.partial(self._known.pop, key)
            self._known[key] = (Site(), [weakref.ref(anchor, evict) for anchor in anchors])
        return self._known[key][0]

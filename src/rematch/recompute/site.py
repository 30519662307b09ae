"""The places in a program that make checkpointed calls, and what checked calls taught about each."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from rematch.recompute.frames import Stack
from rematch.state.kinds.streams import Stream

FIRST_BACKWARDS = 2  # A site's calls are all checked until it has taken part in this many backward passes,
MOST_FIRST_CALLS = 4096  # or has been called this often without one.
SURE_SURPRISES = 8


@dataclass(eq=False)
class Site:
    credit: float  # grows by the sampling rate at each call; a whole one buys a check
    calls: int = 0
    checks: int = 0
    surprises: int = 0
    backwards: int = 0
    last_backward: int = -2
    stack: Stack = field(default_factory=Stack)
    check_next: bool = False
    check_always: bool = False  # something that cannot be restored changes here, harmlessly so far
    thorough: bool = False  # state changes here in a way that only a thorough snapshot sees
    has_effects: bool = False  # a pass was seen to change state
    communicates: bool = False
    runs_to_end: bool = False  # early stop would leave a saved tensor unfilled
    ignores_selection: bool = False  # the results that selective checkpointing keeps cannot be used
    unpacks_twice: bool = False
    stays_reentrant: bool | None = None
    checked_counts: set[int] = field(default_factory=set)  # numbers of saved tensors seen in checked calls
    uninitialised: dict[int, set[int]] = field(
        default_factory=dict
    )  # saved tensors to ignore, by that number
    left_alone: set[Hashable] = field(default_factory=set)  # state that the program rewinds by itself
    streams: list[Stream] = field(default_factory=list)  # global random streams that it draws from

    def wants_check(self, rate: float) -> bool:
        """Counting, not chance, picks the sample: ranks agree, and no random stream is touched."""
        self.calls += 1
        self.credit += rate
        sampled, self.credit = divmod(self.credit, 1.0)
        asked, self.check_next = self.check_next, False
        is_checked = bool(sampled) or asked or self.is_new or self.check_always
        self.checks += is_checked
        return is_checked

    def surprise(self) -> bool:
        """The region may have taken a new path. Return whether that earns a check, which it does ever more rarely."""
        self.surprises += 1
        return self.surprises <= SURE_SURPRISES or self.surprises.bit_count() == 1

    @property
    def is_new(self) -> bool:
        return self.backwards < FIRST_BACKWARDS and self.calls <= MOST_FIRST_CALLS

    def note_backward(self, backward: int) -> None:
        if backward != self.last_backward or backward < 0:
            self.last_backward = backward
            self.backwards += 1


class Sites:
    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], tuple[Site, list[Any]]] = {}

    def of(self, anchors: list[Any]) -> Site:
        key = tuple(map(id, anchors))
        if key not in self._known:
            # Starting each site at another credit spreads the sampled checks over the steps.
            site = Site(credit=len(self._known) * 0.618034 % 1.0)
            evict = functools.partial(self._known.pop, key)
            self._known[key] = (site, [weakref.ref(anchor, evict) for anchor in anchors])
        return self._known[key][0]

"""Having ranks keep or recompute a call alike, where its recomputation communicates. Free memory is local."""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from typing import Protocol

import torch

from rematch._torch import distributed

_AT_ONCE = 64  # calls that one exchange settles, so that a backward pass usually needs only one


class Party(Protocol):
    number: int
    is_agreed: bool

    def is_whole(self) -> bool:
        """Whether this rank still has all of the call's tensors."""

    def settle(self, is_kept_by_all: bool) -> None: ...


class Agreement:
    """For the calls that communicate in one set of process groups, which all ranks of those make in one order.

    The exchange is a collective in these same groups. It is issued where backward first needs an unsettled call,
    which is where every rank would otherwise have issued the recomputation's own.
    """

    def __init__(self, groups: tuple[str, ...]) -> None:
        self.groups, self._numbers = groups, itertools.count(1)
        self._calls: deque[weakref.ref[Party]] = deque()

    def add(self, call: Party) -> None:
        while self._calls and self._calls[0]() is None:
            self._calls.popleft()
        call.number = next(self._numbers)
        self._calls.append(weakref.ref(call))

    def reach(self, needed: Party, device: torch.device) -> None:
        """Settle `needed`, and the calls just before it. A call that one rank has freed is kept by none."""
        alive = (call for call in (reference() for reference in self._calls) if call is not None)
        calls = {
            needed.number - call.number: call for call in alive if 0 <= needed.number - call.number < _AT_ONCE
        }
        flags = [at in calls and calls[at].is_whole() for at in range(_AT_ONCE)]
        agreed = distributed.on_all_ranks(flags, self.groups, device)
        for at, call in calls.items():
            if not call.is_agreed:
                call.settle(agreed[at])

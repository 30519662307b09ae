"""The contract between engines, which find checkpointed calls, and policies, which decide about them.

An engine is a function `install(undo, current)` that patches its entry points. For each call it asks
`current()` for the policy, and tells that policy of the call's events. It knows nothing of findings.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from rematch.recompute.attempt import Attempt
from rematch.recompute.call import Call
from rematch.recompute.region import Region

T = TypeVar("T")


class Stop(NamedTuple):
    """A policy's word that backward must not go on."""

    error: Exception
    cause: Exception | None = None


def go_on(outcome: T | Stop) -> T:
    """The one place where a policy's decision becomes an exception."""
    if isinstance(outcome, Stop):
        if outcome.cause is None:
            raise outcome.error
        raise outcome.error from outcome.cause
    return outcome


@dataclass(frozen=True)
class Unpacked:
    """Backward took a saved tensor that the forward had overwritten."""

    index: int


@dataclass(frozen=True)
class UnpackedTwice:
    index: int
    error: Exception | None  # None if the engine still had the tensor, and handed it out again


@dataclass(frozen=True)
class ResultsSpent:
    """An earlier backward pass used up the results that the forward kept."""


@dataclass(frozen=True)
class Recomputed:
    """The engine is about to run backward from these recomputed outputs."""

    output: Any


@dataclass(frozen=True)
class Returned:
    """The call is over, and its output is attached to the graph."""

    args: Sequence[Any]
    output: Any


Event = Unpacked | UnpackedTwice | ResultsSpent | Recomputed | Returned


class Policy(Protocol):
    """What an engine may ask. None of these raises, and None always means "do as you would without me"."""

    def begin(self, call: Call) -> Region | None:
        """The forward is about to start."""

    def end_forward(self, region: Region, completed: bool, output: Any) -> None: ...

    def recompute(self, region: Region, args: Sequence[Any]) -> Attempt | Stop | None:
        """The pass that backward is to use."""

    def note(self, region: Region, event: Event) -> Stop | None: ...

    def converts(self, call: Call) -> bool:
        """Whether a call whose forward has no grad should run as one whose forward has."""

    def revokes(self, region: Region, output: Any, error: Exception | None) -> bool:
        """Whether a converted forward has been taken back, and must run again as the script wrote it."""


Engine = Callable[[ExitStack, Callable[[], Policy | None]], None]

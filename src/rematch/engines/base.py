"""The contract between engines, which find checkpointed calls, and policies, which decide about them.

An engine is a function `install(undo, current)` that patches its entry points. For each call it asks
`current()` for the policy, and tells that policy of the call's events. It knows nothing of findings.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from rematch.recompute.attempt import Attempt
from rematch.recompute.call import Call
from rematch.recompute.fingerprint import Fingerprint
from rematch.recompute.frames import Stack
from rematch.recompute.region import Region
from rematch.report.finding import Location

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
    """Backward took a saved tensor that the forward had overwritten, or that differs from the forward's."""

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
    inputs: Sequence[Any]  # what autograd was given, which may be more than the function's `args`


Event = Unpacked | UnpackedTwice | ResultsSpent | Recomputed | Returned


@dataclass(frozen=True)
class Unchecked:
    """Something recomputes, and is not compared with its forward."""

    what: str
    why: str
    places: Sequence[Location]


@dataclass(frozen=True)
class Inspected:
    """A compiled graph that recomputes has been read op by op."""

    regions: int  # the checkpointed calls in it


@dataclass(frozen=True)
class Redrawn:
    """A compiled backward would have run a random op again. The graph now keeps its result."""

    op: str
    places: Sequence[Location]
    caller: Stack
    is_budgeted: bool  # `activation_memory_budget` made it so
    is_certain: bool  # torch marks the op as random


@dataclass(frozen=True)
class Reread:
    """A compiled backward would have read this input after it had changed. The graph keeps a copy."""

    tensor: Tensor
    places: Sequence[Location]
    caller: Stack
    is_noticed: bool  # its version has changed, so torch would raise


@dataclass(frozen=True)
class Uncopied:
    """A compiled backward is about to recompute from an input that was too large to copy."""

    tensor: weakref.ref[Tensor]
    places: Sequence[Location]
    caller: Stack
    prints: list[Fingerprint | None]  # of the input when the forward began, and now


News = Unchecked | Inspected | Redrawn | Reread | Uncopied


class Decider(Protocol):
    """What an engine may ask. None always means "do as you would without me"."""

    def begin(self, call: Call) -> Region | None:
        """The forward is about to start."""

    def end_forward(self, region: Region, output: Any, error: BaseException | None) -> None:
        """`error` is on its way to the script."""

    def recompute(self, region: Region, args: Sequence[Any]) -> Attempt | Stop | None:
        """The pass that backward is to use."""

    def recut(self, region: Region, args: Sequence[Any], own: Sequence[Any] | None) -> Attempt | Stop | None:
        """Likewise, for a piece of the input that no forward had. `own` are the forward's, if not yet tried."""

    def note(self, region: Region, event: Event) -> Stop | None: ...

    def tell(self, news: News) -> None:
        """Of something that belongs to no region."""

    def converts(self, call: Call) -> bool:
        """Whether a call whose forward has no grad should run as one whose forward has."""

    def revokes(self, region: Region, output: Any, error: Exception | None) -> bool:
        """Whether a converted forward has been taken back, and must run again as the script wrote it."""


class Policy(Decider, Protocol):
    """A decider whose methods never raise."""

    def shield(self, function: Callable[..., T], *args: Any) -> T | None:
        """Run the engine's own bookkeeping. If that raises, the user is told and the job goes on."""


class Current(Protocol):
    def __call__(self, while_tracing: bool = False) -> Policy | None:
        """The policy for a call that is made now. While tensors are stand-ins there is none, unless asked for."""


Engine = Callable[[ExitStack, Current], None]


def run_forward(policy: Policy, region: Region | None, forward: Callable[[], T]) -> T:
    """For an engine that calls the function itself."""
    if region is None:
        return forward()
    try:
        output = forward()
    except BaseException as error:
        policy.end_forward(region, None, error)
        raise
    policy.end_forward(region, output, None)
    return output

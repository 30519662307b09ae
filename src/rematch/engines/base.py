"""The contract between engines, which find checkpointed calls, and policies, which decide about them.

An engine is a module whose `install(undo, current)` patches its entry points. For each call it asks
`current()` for the policy, and tells that policy of the call's events. It knows nothing of findings.
"""

from __future__ import annotations

import abc
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from rematch._torch.checkpointing import Frame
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


def raise_if_stopped(outcome: T | Stop) -> T:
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


RegionEvent = Unpacked | UnpackedTwice | ResultsSpent | Recomputed | Returned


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


EngineEvent = Unchecked | Inspected | Redrawn | Reread | Uncopied


class Holding(abc.ABC):
    """A memory budget's part in one call whose forward has grad: it may keep the saved tensors."""

    @abc.abstractmethod
    def add(self, holder: Any, tensor: Tensor) -> None:
        """The forward saves `tensor`, and autograd gets `holder` in its place."""

    @abc.abstractmethod
    def end_forward(self, has_failed: bool) -> None: ...

    @abc.abstractmethod
    def evict(self) -> None:
        """Keep nothing of this call."""

    @abc.abstractmethod
    def unpack(self, holder: Any) -> Tensor | None:
        """None if the tensor has to be recomputed."""

    @abc.abstractmethod
    def before_recomputation(self) -> None: ...

    @abc.abstractmethod
    def after_recomputation(self, attempt: Attempt) -> None: ...

    @abc.abstractmethod
    def frees_memory(self) -> bool:
        """The recomputation has run out of memory. Return whether it is worth another try."""


class Budget(abc.ABC):
    @abc.abstractmethod
    def hold(self, region: Region, frame: Frame, args: Sequence[Any]) -> Holding | None:
        """The forward of one of torch's non-reentrant calls is about to start."""

    @abc.abstractmethod
    def cannot_keep(self, what: str) -> None:
        """Something recomputes by means that leave nothing to keep. `what` starts with "in"."""


class Policy(abc.ABC):
    """What an engine may ask. No method raises, and None always means "do as you would without me"."""

    outranks = False  # whether it keeps the calls from policies that are installed later
    budget: Budget | None = None

    @abc.abstractmethod
    def begin(self, call: Call) -> Region | None:
        """The forward is about to start."""

    @abc.abstractmethod
    def end_forward(self, region: Region, output: Any, error: BaseException | None) -> None:
        """The forward has returned `output`, or raised `error`, which is on its way to the script."""

    @abc.abstractmethod
    def recompute(self, region: Region, args: Sequence[Any]) -> Attempt | Stop | None:
        """Return the pass that backward is to use."""

    @abc.abstractmethod
    def recompute_slice(
        self, region: Region, args: Sequence[Any], own: Sequence[Any] | None
    ) -> Attempt | Stop | None:
        """Recompute on a slice of the input that backward has cut otherwise than the forward did.

        `own` are the forward's inputs. They are passed once, so that a remedy can be found on them.
        """

    @abc.abstractmethod
    def on_region_event(self, region: Region, event: RegionEvent) -> Stop | None: ...

    @abc.abstractmethod
    def on_engine_event(self, event: EngineEvent) -> None: ...

    @abc.abstractmethod
    def failed(self, region: Region | None, error: Exception) -> None:
        """rematch's own code has raised."""

    def skipped(self) -> None:  # noqa: B027
        """A call was left to its engine, because it was traced rather than run."""

    def converts(self, call: Call) -> bool:
        """Whether a call whose forward has no grad should run as one whose forward has."""
        return False

    def revokes(self, region: Region, output: Any, error: Exception | None) -> bool:
        """Whether a converted forward has been taken back, and must run again as the script wrote it."""
        return False

    @property
    def repairer(self) -> Policy:
        """The policy that serves `rematch.checkpoint` while this one is current."""
        return self

    def shield(self, function: Callable[..., T], *args: Any) -> T | None:
        """Run some bookkeeping. If that raises, the user is told and the job goes on."""
        try:
            return function(*args)
        except Exception as error:
            self.failed(None, error)
            return None


# Gives the policy for a call that is made now. While tensors are fake there is none, unless `while_tracing=True`.
Current = Callable[..., Policy | None]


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

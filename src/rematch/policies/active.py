"""Which policy gets a call: the one that this thread is inside of, else the process's latest."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol, TypeVar, final

from rematch._torch import checkpointing, compiler, devices, distributed, side_tensors, threadstate
from rematch.engines import compiled, deepspeed_hooks, functions, safety_net, torch_frame, torch_reentrant
from rematch.engines.base import Decider, Engine, Event, News, Stop, Unchecked
from rematch.engines.traps import without_traps
from rematch.recompute import decisions, frames, order
from rematch.recompute.attempt import Attempt
from rematch.recompute.call import Call
from rematch.recompute.region import Region, running
from rematch.recompute.site import Habit

T = TypeVar("T")

ENGINES: tuple[Engine, ...] = (
    functions.install,
    torch_frame.install,
    torch_reentrant.install,
    deepspeed_hooks.install,
    compiled.install,
    safety_net.install,
)


class Handler(Decider, Protocol):
    """A policy as it is written: its methods may raise."""

    def skipped(self) -> None:
        """A call was left to its engine, because it was traced rather than run."""

    def failed(self, region: Region | None, error: Exception) -> None:
        """One of the other methods raised."""


@final
class Guarded:
    """A policy as engines see it. A fault inside it leaves the site to its engine, and never ends the job."""

    def __init__(
        self, handler: Handler, outranks: bool = False, for_call_site: Guarded | None = None
    ) -> None:
        """If it `outranks`, it keeps the calls from later policies. `for_call_site` serves `rematch.checkpoint`."""
        self.handler, self.outranks, self.for_call_site = handler, outranks, for_call_site or self

    def _ask(self, region: Region | None, method: Callable[..., T], *args: Any) -> T | None:
        held = len(running.signal_holds)
        try:
            return without_traps(method, *args)
        except Exception as error:
            if region is not None:
                region.site.habits.add(Habit.UNCOVERED)
            self.handler.failed(region, error)
            return None
        finally:  # What a handler raises is the script's, and no fault of rematch's.
            while len(running.signal_holds) > held:
                running.signal_holds.pop()()

    def begin(self, call: Call) -> Region | None:
        return self._ask(None, self.handler.begin, call)

    def end_forward(self, region: Region, output: Any, error: BaseException | None) -> None:
        self._ask(region, self.handler.end_forward, region, output, error)

    def recompute(self, region: Region, args: Sequence[Any]) -> Attempt | Stop | None:
        if Habit.UNCOVERED in region.site.habits:
            return None
        with using(self):
            return self._ask(region, self.handler.recompute, region, args)

    def recut(self, region: Region, args: Sequence[Any], own: Sequence[Any] | None) -> Attempt | Stop | None:
        if Habit.UNCOVERED in region.site.habits:
            return None
        with using(self):
            return self._ask(region, self.handler.recut, region, args, own)

    def tell(self, news: News) -> None:
        self._ask(None, self.handler.tell, news)

    def shield(self, function: Callable[..., T], *args: Any) -> T | None:
        try:
            return function(*args)
        except Exception as error:
            self.handler.failed(None, error)
            return None

    def note(self, region: Region, event: Event) -> Stop | None:
        return self._ask(region, self.handler.note, region, event)

    def converts(self, call: Call) -> bool:
        return bool(self._ask(None, self.handler.converts, call))

    def revokes(self, region: Region, output: Any, error: Exception | None) -> bool:
        return bool(self._ask(region, self.handler.revokes, region, output, error))


class _Thread(threading.local):
    policy: Guarded | None = None


_thread = _Thread()
_lock = threading.RLock()
_process: list[Guarded] = []
_patches = ExitStack()
_users = 0


def current() -> Guarded | None:
    return _thread.policy or (_process[-1] if _process else None)


def _for_engine(while_tracing: bool = False) -> Guarded | None:
    policy = current()
    if policy is None or while_tracing:
        return policy
    if compiler.is_compiling():
        return None
    if threadstate.is_tracing() or devices.is_capturing():
        policy.handler.skipped()
        if threadstate.is_transforming() or devices.is_capturing():  # Fake tensors train nothing.
            how = "under a `torch.func` transform" if threadstate.is_transforming() else "in a CUDA graph"
            places = frames.places(frames.stack(within_region=False), "checkpointed here")
            policy.tell(
                Unchecked("a checkpointed function", f"it runs {how}, where no value can be read", places)
            )
        return None
    return policy


def _hold_patches(change: int) -> None:
    global _users
    with _lock:
        if _users == 0:
            checkpointing.check_internals()
            for install_engine in ENGINES:
                install_engine(_patches, _for_engine)
            compiler.hide_from_dynamo(_patches)
            distributed.count_transfers(_patches)
            order.install(_patches)
            side_tensors.install(_patches)
            decisions.start()
        _users += change
        if _users == 0:
            _patches.close()


def _release() -> None:
    """Registering the kernels that see decisions is slow, so they outlast a mere `using`."""
    with _lock:
        _hold_patches(-1)
        if _users == 0:
            decisions.stop()


class using:
    """Give `policy` the calls that this thread makes inside a `with` block."""

    def __init__(self, policy: Guarded) -> None:
        self.policy = policy

    def __enter__(self) -> None:
        _hold_patches(+1)
        self.outer, _thread.policy = _thread.policy, self.policy

    def __exit__(self, *error: object) -> None:
        _thread.policy = self.outer
        _hold_patches(-1)


def install(undo: ExitStack, policy: Guarded) -> None:
    """Give `policy` the calls of every thread until `undo` closes."""
    _hold_patches(+1)
    undo.callback(_release)
    with _lock:
        _process[:] = sorted([*_process, policy], key=lambda one: one.outranks)
    undo.callback(_process.remove, policy)

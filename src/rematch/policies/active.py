"""Which policy gets a call: the one that this thread is inside of, else the process's latest."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar, cast

from rematch._torch import checkpointing, compiler, devices, distributed, side_tensors, threadstate
from rematch.engines import (
    compiled,
    deepspeed_hooks,
    functions,
    safety_net,
    torch_frame,
    torch_reentrant,
    traps,
)
from rematch.engines.base import Policy, Unchecked
from rematch.recompute import decisions, frames, order
from rematch.recompute.region import Region, running
from rematch.recompute.site import Fact

Method = TypeVar("Method", bound=Callable[..., Any])

ENGINES = (functions, torch_frame, torch_reentrant, deepspeed_hooks, compiled, safety_net)


class _Thread(threading.local):
    policy: Policy | None = None


_thread = _Thread()
_lock = threading.RLock()
_process: list[Policy] = []
_patches = ExitStack()
_users = 0


def contained(method: Method) -> Method:
    """For a policy's answer to an engine: a fault inside it leaves the site to the engine, and never ends the job."""
    recomputes = method.__name__.startswith("recompute")

    @functools.wraps(method)
    def answer(policy: Policy, subject: Any, *args: Any) -> Any:
        if recomputes and Fact.UNCOVERED in subject.site.facts:
            return None
        if (
            recomputes and current() is not policy
        ):  # Regions inside the pass need the policy that its forward had.
            with using(policy):
                return answer(policy, subject, *args)
        held = len(running.signal_holds)
        try:
            if traps.thread.open:
                return traps.without_traps(method, policy, subject, *args)
            return method(policy, subject, *args)
        except Exception as error:
            region = subject if isinstance(subject, Region) else None
            if region is not None:
                region.site.learn(Fact.UNCOVERED)
            policy.failed(region, error)
            return None
        finally:  # Signal handlers run here, so that what they raise is not taken for a fault of rematch's.
            while len(running.signal_holds) > held:
                running.signal_holds.pop()()

    return cast(Method, answer)


def current() -> Policy | None:
    return _thread.policy or (_process[-1] if _process else None)


def _for_engine(while_tracing: bool = False) -> Policy | None:
    policy = current()
    if policy is None or while_tracing:
        return policy
    if compiler.is_compiling():
        return None
    if threadstate.is_tracing() or devices.is_capturing():
        policy.skipped()
        if threadstate.is_transforming() or devices.is_capturing():  # Fake tensors train nothing.
            how = "under a `torch.func` transform" if threadstate.is_transforming() else "in a CUDA graph"
            places = frames.places(frames.stack(within_region=False), "checkpointed here")
            why = f"it runs {how}, where no value can be read"
            policy.on_engine_event(Unchecked("a checkpointed function", why, places))
        return None
    return policy


def _hold_patches(change: int) -> None:
    global _users
    with _lock:
        if _users == 0:
            checkpointing.check_internals()
            for engine in ENGINES:
                engine.install(_patches, _for_engine)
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

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def __enter__(self) -> None:
        _hold_patches(+1)
        self.outer, _thread.policy = _thread.policy, self.policy

    def __exit__(self, *error: object) -> None:
        _thread.policy = self.outer
        _hold_patches(-1)


def install(undo: ExitStack, policy: Policy) -> None:
    """Give `policy` the calls of every thread until `undo` closes."""
    _hold_patches(+1)
    undo.callback(_release)
    with _lock:
        _process[:] = sorted([*_process, policy], key=lambda known: known.outranks)
    undo.callback(_process.remove, policy)

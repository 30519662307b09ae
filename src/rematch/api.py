"""The functions that users call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch.utils.checkpoint

from rematch._support.session import DEFAULT_CHECK_RATE, checked_rate
from rematch._torch import compiler
from rematch.budget.keeper import Keeper
from rematch.policies import active
from rematch.policies.diagnose import Diagnose
from rematch.policies.notices import Notices
from rematch.policies.short_path import Run
from rematch.report.summary import Report
from rematch.state.change import Path, Root
from rematch.state.kinds import values
from rematch.state.search import bounds, cache

T = TypeVar("T")

_lock = threading.RLock()
_enabled: ExitStack | None = None
_budget = ExitStack()
_shared = Run(DEFAULT_CHECK_RATE, Notices())  # behind `enable`, `enabled` and `checkpoint`


def adopt(policy: Run) -> None:
    """Let the `rematch run` command's settings serve the public functions too."""
    global _shared
    _shared = policy


def checkpoint(
    function: Callable[..., T], *args: Any, use_reentrant: bool | None = False, **kwargs: Any
) -> T:
    """`torch.utils.checkpoint.checkpoint`, with this call and those inside it kept consistent."""
    stock: Callable[..., T] = torch.utils.checkpoint.checkpoint
    if compiler.is_dynamo_tracing():
        return stock(function, *args, use_reentrant=use_reentrant, **kwargs)
    with active.using((active.current() or _shared).repairer):
        return stock(function, *args, use_reentrant=use_reentrant, **kwargs)


def enable(*, check_rate: float | None = None, memory: int | str | None = None) -> None:
    """Keep every recomputation in this process consistent with its forward. Calling it again is harmless.

    `check_rate` is the share of calls, after each region's first, that are compared in full: 0 to 1.
    With `memory`, such as "70GiB", "90%" or "auto", only as much is recomputed as that budget for each device requires.
    """
    global _enabled
    with _lock:
        keeper = None if memory is None else Keeper(memory, _shared)
        if check_rate is not None:
            _shared.check_rate = checked_rate(check_rate)
        if _enabled is None:
            with ExitStack() as undo:
                _shared.install(undo)
                _enabled = undo.pop_all()
        if keeper is not None:
            _budget.close()
            keeper.install(_budget)


def disable() -> None:
    """Leave torch as it was before `enable`. Regions whose forward has already run stay covered."""
    global _enabled
    with _lock:
        if _enabled is not None:
            _budget.close()
            _enabled.close()
            _enabled = None
            cache.forget()
            _shared.check_rate = DEFAULT_CHECK_RATE


@contextmanager
def enabled(*, check_rate: float | None = None, memory: int | str | None = None) -> Iterator[None]:
    """`enable` for the length of a `with` block."""
    with ExitStack() as undo:
        if check_rate is not None:
            undo.callback(setattr, _shared, "check_rate", _shared.check_rate)
            _shared.check_rate = checked_rate(check_rate)
        _shared.install(undo)
        if memory is not None:
            Keeper(memory, _shared).install(undo)
        yield


@contextmanager
def explain() -> Iterator[Report]:
    """Diagnose every checkpointed call that runs inside a `with` block. The report fills as it goes."""
    report = Report()
    with ExitStack() as undo:
        (policy := Diagnose(report)).install(undo)
        try:
            yield report
        except Exception as error:
            policy.crashed(error)
            raise


def assert_consistent(step: Callable[[], object]) -> Report:
    """Run `step`, a forward and a backward, and raise `AssertionError` if checkpointing changes it."""
    __tracebackhide__ = True
    try:
        with explain() as report:
            step()
    except Exception as error:
        if "report" in locals() and report.errors:
            raise AssertionError(f"checkpointing changes this step\n\n{report}") from error
        raise
    if report.errors:
        raise AssertionError(f"checkpointing changes this step\n\n{report}")
    if not report.regions_checked:
        raise AssertionError(
            f"nothing was checked: the step must call backward through a checkpoint\n\n{report}"
        )
    return report


def register_state(
    name: str, capture: Callable[[], Any], restore: Callable[[Any], object]
) -> Callable[[], None]:
    """Add a kind of state that rematch cannot find by itself, such as an extension's. Returns its remover.

    `capture()` returns a value that `==` can compare and later changes do not affect; `restore(value)`
    puts it back. Both are called for every region, so they should be quick.
    """
    if not (isinstance(name, str) and callable(capture) and callable(restore)):
        raise TypeError(
            "register_state takes a name, a function that captures the state and one that restores it"
        )
    kind = values.Value(capture, restore, Path(Root.AMBIENT, name))
    values.REGISTERED.append(kind)

    def remove() -> None:
        values.REGISTERED[:] = [other for other in values.REGISTERED if other is not kind]

    return remove


def exclude(value: T) -> T:
    """Never restore, roll back or search inside this object. Returns it."""
    bounds.exclude(value)
    cache.forget()
    return value

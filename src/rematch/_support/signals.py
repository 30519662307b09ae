"""Putting off Python's signal handlers while state is rolled back: a job that saves on SIGTERM must save today's.

Python runs handlers in the main thread, so only that thread can hold them, or needs to. When backward runs in
autograd's own thread, as on a GPU, the main thread waits in C++ and runs no handler meanwhile.
"""

from __future__ import annotations

import _signal  # `signal`'s own wrappers, which make enums, would take ten times as long
import sys
import threading
from collections.abc import Callable
from typing import Any

_NUMBERS = sorted(_signal.valid_signals())
_handlers: dict[int, Any] = {}  # the program's, while they are held
_pending: dict[int, None] = {}
_holds: list[Callable[[], bool]] = []  # each says whether it still has a reason


def hold(is_needed: Callable[[], bool] = lambda: True) -> Callable[[], None]:
    """Hold signals until the result is called. `is_needed` ends a hold whose release an error has skipped."""
    if threading.current_thread() is not threading.main_thread():
        return lambda: None
    _holds.append(mark := lambda: is_needed())
    if not _handlers:
        for number, handler in zip(_NUMBERS, map(_signal.getsignal, _NUMBERS), strict=True):
            if callable(handler):
                _handlers[number] = handler
                _signal.signal(number, _put_off)

    def release() -> None:
        if mark in _holds:
            _holds.remove(mark)
        _deliver_if_free()

    return release


def handlers() -> list[Any]:
    """The program's own, held or not."""
    return [_handlers.get(number) or _signal.getsignal(number) for number in _NUMBERS]


def _put_off(number: int, _: object) -> None:
    if number == _signal.SIGINT and number in _pending:  # A second Ctrl-C does not wait.
        _holds.clear()
    _pending[number] = None
    _deliver_if_free()


def _deliver_if_free() -> None:
    if not _handlers or any(is_needed() for is_needed in _holds):
        return
    _holds[:] = [lambda: True]  # for a signal that comes while the handlers are being put back
    held = dict(_handlers)
    try:
        for number, handler in held.items():
            if _signal.getsignal(number) is _put_off:
                _signal.signal(number, handler)
    finally:
        due = list(_pending)
        for known in _holds, _pending, _handlers:
            known.clear()
    for number in due:
        held[number](number, sys._getframe(1))

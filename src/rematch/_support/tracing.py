"""The one place that sets Python's trace and profile functions. A debugger or a coverage tool may have either."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

Hook = Callable[[FrameType, str, Any], Any]


def is_free(hook: Hook, needs_lines: bool = False) -> bool:
    """Only the tracer hears of lines. The profile function can stand in for it otherwise."""
    return any(
        found is None or found == hook for found in (sys.gettrace(), sys.getprofile())[: 2 - needs_lines]
    )


def start(hook: Hook, needs_lines: bool = False) -> bool:
    """For watching the script as it runs: this displaces nobody, and returns False if it would have to."""
    if hook not in (sys.gettrace(), sys.getprofile()) and is_free(hook, needs_lines):
        (sys.settrace if sys.gettrace() is None else sys.setprofile)(hook)
    return hook in (sys.gettrace(), sys.getprofile())


def stop(hook: Hook) -> bool:
    """Return whether it was set."""
    for read, write in (sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile):
        if read() == hook:
            write(None)
            return True
    return False


@contextmanager
def borrowed(hook: Hook, hears_c_calls: bool = False) -> Iterator[None]:
    """For an experiment, which is no part of the script: a debugger should not stop in it, nor coverage count it."""
    read, write = (sys.getprofile, sys.setprofile) if hears_c_calls else (sys.gettrace, sys.settrace)
    previous: Any = read()
    write(hook)
    try:
        yield
    finally:
        write(previous)

"""Where in the program something happens, kept as code objects and lines until a finding needs more."""

from __future__ import annotations

import os
import sys
import traceback
import weakref
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn

from rematch._support.origin import Origin, of_file
from rematch._torch.modules import CALL_CODE
from rematch.report.finding import Location

_ENTRIES = ("checkpoint", "_checkpoint_impl", "recompute_fn", "run")
_ENTRY_FILES = ("checkpoint.py", "checkpointing.py", os.path.join("engines", "foreign.py"))
_BACKWARD_ENTRIES = tuple(os.path.join("torch", "autograd", name) for name in ("__init__.py", "graph.py"))


class Line(NamedTuple):
    code: CodeType
    number: int

    @property
    def origin(self) -> Origin:
        return of_file(self.code.co_filename)


class Stack(NamedTuple):
    """The lines outside torch that lead to a point, innermost first, and the module running there."""

    lines: tuple[Line, ...] = ()
    module_ref: Any = None

    @property
    def module(self) -> nn.Module | None:
        return None if self.module_ref is None else self.module_ref()

    @property
    def preferred(self) -> list[Line]:
        """The user's lines, or a library's if there are none."""
        return [line for line in self.lines if line.origin is Origin.USER] or list(self.lines)


def stack(within_region: bool, start: FrameType | None = None) -> Stack:
    """The present stack; `within_region`, only as far out as the nearest checkpointed call."""
    lines, module = [], None
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if of_file(code.co_filename) is not Origin.PLATFORM:
            lines.append(Line(code, frame.f_lineno or code.co_firstlineno))
        elif code is CALL_CODE:
            module = module or weakref.ref(frame.f_locals["self"])
        elif within_region and code.co_name in _ENTRIES and code.co_filename.endswith(_ENTRY_FILES):
            break
        frame = frame.f_back
    return Stack(tuple(lines), module)


def raised_at(error: BaseException) -> Stack:
    """The lines outside torch through which `error` has come."""
    steps = [Line(frame.f_code, number) for frame, number in traceback.walk_tb(error.__traceback__)]
    return Stack(tuple(line for line in reversed(steps) if line.origin is not Origin.PLATFORM))


def inside_backward() -> Stack:
    """The lines of the hand-written backward or hook that is running, without those that called backward."""
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_code.co_filename.endswith(_BACKWARD_ENTRIES):
        if of_file(frame.f_code.co_filename) is not Origin.PLATFORM:
            lines.append(Line(frame.f_code, frame.f_lineno or frame.f_code.co_firstlineno))
        frame = frame.f_back
    return Stack(tuple(lines))


def location(line: Line, label: str) -> Location:
    file = line.code.co_filename
    name = getattr(line.code, "co_qualname", line.code.co_name).rpartition("<locals>.")[2]
    return Location(
        file if file.startswith("<") else os.path.abspath(file),
        line.number,
        label,
        "" if name == "<module>" else name,
    )


def places(stack: Stack, label: str) -> list[Location]:
    """The innermost line of a stack that the user could act on."""
    return [location(line, label) for line in stack.preferred[:1]]


def entry_into_torch(error: BaseException) -> str:
    """The name of torch's function that the program's innermost line called, if `error` came out of one."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    inner = list(takewhile(lambda code: of_file(code.co_filename) is Origin.PLATFORM, reversed(codes)))
    return inner[-1].co_name if inner else ""

"""Catching the user's line that changes a region's state between its forward and its backward.

Python's line tracer runs only in that window, and only in the user's own files. After each line, the
waiting regions are asked whether their state still holds. This sees every kind of state alike.
"""

from __future__ import annotations

import sys
import threading
import time
import weakref
from collections.abc import Hashable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch.utils.checkpoint
from torch import nn

from rematch._support.origin import Origin, of_file
from rematch._support.patching import replace
from rematch._torch import compiler
from rematch.diagnosis.describe import locate
from rematch.recompute import frames
from rematch.recompute.region import Region

# Checking may take this many seconds, and then this share of the time that passes.
_ALLOWANCE, _SHARE = 2.0, 0.03


class LineWatch(threading.local):
    def __init__(self) -> None:
        self.waiting: list[tuple[weakref.ref[Region], set[Hashable]]] = []
        self.line: frames.Line | None = None
        self.depth = 0
        self.started, self.spent = time.monotonic(), 0.0

    def pause(self) -> None:
        """A region or a backward pass begins: its lines are not between the passes."""
        self.depth += 1
        if sys.gettrace() == self._on_event:
            sys.settrace(None)
            self._check()

    def resume(self, region: Region | None = None) -> None:
        self.depth -= 1
        if region is not None:
            self.waiting.append((weakref.ref(region), {one.path.group for one in region.writes.values()}))
        # A debugger or a coverage tool may own the tracer.
        if self.depth or not self.waiting or sys.gettrace() is not None or not self._can_afford():
            return
        self.line = None
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if of_file(frame.f_code.co_filename) is Origin.USER:
                frame.f_trace = self._on_event
                self.line = self.line or frames.Line(frame.f_code, frame.f_lineno or 0)
            frame = frame.f_back
        sys.settrace(self._on_event)

    def forget(self, everything: bool = False) -> None:
        """Stop following the regions that backward has used."""
        self.waiting = [pair for pair in self.waiting if not everything and pair[0]() is not None]
        if everything and sys.gettrace() == self._on_event:
            sys.settrace(None)

    def _can_afford(self) -> bool:
        return self.spent < _ALLOWANCE + _SHARE * (time.monotonic() - self.started)

    def _on_event(self, frame: FrameType, event: str, _: Any) -> Any:
        if of_file(frame.f_code.co_filename) is not Origin.USER or compiler.is_compiling():
            return None
        self._check()
        while event == "return" and (caller := frame.f_back) is not None:
            frame = caller
            if of_file(frame.f_code.co_filename) is Origin.USER:
                break
        self.line = (
            frames.Line(frame.f_code, frame.f_lineno or 0)
            if of_file(frame.f_code.co_filename) is Origin.USER
            else None
        )
        if not self.waiting or not self._can_afford():
            sys.settrace(None)
        return self._on_event

    def _check(self) -> None:
        start = time.thread_time()
        self.forget()
        for reference, known in self.waiting:
            region = reference()
            for change in () if region is None else region.state.changes():
                if change.path.group not in known and self.line is not None:
                    known.add(change.path.group)
                    region.changed_at[change.path.group] = self.line  # type: ignore[union-attr]
        self.spent += time.thread_time() - start


def watch_switches(undo: ExitStack) -> None:
    """Remember the lines behind each module attribute that turns checkpointing on."""
    stock = nn.Module.__setattr__

    def __setattr__(module: nn.Module, name: str, value: Any) -> None:
        if not compiler.is_dynamo_tracing() and _turns_on(name, value):
            locate.switched_on[id(module)] = (weakref.ref(module), frames.stack(within_region=False))
        stock(module, name, value)

    replace(undo, nn.Module, "__setattr__", __setattr__)
    undo.callback(locate.switched_on.clear)


def _turns_on(name: str, value: Any) -> bool:
    if "checkpoint" in name:
        return value is True or callable(value)
    return value is torch.utils.checkpoint.checkpoint

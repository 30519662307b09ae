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
from types import FrameType
from typing import Any

from rematch._support import tracing
from rematch._support.origin import Origin, of_file
from rematch._torch import compiler
from rematch.recompute import frames
from rematch.recompute.region import Region
from rematch.state.change import Root

# Checking may take this many seconds, and then this share of the time that passes.
_ALLOWANCE, _SHARE = 2.0, 0.03


class LineWatch(threading.local):
    def __init__(self) -> None:
        self.waiting: list[tuple[weakref.ref[Region], set[Hashable]]] = []
        self.line: frames.Line | None = None
        self.library_line: frames.Line | None = None  # set while a library's line is the one that is running
        self.follows_libraries = True  # until the first backward, since their loops have many lines
        self.depth, self.has_moved = 0, False
        self.started, self.spent = time.monotonic(), 0.0

    def pause(self) -> None:
        """A region or a backward pass begins: its lines are not between the passes."""
        self.depth += 1
        # If the user's line that was running is running still, the check at its end will see any change.
        if tracing.stop(self._on_event) and self.has_moved:
            self._check()

    def resume(self, region: Region | None = None) -> None:
        self.depth -= 1
        if region is not None:
            self.waiting.append((weakref.ref(region), {write.path.group for write in region.writes.values()}))
        if self.depth or not (self.waiting and tracing.is_free(self._on_event, True) and self._can_afford()):
            return
        self.line = self.library_line = None
        self.has_moved = False
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            origin = of_file(frame.f_code.co_filename)
            if origin is Origin.USER:
                frame.f_trace = self._on_event
                self.line = self.line or frames.Line(frame.f_code, frame.f_lineno or 0)
            elif origin is Origin.LIBRARY and self.line is None and self.follows_libraries:
                frame.f_trace = self._on_library_event
            frame = frame.f_back
        tracing.start(self._on_event, needs_lines=True)

    def forget(self, everything: bool = False) -> None:
        """Stop following the regions that backward has used."""
        self.waiting = [pair for pair in self.waiting if not everything and pair[0]() is not None]
        if everything:
            tracing.stop(self._on_event)

    def _can_afford(self) -> bool:
        return self.spent < _ALLOWANCE + _SHARE * (time.monotonic() - self.started)

    def _on_library_event(self, frame: FrameType, event: str, _: Any) -> Any:
        """For the frames between the user's call and the region. The latest region stands for all."""
        latest = self.waiting[-1] if self.waiting and self.library_line is not None else None
        if latest is not None and (region := latest[0]()) is not None and self._can_afford():
            start = time.thread_time()
            is_changed = any(
                change.path.group not in latest[1] for change in region.state.changes(with_ambient=False)
            )
            self.spent += time.thread_time() - start
            if is_changed:
                self._check(self.library_line)
        self.library_line = frames.Line(frame.f_code, frame.f_lineno or 0) if event == "line" else None
        return self._on_library_event

    def _on_event(self, frame: FrameType, event: str, _: Any) -> Any:
        if of_file(frame.f_code.co_filename) is not Origin.USER or compiler.is_compiling():
            return None
        if frame.f_code.co_name in ("__setattr__", "__setitem__"):  # The line that assigns says more.
            return None
        self._check()
        self.has_moved = True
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
            tracing.stop(self._on_event)
        return self._on_event

    def _check(self, library: frames.Line | None = None) -> None:
        start = time.thread_time()
        self.forget()
        for reference, known in self.waiting:
            region = reference()
            if region is None or self.line is None:
                continue
            for path in (change.path for change in region.state.changes() if change.path.group not in known):
                known.add(path.group)
                lines = (self.line, None if path.root is Root.AMBIENT else library)
                region.changed_at = {**region.changed_at, path.group: lines}
        self.spent += time.thread_time() - start

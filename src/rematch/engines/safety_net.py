"""Noticing engines that nothing covers: they turn gradients on inside backward, and build a graph there."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType

from rematch._support.origin import Origin, of_file
from rematch._torch import autograd, functions, threadstate
from rematch.engines import candidates
from rematch.engines.base import Current, Unchecked
from rematch.recompute import frames
from rematch.recompute.region import running

_WHY = "it builds a graph inside backward, with no function that rematch could follow from the forward"
# torch turns gradients on for the user in these: its decorators and its functional transforms.
_ON_BEHALF = ("contextlib.py", "_functorch" + os.sep, os.path.join("autograd", "functional.py"))
# Code that looks for a weight's accumulating node makes a view of the weight, and computes nothing.
_FINDS_NODE = frozenset({"_get_grad_fn_or_grad_acc", "get_gradient_edge", "next_functions"})


class _Thread(threading.local):
    covered = 0
    # Set during the backward of a Function that an engine follows, which then decides what is uncovered.
    on_graph: Callable[[], None] | None = None


thread = _Thread()


def note_covered() -> None:
    """An engine is about to hand a recomputation to its policy."""
    thread.covered += 1


def count() -> int:
    return thread.covered


def install(undo: ExitStack, current: Current) -> None:
    def on_enter(frame: FrameType) -> Callable[[], None] | None:
        file = frame.f_code.co_filename
        is_torchs = of_file(file) is Origin.PLATFORM and not any(part in file for part in _ON_BEHALF)
        if is_torchs or running.recomputing is not None or running.forward is not None:
            return None
        if not _FINDS_NODE.isdisjoint((*frame.f_code.co_names, *frame.f_code.co_varnames)):
            return None
        covered = thread.covered
        return lambda: on_graph() if covered == thread.covered else None

    def on_graph() -> None:
        if thread.on_graph is not None:
            thread.on_graph()
            return
        stack = frames.inside_backward()
        if stack.lines and (policy := current(while_tracing=True)) is not None:
            (place,) = frames.places(stack, "gradients are turned on here")
            called = frames.stack(within_region=False) if stack.preferred[0].origin else frames.Stack()
            users = [
                caller
                for caller in frames.places(called, "backward is called here")
                if caller.file != place.file
            ]
            policy.on_engine_event(Unchecked(f"`{place.function}`", _WHY, [*users, place]))
            if (cls := functions.class_of(autograd.current_node())) is not None:
                policy.shield(candidates.suspect, cls)

    threadstate.watch_enable_grad(undo, on_enter)

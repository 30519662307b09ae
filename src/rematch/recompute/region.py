"""One checkpointed call: its forward, and any number of attempts to compute it again."""

from __future__ import annotations

import threading
import traceback
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rematch._torch import checkpointing, engine, threadstate
from rematch._torch.tensors import storage_id
from rematch.recompute import frames
from rematch.recompute.digest import Digest, digest
from rematch.recompute.saved import Difference, Level, Recorder, Saved
from rematch.recompute.site import Site
from rematch.report.finding import Finding
from rematch.state.capture import Handed, State
from rematch.state.change import Change, Path, Root, Snapshot
from rematch.state.kinds.context import isolated
from rematch.state.kinds.streams import is_global


class _Thread(threading.local):
    recomputing: Region | None = None


_thread = _Thread()


def is_recomputing() -> bool:
    """Whether this thread is inside the recomputation of a region that rematch covers."""
    return _thread.recomputing is not None


def being_recomputed() -> Region | None:
    return _thread.recomputing


@dataclass(slots=True)
class Effect:
    """A change that a pass made to the state."""

    change: Change | None  # None once the values are no longer held
    path: Path
    before: Digest
    after: Digest


@dataclass(frozen=True)
class Recipe:
    """How to run one recomputation. The default is stock PyTorch's way."""

    restore: Sequence[Change] = ()
    to_end: bool = False
    context: Callable[[], AbstractContextManager[Any]] | None = None  # in place of that from `context_fn`


@dataclass(eq=False, slots=True)
class Attempt:
    """What one recomputation gave. The state is as it was before it."""

    boxes: list[list[Tensor]] = field(default_factory=list)  # the saved tensors, each replaceable
    output: Any = None
    error: Exception | None = None
    saved: list[Saved] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    redo: list[Snapshot] = field(default_factory=list)
    communicated: bool = False
    released: bool = False
    overwritten: dict[int, Callable[[], Finding]] = field(default_factory=dict)  # saved, then written to
    difference: Difference = field(default_factory=lambda: Difference(Level.EQUAL, []))

    def release(self) -> Attempt:
        """Free the activations, and keep only what was learned."""
        self.boxes.clear()
        self.output, self.released = None, True
        if self.error is not None:
            traceback.clear_frames(self.error.__traceback__)
        return self

    def keep_effects(self, groups: set[Hashable] | None = None) -> None:
        """Make the pass's side effects (or those in `groups`) happen after all."""
        with threadstate.Unobserved():
            changes = [change for part in self.redo for change in part.changes()]
            _write([change for change in changes if groups is None or change.path.group in groups])


class Region:
    def __init__(self, handed: Handed, site: Site, checked: bool, located: bool) -> None:
        """A `checked` call has its values compared; a `located` one also notes the line of each save."""
        self.call, self.site, self.checked, self.located = handed.call, site, checked, located
        self.state = State(handed, checked or site.thorough, site.streams)
        module = handed.first_module()
        self._module = None if module is None else weakref.ref(module)
        self.expected: list[Saved] | None = None
        self.forward_effects: dict[Hashable, Effect] = {}
        self.changed_at: dict[Hashable, frames.Line] = {}  # the user's line that changed each suspect
        self.input_error: Exception | None = None  # what torch raised on finding an input overwritten
        self.in_forward, self.is_converted = True, False
        self.pinned: ExitStack | None = None  # set where both passes keep TorchScript from optimising
        self.unpacking = -1  # which saved tensor backward asked for, in a checked call
        self.overwritten_inputs: list[Change] = []
        self.recorder = Recorder(located, early=True) if checked else None
        self.stack, self.autocast_cache = site.stack, False
        if checked:
            self.stack = site.stack = frames.stack(within_region=False) if located else site.stack
            self.autocast_cache = threadstate.autocast_cache_in_use()
            self._collectives = engine.collectives_issued()

    @property
    def module(self) -> torch.nn.Module | None:
        return self.stack.module if self._module is None else self._module()

    def end_forward(self, output: Any = None) -> None:
        drawn, self.in_forward = self.state.end_forward(), False
        if self.recorder is None:
            return
        recorder, self.recorder = self.recorder, None
        self._record_output(recorder, output)
        self.expected = recorder.finish(self.state)
        self.site.communicates |= engine.collectives_issued() != self._collectives
        known = [one.source for one in self.site.streams]
        self.site.streams += [one for one in drawn if is_global(one.source) and one.source not in known]
        for change in self.state.changes():
            self.site.thorough |= change.unannounced
            self.site.has_effects = True
            self.forward_effects[change.path.key] = Effect(
                None, change.path, digest(change.then), digest(change.now)
            )

    def _record_output(self, recorder: Recorder, output: Any) -> None:
        """A reentrant forward saves nothing, so its outputs stand for what it computed."""
        if self.call.reentrant:
            for value in output if isinstance(output, tuple | list) else [output]:
                if isinstance(value, Tensor):
                    recorder.add(value)

    def attempt(
        self,
        args: Sequence[Any],
        present: list[Snapshot],
        recipe: Recipe,
        recorder: Recorder | None = None,
        around: Callable[[Attempt], AbstractContextManager[Any]] | None = None,
    ) -> Attempt:
        """Recompute as `recipe` says, then put `present` back. An exception is returned, not raised."""
        attempt = Attempt()
        boxes, stop_at = attempt.boxes, None if recipe.to_end else self.call.stops_after
        record = None if recorder is None or self.call.reentrant else recorder.add

        def pack(tensor: Tensor) -> list[Tensor]:
            if len(boxes) == stop_at:  # The function caught the stop below and went on.
                raise checkpointing.StopEarly
            if record is not None:
                record(tensor)
            boxes.append([tensor.detach() if tensor.requires_grad else tensor])
            if len(boxes) == stop_at:
                raise checkpointing.StopEarly
            return boxes[-1]

        def run() -> None:
            with ExitStack() as stack:
                if recipe.restore:
                    _restore(recipe.restore, stack)
                if self.pinned is not None:
                    stack.enter_context(torch.jit.optimized_execution(False))
                try:
                    with (
                        checkpointing.collecting(pack, _unbox),
                        torch.enable_grad(),
                        around(attempt) if around else nullcontext(),
                    ):
                        attempt.output = self.call.run(self._own(args), recipe.context and recipe.context())
                except checkpointing.StopEarly:
                    pass
                except Exception as error:
                    attempt.error = error
                if recorder is not None:
                    self._record_output(recorder, attempt.output)
                    attempt.saved = recorder.finish(self.state)

        outer, _thread.recomputing = _thread.recomputing, self
        collectives = 0 if recorder is None else engine.collectives_issued()
        try:
            isolated(run)
        finally:
            _thread.recomputing = outer
            if recorder is None and attempt.error is None and not self.site.has_effects:
                # What the forward left unchanged, the same function will not change now.
                present = [part for part in present if part not in self.state.parts]
            self._put_back(attempt, present, recipe.restore, described=recorder is not None)
        attempt.communicated = recorder is not None and engine.collectives_issued() != collectives
        return attempt

    def _own(self, args: Sequence[Any]) -> Sequence[Any]:
        """An input that has been overwritten once must not be overwritten again by each attempt."""
        if self.input_error is None:
            return args
        spoilt = {id(change.now) for change in self.overwritten_inputs if change.restore is None}
        return [arg.clone() if id(arg) in spoilt else arg for arg in args]

    def accept_overwritten_inputs(self, error: Exception) -> bool:
        """Note which positional tensors torch refused, if any of them has indeed changed."""
        inputs = set(map(id, self.call.args))
        self.overwritten_inputs = [
            c for c in self.state.changes() if id(c.now) in inputs and isinstance(c.now, Tensor)
        ]
        self.input_error = error.with_traceback(None) if self.overwritten_inputs else None
        return self.input_error is not None

    def _put_back(
        self, attempt: Attempt, present: list[Snapshot], restored_now: Sequence[Change], described: bool
    ) -> None:
        with threadstate.Unobserved() if present else nullcontext():
            changed = [(part, found) for part in present if (found := part.changes())]
            if not changed:
                return
            changes = [change for _, found in changed for change in found]
            if described:
                restored = {change.path.key for change in restored_now}
                self.site.has_effects |= any(change.path.key not in restored for change in changes)
                attempt.effects = [Effect(c, c.path, digest(c.then), digest(c.now)) for c in changes]
            if described or self.site.left_alone:
                attempt.redo = [after for part, _ in changed if (after := part.again()) is not None]
            _protect(attempt.boxes, changes)
            _write(changes)


def _unbox(box: list[Tensor]) -> Tensor:
    return box[0]


def _restore(changes: Sequence[Change], stack: ExitStack) -> None:
    # Guards must be entered and left outside `Unobserved`, which is a guard itself; and modes go in last.
    for change in changes:
        if change.path.root is Root.DISPATCH and change.restore is not None:
            change.restore(stack)
    with threadstate.Unobserved():
        _write([change for change in changes if change.path.root not in (Root.DISPATCH, Root.AMBIENT)])
    for change in changes:
        if change.path.root is Root.AMBIENT and change.restore is not None:
            change.restore(stack)


def _write(changes: Sequence[Change]) -> None:
    with ExitStack() as unused:
        for change in changes:
            if change.restore is not None:
                change.restore(unused)


def _protect(boxes: list[list[Tensor]], changes: list[Change]) -> None:
    """Backward must see what the pass computed with, also in a buffer that is about to be written back."""
    rewritten = {storage_id(change.tensor): change for change in changes if change.tensor is not None}
    for box in boxes if rewritten else ():
        if (change := rewritten.get(storage_id(box[0]))) is not None:
            live: Any = change.tensor
            # Autograd keeps a weight itself, not its `.data`: without checkpointing, backward sees the swap.
            is_weight = live.requires_grad and (live.shape, live.stride()) == (box[0].shape, box[0].stride())
            box[0] = live if is_weight else box[0].clone()

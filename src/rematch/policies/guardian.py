"""The part that `run` and `explain` share: turning torch's checkpoint calls into regions."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from rematch._torch import checkpointing, compiler, engine, threadstate
from rematch._torch.checkpointing import FrameCall, Unpack
from rematch.diagnosis import observed, reentrant
from rematch.recompute.region import Attempt, Recipe, Region, being_recomputed
from rematch.recompute.site import Site, Sites
from rematch.report.finding import Finding, RecomputationError
from rematch.state.capture import Handed
from rematch.state.change import Change

# A region whose graph was only partly used by backward stays alive, and may keep itself alive through the
# state it holds. So it gives that state up, this many backward passes after the one that freed its graph.
SPENT_FOR = 8


class Guardian:
    """Decides which calls are checked, and what happens when backward asks for a recomputation."""

    outranks = False  # whether it keeps the calls when another guardian is installed after it

    def __init__(self) -> None:
        self.sites = Sites()
        self._backward, self._backwards = -1, 0
        self._spent: deque[tuple[int, weakref.ref[Hooks]]] = deque()

    def wants_check(self, site: Site) -> bool:
        raise NotImplementedError

    def recompute(self, region: Region, args: Sequence[Any]) -> Attempt:
        raise NotImplementedError

    def on_reentrant(self, apply: Callable[..., Any], fn: Any, preserve_rng: bool, *args: Any) -> Any:
        raise NotImplementedError

    def survived(self, finding: Callable[[], Finding]) -> None:
        """Stock PyTorch would have failed here, and rematch carried on."""
        raise NotImplementedError

    def failed(self, finding: Finding, error: Exception | None = None) -> None:
        """The gradients cannot be made right. `error` is what the program is about to raise."""
        raise NotImplementedError

    def for_call_site(self) -> Guardian:
        """The guardian for a call of `rematch.checkpoint`."""
        return self

    def skipped(self) -> None:
        """A call was left to torch, because it was traced rather than run."""

    def forward_ended(self, region: Region) -> None:
        """Called once for each region that began, whether or not its forward completed."""

    def begin(self, handed: Handed) -> Region:
        site, outer = self.sites.of(handed.anchors()), being_recomputed()
        # Only a reentrant recomputation is followed by a backward through the regions inside it.
        is_real = outer is None or outer.call.reentrant
        checked = is_real and self.wants_check(site) and not engine.is_capturing()
        region = Region(handed, site, checked, located=site.is_new or self.outranks)
        if (
            region.state.is_reconfigured
            and is_real
            and not checked
            and not engine.is_capturing()
            and site.surprise()
        ):
            return Region(Handed(handed.call), site, checked=True, located=True)
        return region

    def on_frame(self, call: FrameCall) -> Hooks:
        return Hooks(self, self.begin(Handed(call)))

    def plain_recipe(self, region: Region, changes: Sequence[Change]) -> Recipe:
        """The forward's state, and whatever else this site is known to need."""
        site, count = region.site, region.call.stops_after
        if count is not None and count not in site.checked_counts and not region.checked:
            site.check_next |= site.surprise()
        # Stopping early is only known to be safe where a checked call saved as many tensors. Running on
        # is not safe where that could issue a collective on this rank alone.
        to_end = site.runs_to_end or (
            count not in site.checked_counts and not (region.checked or site.communicates)
        )
        return Recipe(
            changes, to_end, nullcontext if site.ignores_selection and region.call.selective else None
        )

    def run_reentrant(self, apply: Callable[..., Any], region: Region, args: Sequence[Any]) -> Any:
        """Make a reentrant call as torch does, with the region around both of its passes."""
        call, passes = region.call, iter([True])

        def run(*inputs: Any) -> Any:
            if not next(passes, False):
                region.site.note_backward(engine.backward_id())
                with guarding(self):
                    output = _raising(self.recompute(region, inputs)).output
                if finding := reentrant.endless(region, output):
                    self.failed(finding)
                    raise RecomputationError(finding)
                return output
            try:
                output = call.fn(*inputs)
                region.end_forward(output)
            finally:
                self.forward_ended(region)
            return output

        run.region = region  # type: ignore[attr-defined]
        return apply(run, call.preserves_rng, *args)

    def note_recomputed(self, hooks: Hooks, site: Site) -> None:
        backward = engine.backward_id()
        site.note_backward(backward)
        if backward != self._backward:
            self._backward, self._backwards = backward, self._backwards + 1
            with _lock:
                while self._spent and self._spent[0][0] + SPENT_FOR < self._backwards:
                    if (old := self._spent.popleft()[1]()) is not None:
                        old.region = None
        if backward >= 0 and not engine.keeps_graph():
            self._spent.append((self._backwards, weakref.ref(hooks)))


class Hooks:
    """Stands between autograd and torch's hooks for one non-reentrant call."""

    def __init__(self, guardian: Guardian, region: Region) -> None:
        self.guardian, self.site = guardian, region.site
        self.region: Region | None = region
        self.hands_out_twice = region.checked or region.site.unpacks_twice
        self.is_converted = self._raised = False
        self._overwritten: dict[int, Callable[[], Finding]] = {}
        self._kept: list[weakref.ref[Any]] = []
        self._kept_for = 0

    def watch_hooks(self, pack: Callable[[Tensor], Any], unpack: Unpack) -> tuple[Any, Unpack]:
        recorder = self.region.recorder if self.region else None

        def recording_pack(tensor: Tensor) -> Any:
            holder = pack(tensor)
            holder.index = len(recorder.saved)  # type: ignore[union-attr]
            recorder.add(tensor)  # type: ignore[union-attr]
            return holder

        # This closure must not name itself: a cycle would keep the inputs alive until the next collection.
        def watched_unpack(holder: Any) -> Tensor:
            if recorder is not None and self.region is not None:
                self.region.unpacking = holder.index
            try:
                tensor = unpack(holder)
            except Exception as error:
                tensor = self._recover(error, holder, unpack)
            if self.hands_out_twice:
                self._keep(holder, tensor)
            return tensor

        return (pack if recorder is None else recording_pack), watched_unpack

    def end_forward(self, completed: bool) -> None:
        region: Any = self.region
        try:
            if completed:
                region.end_forward()
            elif region.recorder is not None:
                region.recorder.tensors.clear()
        finally:
            self.guardian.forward_ended(region)

    def recompute(self, *args: Any) -> None:
        region, self._raised = self.region, True
        if region is None:
            raise RuntimeError(
                f"rematch no longer holds this region's state: a backward pass freed its graph more than {SPENT_FOR} "
                "backward passes ago. Pass retain_graph=True to that one."
            )
        self.guardian.note_recomputed(self, region.site)
        if region.call.spent_results:
            self.guardian.survived(lambda: observed.second_backward(region))
        with guarding(self.guardian):
            attempt = _raising(self.guardian.recompute(region, args))
        self._raised = False
        self._overwritten = attempt.overwritten
        call: Any = region.call
        call.deliver([box[0] for box in attempt.boxes])

    def _keep(self, holder: Any, tensor: Tensor) -> None:
        """Keep a tensor while a hand-written backward runs, in case that asks for it again."""
        if self._overwritten and (finding := self._overwritten.get(getattr(holder, "index", -1))):
            self.guardian.failed(finding())
        node = engine.current_node()
        if id(node) != self._kept_for:
            for reference in self._kept:
                if (earlier := reference()) is not None:
                    earlier.kept = None
            self._kept, self._kept_for = [], id(node)
        if node is None or engine.is_custom(node):
            holder.kept = tensor
            self._kept.append(weakref.ref(holder))

    def _recover(self, error: Exception, holder: Any, retry: Unpack) -> Tensor:
        region, raised, self._raised = self.region, self._raised, False
        if region is None or raised or isinstance(error, RecomputationError):
            raise error
        if checkpointing.is_double_unpack(error):
            self.site.unpacks_twice = True
            if (kept := getattr(holder, "kept", None)) is not None:
                if not self.is_converted:
                    self.guardian.survived(lambda: observed.double_unpack(region, holder))
                return kept
            self.guardian.failed(observed.double_unpack(region, holder), error)
        elif checkpointing.is_input_overwritten(error):
            if region.input_error is None and region.accept_overwritten_inputs(error):
                call: Any = region.call
                call.bypass_input_check()
                return retry(holder)
        elif isinstance(error, checkpointing.CheckpointError) and region.expected is None:
            self.guardian.failed(observed.unchecked_failure(region, error), error)
        raise error


def _raising(attempt: Attempt) -> Attempt:
    if attempt.error is not None:
        error, attempt.error = attempt.error, None
        raise error
    return attempt


# Which guardian gets a call: the one that this thread is inside of, else the process's latest.


class _Thread(threading.local):
    guardian: Guardian | None = None


_thread = _Thread()
_lock = threading.RLock()
_process: list[Guardian] = []
_patches = ExitStack()
_users = 0


def current() -> Guardian | None:
    return _thread.guardian or (_process[-1] if _process else None)


def _guardian() -> Guardian | None:
    guardian = current()
    if guardian is None or compiler.is_compiling():
        return None
    if threadstate.is_tracing():
        guardian.skipped()
        return None
    return guardian


def _on_frame(call: FrameCall) -> Hooks | None:
    guardian = _guardian()
    return None if guardian is None else guardian.on_frame(call)


def _on_reentrant(apply: Callable[..., Any], *args: Any) -> Any:
    guardian = _guardian()
    return (
        apply(*args)
        if guardian is None or not torch.is_grad_enabled()
        else guardian.on_reentrant(apply, *args)
    )


def _hold_patches(change: int) -> None:
    global _users
    with _lock:
        if _users == 0:
            checkpointing.check_internals()
            checkpointing.intercept(_patches, _on_frame, _on_reentrant)
            compiler.hide_from_dynamo(_patches)
        _users += change
        if _users == 0:
            _patches.close()


class guarding:
    """Give `guardian` the calls that this thread makes inside a `with` block."""

    def __init__(self, guardian: Guardian) -> None:
        self.guardian = guardian

    def __enter__(self) -> None:
        _hold_patches(+1)
        self.outer, _thread.guardian = _thread.guardian, self.guardian

    def __exit__(self, *error: object) -> None:
        _thread.guardian = self.outer
        _hold_patches(-1)


def install(undo: ExitStack, guardian: Guardian) -> None:
    """Give `guardian` the calls of every thread until `undo` closes."""
    _hold_patches(+1)
    undo.callback(_hold_patches, -1)
    with _lock:
        _process[:] = sorted([*_process, guardian], key=lambda one: one.outranks)
    undo.callback(_process.remove, guardian)

"""torch's non-reentrant checkpoint, by whichever function or wrapper it is reached."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from rematch._torch import autograd, checkpointing, devices
from rematch._torch.checkpointing import KEPT, Frame, Pack, Unpack, take
from rematch._torch.threadstate import Unobserved
from rematch.engines import dialects
from rematch.engines.base import (
    Current,
    Holding,
    Policy,
    ResultsSpent,
    Stop,
    Unpacked,
    UnpackedTwice,
    raise_if_stopped,
)
from rematch.engines.contexts import Contents
from rematch.recompute.attempt import Attempt
from rematch.recompute.call import Call, Selection, Traits
from rematch.recompute.region import Region
from rematch.recompute.site import Fact


class _Thread(threading.local):
    converted: list[Region] | None = None  # set between `run_converted` and the frame that it makes


_thread = _Thread()


class BackwardInForward(RuntimeError):
    """A converted forward ran a backward pass of its own, which the script's own mode serves better."""


def install(undo: ExitStack, current: Current) -> None:
    def on_frame(frame: Frame, args: Sequence[Any]) -> _Listener | None:
        converted, _thread.converted = _thread.converted, None
        if (policy := current()) is None:
            return None
        dialect = frame.context_fn and dialects.of_context(frame.context)
        traits = Traits(
            True, frame.preserves_rng, converted is not None, True, dialect, True, frame.replays_device
        )
        call = _FrameCall(frame, args, traits)
        region = policy.begin(call)
        if region is not None and converted is not None:
            converted.append(region)
        if region is None:
            return None
        holding = None if policy.budget is None else policy.shield(policy.budget.hold, region, frame, args)
        return _Listener(policy, region, call, holding)

    checkpointing.intercept_frames(undo, on_frame)


def run_converted(call: Call, args: Sequence[Any], regions: list[Region]) -> Any:
    """Make another engine's call through this one. Its region, if it gets one, is added to `regions`."""
    _thread.converted = regions
    try:
        return checkpointing.checkpoint(
            call.fn, *args, use_reentrant=False, preserve_rng_state=call.traits.replays_rng
        )
    except BaseException as error:
        checkpointing.end_failed_forward(error)
        raise
    finally:
        _thread.converted = None


class _FrameCall(Call):
    def __init__(self, frame: Frame, args: Sequence[Any], traits: Traits) -> None:
        super().__init__(frame.fn, args, frame.kwargs, traits)
        self.frame = frame
        self.unspent: Contents | None = None  # of the recomputation's context, while a policy may run passes

    @property
    def stops_after(self) -> int | None:
        return len(self.frame.holders) if self.frame.stops_early else None

    @property
    def selection(self) -> Selection | None:
        contexts = self.frame.context_fn
        if contexts is None:
            return None
        return Selection(lambda: contexts()[0], checkpointing.is_selective(self.frame.context))

    def run(self, args: Sequence[Any], context: AbstractContextManager[Any] | None) -> Contents | None:
        """torch drops the function's output. In its place comes what the pass has left in its context."""
        if self.unspent is not None:
            self.unspent.put_back()
        try:  # noqa: SIM105
            self.frame.run(args, context)
        except checkpointing.StopEarly:
            pass
        return self.unspent and Contents(self.frame.context)

    def has_kept_results(self) -> bool:
        return any(checkpointing.kept_results(self.frame.context))

    def is_unused(self, at: int) -> bool:
        return self.frame.is_freed(at)

    def when_done(self, action: Callable[[], object]) -> None:
        action()  # Backward runs through the forward's graph, which has all that it needs in the saved tensors.


class _Listener:
    """Stands between autograd and torch's hooks for one call."""

    def __init__(self, policy: Policy, region: Region, call: _FrameCall, holding: Holding | None) -> None:
        self.policy, self.region, self.call, self.frame, self.holding = (
            policy,
            region,
            call,
            call.frame,
            holding,
        )
        facts = region.site.facts
        self._is_watchful = region.checked or call.traits.is_converted or Fact.UNPACKS_TWICE in facts
        self._is_recomputing = self._results_are_spent = False
        self._kept: list[weakref.ref[Any]] = []
        self._kept_for = 0
        if not region.checked:
            self.frame.skip_metadata()

    def wrap_hooks(self, pack: Pack, unpack: Unpack) -> tuple[Pack, Unpack]:
        region, holding = self.region, self.holding
        recorder, count = region.recorder, itertools.count().__next__

        def recording_pack(tensor: Tensor) -> Any:
            holder = pack(tensor)
            holder.index = count()
            try:
                recorder.add(tensor)
                if holding is not None:
                    with Unobserved():
                        holding.add(holder, tensor)
            except Exception as error:
                recorder.fault = error
            return holder

        # This closure must not name itself: a cycle would keep the inputs alive until the next collection.
        def watched_unpack(holder: Any) -> Tensor:
            if holding is not None and (tensor := holding.unpack(holder)) is not None:
                return tensor
            tensor = take(holder)
            if tensor is None:
                region.unpacking = holder.index
                try:
                    tensor = unpack(holder)
                except Exception as error:
                    tensor = self._recover(error, holder, unpack)
            if self._is_watchful:
                self._keep(holder, tensor)
            return tensor

        return recording_pack, watched_unpack

    def end_forward(self, error: BaseException | None) -> None:
        self.policy.end_forward(self.region, None, error)
        if self.holding is not None:
            self.policy.shield(self.holding.end_forward, error is not None)

    def recompute(self, *args: Any) -> None:
        region, frame, self._is_recomputing = self.region, self.frame, True
        asked = region.unpacking
        if region.in_forward and region.call.traits.is_converted:
            raise BackwardInForward
        if self._results_are_spent:
            raise_if_stopped(self.policy.on_region_event(region, ResultsSpent()))
        is_single_use = frame.context_fn is not None and not checkpointing.is_renewable(frame.context)
        ask = self._ask_with_context if is_single_use else partial(self.policy.recompute, region)
        outcome = ask(args) if self.holding is None else self._ask_under_budget(self.holding, ask, args)
        if not isinstance(outcome, Attempt):
            raise_if_stopped(outcome)
            frame.run_as_stock(args)
        else:
            frame.deliver(outcome.boxes, asked)
            self._is_watchful |= region.recomputed is not None or bool(region.on_unpack)
            # A selective checkpoint hands out its results once, so a second backward must recompute them all.
            if frame.context_fn is not None and checkpointing.is_selective(frame.context):
                self._results_are_spent = any(checkpointing.kept_results(frame.context))
                frame.drop_context()
        self._is_recomputing = False

    def _ask_under_budget(
        self, holding: Holding, ask: Callable[..., Any], args: Sequence[Any]
    ) -> Attempt | Stop | None:
        self.policy.shield(holding.before_recomputation)
        outcome: Attempt | Stop | None = ask(args)
        is_full = isinstance(outcome, Stop) and devices.is_out_of_memory(outcome.error)
        # Other ranks would not repeat their collectives.
        if is_full and Fact.FORWARD_COMMUNICATES not in self.region.site.facts and holding.frees_memory():
            outcome = ask(args)
        if isinstance(outcome, Attempt):
            self.policy.shield(holding.after_recomputation, outcome)
        return outcome

    def _ask_with_context(self, args: Sequence[Any]) -> Attempt | Stop | None:
        """A context may hand out what the forward kept only once, as torch-remat's does. Each pass gets it whole."""
        call, frame = self.call, self.frame
        call.unspent = unspent = Contents(frame.context)
        try:
            outcome = self.policy.recompute(self.region, args)
        finally:
            call.unspent = None
        (outcome.output if isinstance(outcome, Attempt) else unspent).put_back()
        return outcome

    def _keep(self, holder: Any, tensor: Tensor) -> None:
        """Keep a tensor while a hand-written backward runs, in case that asks for it again."""
        recomputed = self.region.recomputed
        if holder.index in self.region.on_unpack or (
            recomputed is not None and holder.index in recomputed.overwritten
        ):
            raise_if_stopped(self.policy.on_region_event(self.region, Unpacked(holder.index)))
        node = autograd.current_node()
        if id(node) != self._kept_for:
            for reference in self._kept:
                if (earlier := reference()) is not None:
                    earlier.handles.pop(KEPT, None)
            self._kept, self._kept_for = [], id(node)
        if node is None or autograd.is_custom(node):
            holder.handles[KEPT] = tensor
            self._kept.append(weakref.ref(holder))

    def _recover(self, error: Exception, holder: Any, retry: Unpack) -> Tensor:
        """Carry on where torch refuses, before or after the recomputation, what rematch can serve."""
        region, is_own, self._is_recomputing = self.region, self._is_recomputing, False
        if not is_own and checkpointing.is_double_unpack(error):
            region.site.learn(Fact.UNPACKS_TWICE)
            kept = holder.handles.get(KEPT)
            raise_if_stopped(
                self.policy.on_region_event(
                    region, UnpackedTwice(holder.index, error if kept is None else None)
                )
            )
            if kept is not None:
                return kept
        is_refused = not is_own and region.refusal is None and checkpointing.is_input_overwritten(error)
        if is_refused and region.note_refusal(error):
            self.frame.bypass_input_check(region.call.args)
            return retry(holder)
        raise error

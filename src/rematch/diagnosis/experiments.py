"""Experiments on one region: recompute it with some of the forward's state put back, and compare."""

from __future__ import annotations

import time
from collections.abc import Container, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from rematch._support import signals
from rematch._support.origin import is_platform_module
from rematch._torch import compiler, distributed
from rematch._torch.tensors import storage_id
from rematch._torch.threadstate import Unobserved
from rematch.diagnosis.op_trace import UNSEEN, Communicates, OpTrace, Untraceable
from rematch.diagnosis.threads import OtherThreads, is_stray, without_bookkeeping
from rematch.recompute import frames, order
from rematch.recompute.attempt import Around, Attempt, recompute
from rematch.recompute.decisions import Playback, Use
from rematch.recompute.difference import Difference, Level, all_differing
from rematch.recompute.digest import digest
from rematch.recompute.region import Region, running
from rematch.recompute.saved import PassRecord, Recorder
from rematch.recompute.site import STOCK, Conditions, Fact
from rematch.recompute.writes import holding_signals, undo, undo_after_backward
from rematch.state.change import ATOMS, Aspect, Change, Label, Path, Root, Snapshot
from rematch.state.kinds import detached
from rematch.state.kinds.references import References
from rematch.state.kinds.tensors import Tensors
from rematch.state.search.code import ANY_NAME
from rematch.state.search.walk import Feature


class Lab:
    """One region at one moment, the present, from which any number of passes can start.

    `attempt` leaves the state as its pass left it, and must be followed by `accept` or `discard` before the next.
    `run` and all that build on it return to the present by themselves.
    """

    def __init__(
        self,
        region: Region,
        args: Sequence[Any],
        threads: OtherThreads,
        wanted: Container[int] = (),
        present: list[Snapshot] | None = None,
    ) -> None:
        """`wanted` has the ids of large tensors that are worth a copy, since a pass may write them.

        The short path gives its own snapshots as `present`, having found that nothing has changed.
        """
        self.region, self.args, self.threads, self._wanted = region, args, threads, wanted
        self.expected = region.expected or PassRecord()
        self.everything, self.present = region.state.survey(wanted) if present is None else ([], present)
        self._unseen = self.everything
        if region.input_attributes:
            lost = detached.lost(region.input_attributes, args)
            self.everything = self.everything + [
                change for change in lost if region.state.mentions(change.path.step)
            ]
        self.changes = [change for change in self.everything if change.restore is not None]
        self.compares = True  # False for inputs that the forward never had
        self.is_guess = False  # the first pass gets the forward's state untried, since there can be no second
        self.seconds = 0.0  # how long the latest pass took
        self._open: Attempt | None = None
        self._errors: list[Exception] = []  # of discarded passes
        # ZeRO-3 loses track of a repeated pass.
        self._communicates = (
            Feature.ZERO3 in region.state.features or Fact.EXCHANGES_UNSEEN in region.site.facts
        )
        self._scouted: dict[tuple[bool, frozenset[int]], bool] = {}

    def here(self) -> Lab:
        """A lab whose present is the state as it is now."""
        lab = Lab(self.region, self.args, self.threads, self._wanted)
        lab._communicates, lab.seconds, lab._errors = self._communicates, self.seconds, self._errors
        return lab

    # The suspects.

    def groups(self, changes: Sequence[Change] | None = None) -> dict[Label, list[Change]]:
        found: dict[Label, list[Change]] = {}
        for change in self.changes if changes is None else changes:
            found.setdefault(change.path.group, []).append(change)
        return found

    def from_outside(self) -> list[Change]:
        """The changes that the region's own forward did not make."""
        return [
            change
            for change in self.changes
            if self.region.counterpart(change) is None and not self.is_managed(change)
        ]

    def recurring(self) -> list[Change]:
        """All changes but those that look like an initialisation, which it could do harm to run again."""
        return [
            change for change in self.changes if not (self._initialises(change) or self.is_managed(change))
        ]

    def seen(self, conditions: Conditions) -> list[Change]:
        """The changes that a pass under these conditions may read, and that only outside code has made.

        A random stream that the forward drew from and that nobody has rewound is among them.
        """
        return [
            change
            for change in self.everything
            if (change.path.aspect is Aspect.STREAM or self.region.counterpart(change) is None)
            and not (change in conditions.restore or self.is_managed(change))
            and self.may_read(change)
        ]

    def may_read(self, change: Change) -> bool:
        path, state = change.path, self.region.state
        ran = self.region.modules_run or self.region.site.modules_run
        if path.pattern in self.threads.foreign or state.is_output(path):
            return False
        # A weight that is frozen by now gets no gradient in any case.
        if path.aspect is Aspect.REQUIRES_GRAD:
            return not change.then
        # Libraries' own context variables differ in every GPU run, merely because backward has its own thread.
        if path.root is Root.AMBIENT and isinstance(change.place, ContextVar):
            return change.place.name in state.variables
        if path.root is not Root.MODULE or path.aspect is Aspect.STREAM:
            return True
        if ran is not None and id(path.module) not in ran and not state.reads(path.name):
            return False
        # torch's own code is not searched for names.
        is_torchs = any(is_platform_module(kind.__module__) for kind in type(path.module).__mro__[:-2])
        name = path.chain()[1].step
        return is_torchs or path.aspect is Aspect.HOOK or state.reads(name) or state.mentions(ANY_NAME)

    def is_managed(self, change: Change) -> bool:
        """Whether the engine or the script has set this place for the pass: a phase flag, or a rewound stream."""
        if change.path.aspect is Aspect.STREAM:
            is_rewound = all(other.place != change.place for other in self.everything)
            return is_rewound and change.path.key in self.region.writes
        return change.path.pattern in self.region.site.engine_owned

    def _initialises(self, change: Change) -> bool:
        first, path = self.region.counterpart(change), change.path
        is_first_use = first is not None and (first.is_first_use or path.aspect is Aspect.SETTING)
        return (is_first_use and path.root is not Root.ARGUMENT) or path.pattern in self.threads.foreign

    def is_idle(self, path: Path) -> bool:
        """Whether this place belongs to a module that the forward was seen not to run."""
        ran = self.region.modules_run
        return ran is not None and path.root is Root.MODULE and id(path.module) not in ran

    # One pass.

    def attempt(
        self,
        conditions: Conditions,
        recorder: Recorder | None,
        around: Around | None = None,
        for_backward: bool = False,
        wait: bool = True,
    ) -> Attempt:
        """Recompute and compare. Unless `wait`, values on an accelerator are left unread."""
        region, restore = self.region, conditions.restore
        if restore or region.writes or not for_backward:
            running.signal_holds.append(signals.hold())
        if self._unseen:
            self.present += region.state.present_behind(
                [change for change in self._unseen if change not in restore]
            )
            self._unseen = [change for change in self._unseen if change in restore]
        if rewound := {id(change.now) for change in restore if change.in_tensor}:
            for part in self.present:
                if isinstance(part, Tensors):
                    part.distrust(rewound)
        attempt = self._open = Attempt(conditions)
        if region.tape.decisions and self.compares:
            use = Use.WATCH if not conditions.replays else Use.REPLAY if wait or self.is_on_cpu else Use.TRUST
            attempt.playback = Playback(region.tape, use, region.kernel_rounding())
        isolate = not for_backward or any(change.path.root is Root.AMBIENT for change in self.everything)
        start = time.perf_counter()
        recompute(region, self.args, attempt, recorder, around, region.expected, isolate)
        self.seconds = time.perf_counter() - start
        return self.finish(attempt, recorder is not None, wait)

    def attempt_for_backward(self, conditions: Conditions, wait: bool = True) -> Attempt:
        overwritten, region = self.expected.overwritten, self.region
        is_located = region.located and Feature.COMPILED in region.state.features
        recorder = Recorder(
            located=is_located, is_early=(lambda at, _: at in overwritten) if overwritten else None
        )
        return self.attempt(conditions, recorder, for_backward=True, wait=wait)

    def finish(self, attempt: Attempt, is_recorded: bool = True, wait: bool = True) -> Attempt:
        """Note what a pass that has just ended wrote, and how it differs from the forward."""
        region, restore, self._open = self.region, attempt.conditions.restore, attempt
        if attempt.communicated or isinstance(attempt.error, order.OutOfOrder):
            self._communicates = True
            region.site.learn(Fact.RECOMPUTATION_COMMUNICATES)
            if region.checked:
                order.publish(region.collectives, *attempt.collectives)
        # Skip the full diff unless the region writes state. References are checked in any case, since early stop
        # may have skipped the line that resets one.
        is_busy = restore or region.writes or region.checked or Fact.STOPS_HALF_DONE in region.site.facts
        if is_busy or not all(part.is_current() for part in self.present if type(part) is References):
            attempt.writes = region.state.since(self.present)
        if attempt.error is not None:
            attempt.difference = self.region.comparison(
                attempt.saves, attempt.conditions, attempt.playback
            ).with_flips(Difference(Level.ERROR, [len(attempt.saves)]))
        elif is_recorded and region.expected is not None:
            self.compare(attempt, wait)
            if attempt.difference.level is Level.VALUES and region.learn_input_noise(
                region.input_gap(self.args)
            ):
                self.compare(attempt)
            if (
                region.ctx_tensors
                and region.call.traits.forward_has_grad
                and attempt.difference.level <= Level.ROUNDING
                and (stale := self._stale_on_ctx(attempt))
            ):
                attempt.difference = Difference(Level.VALUES, on_ctx=stale)
        return attempt

    @property
    def is_on_cpu(self) -> bool:
        return all(found.sample.is_cpu for found in self.expected.prints.values())

    def compare(self, attempt: Attempt, wait: bool = True) -> None:
        comparison = self.region.comparison(attempt.saves, attempt.conditions, attempt.playback)
        if wait or self.is_on_cpu or comparison.of_forms():
            attempt.difference = comparison.now()
        else:
            attempt.unread = comparison.for_later()

    def _stale_on_ctx(self, attempt: Attempt) -> Path | None:
        """A tensor on `ctx` must hold the forward's values, if the pass wrote it or put those values elsewhere."""
        written = [write.now for write in attempt.writes if write.in_tensor]
        for tensor, path, values in self.region.ctx_tensors:
            if not digest(tensor).matches(values) and any(
                item is tensor or digest(item).matches(values) for item in written
            ):
                return path
        return None

    def accept(self, attempt: Attempt) -> None:
        """Put back what was restored. `attempt.writes` is left with the pass's other writes, which stand."""
        self._open = None
        if not attempt.conditions.restore:
            return
        ours, attempt.writes = self._restored(attempt)
        kept = {id(tensor.tensor) for tensor in self.region.ctx_tensors}
        undo([change for change in ours if not change.in_tensor])
        if on_ctx := [change for change in ours if change.in_tensor and id(change.now) in kept]:
            undo_after_backward(on_ctx)
        if tensors := [change for change in ours if change.in_tensor and id(change.now) not in kept]:
            boxes = attempt.boxes
            self.region.call.when_done(holding_signals(lambda: undo(tensors, boxes)))

    def discard(self, attempt: Attempt, leave: Container[Label] = ()) -> Attempt:
        """Free the pass's activations and take back what it wrote, except at places with a key in `leave`."""
        self._open, region = None, self.region
        attempt.release()
        self._errors += filter(None, [attempt.error])
        attempt.writes = region.state.since(self.present)
        everything = attempt.writes
        ours, others = self._restored(attempt)
        self.threads.watch(region, others, self.seconds)
        allowed = without_bookkeeping(region, everything)
        undo(
            ours
            + [
                change
                for change in self.threads.own(region, others)
                if change in allowed and change.path.key not in leave
            ]
        )
        return attempt

    def abandon(self) -> None:
        """Return to the present, if an exception has left a pass open."""
        if self._open is not None:
            self.discard(self._open)

    def forget_errors(self, raised: Exception | None) -> None:
        """A traceback leads back to this lab, and that cycle would hold the region's inputs until a collection."""
        for error in self._errors:
            if error is not raised:
                error.__traceback__ = None

    def _restored(self, attempt: Attempt) -> tuple[list[Change], list[Change]]:
        """The pass's writes that follow from restoring, and the rest."""
        restore, region = attempt.conditions.restore, self.region
        earlier = {change.place or change.path.key: change.then for change in restore}
        groups = {change.path.group for change in restore}
        allowed = without_bookkeeping(region, attempt.writes)
        ours: list[Change] = []
        others: list[Change] = []
        for write in attempt.writes:
            place = write.place or write.path.key
            follows = place in earlier or (
                write.path.group in groups and region.counterpart(write) is not None
            )
            is_untouched = place in earlier and write.now_is(earlier[place])
            is_anothers = (
                place in earlier and not is_untouched and type(write.now) in ATOMS and is_stray(region, write)
            )
            (ours if follows and (write in allowed or is_untouched) and not is_anothers else others).append(
                write
            )
        return ours, others

    # Experiments.

    def run(self, conditions: Conditions, around: Around | None = None) -> Attempt:
        """One pass for its own sake, described in full and compared with the forward."""
        return self.discard(self.attempt(conditions, Recorder(located=True), around))

    def matches(self, conditions: Conditions) -> bool:
        return self.scout(conditions) and self.run(conditions).difference.level <= Level.ROUNDING

    @property
    def has_communicated(self) -> bool:
        return self._communicates

    @property
    def is_unrepeatable(self) -> bool:
        """Whether a second recomputation could issue a collective that the other ranks do not."""
        facts = self.region.site.facts
        is_untried = Fact.FORWARD_COMMUNICATES in facts and Fact.RECOMPUTES_ALONE not in facts
        return self._communicates or is_untried or Fact.RECOMPUTATION_COMMUNICATES in facts

    def scout(self, conditions: Conditions = STOCK) -> bool:
        """Whether this rank may run such a pass alone. With other ranks about, it finds out by running one.

        That pass is stopped short of any collective.
        """
        if self._communicates or not distributed.is_distributed():
            return not self._communicates
        is_risky = Fact.FORWARD_COMMUNICATES in self.region.site.facts
        key = (conditions.to_end, frozenset(map(id, conditions.restore if is_risky else ())))
        if key not in self._scouted:
            error = self._scouting_pass(conditions) if self.can_trace else Untraceable()
            self._scouted[key] = not (
                is_risky if isinstance(error, Untraceable) else isinstance(error, Communicates)
            )
            if isinstance(error, Communicates) and UNSEEN in error.args:
                self.region.site.learn(Fact.EXCHANGES_UNSEEN)
        return self._scouted[key]

    def _scouting_pass(self, conditions: Conditions) -> Exception | None:
        """A native kernel may communicate by itself, as DeepEP's do, if the region can hand it a process group."""
        trace = OpTrace(detailed=False, stops_at_native=Feature.PROCESS_GROUP in self.region.state.features)
        return self.discard(self.attempt(self.unselective(conditions), None, trace.scouting)).error

    def scout_for_unseen(self) -> None:
        """Find out, while a pass may be open, whether the region exchanges data that c10d does not count."""
        if not distributed.is_distributed():
            return
        self.here().scout()
        self._communicates |= Fact.EXCHANGES_UNSEEN in self.region.site.facts

    def first_collective(self, conditions: Conditions) -> tuple[str, frames.Stack]:
        """The name and stack of the region's first collective, from a pass that is stopped just before it."""
        error = None
        if self.can_trace and Feature.ZERO3 not in self.region.state.features:
            error = self.here()._scouting_pass(conditions)
        if not isinstance(error, Communicates):
            return "a collective", frames.Stack()
        return error.args[0].replace("allreduce", "all_reduce").replace(
            "allgather", "all_gather"
        ), frames.raised_at(error)

    @property
    def can_trace(self) -> bool:
        return compiler.CAN_RUN_EAGERLY or Feature.COMPILED not in self.region.state.features

    def unselective(self, conditions: Conditions) -> Conditions:
        """Without selective checkpointing, whose kept results would hide ops."""
        is_hiding = self.region.call.keeps_results and conditions.context is None
        return replace(conditions, context=nullcontext) if is_hiding else conditions

    def trace(self, conditions: Conditions, trace: OpTrace | None = None) -> OpTrace:
        trace = trace or OpTrace()
        if self.can_trace and self.scout(conditions):
            self.discard(self.attempt(self.unselective(conditions), None, trace.watching))
        return trace

    def smallest(self, conditions: Conditions) -> Conditions:
        """Leave out one suspect at a time from conditions that work, and keep those that they need."""
        for group in self.groups(conditions.restore):
            without = replace(conditions, restore=[c for c in conditions.restore if c.path.group != group])
            if self.matches(without):
                conditions = without
        return conditions

    def needed(self, conditions: Conditions, suspects: list[Change]) -> Change:
        """One of a group's many places that the match really depends on, found by bisection."""
        others = [change for change in conditions.restore if change not in suspects]
        low, high = 0, len(suspects)
        while high - low > 1:
            middle = (low + high) // 2
            is_enough = self.matches(replace(conditions, restore=others + suspects[:middle]))
            low, high = (low, middle) if is_enough else (middle, high)
        return suspects[high - 1]

    def unread_by_forward(self, conditions: Conditions, indices: Sequence[int]) -> bool:
        """Whether no op of the region computes anything from these saved tensors."""
        if not (self.can_trace and self.scout(conditions)):
            return False
        trace = OpTrace()
        attempt = self.attempt(self.unselective(conditions), Recorder(), trace.watching)
        with Unobserved():
            storages = {storage_id(attempt.boxes[at][0]) for at in indices if at < len(attempt.boxes)}
        self.discard(attempt)
        return bool(storages) and not any(map(trace.computes_from, storages))

    def learn_uninitialised(self, conditions: Conditions) -> bool:
        """Find the saved tensors that hold memory which the region never wrote. Return whether any is new."""
        conditions = self.unselective(replace(conditions, to_end=True))
        if not (self.can_trace and self.scout(conditions)):
            return False
        first = OpTrace(detailed=False)
        zeros = self.run(conditions, first.watching).saves
        if not first.allocates or len(zeros) != len(self.expected):
            return False

        def differing(fill: int) -> set[int]:
            return all_differing(
                zeros, self.run(conditions, OpTrace(detailed=False, fill=fill).watching).saves
            )

        return self.region.site.witnesses.learn_scratch(self.expected.forms, differing(1) - differing(0))

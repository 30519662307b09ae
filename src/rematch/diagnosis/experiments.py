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
from rematch.diagnosis.writers import Writers, is_stray, without_labels
from rematch.recompute import frames, order
from rematch.recompute.attempt import Around, Attempt, recompute
from rematch.recompute.decisions import Playback, Use
from rematch.recompute.difference import Comparison, Difference, Level, all_differing
from rematch.recompute.digest import digest
from rematch.recompute.region import Region, running
from rematch.recompute.remedy import STOCK, Conditions
from rematch.recompute.saved import Recorder, Saves
from rematch.recompute.site import Habit
from rematch.recompute.writes import holding_signals, undo, undo_after_backward
from rematch.state.change import ATOMS, Aspect, Change, Label, Path, Root, same
from rematch.state.kinds import detached
from rematch.state.kinds.references import References
from rematch.state.kinds.tensors import Tensors
from rematch.state.search.names import ANY_NAME
from rematch.state.search.walk import Sighting


class Lab:
    """One region at one moment, the present, from which any number of passes can start.

    `attempt` leaves the state as its pass left it, and must be followed by `accept` or `discard` before the next.
    `run` and all that build on it return to the present by themselves.
    """

    def __init__(
        self, region: Region, args: Sequence[Any], writers: Writers, wanted: Container[int] = ()
    ) -> None:
        """`wanted` has the ids of large tensors that are worth a copy, since a pass may write them."""
        self.region, self.args, self.writers, self._wanted = region, args, writers, wanted
        self.expected = region.expected or Saves()
        self.everything, self.present = region.state.survey(wanted)
        self._unseen = self.everything
        if region.input_attributes:
            lost = detached.lost(region.input_attributes, args)
            self.everything = self.everything + [one for one in lost if region.state.mentions(one.path.step)]
        self.changes = [change for change in self.everything if change.restore is not None]
        self.compares = True  # False for inputs that the forward never had
        self.seconds = 0.0  # that the latest pass took
        self._open: Attempt | None = None
        # ZeRO-3 loses track of a repeated pass.
        self._communicates = (
            Sighting.ZERO3 in region.state.sighted or Habit.EXCHANGES_UNSEEN in region.site.habits
        )
        self._scouted: dict[tuple[bool, frozenset[int]], bool] = {}

    def here(self) -> Lab:
        """A lab whose present is the state as it is now."""
        lab = Lab(self.region, self.args, self.writers, self._wanted)
        lab._communicates, lab.seconds = self._communicates, self.seconds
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
            one for one in self.changes if self.region.counterpart(one) is None and not self.is_managed(one)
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
        if path.pattern in self.writers.foreign or state.is_output(path):
            return False
        if (
            path.aspect is Aspect.REQUIRES_GRAD
        ):  # A weight that is frozen by now gets no gradient in any case.
            return not change.then
        if path.root is Root.AMBIENT and isinstance(change.place, ContextVar):
            return (
                change.place.name in state.variables
            )  # Libraries' own differ in every GPU's backward thread.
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
            is_rewound = all(one.place != change.place for one in self.everything)
            return is_rewound and change.path.key in self.region.writes
        return change.path.pattern in self.region.site.engine_owned

    def _initialises(self, change: Change) -> bool:
        first, path = self.region.counterpart(change), change.path
        is_first_use = first is not None and (first.is_first_use or path.aspect is Aspect.SETTING)
        return (is_first_use and path.root is not Root.ARGUMENT) or path.pattern in self.writers.foreign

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
        is_real: bool = False,
        wait: bool = True,
    ) -> Attempt:
        """Recompute and compare. Unless `wait`, values on an accelerator are left unread."""
        region, restore = self.region, conditions.restore
        if restore or region.writes or not is_real:
            running.signal_holds.append(signals.hold())
        if self._unseen:
            self.present += region.state.present_behind([one for one in self._unseen if one not in restore])
            self._unseen = [one for one in self._unseen if one in restore]
        if rewound := {id(one.now) for one in restore if one.in_tensor}:
            for part in self.present:
                if isinstance(part, Tensors):
                    part.distrust(rewound)
        attempt = self._open = Attempt(conditions)
        if region.tape.decisions and self.compares:
            use = Use.WATCH if not conditions.replays else Use.REPLAY if wait or self.is_on_cpu else Use.TRUST
            attempt.playback = Playback(region.tape, use, region.kernel_rounding())
        isolate = not is_real or any(change.path.root is Root.AMBIENT for change in self.everything)
        start = time.perf_counter()
        recompute(region, self.args, attempt, recorder, around, region.expected, isolate)
        self.seconds = time.perf_counter() - start
        if attempt.communicated or isinstance(attempt.error, order.OutOfOrder):
            self._communicates = True
            region.site.habits.add(Habit.RECOMPUTATION_COMMUNICATES)
            if region.checked:
                order.publish(region.collectives, *attempt.collectives)
        # Without any of these only a reference can matter: one that early stop has left set.
        is_busy = restore or region.writes or region.checked or Habit.STOPS_HALF_DONE in region.site.habits
        if is_busy or not all(part.is_current() for part in self.present if type(part) is References):
            attempt.writes = region.state.since(self.present)
        if attempt.error is not None:
            attempt.difference = self._comparison(attempt).with_flips(
                Difference(Level.ERROR, [len(attempt.saves)])
            )
        elif recorder is not None and region.expected is not None:
            self.compare(attempt, wait)
            if attempt.difference.level is Level.VALUES and region.learn_input_noise(
                region.input_gap(self.args)
            ):
                self.compare(attempt)
            if (
                region.kept
                and region.call.traits.forward_has_grad
                and attempt.difference.level <= Level.ROUNDING
                and (stale := self._stale_on_ctx(attempt))
            ):
                attempt.difference = Difference(Level.VALUES, on_ctx=stale)
        return attempt

    @property
    def is_on_cpu(self) -> bool:
        return all(one.sample.is_cpu for one in self.expected.prints.values())

    def _comparison(self, attempt: Attempt) -> Comparison:
        region = self.region
        cut_short = not attempt.conditions.to_end and region.call.stops_after is not None
        ignored = region.site.witnesses.scratch(self.expected.forms)
        return Comparison(
            self.expected,
            attempt.saves,
            ignored,
            cut_short,
            region.site.rounding,
            attempt.playback,
            region.call.is_unused,
        )

    def compare(self, attempt: Attempt, wait: bool = True) -> None:
        comparison = self._comparison(attempt)
        if wait or self.is_on_cpu or comparison.of_forms():
            attempt.difference = comparison.now()
        else:  # By the time it is read, backward will have freed every node.
            comparison.is_unused = set(filter(comparison.is_unused, self.expected.prints)).__contains__
            attempt.unread = comparison

    def _stale_on_ctx(self, attempt: Attempt) -> Path | None:
        """A tensor on `ctx` must hold the forward's values, if the pass wrote it or put those values elsewhere."""
        written = [one.now for one in attempt.writes if one.in_tensor]
        for tensor, path, values in self.region.kept:
            if not digest(tensor).matches(values) and any(
                one is tensor or digest(one).matches(values) for one in written
            ):
                return path
        return None

    def accept(self, attempt: Attempt) -> None:
        """Put back what was restored. `attempt.writes` is left with the pass's other writes, which stand."""
        self._open = None
        if not attempt.conditions.restore:
            return
        ours, attempt.writes = self._restored(attempt)
        kept = {id(one.tensor) for one in self.region.kept}
        undo([one for one in ours if not one.in_tensor])
        if on_ctx := [one for one in ours if one.in_tensor and id(one.now) in kept]:
            undo_after_backward(on_ctx)
        if tensors := [one for one in ours if one.in_tensor and id(one.now) not in kept]:
            boxes = attempt.boxes
            self.region.call.when_done(holding_signals(lambda: undo(tensors, boxes)))

    def discard(self, attempt: Attempt, leave: Container[Label] = ()) -> Attempt:
        """Free the pass's activations and take back what it wrote, except at places with a key in `leave`."""
        self._open, region = None, self.region
        attempt.release()
        attempt.writes = region.state.since(self.present)
        everything = attempt.writes
        ours, others = self._restored(attempt)
        self.writers.watch(region, others, self.seconds)
        allowed = without_labels(region, everything)
        undo(
            ours
            + [
                one
                for one in self.writers.own(region, others)
                if one in allowed and one.path.key not in leave
            ]
        )
        return attempt

    def abandon(self) -> None:
        """Return to the present, if an exception has left a pass open."""
        if self._open is not None:
            self.discard(self._open)

    def _restored(self, attempt: Attempt) -> tuple[list[Change], list[Change]]:
        """The pass's writes that follow from restoring, and the rest."""
        restore, region = attempt.conditions.restore, self.region
        earlier = {one.place or one.path.key: one.then for one in restore}
        groups = {one.path.group for one in restore}
        allowed = without_labels(region, attempt.writes)
        ours: list[Change] = []
        others: list[Change] = []
        for one in attempt.writes:
            place = one.place or one.path.key
            follows = place in earlier or (one.path.group in groups and region.counterpart(one) is not None)
            is_untouched = place in earlier and _is_alike(one, earlier[place])
            is_anothers = (
                place in earlier and not is_untouched and type(one.now) in ATOMS and is_stray(region, one)
            )
            (ours if follows and (one in allowed or is_untouched) and not is_anothers else others).append(one)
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

    def scout(self, conditions: Conditions = STOCK) -> bool:
        """Whether this rank may run such a pass alone. With other ranks about, it finds out by running one.

        That pass is stopped short of any collective.
        """
        if self._communicates or not distributed.is_distributed():
            return not self._communicates
        is_risky = Habit.FORWARD_COMMUNICATES in self.region.site.habits
        key = (conditions.to_end, frozenset(map(id, conditions.restore if is_risky else ())))
        if key not in self._scouted:
            error = self._scouting_pass(conditions) if self.can_trace else Untraceable()
            self._scouted[key] = not (
                is_risky if isinstance(error, Untraceable) else isinstance(error, Communicates)
            )
            if isinstance(error, Communicates) and UNSEEN in error.args:
                self.region.site.habits.add(Habit.EXCHANGES_UNSEEN)
        return self._scouted[key]

    def _scouting_pass(self, conditions: Conditions) -> Exception | None:
        """A native kernel may communicate by itself, as DeepEP's do, if the region can hand it a process group."""
        trace = OpTrace(detailed=False, stops_at_native=Sighting.PROCESS_GROUP in self.region.state.sighted)
        return self.discard(self.attempt(self.unselective(conditions), None, trace.scouting)).error

    def scout_for_unseen(self) -> None:
        """Find out, while a pass may be open, whether the region exchanges data that c10d does not count."""
        if not distributed.is_distributed():
            return
        self.here().scout()
        self._communicates |= Habit.EXCHANGES_UNSEEN in self.region.site.habits

    def first_collective(self, conditions: Conditions) -> tuple[str, frames.Stack]:
        """Its name and its lines, from a pass that is stopped short of it."""
        error = None
        if self.can_trace and Sighting.ZERO3 not in self.region.state.sighted:
            error = self.here()._scouting_pass(conditions)
        if not isinstance(error, Communicates):
            return "a collective", frames.Stack()
        return error.args[0].replace("allreduce", "all_reduce").replace(
            "allgather", "all_gather"
        ), frames.raised_at(error)

    @property
    def can_trace(self) -> bool:
        return compiler.CAN_RUN_EAGERLY or Sighting.COMPILED not in self.region.state.sighted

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


def _is_alike(write: Change, restored: Any) -> bool:
    if write.is_container:
        return len(write.now) == len(restored) and all(map(same, write.now, restored))
    return same(write.now, restored)

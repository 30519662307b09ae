"""Deciding which of a recomputation's writes stand, and taking back the rest.

Stock is the default here too. A write is a repeat only if the forward made it as well and it accumulates.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from rematch._support.origin import is_platform_module
from rematch._torch import tensors as internals
from rematch.diagnosis import compensation
from rematch.diagnosis.causes import early_stop, repeated_side_effect, uncovered
from rematch.diagnosis.describe.blame import key_of, touching, writer
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.lead import Audience, Lead
from rematch.diagnosis.op_trace import OpTrace
from rematch.diagnosis.writers import is_plainly_own, others_may_write
from rematch.recompute.attempt import Attempt
from rematch.recompute.difference import Level
from rematch.recompute.digest import Digest, digest
from rematch.recompute.frames import Line
from rematch.recompute.region import Region
from rematch.recompute.remedy import Conditions, Remedy
from rematch.recompute.saved import Recorder
from rematch.recompute.site import Habit
from rematch.recompute.writes import Postponed, Write, growth, holding_signals, undo, undo_after_backward
from rematch.report.finding import Finding
from rematch.state.change import ATOMS, MISSING, Aspect, Change, Label, Path
from rematch.state.kinds.copies import SMALL
from rematch.state.kinds.streams import Position
from rematch.state.kinds.tensors import Unkept

_CONFIRMATIONS = 3  # passes in which a place that another thread could write must move
_MOST_PATTERNS = 1 << 14


class Fate(enum.Enum):
    STANDS = enum.auto()
    REPEAT = (
        enum.auto()
    )  # counted, appended or advanced again: taken back once the engine is done with the pass
    HALF_DONE = enum.auto()  # set, and early stop came before its reset: likewise
    RECORD = (
        enum.auto()
    )  # the forward's own small result again, over a later one: taken back when backward ends


class Judge:
    """Remembers each fate that took an experiment, for the whole process, under the place's pattern."""

    def __init__(self, left: Sequence[str]) -> None:
        self.left = dict.fromkeys(left, False)  # the names of `--leave`, and whether each has named a repeat
        self._reasons: dict[Label, str | None] = {}  # by key: why a repeat stands, if it does
        self._proved: dict[tuple[Label, bool], Fate] = {}  # with whether the forward writes it too
        self._last_seen: dict[Label, Fate | None] = {}  # what values last showed; None if they showed nothing
        self._halvings: dict[Label, Line | None] = {}
        self._cleared: set[str] = set()
        self._windows: set[Label] = set()  # places that move in turns, once repeats have filled one of them

    def needs_digest(self, region: Region, change: Change) -> bool:
        """Whether to keep a digest of a forward's write. For most that is only worth it in a checked call."""
        label = _label(change)
        if (
            (label, True) in self._proved
            or label in region.site.remedy.patterns
            or region.state.is_output(change.path)
        ):
            return False
        now = change.now
        is_cheap = type(now) in ATOMS or (_is_small(now) and now.is_cpu)
        return is_cheap or region.checked or label not in self._last_seen

    def worth_a_copy(self, region: Region) -> set[int]:
        """The large buffers that the forward wrote, and that the recomputation may write again in earnest."""
        return {
            one.tensor_id
            for one in region.writes.values()
            if one.tensor_id is not None
            and one.path.aspect is Aspect.BUFFER
            and self._proved.get((one.path.pattern, True), self._last_seen.get(one.path.pattern))
            in (None, Fate.REPEAT)
        }

    def settle(self, lab: Lab, attempt: Attempt, audience: Audience) -> Finding | None:
        """`attempt` matched and was accepted. Return the finding for a repeat that cannot be taken back."""
        region = lab.region
        if (
            len(self._last_seen) + len(self._proved) > _MOST_PATTERNS
        ):  # Keys can be made up anew at each step.
            self._last_seen.clear()
            self._proved.clear()
            self._reasons.clear()
            self._halvings.clear()
        fates = {
            one: Fate.STANDS if lab.is_managed(one) else self._by_values(region, one)
            for one in attempt.writes
        }
        for write in region.writes.values():
            self._last_seen.setdefault(write.path.pattern, None)
        if not fates:
            return None
        probe = _Probe(lab, attempt)
        again = [
            c for c, fate in fates.items() if fate in (None, Fate.REPEAT) and _same_by_forward(region, c)
        ]
        fates |= {change: Fate.STANDS for change in again if self._is_left(region, change, audience)}
        if doubtful := [one for one, fate in fates.items() if fate is None]:
            fates |= self._by_experiment(probe, doubtful)
        undone = [one for one, fate in fates.items() if fate in (Fate.REPEAT, Fate.HALF_DONE)]
        is_all_records = Fate.STANDS not in fates.values()
        leads = {one: self._lead(probe, one, fate, is_all_records) for one, fate in fates.items()}
        worded = self._worded(leads, audience)
        probe.close()
        if lost := next((one for one in undone if one.restore is None), None):
            return worded.get(lost) or repeated_side_effect.repeated(region, lost, None)
        # Where something stands, the script manages this state itself, and a record may be part of that.
        if is_all_records and (records := [one for one, fate in fates.items() if fate is Fate.RECORD]):
            undo_after_backward(records)
        if Fate.HALF_DONE in fates.values():
            region.site.habits.add(Habit.STOPS_HALF_DONE)
        postponed, boxes = Postponed(undone), attempt.boxes

        def take_back() -> None:
            """What backward itself has changed again, such as a count that it takes down, stands after all."""
            try:
                taken = postponed.undo(boxes)
            except Exception as error:  # This may run inside the engine's backward.
                audience.fault(uncovered.own_fault(region, error), error)
                return
            self._proved.update({(_label(one), True): Fate.STANDS for one in undone if one not in taken})
            region.site.told.update(one.path.pattern for one in taken if leads[one] is not None)
            # From now on the replay starts from the forward's values, which it may come to depend on.
            region.site.also_restore({write.path.pattern for write in taken if self._is_input(region, write)})
            for one, finding in worded.items():
                if one in taken or one not in undone:
                    audience.hear(finding)

        if undone or worded:
            region.call.when_done(holding_signals(take_back))
        return None

    def _is_left(self, region: Region, write: Change, audience: Audience) -> bool:
        """Whether the user has asked for this repeat to stand, or the script allows for it."""
        path = write.path
        if path.key not in self._reasons:
            names = [name for name in self.left if compensation.is_named(path, name)]
            self.left.update(dict.fromkeys(names, True))
            is_own = path.aspect is not Aspect.STREAM and not names
            self._reasons[path.key] = (
                "" if names else compensation.evidence(write, self._halvings) if is_own else None
            )
            if reason := self._reasons[path.key]:
                audience.remark(key_of(region, path), partial(repeated_side_effect.allowed_for, path, reason))
        return self._reasons[path.key] is not None

    def _is_input(self, region: Region, write: Change) -> bool:
        """torch's own layers do not read their statistics in training, and restoring them would cost a copy."""
        path = write.path
        is_torchs = path.module is not None and is_platform_module(type(path.module).__module__)
        is_repeat = self._proved.get((_label(write), True)) is Fate.REPEAT or _label(write) in self._windows
        return is_repeat and not (is_torchs or region.state.is_output(path) or _is_addition(write))

    def _by_values(self, region: Region, write: Change) -> Fate | None:
        """None if only an experiment can tell."""
        first, label, grown = _same_by_forward(region, write), _label(write), growth(write)
        if label in self._windows:
            return Fate.REPEAT
        is_held = write.is_container or write.now is MISSING or write.then is MISSING
        if is_held and grown < 0:
            return Fate.STANDS  # It takes what was left for it.
        if first is None:
            return self._proved.get((label, False))
        if write.now is None or type(write.now) is bool or (grown and grown == -first.growth):
            return Fate.STANDS  # It resets, flips or counts back what the forward left.
        if (label, True) in self._proved:
            return self._proved[label, True]
        if is_held and grown:
            return None
        if region.state.is_output(write.path) and not write.in_tensor:
            return _if_idempotent(write)
        if first.before is None or first.after is None or first.path.key != write.path.key:
            return self._last_seen.get(label)
        before, after = digest(write.then), digest(write.now)
        is_from_elsewhere = not before.matches(first.before)
        if after.matches(before) or (is_from_elsewhere and after.matches(first.after)):
            self._last_seen[label] = _if_idempotent(write)
            return self._last_seen[label]
        return None

    def _by_experiment(self, probe: _Probe, doubtful: list[Change]) -> dict[Change, Fate]:
        region, writers = probe.lab.region, probe.lab.writers
        writers.watch(region, doubtful, probe.lab.seconds)
        own = writers.own(region, doubtful)
        again = [one for one in own if _same_by_forward(region, one) is not None]
        new = [one for one in own if one not in again]
        repeats = probe.accumulating(again) if again else set()
        half_done = probe.reset_later(new) if new else set()
        if new and probe.follows_from_repeat(new):
            written = probe.attempt.writes
            self._windows.update(map(_label, written))
            return dict.fromkeys(written, Fate.REPEAT)
        fates = {}
        for one in doubtful:
            label, fate = _label(one), Fate.STANDS
            if label in (repeats if one in again else half_done) and one in own:
                fate = Fate.REPEAT if one in again else Fate.HALF_DONE
            fates[one] = self._proved[label, _same_by_forward(region, one) is not None] = fate
        return fates

    def _lead(self, probe: _Probe, write: Change, fate: Fate | None, is_put_back: bool) -> Lead | None:
        region, path = probe.lab.region, write.path
        if fate is Fate.REPEAT and not region.checked and path.pattern in region.site.told:
            return None
        if fate is Fate.REPEAT:
            return Lead(
                key_of(region, path),
                lambda: repeated_side_effect.repeated(region, write, probe.line(write)),
                True,
            )
        if fate is Fate.HALF_DONE:
            return Lead(
                key_of(region, path),
                lambda: early_stop.left_half_done(region, write, probe.line(write)),
                True,
            )
        is_result = region.state.is_output(path) or (fate is Fate.RECORD and path.aspect is Aspect.BUFFER)
        key = repeated_side_effect.overwritten_key(region, path) if region.checked and is_result else None
        if key is None or key in self._cleared or region.counterpart(write) is None:
            return None
        if digest(write.then).matches(digest(write.now)):
            return None
        return Lead(
            key, partial(self._overwritten, probe, write, is_put_back and fate is Fate.RECORD, key), True
        )

    def _overwritten(self, probe: _Probe, write: Change, is_put_back: bool, key: str) -> Finding | None:
        """A buffer that the region also reads is its working space, and no result."""
        if write.path.aspect is Aspect.BUFFER and not (is_put_back and probe.only_writes(write)):
            self._cleared.add(key)
            return None
        line = probe.line(write) if write.path.aspect is Aspect.BUFFER else None
        return repeated_side_effect.overwritten(probe.lab.region, write, line, is_put_back)

    def _worded(self, leads: dict[Change, Lead | None], audience: Audience) -> dict[Change, Finding]:
        """One module's buffers move together, as BatchNorm's three do: they make one finding."""
        firsts = {lead.key: (write, lead) for write, lead in reversed(leads.items()) if lead is not None}
        made = {write: lead.make() for write, lead in reversed(firsts.values()) if audience.wants(lead)}
        return {write: finding for write, finding in made.items() if finding is not None}


class _Probe:
    """Further passes, from the state that an accepted one left. They keep no activations.

    The script may be healthy, so none is run if it could do something that cannot be taken back.
    """

    def __init__(self, lab: Lab, attempt: Attempt) -> None:
        self.lab, self.attempt, self.remedy = lab, attempt, Remedy.of(attempt.conditions)
        self._allowed: bool | None = None
        self._trace: OpTrace | None = None
        self._left: list[
            Change
        ] = []  # what the latest pass wrote at places that another thread could write too
        self._versions: list[tuple[Tensor, int]] = []

    def allowed(self) -> bool:
        if self._allowed is None:
            region = self.lab.region
            lost = [one for one in self.attempt.writes if one.restore is None and one.in_tensor]
            self._versions = [(one.now, internals.version(one.now)) for one in lost]
            is_contained = not (region.state.consumables or region.in_forward) and all(
                map(region.counterpart, lost)
            )
            self._allowed = is_contained and self.lab.here().scout()
        return self._allowed

    def close(self) -> None:
        """A tensor that the passes refilled has the accepted pass's values again, so it gets that version too."""
        for tensor, version in self._versions:
            internals.set_version(tensor, version)

    def _conditions(self, lab: Lab, also: Sequence[Change] = ()) -> Conditions:
        conditions = self.remedy.conditions(lab.changes)
        return replace(conditions, restore=[*conditions.restore, *also])

    def _written(
        self, watched: Sequence[Change], also: Sequence[Change] = (), leave: Sequence[Change] = ()
    ) -> tuple[set[Label], set[Label]] | None:
        """The keys that one more pass writes, and the labels of those `watched` whose values it changes."""
        lab = self.lab.here()
        earlier = {one.path.key: digest(one.now) for one in watched if one.in_tensor}
        attempt = lab.attempt(self._conditions(lab, also), None)
        labels = {_label(one) for one in watched}
        moved = {
            _label(one)
            for one in attempt.writes
            if _label(one) in labels and not _before(one, earlier).matches(digest(one.now))
        }
        keys = {one.path.key for one in attempt.writes if not _is_addition(one)}
        left = {one.path.key for one in leave}
        self._left = [one for one in lab.discard(attempt, left).writes if one.path.key in left]
        return None if attempt.error is not None else (keys - {one.path.key for one in watched}, moved)

    def accumulating(self, writes: list[Change]) -> set[Label]:
        """Those that one more pass changes yet again, and by which the script does not steer its passes."""
        region = self.lab.region
        unsure = [one for one in writes if not is_plainly_own(region, one)] if others_may_write() else []
        result = self._written(writes, leave=unsure) if self.allowed() else None
        if result is None:
            undo(self._left)
            return {_label(one) for one in writes if self._seems_to_accumulate(one)}
        keys, moved = result
        first_keys = {one.path.key for one in self.attempt.writes}
        alone = {one.path.key for one in self.attempt.writes if region.counterpart(one) is None}
        restored = {one.path.key for one in self.attempt.conditions.restore}
        if keys - first_keys - restored or alone - keys:
            # The passes do different things. A place steers them if, put back, it makes this one like the last.
            undo(self._left)
            if self._accumulate(
                keys - first_keys - restored
            ):  # such as the flush of a window that the repeats filled
                return moved
            return moved - {
                _label(one) for one in writes if _label(one) in moved and self._steers(one, writes, keys)
            }
        for _ in range(_CONFIRMATIONS - 1 if moved.intersection(map(_label, unsure)) else 0):
            moved &= (self._written(writes, leave=unsure) or (keys, set()))[1]
        return moved

    def _accumulate(self, keys: set[Label], also: Sequence[Change] = ()) -> bool:
        """Whether a pass moves one of these places on, and moves it further when it is repeated."""
        lab = self.lab.here()
        if not keys:
            return False
        first = lab.attempt(self._conditions(lab, also), None)
        written = [write for write in first.writes if write.path.key in keys and write.restore is not None]
        values = {write.path.key: digest(write.now) for write in written}
        lab.discard(first, values)
        lab = lab.here()
        second = lab.attempt(self._conditions(lab, also), None)
        moved = [
            w for w in second.writes if w.path.key in values and not values[w.path.key].matches(digest(w.now))
        ]
        lab.discard(second)
        undo(written)
        return bool(moved) and second.error is None

    def follows_from_repeat(self, new: list[Change]) -> bool:
        """Whether the pass moved these on only because it did the forward's writes again, and so filled a window."""
        region, keys = self.lab.region, {write.path.key for write in new}
        others = [write for write in self.attempt.writes if write not in new]
        is_plain = all(write.restore is not None for write in self.attempt.writes)
        if not (is_plain and any(map(region.counterpart, others)) and self.allowed()):
            return False
        lab = self.lab.here()
        own = [change for change in lab.changes if change.path.key in keys or region.counterpart(change)]
        as_forward = lab.attempt(self._conditions(lab, own), Recorder())
        is_quiet = not any(change.path.key in keys for change in region.state.changes())
        is_forward = lab.discard(as_forward).difference.level <= Level.ROUNDING
        return is_quiet and is_forward and self._accumulate(keys, others)

    def _steers(self, write: Change, writes: list[Change], keys: set[Label]) -> bool:
        result = self._written(writes, also=[write]) if write.restore is not None else None
        return result is not None and result[0] != keys

    def _seems_to_accumulate(self, write: Change) -> bool:
        """Without an experiment, only what can hardly be anything else."""
        region, grown = self.lab.region, growth(write)
        first = region.counterpart(write)
        acts_alone = any(region.counterpart(one) is None for one in self.attempt.writes)
        if write.restore is None or first is None:
            return False
        if write.is_container or _is_addition(write):
            return grown > 0
        if type(write.now) is int:
            return not acts_alone and (grown == first.growth or first.is_first_use)
        is_statistic = write.path.aspect is Aspect.BUFFER or type(write.now) in (float, Position)
        return not acts_alone and (is_statistic or (_is_small(write.now) and write.now.dim() < 2))

    def reset_later(self, writes: list[Change]) -> set[Label]:
        """Those that the pass would have reset, had it run to its end."""
        region, attempt = self.lab.region, self.attempt
        is_cut_short = region.call.stops_after is not None and not attempt.conditions.to_end
        is_plain = all(one.restore is not None and not one.in_tensor for one in attempt.writes)
        writes = [
            one for one in writes if region.state.assigns(one.path.name) or one.path.aspect is Aspect.SETTING
        ]
        if not (writes and is_cut_short and is_plain and self.allowed()):
            return set()
        left = self._left_changed(to_end=True)
        reset = [one for one in writes if left is not None and one.path.key not in left]
        control = (self._left_changed(to_end=False) if reset else None) or set()
        return {_label(one) for one in reset if one.path.key in control}

    def _left_changed(self, to_end: bool) -> set[Label] | None:
        """The keys that a pass leaves changed, if it starts where the accepted one did."""
        lab = self.lab.here()
        conditions = replace(self._conditions(lab, self.attempt.writes), to_end=to_end)
        if not lab.scout(conditions):
            return None
        attempt = lab.attempt(conditions, None)
        changed = {one.path.key for one in lab.region.state.since(self.lab.present)}
        return changed if lab.discard(attempt).error is None else None

    def _traced(self) -> OpTrace:
        if self._trace is None:
            self._trace = OpTrace()
            if self.allowed():
                lab = self.lab.here()
                lab.trace(self._conditions(lab), self._trace)
        return self._trace

    def line(self, write: Change) -> Line | None:
        return writer(self._traced(), write)

    def only_writes(self, write: Change) -> bool:
        trace = self._traced()
        first = touching(trace, write, writes=True)
        uses = [op for op in trace.ops if first is not None and op.reads & first.writes and not op.is_view]
        return first is not None and all(op.writes & first.writes for op in uses)


def _same_by_forward(region: Region, write: Change) -> Write | None:
    """The forward's write to this place, unless that only gave a flag its first value."""
    first = region.counterpart(write)
    is_flag = type(write.now) is bool and first is not None and first.path.key == write.path.key
    return None if is_flag and first is not None and first.is_creation else first


def _is_addition(change: Change) -> bool:
    return change.path.is_item and change.then is MISSING


def _label(change: Change) -> Label:
    """New keys of one dict share a fate, whatever they are called."""
    path: Path = change.path
    return (*path.pattern[:-1], ...) if _is_addition(change) else path.pattern


def _before(write: Change, earlier: dict[Label, Digest]) -> Digest:
    return (
        earlier.get(write.path.key) or digest(write.then)
        if type(write.then) is Unkept
        else digest(write.then)
    )


def _is_small(value: object) -> bool:
    return isinstance(value, Tensor) and internals.is_dense(value) and value.nbytes <= SMALL


def _if_idempotent(write: Change) -> Fate:
    """Labels and working space stand. A small result is a record."""
    is_result = type(write.now) in (float, Position) or (
        _is_small(write.now) and (write.path.aspect is Aspect.BUFFER or not write.in_tensor)
    )
    return Fate.RECORD if is_result and write.restore is not None else Fate.STANDS

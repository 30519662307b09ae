"""Deciding which of a recomputation's writes stand, and taking back the rest.

By default a write stays, as in stock PyTorch. It is a repeat only if the forward made it as well and it accumulates.
Each write gets one observation, from its values or else from an experiment, and `FATES` says what follows.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from functools import partial
from typing import cast

from rematch._support.origin import is_platform_module
from rematch.diagnosis import compensation
from rematch.diagnosis.causes import early_stop, repeated_side_effect, uncovered
from rematch.diagnosis.describe.blame import key_of
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.probe import Probe, is_addition, is_small, label_of, same_by_forward
from rematch.diagnosis.reporter import LazyFinding, Reporter
from rematch.recompute.attempt import Attempt
from rematch.recompute.digest import digest
from rematch.recompute.frames import Line
from rematch.recompute.region import Region
from rematch.recompute.site import Fact, label_text
from rematch.recompute.writes import Postponed, growth, holding_signals, undo_after_backward
from rematch.report.finding import Finding
from rematch.state.change import ATOMS, MISSING, Aspect, Change, Label
from rematch.state.kinds.streams import Position

_MOST_PATTERNS = 1 << 14


class Behaviour(enum.Enum):
    """What was observed about one of a recomputation's writes."""

    SET_BY_ENGINE = "the engine sets it around each pass"
    LEFT = "`--leave` names it, or the script allows for the repeat"
    TAKES_ITEM = "the recomputation removes an item that the forward had stored for it"
    RESETS = "the recomputation resets, flips or counts back what the forward left"
    READ_FROM_CTX = "a Function keeps that tensor on `ctx`, where backward reads what the recomputation wrote"
    CHANGED_BY_BACKWARD = "backward itself changes it again, as a count that it takes down"
    SAME_SCRATCH = "the recomputation writes the forward's index, flag or large buffer again"
    STOPS_MOVING = "a further pass leaves it as it is, or it steers the passes, or another thread writes it"
    ACCUMULATES = "each further pass moves it further"
    FILLS_WINDOW = "it moves only because the repeated writes have filled a window"
    NOT_ASKED_FOR = "rematch added this checkpoint, so the script expects no second pass"
    NOT_RESET = "early stop skips the line that resets it"
    SAME_RESULT = "the recomputation writes the forward's small result again, over a later one"


class Fate(enum.Enum):
    KEEP = "keeps"
    UNDO = "undoes"  # as soon as the engine is done with the pass
    UNDO_LATER = "undoes after backward"  # which may still read it


FATES = {
    Behaviour.SET_BY_ENGINE: Fate.KEEP,
    Behaviour.LEFT: Fate.KEEP,
    Behaviour.TAKES_ITEM: Fate.KEEP,
    Behaviour.RESETS: Fate.KEEP,
    Behaviour.READ_FROM_CTX: Fate.KEEP,
    Behaviour.CHANGED_BY_BACKWARD: Fate.KEEP,
    Behaviour.SAME_SCRATCH: Fate.KEEP,
    Behaviour.STOPS_MOVING: Fate.KEEP,
    Behaviour.ACCUMULATES: Fate.UNDO,
    Behaviour.FILLS_WINDOW: Fate.UNDO,
    Behaviour.NOT_ASKED_FOR: Fate.UNDO,
    Behaviour.NOT_RESET: Fate.UNDO,
    Behaviour.SAME_RESULT: Fate.UNDO_LATER,
}
_REPEATS = (Behaviour.ACCUMULATES, Behaviour.FILLS_WINDOW, Behaviour.NOT_ASKED_FOR)


class WriteJudge:
    """Remembers each observation that took an experiment, for the whole process, under the place's pattern."""

    def __init__(self, left: Sequence[str]) -> None:
        self.left = dict.fromkeys(left, False)  # the names of `--leave`, and whether each has named a repeat
        self.undoes_all = False  # for checkpoints that rematch adds
        self._reasons: dict[Label, str | None] = {}  # by key: why a repeat stands, if it does
        self._proved: dict[tuple[Label, bool], Behaviour] = {}  # with whether the forward writes it too
        # The behaviour that each place's values last showed, or None if they were inconclusive.
        self._last_seen: dict[Label, Behaviour | None] = {}
        self._halvings: dict[Label, Line | None] = {}
        self._cleared: set[str] = set()
        self._windows: set[Label] = set()  # places that move in turns, once repeats have filled one of them

    def needs_digest(self, region: Region, change: Change) -> bool:
        """Whether to keep a digest of a forward's write. For most that is only worth it in a checked call."""
        label = label_of(change)
        if (
            (label, True) in self._proved
            or label in region.site.remedy.patterns
            or region.state.is_output(change.path)
        ):
            return False
        now = change.now
        is_cheap = type(now) in ATOMS or (is_small(now) and now.is_cpu)
        return is_cheap or region.checked or label not in self._last_seen

    def worth_a_copy(self, region: Region) -> set[int]:
        """The large buffers that the forward wrote, and that the recomputation may change further."""
        return {
            write.tensor_id
            for write in region.writes.values()
            if write.tensor_id is not None
            and write.path.aspect is Aspect.BUFFER
            and self._proved.get((write.path.pattern, True), self._last_seen.get(write.path.pattern))
            in (None, *_REPEATS)
        }

    def settle(self, lab: Lab, attempt: Attempt, reporter: Reporter) -> Finding | None:
        """`attempt` matched and was accepted. Return the finding for a repeat that cannot be taken back."""
        region, site = lab.region, lab.region.site
        # A script that makes up new dict keys at each step would fill these without end.
        if len(self._last_seen) + len(self._proved) > _MOST_PATTERNS:
            for known in (self._last_seen, self._proved, self._reasons, self._halvings):
                known.clear()
        probe = Probe(lab, attempt)
        seen = self._observe(probe, reporter)
        fates = {write: FATES[observation] for write, observation in seen.items()}
        for write, observation in seen.items() if region.checked else ():
            site.note(
                f"{fates[write].value} the write to {label_text(write.path.pattern)}", observation.value
            )
        undone = attempt.undone = [write for write, fate in fates.items() if fate is Fate.UNDO]
        kept = [write for write, fate in fates.items() if fate is Fate.KEEP]
        attempt.standing = any(
            seen[write] is Behaviour.LEFT or not region.state.is_output(write.path) for write in kept
        )
        # Where a write is kept, the script manages this state itself, and a result may be part of that.
        undoes_later = not kept
        lazy_findings = {write: self._lazy_finding(probe, write, seen[write], undoes_later) for write in seen}
        worded = self._worded(lazy_findings, reporter)
        probe.close()
        if lost := next((write for write in undone if write.restore is None), None):
            return worded.get(lost) or repeated_side_effect.repeated(region, lost, None)
        if undoes_later and (results := [write for write, fate in fates.items() if fate is Fate.UNDO_LATER]):
            undo_after_backward(results)
        if Behaviour.NOT_RESET in seen.values():
            site.learn(Fact.STOPS_HALF_DONE)
        postponed, boxes = Postponed(undone), attempt.boxes

        def take_back() -> None:
            """Undo the repeats, except where backward has since changed the place, as by counting it down."""
            try:
                taken = postponed.undo(boxes)
            except Exception as error:  # This may run inside the engine's backward.
                reporter.fault(uncovered.own_fault(region, error), error)
                return
            self._proved.update(
                {
                    (label_of(change), True): Behaviour.CHANGED_BY_BACKWARD
                    for change in undone
                    if change not in taken
                }
            )
            region.site.told.update(
                change.path.pattern for change in taken if lazy_findings[change] is not None
            )
            # From now on the replay starts from the forward's values, which it may come to depend on.
            read = {write.path.pattern for write in taken if self._is_input(region, write)}
            site.also_restore(read, "the region reads it, and its second update is undone")
            for change, finding in worded.items():
                if change in taken or change not in undone:
                    reporter.report(finding)

        if undone or worded:
            region.call.when_done(holding_signals(take_back))
        return None

    def _observe(self, probe: Probe, reporter: Reporter) -> dict[Change, Behaviour]:
        lab, region = probe.lab, probe.lab.region
        if self.undoes_all:
            return dict.fromkeys(lab.threads.own(region, probe.attempt.writes), Behaviour.NOT_ASKED_FOR)
        seen = {
            write: Behaviour.SET_BY_ENGINE if lab.is_managed(write) else self._by_values(region, write)
            for write in probe.attempt.writes
        }
        for first in region.writes.values():
            self._last_seen.setdefault(first.path.pattern, None)
        for write, observation in seen.items():
            may_repeat = observation in (None, *_REPEATS) and same_by_forward(region, write)
            if may_repeat and self._is_left(region, write, reporter):
                seen[write] = Behaviour.LEFT
        if doubtful := [write for write, observation in seen.items() if observation is None]:
            seen |= self._by_experiment(probe, doubtful)
        return cast(dict[Change, Behaviour], seen)

    def _is_left(self, region: Region, write: Change, reporter: Reporter) -> bool:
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
                reporter.remark(key_of(region, path), partial(repeated_side_effect.allowed_for, path, reason))
        return self._reasons[path.key] is not None

    def _is_input(self, region: Region, write: Change) -> bool:
        """torch's own layers do not read their statistics in training, and restoring them would cost a copy."""
        path = write.path
        is_torchs = path.module is not None and is_platform_module(type(path.module).__module__)
        is_repeat = (
            self._proved.get((label_of(write), True)) is Behaviour.ACCUMULATES
            or label_of(write) in self._windows
        )
        return is_repeat and not (is_torchs or region.state.is_output(path) or is_addition(write))

    def _by_values(self, region: Region, write: Change) -> Behaviour | None:
        """None if only an experiment can tell."""
        first, label, grown = same_by_forward(region, write), label_of(write), growth(write)
        if label in self._windows:
            return Behaviour.FILLS_WINDOW
        if any(
            write.now is kept.tensor and kept.values.matches(digest(write.now)) for kept in region.ctx_tensors
        ):
            return Behaviour.READ_FROM_CTX
        is_held = write.is_container or write.now is MISSING or write.then is MISSING
        if is_held and grown < 0:
            return Behaviour.TAKES_ITEM
        if first is None:
            return self._proved.get((label, False))
        if write.now is None or type(write.now) is bool or (grown and grown == -first.growth):
            return Behaviour.RESETS
        if (label, True) in self._proved:
            return self._proved[label, True]
        if is_held and grown:
            return None
        if region.state.is_output(write.path) and not write.in_tensor:
            return _same_again(write)
        if first.before is None or first.after is None or first.path.key != write.path.key:
            return self._last_seen.get(label)
        before, after = digest(write.then), digest(write.now)
        is_from_elsewhere = not before.matches(first.before)
        if after.matches(before) or (is_from_elsewhere and after.matches(first.after)):
            self._last_seen[label] = _same_again(write)
            return self._last_seen[label]
        return None

    def _by_experiment(self, probe: Probe, doubtful: list[Change]) -> dict[Change, Behaviour]:
        region, threads = probe.lab.region, probe.lab.threads
        threads.watch(region, doubtful, probe.lab.seconds)
        own = threads.own(region, doubtful)
        again = [change for change in own if same_by_forward(region, change) is not None]
        new = [change for change in own if change not in again]
        repeats = probe.accumulating(again) if again else set()
        half_done = probe.reset_later(new) if new else set()
        if new and probe.follows_from_repeat(new):
            written = probe.attempt.writes
            self._windows.update(map(label_of, written))
            return dict.fromkeys(written, Behaviour.FILLS_WINDOW)
        found = {}
        for write in doubtful:
            label, seen = label_of(write), Behaviour.STOPS_MOVING
            if write in own and label in (repeats if write in again else half_done):
                seen = Behaviour.ACCUMULATES if write in again else Behaviour.NOT_RESET
            found[write] = self._proved[label, same_by_forward(region, write) is not None] = seen
        return found

    def _lazy_finding(
        self, probe: Probe, write: Change, seen: Behaviour, is_put_back: bool
    ) -> LazyFinding | None:
        region, path = probe.lab.region, write.path
        if seen in _REPEATS and not region.checked and path.pattern in region.site.told:
            return None
        if seen in _REPEATS:
            return LazyFinding(
                key_of(region, path),
                lambda: repeated_side_effect.repeated(region, write, probe.line(write)),
                True,
            )
        if seen is Behaviour.NOT_RESET:
            return LazyFinding(
                key_of(region, path),
                lambda: early_stop.left_half_done(region, write, probe.line(write)),
                True,
            )
        is_result = region.state.is_output(path) or (
            seen is Behaviour.SAME_RESULT and path.aspect is Aspect.BUFFER
        )
        key = repeated_side_effect.overwritten_key(region, path) if region.checked and is_result else None
        if key is None or key in self._cleared or region.counterpart(write) is None:
            return None
        if digest(write.then).matches(digest(write.now)):
            return None
        return LazyFinding(
            key,
            partial(self._overwritten, probe, write, is_put_back and seen is Behaviour.SAME_RESULT, key),
            True,
        )

    def _overwritten(self, probe: Probe, write: Change, is_put_back: bool, key: str) -> Finding | None:
        """A buffer that the region also reads is its working space, and no result."""
        if write.path.aspect is Aspect.BUFFER and not (is_put_back and probe.only_writes(write)):
            self._cleared.add(key)
            return None
        line = probe.line(write) if write.path.aspect is Aspect.BUFFER else None
        return repeated_side_effect.overwritten(probe.lab.region, write, line, is_put_back)

    def _worded(
        self, lazy_findings: dict[Change, LazyFinding | None], reporter: Reporter
    ) -> dict[Change, Finding]:
        """One module's buffers move together, as BatchNorm's three do: they make one finding."""
        firsts = {
            lazy.key: (write, lazy) for write, lazy in reversed(lazy_findings.items()) if lazy is not None
        }
        made = {write: lazy.make() for write, lazy in reversed(firsts.values()) if reporter.wants(lazy)}
        return {write: finding for write, finding in made.items() if finding is not None}


def _same_again(write: Change) -> Behaviour:
    """For a write of the forward's own value. Floats, random states and small tensors are results."""
    is_result = type(write.now) in (float, Position) or (
        is_small(write.now) and (write.path.aspect is Aspect.BUFFER or not write.in_tensor)
    )
    return Behaviour.SAME_RESULT if is_result and write.restore is not None else Behaviour.SAME_SCRATCH

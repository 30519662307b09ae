"""Experiments that show what a recomputation's write does when it is made once more."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from rematch._torch import tensors as internals
from rematch.diagnosis.describe.blame import touching, writer
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.op_trace import OpTrace
from rematch.diagnosis.threads import is_plainly_own, others_may_write
from rematch.recompute.attempt import Attempt
from rematch.recompute.difference import Level
from rematch.recompute.digest import Digest, digest
from rematch.recompute.frames import Line
from rematch.recompute.region import Region
from rematch.recompute.saved import Recorder
from rematch.recompute.site import Conditions, Remedy
from rematch.recompute.writes import Write, growth, undo
from rematch.state.change import MISSING, Aspect, Change, Label, Path
from rematch.state.kinds.copies import SMALL
from rematch.state.kinds.references import Unkept
from rematch.state.kinds.streams import Position

_CONFIRMATIONS = 3  # passes in which a place that another thread could write must move


class Probe:
    """Further passes, from the state that an accepted one left. They keep no activations.

    The script may be healthy, so none is run if it could do something that cannot be taken back.
    """

    def __init__(self, lab: Lab, attempt: Attempt) -> None:
        self.lab, self.attempt, self.remedy = lab, attempt, Remedy.of(attempt.conditions)
        self._allowed: bool | None = None
        self._trace: OpTrace | None = None
        self._left: list[Change] = []  # what the latest pass wrote where another thread could write too
        self._versions: list[tuple[Tensor, int]] = []

    def allowed(self) -> bool:
        if self._allowed is None:
            region = self.lab.region
            lost = [write for write in self.attempt.writes if write.restore is None and write.in_tensor]
            self._versions = [(change.now, internals.version(change.now)) for change in lost]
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
        earlier = {change.path.key: digest(change.now) for change in watched if change.in_tensor}
        attempt = lab.attempt(self._conditions(lab, also), None)
        labels = {label_of(change) for change in watched}
        moved = {
            label_of(write)
            for write in attempt.writes
            if label_of(write) in labels and not _before(write, earlier).matches(digest(write.now))
        }
        keys = {write.path.key for write in attempt.writes if not is_addition(write)}
        left = {change.path.key for change in leave}
        self._left = [write for write in lab.discard(attempt, left).writes if write.path.key in left]
        return None if attempt.error is not None else (keys - {change.path.key for change in watched}, moved)

    def accumulating(self, writes: list[Change]) -> set[Label]:
        """The labels of the writes that one more pass changes again, except those that steer the script's passes."""
        region = self.lab.region
        unsure = (
            [write for write in writes if not is_plainly_own(region, write)] if others_may_write() else []
        )
        result = self._written(writes, leave=unsure) if self.allowed() else None
        if result is None:
            undo(self._left)
            return {label_of(write) for write in writes if self._seems_to_accumulate(write)}
        keys, moved = result
        first_keys = {write.path.key for write in self.attempt.writes}
        alone = {write.path.key for write in self.attempt.writes if region.counterpart(write) is None}
        restored = {change.path.key for change in self.attempt.conditions.restore}
        if keys - first_keys - restored or alone - keys:
            # The two passes wrote different variables. Either the repeats have filled a window, which is now
            # flushed, or one of `writes` controls a branch. Restoring that one changes what is written: keep it.
            undo(self._left)
            if self._accumulate(keys - first_keys - restored):
                return moved
            return moved - {
                label_of(write)
                for write in writes
                if label_of(write) in moved and self._steers(write, writes, keys)
            }
        for _ in range(_CONFIRMATIONS - 1 if moved.intersection(map(label_of, unsure)) else 0):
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
        """Guess without an experiment: true only for plain cases, such as a growing list, a counter or a statistic."""
        region, grown = self.lab.region, growth(write)
        first = region.counterpart(write)
        acts_alone = any(region.counterpart(write) is None for write in self.attempt.writes)
        if write.restore is None or first is None:
            return False
        if write.is_container or is_addition(write):
            return grown > 0
        if type(write.now) is int:
            return not acts_alone and (grown == first.growth or first.is_first_use)
        is_statistic = write.path.aspect is Aspect.BUFFER or type(write.now) in (float, Position)
        return not acts_alone and (is_statistic or (is_small(write.now) and write.now.dim() < 2))

    def reset_later(self, writes: list[Change]) -> set[Label]:
        """The labels of the writes that the pass would have reset, had early stop not cut it short."""
        region, attempt = self.lab.region, self.attempt
        is_cut_short = region.call.stops_after is not None and not attempt.conditions.to_end
        is_plain = all(write.restore is not None and not write.in_tensor for write in attempt.writes)
        writes = [
            write
            for write in writes
            if region.state.assigns(write.path.name) or write.path.aspect is Aspect.SETTING
        ]
        if not (writes and is_cut_short and is_plain and self.allowed()):
            return set()
        left = self._left_changed(to_end=True)
        reset = [write for write in writes if left is not None and write.path.key not in left]
        control = (self._left_changed(to_end=False) if reset else None) or set()
        return {label_of(change) for change in reset if change.path.key in control}

    def _left_changed(self, to_end: bool) -> set[Label] | None:
        """The keys that a pass leaves changed, if it starts where the accepted one did."""
        lab = self.lab.here()
        conditions = replace(self._conditions(lab, self.attempt.writes), to_end=to_end)
        if not lab.scout(conditions):
            return None
        attempt = lab.attempt(conditions, None)
        changed = {change.path.key for change in lab.region.state.since(self.lab.present)}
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


def same_by_forward(region: Region, write: Change) -> Write | None:
    """The forward's write to this place, unless that only gave a flag its first value."""
    first = region.counterpart(write)
    is_flag = type(write.now) is bool and first is not None and first.path.key == write.path.key
    return None if is_flag and first is not None and first.is_creation else first


def is_addition(change: Change) -> bool:
    return change.path.is_item and change.then is MISSING


def label_of(change: Change) -> Label:
    """The label under which a write is judged. All new keys of one dict share a label, whatever their names."""
    path: Path = change.path
    return (*path.pattern[:-1], ...) if is_addition(change) else path.pattern


def _before(write: Change, earlier: dict[Label, Digest]) -> Digest:
    return (
        earlier.get(write.path.key) or digest(write.then)
        if type(write.then) is Unkept
        else digest(write.then)
    )


def is_small(value: object) -> bool:
    return isinstance(value, Tensor) and internals.is_dense(value) and value.nbytes <= SMALL

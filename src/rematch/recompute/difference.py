"""How a recomputation differs from its forward."""

from __future__ import annotations

import enum
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field

from rematch.recompute import fingerprint
from rematch.recompute.decisions import Flip, Playback, Use
from rematch.recompute.fingerprint import Fingerprint, Gap
from rematch.recompute.rounding import Rounding, is_float
from rematch.recompute.saved import PassRecord
from rematch.state.change import Path


class Level(enum.IntEnum):
    EQUAL = 0
    ROUNDING = 1
    VALUES = 2
    FORM = 3
    COUNT = 4
    ERROR = 5


@dataclass(slots=True)
class Difference:
    level: Level = Level.EQUAL
    indices: list[int] = field(default_factory=list)  # of the saved tensors that differ at this level
    gaps: dict[int, Gap] = field(default_factory=dict)  # of all whose values differ
    has_unused: bool = False  # a tensor that backward will never ask for differs too
    filled_late: bool = False  # the forward saved a tensor and filled it afterwards
    on_ctx: Path | None = None  # a tensor that a Function keeps on `ctx`, and that no longer has its values
    flips: Sequence[Flip] = ()
    scores_agree: bool = True  # for every decision that was compared with the forward's


@dataclass(slots=True)
class Comparison:
    """Two passes' saves. `cut_short` says that the second was stopped at its last save."""

    forward: PassRecord
    again: PassRecord
    ignored: Container[int]
    cut_short: bool
    rounding: Rounding | None  # the site's tolerance
    playback: Playback | None
    is_unused: Callable[[int], bool]  # whether backward can no longer ask for a saved tensor

    def of_forms(self) -> Difference | None:
        """The difference that shows without reading a device, if there is one."""
        if self.forward.forms == self.again.forms:
            return None
        pairs = list(zip(self.forward.forms, self.again.forms, strict=False))
        unlike = [at for at, (a, b) in enumerate(pairs) if a != b]
        if len(self.forward) != len(self.again):
            return Difference(Level.COUNT, unlike or [len(pairs)])
        used = [at for at in unlike if not self.is_unused(at)]
        return Difference(Level.FORM, used) if used else None

    def prints(self) -> list[Fingerprint | None]:
        forward, again = self.forward, self.again.prints
        saved = [
            found
            for at, first in forward.prints.items()
            for found in (forward.early.get(at), first, again.get(at))
        ]
        return saved if self.playback is None else self.playback.prints() + saved

    def of_values(self, fetched: Iterator[Fingerprint | None]) -> Difference:
        """`fetched` yields `prints()` from main memory."""
        flips, scores_agree = ([], True) if self.playback is None else self.playback.read(fetched)
        use = None if self.playback is None else self.playback.use
        found = self._of_saved(fetched, has_flipped=bool(flips) and use is Use.WATCH)
        found.flips, found.scores_agree = flips, scores_agree
        if use is Use.TRUST and not scores_agree:
            found.level = Level.VALUES
        return found

    def _of_saved(self, fetched: Iterator[Fingerprint | None], has_flipped: bool) -> Difference:
        forward, found = self.forward, Difference()
        for at in forward.prints:
            early, first, second = next(fetched), next(fetched), next(fetched)
            is_late = bool(fingerprint.gap(early, first))
            # A running statistic is saved, then updated; backward reads the live buffer, as without checkpointing.
            if at in self.ignored or (is_late and forward[at].path is not None):
                continue
            found.filled_late |= is_late
            # Unfilled memory may hold the right values by luck, so this does not rest on comparing them.
            is_unfilled = is_late and self.cut_short and forward.nodes[at] == forward.nodes[-1]
            if gap := fingerprint.UNLIKE if is_unfilled else fingerprint.gap(first, second):
                if not self.is_unused(at):
                    found.gaps[at] = gap
                elif not (self.rounding and self.rounding.allows(at, forward.forms[at][1], gap)):
                    found.has_unused = True
        floats = [at for at in found.gaps if is_float(forward.forms[at][1])]
        beyond = [
            at
            for at, gap in found.gaps.items()
            if self.rounding is None
            or at in forward.given
            or not self.rounding.allows(at, forward.forms[at][1], gap)
            or not (at in floats or (floats and not has_flipped and follows_floats(forward, at)))
        ]
        found.level = Level.VALUES if beyond else Level.ROUNDING if floats else Level.EQUAL
        found.indices = beyond or floats
        return found

    def now(self) -> Difference:
        """On an accelerator this waits for the device."""
        unlike, decided = self.of_forms(), self.playback.prints() if self.playback else []
        if unlike is not None:
            return self.with_flips(unlike)
        if not (self.forward.early or decided) and fingerprint.are_identical(
            self.forward.prints, self.again.prints
        ):
            return Difference()
        return self.of_values(iter(fingerprint.fetch(self.prints())))

    def for_later(self) -> Comparison:
        """By the time that it is read, backward will have freed every node, so `is_unused` is asked now."""
        self.is_unused = set(filter(self.is_unused, self.forward.prints)).__contains__
        return self

    def with_flips(self, difference: Difference) -> Difference:
        if self.playback is not None:
            difference.flips, difference.scores_agree = self.playback.read(
                iter(fingerprint.fetch(self.playback.prints()))
            )
        return difference


def follows_floats(saves: PassRecord, at: int) -> bool:
    """Whether this integer tensor or mask says something about each element of a float. Others must be equal.

    Pooling's indices, an activation's mask and a quantised copy all change with that float's last bit.
    """
    shape, dtype = saves.forms[at]
    floats = [
        (form[0], node) for form, node in zip(saves.forms, saves.nodes, strict=True) if is_float(form[1])
    ]
    if dtype.itemsize == 1:
        return any(other == shape for other, _ in floats) and len(shape) > 1
    return len(shape) > 2 and any(
        node == saves.nodes[at] and len(other) == len(shape) for other, node in floats
    )


def all_differing(first: PassRecord, second: PassRecord) -> set[int]:
    """The saved tensors that are not exactly alike in two passes."""
    shared = sorted(first.prints.keys() & second.prints.keys())
    fetched = iter(fingerprint.fetch([saves.prints[at] for at in shared for saves in (first, second)]))
    return {at for at in shared if fingerprint.gap(next(fetched), next(fetched))}

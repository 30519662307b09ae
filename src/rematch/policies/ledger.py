"""Comparisons whose values are still on an accelerator. Reading them all at once costs one wait for each step."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from functools import partial

from rematch._torch import autograd
from rematch.diagnosis import sources
from rematch.diagnosis.causes import nondeterministic_op, unknown
from rematch.diagnosis.describe.evidence import place_of
from rematch.diagnosis.reporter import Reporter
from rematch.recompute import fingerprint
from rematch.recompute.difference import Comparison, Level
from rematch.recompute.fingerprint import Fingerprint
from rematch.recompute.region import Region
from rematch.report.finding import Finding

MOST_UNREAD = 4096

# Is given an entry's fingerprints from main memory, and returns a reason to stop.
Verdict = Callable[[Iterator[Fingerprint | None]], Finding | None]


class Ledger:
    """It is read before an optimizer steps. Until one has been seen to, it is read when each backward ends."""

    def __init__(self, reporter: Reporter, ask_for_reading: Callable[[], None]) -> None:
        self.reporter, self._ask_for_reading = reporter, ask_for_reading
        self.unread: list[tuple[list[Fingerprint | None], Verdict]] = []
        self.is_read_by_optimizer = False
        self._read_after = -1  # the backward pass at whose end a reading is queued
        self._lock = threading.Lock()

    def add(self, prints: list[Fingerprint | None], verdict: Verdict) -> None:
        with self._lock:
            self.unread.append((prints, verdict))
        backward, is_full = autograd.backward_id(), len(self.unread) >= MOST_UNREAD
        if (is_full or not self.is_read_by_optimizer) and backward != self._read_after:
            self._read_after = backward
            autograd.when_backward_ends(self._ask_for_reading)

    def add_comparison(self, region: Region, comparison: Comparison) -> None:
        """By the time of the verdict the region is gone, and no experiment is possible."""
        site, place, limit = region.site, place_of(region), region.kernel_rounding()
        reads_iterator = not region.is_short and bool(region.state.consumables)

        def verdict(fetched: Iterator[Fingerprint | None]) -> Finding | None:
            difference = comparison.of_values(fetched)
            nondeterministic_op.tell_of_flips(self.reporter, difference.flips, place)
            if difference.has_unused or difference.level > Level.ROUNDING:
                site.check_next_calls("a difference was read after backward")
            if difference.level <= Level.ROUNDING:
                return None
            if not sources.may_pass_late(comparison, difference, limit(), reads_iterator):
                return unknown.not_investigated(place, "the values were read after backward")
            if site.rounding is None:
                size = max(gap.size for gap in difference.gaps.values())
                self.reporter.remark(
                    "late rounding", partial(nondeterministic_op.passed_unexamined, place, size)
                )
            return None

        self.add(comparison.prints(), verdict)

    def read(self) -> Finding | None:
        """Judge all entries, and return the first reason to stop."""
        with self._lock:
            unread, self.unread = self.unread, []
        fetched = iter(fingerprint.fetch([found for prints, _ in unread for found in prints]))
        faults = [verdict(iter([next(fetched) for _ in prints])) for prints, verdict in unread]
        return next(filter(None, faults), None)

"""Comparisons whose values are still on an accelerator. Reading them all at once costs one wait."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rematch.recompute import fingerprint
from rematch.recompute.fingerprint import Fingerprint
from rematch.report.finding import Finding

MOST_UNREAD = 4096

Fetched = Iterator[Fingerprint | None]


class Unread(NamedTuple):
    prints: list[Fingerprint | None]
    judge: Callable[
        [Fetched], Finding | None
    ]  # is given `prints` from main memory, and returns a reason to stop


class Ledger:
    def __init__(self) -> None:
        self._unread: list[Unread] = []
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._unread)

    def add(self, unread: Unread) -> None:
        with self._lock:
            self._unread.append(unread)

    def read(self) -> Finding | None:
        """Judge them all, and return the first reason to stop."""
        with self._lock:
            unread, self._unread = self._unread, []
        fetched = iter(fingerprint.fetch([found for entry in unread for found in entry.prints]))
        faults = [entry.judge(iter([next(fetched) for _ in entry.prints])) for entry in unread]
        return next(filter(None, faults), None)

"""Comparisons whose values are still on an accelerator. Reading them all at once costs one wait."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import NamedTuple

from rematch.diagnosis.describe.locate import Whereabouts
from rematch.recompute import fingerprint
from rematch.recompute.difference import Comparison, Difference
from rematch.recompute.site import Site

MOST_UNREAD = 4096


class Unread(NamedTuple):
    comparison: Comparison
    site: Site
    where: Whereabouts


class Ledger:
    def __init__(self) -> None:
        self._unread: list[Unread] = []
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._unread)

    def add(self, unread: Unread) -> None:
        with self._lock:
            self._unread.append(unread)

    def read(self) -> Iterator[tuple[Unread, Difference]]:
        with self._lock:
            unread, self._unread = self._unread, []
        fetched = iter(fingerprint.fetch([one for entry in unread for one in entry.comparison.prints()]))
        return iter([(entry, entry.comparison.of_values(fetched)) for entry in unread])

"""Telling a region's own writes from those of other threads and of signal handlers."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Sequence

from rematch._support import signals
from rematch._torch.settings import SDPA_PRIORITY
from rematch.recompute.region import Region
from rematch.recompute.writes import growth
from rematch.state.change import Aspect, Change, Label, Root

_SHORTEST_WAIT_S, _LONGEST_WAIT_S, _WAIT_IN_PASSES = 0.02, 0.25, 10


def others_may_write() -> bool:
    return threading.active_count() > 1 or any(
        callable(h) and h is not signal.default_int_handler for h in signals.handlers()
    )


def is_plainly_own(region: Region, change: Change) -> bool:
    """Whether the region's code is seen to assign this place, or it is part of a model or of this thread."""
    path = change.path
    is_local = path.aspect in (Aspect.BUFFER, Aspect.PARAMETER, Aspect.SETTING) or path.root is Root.AMBIENT
    return is_local or (
        not change.is_container and isinstance(path.step, str) and region.state.assigns(path.step)
    )


class OtherThreads:
    """Which places move while the thread that recomputes stands still."""

    def __init__(self) -> None:
        self.foreign: set[Label] = set()
        self._watched: set[Label] = set()

    def watch(self, region: Region, changes: Sequence[Change], pass_seconds: float) -> None:
        """Wait a moment, the first time that one of these could be another's, and see what moves."""
        unsure = {
            change.path.pattern for change in changes if not is_plainly_own(region, change)
        } - self._watched
        if unsure and others_may_write():
            self._watched |= unsure
            _, present = region.state.survey()
            time.sleep(min(max(_WAIT_IN_PASSES * pass_seconds, _SHORTEST_WAIT_S), _LONGEST_WAIT_S))
            moved = region.state.since(present)
            self.foreign.update(change.path.pattern for change in moved if not is_plainly_own(region, change))

    def own(self, region: Region, writes: Sequence[Change]) -> list[Change]:
        """Those of a pass's writes that may be taken back."""
        # On Hopper the first attention call puts cuDNN first, and no later call would do so again (sdp_utils.cpp).
        writes = [change for change in writes if change.path.step != SDPA_PRIORITY]
        if all(is_plainly_own(region, write) for write in writes) or not others_may_write():
            return list(writes)
        return [
            write
            for write in writes
            if write.path.pattern not in self.foreign and not is_stray(region, write)
        ]


def is_stray(region: Region, change: Change) -> bool:
    """A name that the region's code never assigns and its forward never wrote, such as a handler's stop flag."""
    is_named = isinstance(change.path.step, str) and not (change.is_container or change.in_tensor)
    return is_named and not is_plainly_own(region, change) and region.counterpart(change) is None


def without_bookkeeping(region: Region, writes: Sequence[Change]) -> list[Change]:
    """The writes that may be undone.

    If the pass overwrote a tensor that cannot be restored, its writes to indices and flags are left out: they may
    record what that tensor now holds, as the number of the layer in a staging buffer does.
    """
    if all(write.restore is not None for write in writes if write.in_tensor):
        return list(writes)

    def is_bookkeeping(change: Change) -> bool:
        grown, first = growth(change), region.counterpart(change)
        is_plain = change.is_container or change.now is None or type(change.now) in (int, str, bool, tuple)
        return is_plain and not (grown and first is not None and grown == first.growth)

    return [write for write in writes if not is_bookkeeping(write)]

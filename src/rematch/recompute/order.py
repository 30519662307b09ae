"""Finding out whether the ranks recompute in one order. They leave notes in the store, and no rank waits for one."""

from __future__ import annotations

import time
from contextlib import ExitStack, suppress

from rematch._torch import distributed
from rematch._torch.distributed import Counts
from rematch.recompute.region import running

_PATIENCE_S = 3.0  # for another rank's note, once this one has seen a mismatch


class OutOfOrder(RuntimeError):
    """A recomputation was about to issue one collective where another rank has issued another."""

    def __init__(self, own: str, other: str) -> None:
        super().__init__(f"this rank is about to issue {own}, where another has issued {other}")
        self.op = own.partition(" ")[0]


def install(undo: ExitStack) -> None:
    """Raise `OutOfOrder` before ranks issue mismatched collectives, which would hang or abort the job unexplained."""

    def before(turn: str, what: str) -> None:
        if (other := _claim(f"issued/{turn}", what)) is not None:
            raise OutOfOrder(what, other)

    distributed.watch_works(undo, lambda: bool(running.forward or running.recomputing))
    distributed.announce_collectives(
        undo, lambda: bool(running.recomputing and running.recomputing.checked), before
    )


def publish(forward: Counts, before: Counts, after: Counts) -> bool:
    """Say which forward's collectives a pass has repeated. True if another rank has repeated others in that turn."""
    rivals = [_claim(key, origin) for key, origin in _turns(forward, before, after)]
    return any(rivals)


def is_disputed(forward: Counts, before: Counts, after: Counts) -> bool:
    """After a mismatch, wait briefly to learn whether another rank repeated other collectives in the same turn."""
    keys, deadline = [key for key, _ in _turns(forward, before, after)], time.monotonic() + _PATIENCE_S
    if publish(forward, before, after):
        return True
    with suppress(RuntimeError):
        while keys and time.monotonic() < deadline:
            if any(distributed.store().check([f"rematch/{key}/disputed"]) for key in keys):
                return True
            time.sleep(0.02)
            if all(distributed.store().check([f"rematch/{key}/shared"]) for key in keys):
                break
    return False


def _turns(forward: Counts, before: Counts, after: Counts) -> list[tuple[str, str]]:
    origins, later = dict(forward), dict(after)
    moved = [(group, count) for group, count in before if group in origins and later.get(group) != count]
    return [(f"repeated/{group}/{count}", str(origins[group])) for group, count in moved if group]


def _claim(key: str, value: str) -> str | None:
    """What the first rank to come wrote under this key, if that is something else."""
    with suppress(RuntimeError, ValueError):  # The rank that hosts the store may have exited.
        store, own = distributed.store(), f"{distributed.rank()} {value}"
        rank, _, first = store.compare_set(f"rematch/{key}", "", own).decode().partition(" ")
        if int(rank) != distributed.rank():
            store.set(f"rematch/{key}/{'shared' if first == value else 'disputed'}", own)
            return None if first == value else str(first)
    return None

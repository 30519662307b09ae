"""What a pass did to the state, and the ways to take that back."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from torch import Tensor

from rematch._support import signals
from rematch._torch import autograd
from rematch._torch.tensors import storage_id
from rematch._torch.threadstate import Unobserved
from rematch.recompute.digest import Digest, digest
from rematch.state.change import MISSING, Change, Path, Root, same

Box = list[Tensor]  # one saved tensor, which can be replaced


@dataclass(slots=True)
class Write:
    """One change that a forward made. It holds neither value."""

    path: Path
    growth: int
    is_first_use: bool  # a flag was set or an empty place filled, as lazy initialisation does
    is_creation: bool
    tensor_id: int | None
    before: Digest | None = None
    after: Digest | None = None

    @classmethod
    def of(cls, change: Change, digested: bool) -> Write:
        is_first_use = change.then is None or change.then is MISSING or type(change.then) is bool
        write = cls(
            change.path,
            growth(change),
            is_first_use,
            change.then is MISSING,
            id(change.now) if change.in_tensor else None,
        )
        if digested:
            write.before, write.after = digest(change.then), digest(change.now)
        return write


def growth(change: Change) -> int:
    """By how much a counter or a container has grown."""
    if change.is_container:
        return len(change.now) - len(change.then)
    if change.path.is_item and (change.then is MISSING or change.now is MISSING):
        return 1 if change.then is MISSING else -1
    return int(change.now - change.then) if type(change.then) is type(change.now) is int else 0


def restore(changes: Sequence[Change], stack: ExitStack) -> None:
    """Put each change's earlier value in place. Leaving `stack` ends the guards and modes among them."""
    # Guards must be entered and left outside `Unobserved`, which is a guard itself; and modes go in last.
    for change in changes:
        if change.path.root is Root.DISPATCH and change.restore is not None:
            change.restore(stack)
    undo([change for change in changes if change.path.root not in (Root.DISPATCH, Root.AMBIENT)])
    for change in changes:
        if change.path.root is Root.AMBIENT and change.restore is not None:
            change.restore(stack)


def undo(changes: Sequence[Change], boxes: Sequence[Box] = ()) -> None:
    """Take changes back for good. Backward still finds in `boxes` what the pass computed with."""
    if not changes:
        return
    with Unobserved(), ExitStack() as unused:
        _protect(boxes, changes)
        for change in changes:
            if change.restore is not None:
                change.restore(unused)


def _protect(boxes: Sequence[Box], changes: Sequence[Change]) -> None:
    rewritten = {
        storage_id(change.now): change.now
        for change in changes
        if change.in_tensor and change.restore is not None
    }
    for box in boxes if rewritten else ():
        if (live := rewritten.get(storage_id(box[0]))) is not None:
            # Autograd keeps a weight itself, not its `.data`: without checkpointing, backward sees the swap.
            is_weight = live.requires_grad and (live.shape, live.stride()) == (box[0].shape, box[0].stride())
            box[0] = live if is_weight else box[0].clone()


def holding_signals(action: Callable[[], object]) -> Callable[[], None]:
    """For an action that puts state back later in this backward pass. No signal handler runs until it has."""
    release = signals.hold(lambda: autograd.backward_id() >= 0)

    def run() -> None:
        try:
            action()
        finally:
            release()

    return run


class Postponed:
    """Changes to take back later, each only if nothing has written its place in the meantime."""

    def __init__(self, changes: Sequence[Change]) -> None:
        self.marks = [(change, change.peek()) for change in changes]

    def undo(self, boxes: Sequence[Box] = ()) -> list[Change]:
        """Return those that were taken back."""
        untouched = [change for change, mark in self.marks if same(mark, change.peek())]
        self.marks = []
        undo(untouched, boxes)
        return untouched


_lock = threading.Lock()
_by_backward: dict[int, list[Postponed]] = {}
_MOST_OPEN = 64  # A backward pass that raises never ends, and must not be remembered for ever.


def undo_after_backward(changes: Sequence[Change]) -> None:
    """Take these changes back when the running backward pass ends, the latest first."""
    backward = autograd.backward_id()
    with _lock:
        is_first = backward not in _by_backward
        _by_backward.setdefault(backward, []).append(Postponed(changes))
        if len(_by_backward) > _MOST_OPEN:
            del _by_backward[min(_by_backward)]
    if is_first:
        autograd.when_backward_ends(
            lambda: [postponed.undo() for postponed in _by_backward.pop(backward, [])[::-1]]
        )

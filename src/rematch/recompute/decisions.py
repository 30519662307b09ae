"""Keeping a forward's discrete decisions, so that its recomputation cannot take a near tie the other way.

A decision is an op that turns floats, its scores, into indices or a mask. The forward puts each on a tape with
a fingerprint of the scores. A recomputation is given a taped decision only if its own scores agree to rounding.
"""

from __future__ import annotations

import enum
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rematch._torch import ops, threadstate
from rematch._torch.tensors import is_dense
from rematch._torch.threadstate import Unobserved, without_autocast
from rematch.recompute import fingerprint, frames
from rematch.recompute.call import Call
from rematch.recompute.fingerprint import Fingerprint

# A region's tape may take a byte for this many elements of its inputs, and no one decision more than half of it.
INPUT_ELEMENTS_PER_BYTE = 4
LEAST_TAPE_BYTES = 1 << 16

_aten: Any = torch.ops.aten
# These return the chosen scores beside their indices.
_WITH_VALUES = frozenset(
    {
        _aten.topk.default,
        _aten.sort.default,
        _aten.sort.stable,
        _aten.kthvalue.default,
        _aten.max.dim,
        _aten.min.dim,
    }
)
_OPS = (
    *_WITH_VALUES,
    *(_aten.argmax.default, _aten.argmin.default, _aten.multinomial.default, _aten.nonzero.default),
    *(_aten.bucketize.Tensor, _aten.searchsorted.Tensor),
    *(
        getattr(getattr(_aten, name), other)
        for name in ("gt", "ge", "lt", "le", "eq", "ne")
        for other in ("Scalar", "Tensor")
    ),
)
_WIDTHS = ((1 << 8, torch.uint8), (1 << 15, torch.int16), (1 << 31, torch.int32))

Scores = list[Fingerprint | None]


class Decision(NamedTuple):
    kept: Tensor  # the indices or the mask, in the narrowest type that holds them
    scores: Scores


class Flip(NamedTuple):
    """One op of a recomputation that decided, or would have decided, otherwise than the forward."""

    name: str
    flipped: int
    total: int
    stack: frames.Stack


@dataclass(eq=False, slots=True)
class DecisionTape:
    """One forward's decisions, in order, for each op with the same shapes and constants. It never exceeds its cap."""

    call: Call  # whose inputs set the cap
    decisions: dict[Hashable, list[Decision]] = field(default_factory=dict)
    fault: Exception | None = None
    _cap: int = 0
    _used: int = 0

    def takes(self, size: int) -> bool:
        if not self._cap:
            inputs = (*self.call.args, *self.call.kwargs.values())
            elements = sum(tensor.numel() for tensor in inputs if isinstance(tensor, Tensor))
            self._cap = max(LEAST_TAPE_BYTES, elements // INPUT_ELEMENTS_PER_BYTE)
        if 2 * size > self._cap or self._used + size > self._cap:
            return False
        self._used += size
        return True


class Use(enum.Enum):
    WATCH = enum.auto()  # the pass decides for itself, and flips are counted
    # The pass gets each taped decision whose scores agree; checking waits for the device.
    REPLAY = enum.auto()
    TRUST = enum.auto()  # the pass gets the taped decisions in order, and the scores are compared afterwards


class _Met(NamedTuple):
    """A taped decision beside the recomputation's own."""

    name: str
    taped: Decision
    scores: Scores
    flipped: Tensor  # a count
    stack: frames.Stack


class Playback:
    """One recomputation's use of a tape. `limit()` is the distance that a kernel's rounding can give."""

    def __init__(self, tape: DecisionTape, use: Use, limit: Callable[[], float]) -> None:
        self.tape, self.use, self.limit = tape, use, limit
        self.fault: Exception | None = None
        self._next: Counter[Hashable] = Counter()
        self._met: list[_Met] = []

    def meet(self, key: Hashable, name: str, scores: list[Tensor], own: Tensor) -> Tensor | None:
        """The decision that the pass is to go on with, if not its own."""
        waiting = self.tape.decisions.get(key, ())[self._next[key] :]
        if not waiting:
            return None
        if (
            own.is_cpu
            and own.shape == waiting[0].kept.shape
            and torch.equal(own.to(waiting[0].kept.dtype), waiting[0].kept)
        ):
            self._next[key] += 1
            return None
        prints = [
            fingerprint.take(tensor, like) for tensor, like in zip(scores, waiting[0].scores, strict=True)
        ]
        at: int | None = 0
        if self.use is Use.REPLAY:  # A forward may make decisions that its recomputation leaves out.
            at = next(
                (at for at, decision in enumerate(waiting) if self._agree(decision.scores, prints)), None
            )
        if at is None:
            return None
        self._next[key] += at + 1
        kept = waiting[at].kept
        flipped = (own != kept).sum() if own.shape == kept.shape else torch.tensor(abs(len(own) - len(kept)))
        stack = frames.Stack() if self.use is Use.TRUST else frames.stack(within_region=True)
        self._met.append(_Met(name, waiting[at], prints, flipped, stack))
        if self.use is Use.WATCH:
            return None
        return torch.empty_like(own).copy_(kept) if own.shape == kept.shape else kept.to(own.dtype, copy=True)

    def _agree(self, first: Scores, second: Scores) -> bool:
        fetched = fingerprint.fetch([*first, *second])
        gaps = list(map(fingerprint.gap, fetched[: len(first)], fetched[len(first) :]))
        return not any(gaps) or max(gap.depth for gap in gaps) <= 2 * self.limit()

    def prints(self) -> Scores:
        return [
            found
            for met in self._met
            for found in (Fingerprint(met.flipped.view(1)), *met.taped.scores, *met.scores)
        ]

    def read(self, fetched: Iterator[Fingerprint | None]) -> tuple[list[Flip], bool]:
        """The flips, and whether all scores agreed. `fetched` yields `prints()` from main memory."""
        flips, all_agree = [], True
        for met in self._met:
            count, first, second = (
                next(fetched),
                [next(fetched) for _ in met.scores],
                [next(fetched) for _ in met.scores],
            )
            agrees = self._agree(first, second)
            all_agree &= agrees
            with Unobserved():
                if agrees and count is not None and (flipped := int(count.sample)):
                    flips.append(Flip(met.name, flipped, met.taped.kept.numel(), met.stack))
        return flips, all_agree


class _Thread(threading.local):
    tapes: tuple[DecisionTape, ...] = ()  # of the forwards that are running
    playback: Playback | None = None


thread = _Thread()
_remove: Callable[[], None] | None = None


def start() -> None:
    global _remove
    if _remove is None and ops.CAN_INTERCEPT:
        _remove = ops.intercept(_OPS, lambda: thread.tapes or thread.playback, _decide)


def stop() -> None:
    global _remove
    if _remove is not None:
        _remove()
        _remove = None


def swap(
    tapes: tuple[DecisionTape, ...], playback: Playback | None
) -> tuple[tuple[DecisionTape, ...], Playback | None]:
    """Set who hears of this thread's decisions, and return who did."""
    earlier, thread.tapes, thread.playback = (thread.tapes, thread.playback), tapes, playback
    return earlier


def _decide(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
    tapes, playback = swap((), None)  # The ops inside this one are no decisions of their own.
    try:
        result = run()
        try:
            with Unobserved():
                scores = [arg for arg in args if isinstance(arg, Tensor)]
                if not any(tensor.is_floating_point() for tensor in scores) or not all(map(is_dense, scores)):
                    return result
                with without_autocast():
                    return (
                        result
                        if threadstate.is_tracing()
                        else _keep(op, args, kwargs, scores, result, tapes, playback)
                    )
        except Exception as error:  # Raised from here, it would seem to come from the user's code.
            for listener in filter(None, (*tapes, playback)):
                listener.fault = error
            return result
    finally:
        swap(tapes, playback)


def _keep(
    op: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    scores: list[Tensor],
    result: Any,
    tapes: Sequence[DecisionTape],
    playback: Playback | None,
) -> Any:
    choice = result[1] if op in _WITH_VALUES else result
    if not (is_dense(choice) and scores[0].numel()):
        return result
    key = (
        op,
        *[tensor.shape if isinstance(tensor, Tensor) else tensor for tensor in (*args, *kwargs.values())],
    )
    if (
        playback is not None
        and (given := playback.meet(key, op.__name__.partition(".")[0], scores, choice)) is not None
    ):
        choice, result = (
            given,
            (_gather(op, args, kwargs, result[0], given), given) if op in _WITH_VALUES else given,
        )
    dtype = _narrowest(op, args, kwargs, scores, choice)
    if tapes := [tape for tape in tapes if tape.takes(choice.numel() * dtype.itemsize)]:
        decision = Decision(choice.to(dtype, copy=True), list(map(fingerprint.take, scores)))
        for tape in tapes:
            tape.decisions.setdefault(key, []).append(decision)
    return result


def _gather(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], own: Tensor, indices: Tensor) -> Tensor:
    """The pass's own scores at the forward's indices, laid out as the op's own values are."""
    dim = ops.argument(op, "dim", args, kwargs)
    values = (
        args[0]
        .gather(dim, indices if indices.dim() == args[0].dim() else indices.unsqueeze(dim))
        .view_as(own)
    )
    return values if values.stride() == own.stride() else torch.empty_like(own).copy_(values)


def _narrowest(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], scores: list[Tensor], choice: Tensor
) -> torch.dtype:
    if choice.dtype is torch.bool:
        return torch.bool
    if op in _WITH_VALUES:
        bound = scores[0].size(ops.argument(op, "dim", args, kwargs)) if scores[0].dim() else 1
    elif op in (_aten.argmax.default, _aten.argmin.default):
        bound = scores[0].numel() // choice.numel()
    else:
        bound = max(size for tensor in scores for size in (1, *tensor.shape)) + 1
    return next((dtype for most, dtype in _WIDTHS if bound <= most), choice.dtype)

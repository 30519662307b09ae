"""The longest sequence that fits."""

from collections.abc import Callable
from dataclasses import replace

from rematch.planner.answer.trials import Trials
from rematch.planner.model import huggingface
from rematch.planner.question.request import Request
from rematch.planner.question.subject import TooShort

FIRST_TRY = 512
_SHORTEST = 2  # one token to read and one to predict
_MOST = 1 << 24  # for a model that names no limit
_GROWTH = 16  # from one try to the next, at most


def longest(trials: Trials, request: Request, solve: bool = True) -> tuple[Request, list[str]]:
    """`request` with a length that fits while one token more does not, and notes. If none fits, the shortest.

    Without `solve` only whole blocks are recomputed, which is quicker and may stop a little short.
    """
    subject = trials.subject(replace(request, seq_len=FIRST_TRY))
    if not subject.length_varies:
        raise ValueError(
            "--seq-len max needs a batch whose length it can set: for a model that takes tokens, give no "
            "`batch`, or a function batch(size, seq_len)"
        )
    positions = huggingface.positions(subject.model)
    most = positions or _MOST
    fits, fails = _SHORTEST - 1, most + 1
    excess: dict[int, int] = {}  # bytes over the budget, by length, in the order of the tries
    length, shortest = min(FIRST_TRY, most), _SHORTEST
    while fails - fits > 1:
        try:
            excess[length] = trials.least_peak(replace(request, seq_len=length)) - request.limit
        except TooShort as error:
            if error.least > most:
                raise
            length = shortest = error.least
            fits = shortest - 1
            continue
        fits, fails = (length, fails) if excess[length] <= 0 else (fits, length)
        length = min(max(_next_try(excess, fits, fails), fits + 1), fails - 1)
    if solve and fits in excess:
        fits = _stretched(fits, most, lambda length: trials.fits(replace(request, seq_len=length)))
    notes = []
    if fits == most:
        reason = "the model has no more positions" if positions else "no longer one was tried"
        notes.append(f"Memory does not limit the sequence: it stops at {most:,} tokens because {reason}.")
    return replace(request, seq_len=max(fits, shortest)), notes


def _stretched(length: int, most: int, fits: Callable[[int], bool]) -> int:
    """`length` is the last that fits with whole blocks recomputed. The solver gives no slope to follow."""
    fails, step = most + 1, 1
    while fails - length > 1:
        longer = min(length + step, (length + fails) // 2)
        length, fails = (longer, fails) if fits(longer) else (length, longer)
        step = max(2 * step, length // 16)
    return length


def _next_try(excess: dict[int, int], fits: int, fails: int) -> int:
    """Where the line through the last two tries meets the budget, since memory is nearly linear in the length."""
    if fits not in excess:
        return fits + 1
    bracketed = fails in excess
    fallback = (fits + fails) // 2 if bracketed else fits * _GROWTH
    if len(excess) < 2:
        return fallback
    (a, over_a), (b, over_b) = list(excess.items())[-2:]
    slope = (over_b - over_a) / (b - a)
    # After many tries every second one halves the bracket, so that steps in the curve cannot stall the search.
    if slope <= 0 or (bracketed and len(excess) > 8 and len(excess) % 2):
        return fallback
    crossing = int(b - over_b / slope)
    if not bracketed:
        return min(crossing, fallback)
    return crossing if fits <= crossing <= fails else fallback

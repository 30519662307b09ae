"""Which micro-batch size to take: a gain in speed that is within the model's error is not worth memory."""

from collections.abc import Sequence

from rematch.planner.fitted import INDISTINCT
from rematch.planner.records import Candidate

_EQUAL_MEMORY = 0.02  # of the budget; sizes that need checkpointing all end about this near to it


def contenders(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those that fit and cannot be told from the fastest; if none fits, the smallest."""
    fitting = [each for each in candidates if each.fits]
    if not fitting:
        return [min(candidates, key=lambda each: each.peak_bytes)]
    least = min(each.sample_seconds for each in fitting)
    return [each for each in fitting if each.sample_seconds <= least * (1 + INDISTINCT)]


def preferred(equals: Sequence[Candidate], limit: int) -> Candidate:
    """The one that leaves the most memory, and of those that leave as much, the one that recomputes least."""
    most = min(each.peak_bytes for each in equals) + _EQUAL_MEMORY * limit
    roomy = [each for each in equals if each.peak_bytes <= most]
    return min(roomy, key=lambda each: (each.recompute_seconds / each.step_seconds, each.peak_bytes))

"""Which micro-batch size to take: a gain in speed that is within the model's error is not worth memory."""

from collections.abc import Sequence

from rematch.planner.machine.fitted import INDISTINCT
from rematch.planner.records import Candidate

_EQUAL_MEMORY = 0.02  # of the budget; sizes that need checkpointing all end about this near to it


def contenders(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those that fit and cannot be told from the fastest; if none fits, the smallest."""
    fitting = [candidate for candidate in candidates if candidate.fits]
    if not fitting:
        return [min(candidates, key=lambda candidate: candidate.peak_bytes)]
    least = min(candidate.sample_seconds for candidate in fitting)
    return [candidate for candidate in fitting if candidate.sample_seconds <= least * (1 + INDISTINCT)]


def preferred(equals: Sequence[Candidate], limit: int) -> Candidate:
    """The one that leaves the most memory, and of those that leave as much, the one that recomputes least."""
    most = min(candidate.peak_bytes for candidate in equals) + _EQUAL_MEMORY * limit
    roomy = [candidate for candidate in equals if candidate.peak_bytes <= most]
    return min(
        roomy,
        key=lambda candidate: (candidate.recompute_seconds / candidate.step_seconds, candidate.peak_bytes),
    )

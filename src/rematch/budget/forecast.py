"""How many bytes of saved tensors may be kept, judged from the peaks of earlier forward and backward passes.

A device tells only its highest peak so far. That is an upper bound on every pass's own, and keeping one more byte
raises a peak by at most one byte. So each pass shows an amount that is safe to keep in the next: what it kept, and
what was left between the peak and the limit. The amount grows from pass to pass until the peak meets the limit.
"""

import math
from typing import NamedTuple

_BUCKETS_PER_DOUBLING = 4


class Moment(NamedTuple):
    """The device's memory as one checkpointed call began."""

    size: int  # elements of the call's inputs
    resident: int  # in use when the pass began: weights, optimizer state and accumulated gradients
    activations: int  # added since then, apart from what rematch keeps


class CallOutcome(NamedTuple):
    """One call, and what the pass that it belonged to came to."""

    moment: Moment
    kept: int  # by all calls when this one ended, less the inputs that had been moved to main memory
    peak: int
    fixed: (
        int  # the most of that peak that could stay as it is in a smaller batch, such as weights' gradients
    )
    is_exact: bool  # the device's peak rose in this pass, so `peak` is no mere bound

    def peak_without_keeping(self, now: Moment) -> float:
        """A bound for a pass that is at `now`. Each byte that it keeps comes on top."""
        then, ratio = self.moment, now.size / self.moment.size
        working: float = max(self.peak - then.resident - then.activations - self.kept, 0)
        if ratio > 1:  # Attention's scores may grow with the square of the length.
            working = working * ratio**2
        elif working > self.fixed:
            working = self.fixed + (working - self.fixed) * ratio
        # Less resident memory is no gain: the gradients that are missing now will be made in backward.
        return max(now.resident, then.resident) + now.activations + working


class Forecast:
    """One site's outcomes: for each size of input, the one that allows the most."""

    def __init__(self) -> None:
        self._outcomes: dict[int, CallOutcome] = {}

    def learn(self, outcome: CallOutcome) -> None:
        moment = outcome.moment
        bucket = round(math.log2(moment.size) * _BUCKETS_PER_DOUBLING)
        known = self._outcomes.get(bucket)
        if known is None or outcome.peak_without_keeping(moment) <= known.peak_without_keeping(moment):
            self._outcomes[bucket] = outcome

    def peak_without_keeping(self, now: Moment) -> tuple[float, bool]:
        """The lowest bound, and whether it is a measured peak of a batch no smaller. It is infinite at first."""
        bounds = (
            (outcome.peak_without_keeping(now), outcome.is_exact and outcome.moment.size >= now.size)
            for outcome in self._outcomes.values()
        )
        return min(bounds, default=(math.inf, False))

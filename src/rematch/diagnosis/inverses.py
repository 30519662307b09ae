"""Giving an invertible block's inverse the state that its forward had.

Its result is compared with the forward's inputs. The recomputation that follows it finds and tells the cause.
"""

from __future__ import annotations

import math

from rematch.diagnosis import search
from rematch.diagnosis.causes import randomness
from rematch.diagnosis.experiments import Lab
from rematch.recompute.attempt import Attempt
from rematch.recompute.call import top_level
from rematch.recompute.region import MOST_INPUT_NOISE
from rematch.recompute.site import Conditions
from rematch.report.finding import Finding
from rematch.state.change import Aspect

_CLEARLY_NEARER = 4  # times, for restoring to count as needed


def run(lab: Lab, is_unrepeatable: bool) -> tuple[Attempt, Finding | None]:
    """The pass is left open, for the caller to accept or discard."""
    region, lab.compares = lab.region, False

    def attempt_with(conditions: Conditions) -> tuple[Attempt, float]:
        attempt = lab.attempt(conditions, None, for_backward=True)
        return attempt, math.inf if attempt.error else region.input_gap(top_level(attempt.output))

    known = search.guess(lab) if is_unrepeatable else region.site.remedy.conditions(lab.changes)
    attempt, gap = attempt_with(known)
    has_more = any(change not in known.restore for change in lab.recurring()) and not region.state.consumables
    if gap > region.kernel_rounding()() and has_more and not lab.has_communicated:
        lab.discard(attempt)
        attempt, nearer = attempt_with(Conditions(lab.recurring()))
        if nearer * _CLEARLY_NEARER < gap:
            gap = nearer
        else:
            lab.discard(attempt)
            attempt, gap = attempt_with(known)
    drawn = next((change for change in lab.changes if change.path.aspect is Aspect.STREAM), None)
    is_lost = drawn is not None and gap > MOST_INPUT_NOISE and attempt.error is None
    return attempt, randomness.other_pieces(region, drawn.path, "inverts it") if drawn and is_lost else None

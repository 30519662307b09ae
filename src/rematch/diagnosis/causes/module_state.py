"""`module-state`: a module's attribute, buffer, hook or flag changes between the passes."""

from __future__ import annotations

from rematch.diagnosis.describe.blame import (
    Advice,
    Suspect,
    other_value,
)
from rematch.recompute.region import Region
from rematch.state.change import Aspect


def advise(suspect: Suspect, _: Region) -> Advice:
    if suspect.path.aspect is Aspect.REQUIRES_GRAD:
        return Advice(
            f"`requires_grad` changes on the weights of `{suspect.block}` between its forward and its recomputation",
            "freeze and unfreeze the weights after backward, not between forward and backward",
        )
    if suspect.path.aspect is Aspect.HOOK:
        return Advice(
            f"`{suspect.block}` is recomputed with other {suspect.name} than its forward ran",
            "add and remove the hook after backward, not between forward and backward",
        )
    return other_value(suspect)

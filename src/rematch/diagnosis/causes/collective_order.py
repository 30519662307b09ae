"""`collective-order`: ranks recompute in different orders, so their collectives pair wrongly."""

from __future__ import annotations

from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import place_of, region_name
from rematch.diagnosis.experiments import Lab
from rematch.recompute import frames, order
from rematch.recompute.attempt import Attempt
from rematch.report.finding import Cause, Finding


def disputed(lab: Lab, failed: Attempt) -> Finding | None:
    """For a pass that differs from its forward, or raises."""
    region, error = lab.region, failed.error
    if isinstance(error, order.OutOfOrder):
        name, stack, proof = error.op, frames.raised_at(error), str(error)
    elif order.is_disputed(region.collectives, *failed.collectives):
        name, stack = lab.first_collective(failed.conditions)
        proof = "in the same turn, another rank recomputed a call whose forward ran at another time"
    else:
        return None
    block = region_name(region)
    return Finding(
        Cause.COLLECTIVE_ORDER,
        f"{name} in {block}",
        f"the ranks recompute in different orders, so `{name}` in `{block}` is paired with another call's",
        "call backward on the same outputs in the same order on every rank, "
        "or issue the collective outside the checkpointed function",
        module=block,
        locations=locate.locations([(locate.innermost(stack), "issued here")], place_of(region)),
        confirmed=True,
        gradients="wrong" if error is None else "raises",
        notes=[f"confirmed: {proof}"],
        _key=Cause.COLLECTIVE_ORDER.value,
    )

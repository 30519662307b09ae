"""`ambient-mode`: a mode, setting or context surrounds one pass only."""

from __future__ import annotations

from contextlib import nullcontext

from rematch._torch import threadstate
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.blame import Advice, Suspect
from rematch.diagnosis.describe.evidence import Evidence, region_name
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.reporter import Explanation
from rematch.recompute.attempt import Attempt
from rematch.recompute.region import Region
from rematch.recompute.site import Conditions
from rematch.report.finding import Cause, Finding
from rematch.state.change import Aspect
from rematch.state.kinds.ambient import AUTOCAST


def advise(suspect: Suspect, region: Region) -> Advice:
    name, block = suspect.name, suspect.block
    if suspect.path is AUTOCAST and (dialect := region.call.traits.dialect) is not None:
        return Advice(
            f"{dialect.name} recomputes `{block}` without its forward's autocast setting",
            "enter `torch.autocast` inside the function that is checkpointed",
        )
    if suspect.path.aspect is Aspect.MODE:
        return Advice(
            f"`{name}` is active in only one of the two passes of `{block}`",
            f"enter `{name}` inside the checkpointed function",
        )
    if suspect.path.aspect is Aspect.SETTING:
        return Advice(
            f"`{block}` is recomputed with another {name} than its forward used",
            "call backward while the forward's setting still holds, or set it inside the checkpointed function",
        )
    return Advice(
        f"`{block}` reads `{name}`, which holds another value by the time of the recomputation",
        f"read `{name}` before the checkpointed call and pass the value in (a GPU's backward runs in another thread)",
    )


def forward_mode(lab: Lab, failed: Attempt) -> Explanation | None:
    """Such a forward also saves tensors for the tangents, and torch hands the recomputation none."""
    region = lab.region
    if not region.in_forward_mode or region.expected is None or len(failed.saves) >= len(region.expected):
        return None
    finding = Evidence(lab, failed).finding(
        Cause.AMBIENT_MODE,
        "forward-mode AD",
        f"the forward of `{region_name(region)}` runs under forward-mode AD, and its recomputation has no tangents",
        "compute the tangent in a pass of its own under `torch.no_grad()`, or keep this call out of the checkpoint",
        [(locate.enclosing(region.stack, "dual_level"), "forward-mode AD starts here")],
        confirmed=True,
        first_op=None,
        notes=["confirmed: a dual level was open in the forward, which saved more than the recomputation"],
    )
    return Explanation(finding)


def one_sided_context(lab: Lab, failed: Attempt) -> Explanation | None:
    selection = lab.region.call.selection
    if (
        selection is None
        or selection.keeps_results
        or not lab.matches(Conditions(lab.changes, context=selection.forward_context))
    ):
        return None
    finding = Evidence(lab, failed).finding(
        Cause.AMBIENT_MODE,
        "context_fn",
        f"the two contexts from `context_fn` make the passes of `{region_name(lab.region)}` compute different things",
        "give both passes the same mode, or enter it inside the checkpointed function",
        [],
        confirmed=True,
        notes=["confirmed: under the forward's context, the recomputation matches the forward"],
    )
    return Explanation(finding)


def autocast_cache(lab: Lab, failed: Attempt) -> Finding | None:
    """For a selective checkpoint that fails: recompute it once more with the weights' casts in the cache."""
    if not lab.region.autocast_cache:
        return None
    with threadstate.keeping_autocast_cache():
        lab.run(Conditions(lab.changes, context=nullcontext))
        is_confirmed = lab.matches(Conditions(lab.changes))
    proof = "confirmed: with the weights' casts in autocast's cache, the recomputation matches the forward"
    doubt = "unconfirmed: the cache was on, and without selective checkpointing the recomputation matches"
    return Evidence(lab, failed).finding(
        Cause.AMBIENT_MODE,
        "autocast cache",
        f"the forward of `{region_name(lab.region)}` takes a cast from autocast's cache, "
        "which the recomputation has to redo",
        "pass `cache_enabled=False` to `torch.autocast`, or drop `context_fn` and checkpoint the block whole",
        [(locate.enclosing(lab.region.stack, "autocast"), "autocast is entered here")],
        confirmed=is_confirmed,
        repaired_by_run=True,
        first_op=None,
        notes=[proof if is_confirmed else doubt],
    )

"""`nondeterministic-op`: one op gives another result for the same inputs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import Evidence, region_name
from rematch.diagnosis.describe.naming import module_path
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.op_trace import apart
from rematch.diagnosis.reporter import LazyFinding, Reporter
from rematch.recompute.attempt import Attempt
from rematch.recompute.decisions import Flip
from rematch.report.finding import Cause, Finding

ROUNDING = "rounding"  # the key of the note


def flip_key(flip: Flip) -> str:
    return f"flip {flip.name}"


def flipped(lab: Lab, stock: Attempt, doubt: str = "") -> Finding:
    """Scores that differ by rounding alone took a near tie the other way."""
    flip, block = stock.difference.flips[0], region_name(lab.region)
    line = locate.innermost(flip.stack)
    proof = "confirmed: given the forward's decisions, the recomputation matches the forward"
    return Evidence(lab, stock).finding(
        Cause.NONDETERMINISTIC_OP,
        flip.name,
        f"`{flip.name}` in `{block}` takes near ties another way when it is recomputed",
        f"call `{flip.name}` before the checkpointed call and pass its result in",
        [(line, "decided here")],
        module=module_path(flip.stack.module) or block,
        confirmed=not doubt,
        repaired_by_run=True,
        first_op=" at ".join(filter(None, [flip.name, locate.brief(line)])),
        notes=[
            f"{flip.flipped:,} of its {flip.total:,} decisions flipped, on scores that differ by rounding alone",
            doubt or proof,
        ],
        _key=flip_key(flip),
    )


def tell_of_flips(reporter: Reporter, flips: Sequence[Flip], where: locate.CallPlace) -> None:
    """For flips that were prevented, and that no experiment has shown to matter."""
    for flip in flips:
        if reporter.wants(LazyFinding(flip_key(flip), lambda: None)):
            reporter.remark(flip_key(flip), partial(_kept_decisions, flip, where))


def _kept_decisions(flip: Flip, where: locate.CallPlace) -> str:
    return (
        f"gave `{where.name or 'a region'}` its forward's decisions of `{flip.name}`, of which "
        f"{flip.flipped:,} would have flipped [nondeterministic-op]"
    )


def passed_unexamined(where: locate.CallPlace, size: float) -> str:
    return (
        f"let one call of `{where.name or 'a region'}` differ by {size:.0e} of its values, as rounding can; "
        "they were read after backward, too late to look for the source [nondeterministic-op]"
    )


def varying(evidence: Evidence) -> Finding | None:
    """`evidence` has two recomputations from one state."""
    a, b = evidence.first or (None, None)
    if (
        not (a and b and a.constants == b.constants and a.inputs)
        or a.is_outside
        or apart(a.inputs, b.inputs, evidence.limit)
    ):
        return None
    return evidence.finding(
        Cause.NONDETERMINISTIC_OP,
        a.name,
        f"`{a.name}` in `{region_name(evidence.lab.region)}` gives another result each time for the same inputs",
        f"call `{a.name}` outside the checkpoint, or try `torch.use_deterministic_algorithms(True)`",
        [(locate.innermost(a.stack), "the passes first differ here")],
        confirmed=True,
        notes=["confirmed: run twice on the same inputs, it gave results that differ beyond rounding"],
    )


def rounding(lab: Lab, attempt: Attempt) -> Finding:
    evidence, block = Evidence(lab, attempt), region_name(lab.region)
    size, earned = max(gap.size for gap in attempt.difference.gaps.values()), lab.region.site.rounding
    headline = f"the two passes of `{block}` differ by rounding (about {size:.0e} of the values)"
    fix = "none is needed; atomic adds and unordered sums do this"
    finding = evidence.finding(
        Cause.NONDETERMINISTIC_OP,
        earned.source if earned else block,
        headline,
        fix,
        [],
        severity="note",
        _key=ROUNDING,
    )
    finding.gradients, finding.notes = "unaffected", []
    return finding

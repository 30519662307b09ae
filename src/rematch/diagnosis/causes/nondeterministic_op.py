"""`nondeterministic-op`: one op gives another result for the same inputs."""

from __future__ import annotations

from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import Evidence, region_name
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.op_trace import apart
from rematch.recompute.attempt import Attempt
from rematch.report.finding import Cause, Finding

ROUNDING = "rounding"  # the key of the note


def varying(evidence: Evidence) -> Finding | None:
    """`evidence` has two recomputations from one state."""
    a, b = evidence.first or (None, None)
    if not (a and b and a.constants == b.constants and a.inputs) or apart(a.inputs, b.inputs, evidence.limit):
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
    headline = (
        f"the two passes of `{block}` differ by rounding (about {attempt.difference.size:.0e} of the values)"
    )
    fix = "none is needed; atomic adds and unordered sums do this"
    finding = evidence.finding(
        Cause.NONDETERMINISTIC_OP,
        evidence.op_name() or block,
        headline,
        fix,
        [],
        severity="note",
        _key=ROUNDING,
    )
    finding.gradients, finding.notes = "unaffected", []
    return finding

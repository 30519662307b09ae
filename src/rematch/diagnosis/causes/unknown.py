"""`unknown`: the passes differ, and nothing that rematch sees explains it."""

from __future__ import annotations

from typing import Any

from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import Evidence, region_name
from rematch.diagnosis.describe.naming import path_names, path_text
from rematch.diagnosis.experiments import Lab
from rematch.recompute import frames
from rematch.recompute.attempt import Attempt
from rematch.report.finding import Cause, Finding
from rematch.state.search.walk import Feature

NO_EXPERIMENT = "unconfirmed: the region communicates with other ranks, so this rank cannot rerun it alone"
_FIX = "find what that line depends on besides its inputs, get it before the checkpointed call and pass it in"


def unexplained(evidence: Evidence) -> Finding:
    """`evidence` has two recomputations from one state, which show whether the region varies by itself."""
    lab, failed, block = evidence.lab, evidence.failed, region_name(evidence.lab.region)
    name, fix, fields = evidence.op_name() or block, _FIX, dict[str, Any]()
    a, b = evidence.first or (None, None)
    lines: list[locate.Labelled] = [(locate.innermost(evidence.stack), "the passes first differ here")]
    notes = ["unconfirmed: no state that rematch can see explains it" if lab.scout() else NO_EXPERIMENT]
    if Feature.TOO_MUCH in lab.region.state.features:
        notes.append(
            "the region reaches more objects than rematch searches; `rematch.exclude` those that it does not use"
        )
    for kind, path in lab.region.state.consumables:
        if line := locate.mentioning(evidence.forward.lines, path_names(path)):
            notes.append(
                f"the region uses `{path_text(path)}`, a {kind}, which moves on each time it is read"
            )
            lines.insert(0, (line, f"`{path_text(path)}` is read here"))
            fix = f"read from `{path_text(path)}` before the checkpointed call and pass the value in"
            break
    if a and b and a.constants != b.constants:
        notes.append(f"two more recomputations called {a.name}({a.constants}) and {b.name}({b.constants})")
    headline = f"`{block}` computes something else when it is recomputed, from `{name}` on"
    if failed.error is not None and evidence.first is None:
        headline, fields["first_op"] = (
            f"`{block}` raises when it is recomputed, and its forward did not",
            None,
        )
        lines[-1] = (locate.innermost(frames.raised_at(failed.error)), "raised here")
    key = f"unknown {evidence.op_name() or locate.brief(next(iter(lab.region.stack.lines), None))}"
    return evidence.finding(Cause.UNKNOWN, name, headline, fix, lines, notes=notes, _key=key, **fields)


def helper_differs(lab: Lab, failed: Attempt) -> Finding:
    """Only tensors without grad differ, and everything computed after them agrees."""
    evidence, block = Evidence(lab, failed), region_name(lab.region)
    finding = evidence.finding(
        Cause.UNKNOWN,
        evidence.op_name() or block,
        f"a helper tensor that `{block}` saves differs between the passes, and nothing after it does",
        "none is needed if it is a kernel's scratch space",
        [(locate.innermost(evidence.stack), "saved here")],
        severity="note",
        _key="helper tensor",
    )
    finding.gradients, finding.notes = (
        "unknown",
        ["kernels save padding and workspaces that they never initialise"],
    )
    return finding


def other_ops(evidence: Evidence, **fields: Any) -> Finding:
    """A selective checkpoint fails, for no reason that has a cause of its own."""
    block = region_name(evidence.lab.region)
    return evidence.finding(
        Cause.UNKNOWN,
        evidence.op_name() or block,
        f"the recomputation of `{block}` runs other ops than selective checkpointing recorded",
        "drop `context_fn` and checkpoint the block whole",
        [],
        **fields | {"confirmed": False, "_key": "unknown selection"},
    )


def not_investigated(where: locate.CallPlace, why: str) -> Finding:
    block = where.name or "a checkpointed function"
    return Finding(
        Cause.UNKNOWN,
        block,
        f"`{block}` computes something else when it is recomputed",
        "run the script under `rematch explain --steps all`, which investigates every call",
        module=where.name,
        locations=locate.locations([], where),
        gradients="wrong",
        notes=[f"unconfirmed: {why}"],
    )

"""`early-stop`: the recomputation ends at its last saved tensor, with work left undone."""

from __future__ import annotations

from dataclasses import replace

from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.blame import (
    key_of,
    two_values,
)
from rematch.diagnosis.describe.evidence import Evidence, place_of, region_name
from rematch.diagnosis.describe.naming import module_path, path_text
from rematch.diagnosis.experiments import Lab
from rematch.recompute.frames import Line
from rematch.recompute.region import Region
from rematch.recompute.site import Conditions
from rematch.report.finding import Cause, Finding
from rematch.state.change import MISSING, Change


def unfilled(lab: Lab, conditions: Conditions) -> Finding:
    cut = replace(conditions, to_end=False)
    evidence = Evidence(lab, lab.run(cut), lab.trace(conditions), lab.trace(cut))
    name = evidence.op_name() or "the last op"
    return evidence.finding(
        Cause.EARLY_STOP,
        name,
        f"the recomputation of `{region_name(lab.region)}` stops before `{name}` fills a tensor that it has saved",
        "pass `early_stop=False` to `checkpoint`, or run the forward inside `set_checkpoint_early_stop(False)`",
        [(locate.innermost(evidence.stack), "saved here, and filled afterwards")],
        confirmed=True,
        repaired_by_run=True,
        notes=["confirmed: run to its end, the recomputation matches the forward"],
        _key=Cause.EARLY_STOP.value,
    )


def left_half_done(region: Region, change: Change, line: Line | None) -> Finding:
    """The forward sets this place and resets it, and the recomputation stops in between."""
    path, block = change.path, region_name(region)
    subject, (before, after) = path_text(path), two_values(change)
    is_scratch = change.then is None or change.then is MISSING
    return Finding(
        Cause.EARLY_STOP,
        subject,
        f"the recomputation of `{block}` stops early and leaves `{subject}` changed",
        "reset it in a `finally` block, or pass `early_stop=False` to `checkpoint`",
        severity="note" if is_scratch else "error",
        module=module_path(path.module) or block,
        locations=locate.locations([(line, "changed here, in both passes")], place_of(region)),
        confirmed=True,
        repaired_by_run=True,
        forward_value=before,
        recomputed_value=after,
        notes=["confirmed: run to its end, the recomputation leaves it as it was"],
        _key=key_of(region, path),
        _is_side_effect=True,
    )

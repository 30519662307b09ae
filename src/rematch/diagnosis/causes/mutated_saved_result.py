"""`mutated-saved-result`: an in-place op overwrites a tensor that backward or the recomputation needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.blame import writer
from rematch.diagnosis.describe.evidence import Evidence, place_of, region_name
from rematch.diagnosis.describe.naming import module_path, path_text
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.op_trace import Op, apart
from rematch.diagnosis.reporter import Explanation, LazyFinding
from rematch.recompute import fingerprint
from rematch.recompute.attempt import Attempt
from rematch.recompute.region import Region
from rematch.recompute.saved import PassRecord, SavedInfo
from rematch.recompute.site import STOCK
from rematch.report.finding import Cause, Finding
from rematch.state.change import Change


def overwritten_save(region: Region, at: int, lab: Callable[[], Lab]) -> LazyFinding | None:
    """Backward took a tensor that the region wrote after saving it. Autograd's own check is off in a checkpoint."""
    saves = region.recomputed or PassRecord()
    at_save, at_end = fingerprint.fetch([saves.early.get(at), saves.prints.get(at)])
    if not fingerprint.gap(at_save, at_end):
        return None
    saved = (region.expected or saves)[at]

    def make() -> Finding:
        found = lab()
        trace = found.trace(region.site.remedy.conditions(found.changes))
        threads = [op for op in trace.ops if op.writes]
        same_input = (op for op in threads if op.inputs[0] and not apart(op.inputs[:1], [at_save]))
        return _overwritten_save(saved, next(same_input, next(iter(threads[::-1]), None)), region)

    return LazyFinding("overwritten save", make)


def _overwritten_save(saved: SavedInfo, op: Op | None, region: Region) -> Finding:
    where, block = place_of(region), region_name(region)
    name = "an in-place op" if op is None else op.name
    lines = [
        (locate.innermost(op.stack if op else None), "overwritten here"),
        (locate.innermost(saved.stack), "saved here"),
    ]
    return Finding(
        Cause.MUTATED_SAVED_RESULT,
        name,
        f"`{name}` in `{block}` overwrites a tensor that backward needs",
        f"use the form of `{name}` that is not in place",
        module=module_path(saved.stack.module) or block,
        locations=locate.locations(lines, where),
        confirmed=True,
        gradients="wrong",
        notes=[
            "confirmed: backward asked for the tensor, and its values had changed since it was saved",
            "autograd would raise here, but inside a checkpoint it checks nothing, and the gradients are wrong",
        ],
        _key="overwritten save",
    )


def overwritten_result(evidence: Evidence, op: Op, **fields: Any) -> Finding:
    block = region_name(evidence.lab.region)
    return evidence.finding(
        Cause.MUTATED_SAVED_RESULT,
        op.name,
        f"`{op.name}` overwrites a result that selective checkpointing keeps to recompute `{block}`",
        f"use the form of `{op.name}` that is not in place, as in `a = a + b` for `a += b`",
        [(locate.innermost(op.stack), "overwritten here")],
        **fields,
    )


def stale_on_ctx(lab: Lab, failed: Attempt) -> Explanation | None:
    """No state that can be restored makes the recomputation refill the tensor that a Function keeps."""
    path = failed.difference.on_ctx
    if path is None:
        return None
    name, block = path_text(path), region_name(lab.region)
    kept = next(tensor.tensor for tensor in lab.region.ctx_tensors if tensor.path is path)
    line = writer(lab.trace(STOCK), Change(path, None, kept, None))
    finding = Evidence(lab, failed).finding(
        Cause.MUTATED_SAVED_RESULT,
        name,
        f"`{name}` is overwritten before the backward of `{block}` reads it from `ctx`",
        f"give the Function a copy of `{name}`, or have it use `ctx.save_for_backward`",
        [(line, "written here")],
        confirmed=True,
        first_op=None,
        notes=["confirmed: after the recomputation it holds other values than the forward left"],
    )
    return Explanation(finding)

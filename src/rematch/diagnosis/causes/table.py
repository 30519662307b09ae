"""Which cause a changed place has, and the order in which the causes without one are tried."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from rematch._torch import checkpointing
from rematch._torch.tensors import storage_id
from rematch._torch.threadstate import Unobserved
from rematch.diagnosis.causes import (
    ambient_mode,
    compile,
    dispatch_state,
    module_state,
    mutated_argument,
    mutated_saved_result,
    nondeterministic_op,
    outer_variable,
    parameter_swap,
    randomness,
    reentrant,
    unknown,
)
from rematch.diagnosis.describe.blame import Advice, Suspect, blame, key_of, touching
from rematch.diagnosis.describe.evidence import Evidence
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.op_trace import Op, OpTrace
from rematch.diagnosis.reporter import Explanation
from rematch.recompute.attempt import Attempt
from rematch.recompute.region import Region
from rematch.recompute.site import Conditions
from rematch.report.finding import Cause, Finding
from rematch.state.change import Aspect, Change, Path, Root
from rematch.state.kinds.tensors import NOT_COPIED

_ADVISERS: dict[Cause, Callable[[Suspect, Region], Advice]] = {
    Cause.AMBIENT_MODE: ambient_mode.advise,
    Cause.MODULE_STATE: module_state.advise,
    Cause.MUTATED_ARGUMENT: mutated_argument.advise,
    Cause.OUTER_VARIABLE: outer_variable.advise,
    Cause.PARAMETER_SWAP: parameter_swap.advise,
    Cause.RANDOMNESS: randomness.advise,
    Cause.REENTRANT: reentrant.advise,
}


def key_for(region: Region, path: Path) -> str:
    return dispatch_state.key() if path.root is Root.DISPATCH else key_of(region, path)


def of_change(evidence: Evidence, change: Change, doubts: Sequence[str] = ()) -> Finding:
    if change.path.root is Root.DISPATCH:
        return dispatch_state.finding(evidence, change, doubts)
    is_flag = change.path.aspect is Aspect.REQUIRES_GRAD  # It reads the same wherever the weight is found.
    return blame(evidence, change, module_state.advise if is_flag else _ADVISERS[change.path.cause], doubts)


def without_state(lab: Lab, failed: Attempt) -> Explanation:
    """For a recomputation that no restorable state mends. The last of these admits to not knowing."""
    checks = (
        ambient_mode.forward_mode,
        compile.other_graph,
        _selective,
        ambient_mode.one_sided_context,
        reentrant.grad_mode,
        mutated_saved_result.stale_on_ctx,
        _unrestorable,
        parameter_swap.written_through_data,
        randomness.rnn_dropout,
    )
    for check in checks:
        if (explanation := check(lab, failed)) is not None:
            return explanation
    conditions = failed.conditions
    evidence = Evidence(lab, failed, lab.trace(conditions), lab.trace(conditions))
    return Explanation(nondeterministic_op.varying(evidence) or unknown.unexplained(evidence))


def _selective(lab: Lab, failed: Attempt) -> Explanation | None:
    selection, cure = lab.region.call.selection, Conditions(lab.changes, context=nullcontext)
    if selection is None or not selection.keeps_results or not lab.matches(cure):
        return None
    context, culprits = selection.forward_context(), list[Op]()

    def after_write(op: Op) -> None:
        with Unobserved():
            if not op.writes.isdisjoint(storage_id(kept) for _, kept in checkpointing.kept_results(context)):
                culprits.append(op)

    trace = lab.trace(Conditions(lab.changes, context=lambda: context), OpTrace(after_write=after_write))
    evidence, kept_ops = Evidence(lab, failed), [op for op, _ in checkpointing.kept_results(context)]
    proof = "confirmed: without selective checkpointing, the recomputation matches the forward"
    fields: dict[str, Any] = {"confirmed": True, "repaired_by_run": True, "first_op": None, "notes": [proof]}
    finding = (
        (mutated_saved_result.overwritten_result(evidence, culprits[0], **fields) if culprits else None)
        or randomness.skipped_draw(evidence, kept_ops, trace, **fields)
        or ambient_mode.autocast_cache(lab, failed)
        or unknown.other_ops(evidence, **fields)
    )
    return Explanation(finding, cure)


def _unrestorable(lab: Lab, failed: Attempt) -> Explanation | None:
    """A change that could not be undone is blamed only if the region reads it."""
    lost = [
        change
        for change in lab.everything
        if change.restore is None and not lab.region.state.is_output(change.path)
    ]
    if not lost:
        return None
    trace = lab.trace(failed.conditions)
    read = (
        change
        for change in lost
        if (
            touching(trace, change, writes=False)
            if trace.ops and change.in_tensor
            else not lab.is_idle(change.path)
        )
    )
    if (change := next(read, None)) is None:
        return None
    return Explanation(
        of_change(Evidence(lab, failed, trace, trace), change, [f"unconfirmed: it changed, and {NOT_COPIED}"])
    )

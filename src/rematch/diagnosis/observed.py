"""Faults that show themselves, and need no search among suspects."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from rematch._torch import engine
from rematch.diagnosis.blame import blame, key_of, touching
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import Evidence, first_line, region_name, whereabouts
from rematch.diagnosis.describe.naming import module_path, path_text
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.op_trace import Op, Trace
from rematch.recompute import fingerprint, frames
from rematch.recompute.region import Attempt, Recipe, Region
from rematch.recompute.saved import Saved
from rematch.report.finding import Finding
from rematch.state.change import Change
from rematch.state.kinds.tensors import NOT_COPIED


def double_unpack(region: Region, holder: Any) -> Finding:
    node, at = engine.current_node(), getattr(holder, "index", None)
    name = "backward" if node is None else node.name()
    saver = region.expected[at].stack if region.expected and at is not None else None
    lines = [
        (locate.innermost(frames.inside_backward()), "read again here"),
        (locate.innermost(saver), "saved here"),
    ]
    return Finding(
        "double-unpack",
        f"ctx.saved_tensors in {name}",
        f"`{name}` reads `ctx.saved_tensors` twice, and a checkpoint hands each tensor out only once",
        "read `ctx.saved_tensors` once, into local variables",
        module=module_path(saver and saver.module) or region_name(region),
        locations=locate.locations(lines, whereabouts(region)),
        confirmed=True,
        gradients="raises",
        repaired_by_run=True,
        notes=["confirmed: PyTorch raised CheckpointError at the second read"],
    )


def second_backward(region: Region) -> Finding:
    block = region_name(region)
    return Finding(
        "double-unpack",
        "second backward through a selective checkpoint",
        f"backward passes through `{block}` twice, and selective checkpointing hands its results out only once",
        "add the losses and call backward once, or drop `context_fn` and checkpoint the block whole",
        module=block,
        locations=locate.locations([], whereabouts(region)),
        confirmed=True,
        repaired_by_run=True,
        notes=[
            "confirmed: an earlier backward had used the kept results",
            "PyTorch raises, or in older releases takes another op's result and gives wrong gradients",
        ],
    )


def unchecked_failure(region: Region, error: Exception) -> Finding:
    region.site.check_next = True
    block = region_name(region)
    return Finding(
        "unknown",
        block,
        f"the recomputation of `{block}` does not fit its forward, although all state that rematch sees was restored",
        "run the script under `rematch explain --steps all`, which compares every call",
        module=block,
        locations=locate.locations([], whereabouts(region)),
        gradients="raises",
        notes=["unconfirmed: this call was not among the checked ones", first_line(error)],
    )


def unrestorable(region: Region, change: Change) -> Finding:
    name, block = path_text(change.path), region_name(region)
    return Finding(
        change.path.cause,
        name,
        f"`{name}` was overwritten between the forward of `{block}` and its recomputation",
        f"change it after backward, or call `rematch.exclude` on it if `{block}` does not read it",
        module=block,
        locations=locate.locations([], whereabouts(region)),
        notes=[f"unconfirmed: {NOT_COPIED}"],
        _key=key_of(change.path),
    )


def overwritten_input(lab: Lab, change: Change) -> Finding:
    """torch itself refuses to recompute from this input, whatever its values."""
    region, copies = lab.region, []
    args = lab.args
    lab.args = [arg.clone() if arg is change.now else arg for arg in args]
    copies = [copy for copy, arg in zip(lab.args, args, strict=True) if copy is not arg]
    trace = lab.trace(Recipe(lab.changes, to_end=True))
    lab.args = args
    op = touching(trace, Change(change.path, None, next(iter(copies), None), None), writes=True)
    finding = blame(Evidence(lab, Attempt(error=region.input_error), trace, trace), change, True, [])
    finding.notes = ["confirmed: PyTorch finds it overwritten, and raises before the recomputation starts"]
    finding.first_op, finding.repaired_by_run = (
        None,
        lab.may_experiment() and lab.matches(Recipe(lab.changes)),
    )
    if op is not None:
        name, module = path_text(change.path), module_path(op.stack.module) or region_name(region)
        finding.subject, finding.module = f"{name}, overwritten by {op.name}", module
        finding.headline = (
            f"`{op.name}` in `{module}` overwrites `{name}`, which the checkpoint keeps to recompute from"
        )
        plain = op.name.rstrip("_")
        finding.fix = f"use an out-of-place `{plain}` (`inplace=False` for a module), or clone `{name}` first"
        finding.locations = locate.locations(
            [(locate.innermost(op.stack), "overwritten here")], whereabouts(region)
        )
        finding.forward_value = finding.recomputed_value = None
    return finding


def overwritten_saves(lab: Lab, recipe: Recipe, attempt: Attempt) -> dict[int, Callable[[], Finding]]:
    """Saved tensors that the region writes to afterwards. Autograd's own check is off inside a checkpoint."""
    if (
        lab.region.call.reentrant
        or not any(saved.overwritten for saved in attempt.saved)
        or not lab.may_experiment()
    ):
        return {}
    saves = lab.run(recipe, all_early=True).release().saved
    gaps = {
        at: fingerprint.distance(*fingerprint.fetch([one.at_save, one.print])) for at, one in enumerate(saves)
    }
    changed = [at for at, gap in gaps.items() if gap and saves[at].overwritten]
    trace = lab.trace(recipe) if changed else Trace()
    where, block = whereabouts(lab.region), region_name(lab.region)
    return {
        at: partial(_overwritten_save, saves[at], _overwriter(trace, saves[at]), where, block)
        for at in changed
    }


def _overwriter(trace: Trace, saved: Saved) -> Op | None:
    """The op that wrote to a tensor with the values that were saved."""
    (numbers,) = fingerprint.fetch([saved.at_save])
    writers = [op for op in trace.ops if op.writes]
    return next((op for op in writers if op.inputs[:1] == [numbers]), next(iter(writers[::-1]), None))


def _overwritten_save(saved: Saved, op: Op | None, where: locate.Whereabouts, block: str) -> Finding:
    name = "an in-place op" if op is None else op.name
    lines = [
        (locate.innermost(op.stack if op else None), "overwritten here"),
        (locate.innermost(saved.stack), "saved here"),
    ]
    return Finding(
        "mutated-saved-result",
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
    )


def rounding(lab: Lab, attempt: Attempt) -> Finding:
    evidence, block = Evidence(lab, attempt), region_name(lab.region)
    headline = (
        f"the two passes of `{block}` differ by rounding (about {attempt.difference.size:.0e} of the values)"
    )
    fix = "none is needed; atomic adds and unordered sums do this"
    finding = evidence.finding(
        "nondeterministic-op",
        evidence.op_name() or block,
        headline,
        fix,
        [],
        severity="note",
        _key="rounding",
    )
    finding.gradients, finding.notes = "unaffected", []
    return finding

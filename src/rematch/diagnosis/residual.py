"""Causes that no restorable state explains, tried in turn. The last admits to not knowing."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from rematch._torch import checkpointing, compiler
from rematch._torch.tensors import storage_id
from rematch._torch.threadstate import Unobserved
from rematch.diagnosis.blame import blame
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import Evidence, region_name
from rematch.diagnosis.describe.naming import path_names, path_text
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.op_trace import Op, Trace, apart
from rematch.recompute import frames
from rematch.recompute.frames import Line
from rematch.recompute.region import Attempt, Recipe
from rematch.recompute.saved import Level, Saved
from rematch.report.finding import Finding
from rematch.state.change import Aspect
from rematch.state.kinds.tensors import NOT_COPIED

Outcome = tuple[Finding, Recipe | None]
NO_EXPERIMENT = "unconfirmed: the region communicates with other ranks, so this rank cannot rerun it alone"


def other_cause(lab: Lab, failed: Attempt) -> Outcome:
    """`failed` is a recomputation with everything restored that can be."""
    checks: list[Callable[[Lab, Attempt], Outcome | None]] = [
        other_graph,
        _selective,
        _one_sided_context,
        _grad_mode,
        _unrestorable,
        _weight,
        _torchscript,
    ]
    return next((outcome for check in checks if (outcome := check(lab, failed))), None) or (
        _unknown(lab, failed),
        None,
    )


def other_graph(lab: Lab, failed: Attempt) -> Outcome | None:
    def generated(saved: list[Saved]) -> dict[int, tuple[Line, Saved]]:
        return {
            id(line.code): (line, one)
            for one in saved
            for line in one.stack.lines
            if compiler.is_generated(line.code)
        }

    forward, again = generated(lab.expected), generated(failed.saved)
    # A pass that stopped short may lack a graph merely because it never got there.
    only = [again[key] for key in again.keys() - forward.keys()] or (
        [] if again or not failed.saved else list(forward.values())
    )
    if not only:
        return None
    line, saved = only[0]
    name, callers = line.code.co_name, [caller for caller in saved.stack.preferred if caller != line]
    return Evidence(lab, failed).finding(
        "compile",
        f"torch.compile graph of {name}",
        f"`{name}` runs {'another compiled graph' if again else 'uncompiled'} when it is recomputed",
        "compile with `dynamic=False`, so that each size keeps a graph of its own",
        [
            (Line(line.code, line.code.co_firstlineno), "compiled here"),
            (next(iter(callers), None), "called here"),
        ],
        confirmed=True,
        repaired_by_run=compiler.CAN_PIN_GRAPHS and bool(forward and again),
        first_op=None,
        notes=["confirmed: the two passes were seen to run different code for this function"],
        _key=f"compile {name}",
    ), None


def _torchscript(lab: Lab, failed: Attempt) -> Outcome | None:
    first, second = (
        [at for at, one in enumerate(saved) if "DifferentiableGraph" in one.made_by]
        for saved in (lab.expected, failed.saved)
    )
    recipe = Recipe(lab.changes)
    evidence = (
        Evidence(lab, failed, lab.trace(recipe), lab.trace(recipe)) if lab.region.state.scripted else None
    )
    if evidence is None or evidence.first is not None or lab.region.pinned is not None:
        return None
    proof = "confirmed: the passes were seen to run different graphs"
    return evidence.finding(
        "compile",
        "torch.jit.script function",
        f"TorchScript optimises a function in `{region_name(lab.region)}` between its forward and its recomputation",
        "remove `torch.jit.script`, or run forward and backward inside `torch.jit.optimized_execution(False)`",
        [(locate.innermost(evidence.stack), "called here")],
        confirmed=first != second,
        repaired_by_run=True,
        first_op=None,
        notes=[proof if first != second else "unconfirmed: the first graph cannot be run again"],
    ), None


def _selective(lab: Lab, failed: Attempt) -> Outcome | None:
    call, remedy = lab.region.call, Recipe(lab.changes, context=nullcontext)
    if not (call.selective and lab.may_experiment() and lab.matches(remedy)):
        return None
    block, context = region_name(lab.region), call.context_fn()[0]
    culprits: list[Op] = []

    def after_write(op: Op) -> None:
        with Unobserved():
            if not op.writes.isdisjoint(storage_id(kept) for _, kept in checkpointing.kept_results(context)):
                culprits.append(op)

    trace = lab.trace(Recipe(lab.changes, context=lambda: context), Trace(after_write=after_write))
    evidence = Evidence(lab, failed)
    fields: dict[str, Any] = {"confirmed": True, "repaired_by_run": True, "first_op": None}
    proof = "confirmed: without selective checkpointing, the recomputation matches the forward"
    if culprits:
        op = culprits[0]
        headline = (
            f"`{op.name}` overwrites a result that selective checkpointing keeps to recompute `{block}`"
        )
        fix = f"use the form of `{op.name}` that is not in place, as in `a = a + b` for `a += b`"
        lines: list[locate.Labelled] = [(locate.innermost(op.stack), "overwritten here")]
        return evidence.finding(
            "mutated-saved-result", op.name, headline, fix, lines, notes=[proof], **fields
        ), remedy
    kept_ops = (op for op, _ in checkpointing.kept_results(context))
    if drawing := next(
        (op for op in kept_ops if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())), None
    ):
        name = drawing.__name__.partition(".")[0]
        headline = (
            f"the recomputation of `{block}` skips `{name}`, so the random ops after it draw other numbers"
        )
        fix = f"have the selective checkpoint's policy recompute `{name}`, or keep every random op"
        drawn = next((op.stack for op in trace.ops if op.name == name), None)
        lines = [(locate.innermost(drawn), "drawn in the forward alone")]
        return evidence.finding("randomness", name, headline, fix, lines, notes=[proof], **fields), remedy
    if lab.region.autocast_cache:
        headline = f"the forward of `{block}` takes a cast from autocast's cache, which the recomputation has to redo"
        fix = "pass `cache_enabled=False` to `torch.autocast`, or drop `context_fn` and checkpoint the block whole"
        lines = [(locate.enclosing(lab.region.stack, "autocast"), "autocast is entered here")]
        return evidence.finding(
            "ambient-mode", "autocast cache", headline, fix, lines, notes=[proof], **fields
        ), remedy
    headline = f"the recomputation of `{block}` runs other ops than selective checkpointing recorded"
    fix = "drop `context_fn` and checkpoint the block whole"
    fields |= {"confirmed": False, "_key": "unknown selection"}
    return evidence.finding(
        "unknown", evidence.op_name() or block, headline, fix, [], notes=[proof], **fields
    ), remedy


def _one_sided_context(lab: Lab, failed: Attempt) -> Outcome | None:
    call = lab.region.call
    if call.context_fn is None or call.selective or not lab.may_experiment():
        return None
    if not lab.matches(Recipe(lab.changes, context=lambda: call.context_fn()[0])):
        return None
    return Evidence(lab, failed).finding(
        "ambient-mode",
        "context_fn",
        f"the two contexts from `context_fn` make the passes of `{region_name(lab.region)}` compute different things",
        "give both passes the same mode, or enter it inside the checkpointed function",
        [],
        confirmed=True,
        notes=["confirmed: under the forward's context, the recomputation matches the forward"],
    ), None


def _grad_mode(lab: Lab, failed: Attempt) -> Outcome | None:
    """Code that keeps another path for inference takes it in a reentrant forward."""
    as_forward = Recipe(lab.changes, context=torch.no_grad)
    if not (lab.region.call.reentrant and lab.may_experiment() and lab.matches(as_forward)):
        return None
    evidence = Evidence(lab, failed, lab.trace(as_forward), lab.trace(Recipe(lab.changes)))
    reader = locate.mentioning(evidence.forward.lines, ["is_grad_enabled", "requires_grad"])
    return evidence.finding(
        "reentrant",
        "use_reentrant=True (torch.is_grad_enabled)",
        f"reentrant checkpointing runs the forward of `{region_name(lab.region)}` without gradients, "
        "and it then computes something else",
        "set `use_reentrant=False`",
        [(reader or locate.innermost(evidence.stack), "the passes part here")],
        confirmed=True,
        repaired_by_run=True,
        notes=["confirmed: with gradients off, the recomputation matches the forward"],
        _key="reentrant",
    ), None


def _unrestorable(lab: Lab, failed: Attempt) -> Outcome | None:
    change = next((change for change in lab.everything if change.restore is None), None)
    if change is None:
        return None
    trace = lab.trace(Recipe(lab.changes))
    note = f"unconfirmed: it changed, and {NOT_COPIED}"
    return blame(Evidence(lab, failed, trace, trace), change, False, [note]), None


def _weight(lab: Lab, failed: Attempt) -> Outcome | None:
    """A write through `.data` leaves no mark, except on the weight's own fingerprint."""
    differing = [
        lab.expected[at] for at in failed.difference.indices if failed.difference.level is Level.VALUES
    ]
    saved = next(
        (one for one in differing if one.path is not None and one.path.aspect is Aspect.PARAMETER), None
    )
    if saved is None or saved.path is None:
        return None
    name = path_text(saved.path)
    return Evidence(lab, failed).finding(
        "parameter-swap",
        name,
        f"`{name}` is overwritten in place between the forward of `{region_name(lab.region)}` and its recomputation",
        "update the weights after backward",
        [(locate.innermost(saved.stack), "read here")],
        confirmed=True,
        notes=["confirmed: the weight's own values differ between the passes"],
        _key="state MODULE ('PARAMETER',)",
    ), None


def _unknown(lab: Lab, failed: Attempt) -> Finding:
    """Two more recomputations from one state show whether the region varies by itself, and where."""
    block, recipe = region_name(lab.region), Recipe(lab.changes)
    evidence = Evidence(lab, failed, lab.trace(recipe), lab.trace(recipe))
    name, fields = evidence.op_name() or block, dict[str, Any]()
    a, b = evidence.first or (None, None)
    lines: list[locate.Labelled] = [(locate.innermost(evidence.stack), "the passes first differ here")]
    if a and b and a.constants == b.constants and a.inputs and not apart(a.inputs, b.inputs, evidence.limit):
        if (
            apart(a.outputs[:1], b.outputs[:1], evidence.limit)
            or a.shapes != b.shapes
            or not _is_isolated(lab, failed)
        ):
            headline = f"`{name}` in `{block}` gives another result each time for the same inputs"
            fix = f"call `{name}` outside the checkpoint, or try `torch.use_deterministic_algorithms(True)`"
            notes = ["confirmed: run twice on the same inputs, it gave results that differ beyond rounding"]
            return evidence.finding(
                "nondeterministic-op", name, headline, fix, lines, confirmed=True, notes=notes
            )
        a = None
    if a is None and _is_isolated(lab, failed):
        headline = (
            f"a helper tensor that `{block}` saves differs between the passes, and nothing after it does"
        )
        finding = evidence.finding(
            "unknown",
            name,
            headline,
            "none is needed if it is a kernel's scratch space",
            lines,
            severity="note",
        )
        finding.gradients, finding.notes = (
            "unknown",
            ["kernels save padding and workspaces that they never initialise"],
        )
        return finding
    notes = [
        "unconfirmed: no state that rematch can see explains it" if lab.may_experiment() else NO_EXPERIMENT
    ]
    fix = "find what that line depends on besides its inputs, get it before the checkpointed call and pass it in"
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
    return evidence.finding("unknown", name, headline, fix, lines, notes=notes, _key=key, **fields)


def _is_isolated(lab: Lab, failed: Attempt) -> bool:
    """Whether only tensors without gradients differ, and activations saved after them agree."""
    indices = failed.difference.indices
    if failed.difference.level is not Level.VALUES or lab.region.call.reentrant:
        return False
    later = [saved for saved in lab.expected[max(indices) + 1 :] if saved.made_by]
    return bool(later) and not any(lab.expected[at].requires_grad for at in indices)

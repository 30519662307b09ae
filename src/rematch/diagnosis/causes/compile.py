"""`compile`: the passes run different graphs of one compiled or scripted function."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from rematch._torch import compiler
from rematch._torch.tensors import follow
from rematch.diagnosis.causes import uncovered
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import Evidence, region_name
from rematch.diagnosis.describe.naming import tensor_name
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.reporter import Explanation, LazyFinding
from rematch.engines.base import Redrawn, Reread, Unchecked, Uncopied
from rematch.recompute import frames
from rematch.recompute.attempt import Attempt
from rematch.recompute.fingerprint import Fingerprint, gap
from rematch.recompute.frames import Line, Stack
from rematch.recompute.saved import PassRecord, SavedInfo
from rematch.report.finding import Cause, Finding, Location

_BUDGET = "activation_memory_budget"


def other_graph(lab: Lab, failed: Attempt) -> Explanation | None:
    def generated(saves: PassRecord) -> dict[int, tuple[Line, SavedInfo]]:
        return {
            id(line.code): (line, saved)
            for saved in saves.each()
            for line in saved.stack.lines
            if compiler.is_generated(line.code)
        }

    if not lab.region.located:
        return None
    forward, again = generated(lab.expected), generated(failed.saves)
    # A pass that stopped short may lack a graph merely because it never got there.
    only = [again[key] for key in again.keys() - forward.keys()] or (
        [] if again or not failed.saves else list(forward.values())
    )
    if not only:
        return None
    line, saved = only[0]
    name, callers = line.code.co_name, [caller for caller in saved.stack.preferred if caller != line]
    finding = Evidence(lab, failed).finding(
        Cause.COMPILE,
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
    )
    return Explanation(finding)


def optimised_script(lab: Lab, failed: Attempt) -> Finding:
    """For a recomputation that matches only if TorchScript runs a function as at its first call."""
    evidence = Evidence(lab, failed)
    return evidence.finding(
        Cause.COMPILE,
        "torch.jit.script function",
        f"TorchScript optimises a function in `{region_name(lab.region)}` between its forward and its recomputation",
        "remove `torch.jit.script`, or run forward and backward inside `torch.jit.optimized_execution(False)`",
        [(locate.innermost(evidence.stack), "called here")],
        confirmed=True,
        repaired_by_run=True,
        first_op=None,
        notes=["confirmed: with the function's first graph, the recomputation matches the forward"],
    )


def finding_for(event: Unchecked | Redrawn | Reread) -> LazyFinding:
    if isinstance(event, Reread):
        return LazyFinding(reread_key(event), partial(reread, event))
    return LazyFinding.of(redrawn(event) if isinstance(event, Redrawn) else uncovered.unchecked(event))


def redrawn(event: Redrawn) -> Finding:
    if event.is_certain:
        proof = "confirmed: the op was in the backward graph, without its forward's random state"
    else:
        proof = "unconfirmed: its Python code names a random function, and torch does not know that it draws"
    if event.is_budgeted and event.is_certain:
        subject = f"{_BUDGET} ({event.op})"
        fix = f"leave `{_BUDGET}` at 1.0, and call `checkpoint(..., use_reentrant=False)` in the compiled function"
    else:
        subject = f"{event.op} in a torch.compile graph"
        fix = "draw the numbers outside the custom op and pass them in"
    return Finding(
        Cause.COMPILE,
        subject,
        f"a compiled backward runs `{event.op}` again, and draws other random numbers than the forward",
        fix,
        locations=_with_setting(event.places, event.caller),
        confirmed=event.is_certain,
        gradients="wrong" if event.is_certain else "unknown",
        repaired_by_run=True,
        notes=[proof, "PyTorch compares nothing inside a graph, so it raises no error"],
        _key=f"compile redrawn {event.is_certain or event.op}",
    )


def reread_key(event: Reread) -> str:
    return f"compile reread {event.places[:1] or event.caller.lines[:1]}"


def reread(event: Reread) -> Finding:
    name = tensor_name(event.tensor)
    return Finding(
        Cause.COMPILE,
        f"{name} in a torch.compile graph",
        f"a compiled backward recomputes from `{name}`, which has changed since the forward read it",
        f"change `{name}` after backward, outside the compiled function",
        locations=_with_setting(event.places, event.caller),
        confirmed=True,
        gradients="raises" if event.is_noticed else "wrong",
        repaired_by_run=True,
        notes=["confirmed: it held other values when backward began than when the forward did"],
        _key=reread_key(event),
    )


def overwritten(event: Uncopied, fetched: Iterator[Fingerprint | None]) -> Finding | None:
    tensor = follow(event.tensor)
    if not gap(next(fetched), next(fetched)) or tensor is None:
        return None
    finding = reread(Reread(tensor, event.places, event.caller, False))
    finding.repaired_by_run = False
    return finding


def _with_setting(places: Sequence[Location], caller: Stack) -> list[Location]:
    called = frames.places(caller, "the compiled function is called here")
    return [*places, *locate.in_users_files(caller, _BUDGET, "set here"), *called]

"""`compile`: the passes run different graphs of one compiled or scripted function."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from rematch._torch import compiler
from rematch._torch.tensors import follow
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import Evidence, region_name
from rematch.diagnosis.describe.naming import tensor_name
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.lead import Explanation
from rematch.engines.base import Redrawn, Reread, Uncopied
from rematch.recompute import frames
from rematch.recompute.attempt import Attempt
from rematch.recompute.fingerprint import Fingerprint, gap
from rematch.recompute.frames import Line, Stack
from rematch.recompute.saved import Saved, Saves
from rematch.report.finding import Cause, Finding, Location

_BUDGET = "activation_memory_budget"


def other_graph(lab: Lab, failed: Attempt) -> Explanation | None:
    def generated(saves: Saves) -> dict[int, tuple[Line, Saved]]:
        return {
            id(line.code): (line, one)
            for one in saves.each()
            for line in one.stack.lines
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


@contextmanager
def watching_graphs(passed_over: set[str], _: Attempt) -> Iterator[None]:
    """Note the functions that stay on an older graph, where stock PyTorch would have taken a newer one."""

    def on_event(frame: FrameType, event: str, _: Any) -> None:
        with suppress(Exception):  # Guards are torch's own business, and at worst a line at exit is lost.
            if event == "call" and compiler.newer_graph_fits(frame):
                passed_over.add(frame.f_code.co_name)

    previous = sys.getprofile()
    if previous is None:
        sys.setprofile(on_event)
    try:
        yield
    finally:
        if previous is None:
            sys.setprofile(None)


def kept_on_graph(name: str) -> str:
    return f"kept `{name}` on the compiled graph that its forward ran; stock PyTorch takes a newer one"


def redrawn(news: Redrawn) -> Finding:
    if news.is_certain:
        proof = "confirmed: the op was in the backward graph, without its forward's random state"
    else:
        proof = "unconfirmed: its Python code names a random function, and torch does not know that it draws"
    if news.is_budgeted and news.is_certain:
        subject = f"{_BUDGET} ({news.op})"
        fix = f"leave `{_BUDGET}` at 1.0, and call `checkpoint(..., use_reentrant=False)` in the compiled function"
    else:
        subject = f"{news.op} in a torch.compile graph"
        fix = "draw the numbers outside the custom op and pass them in"
    return Finding(
        Cause.COMPILE,
        subject,
        f"a compiled backward runs `{news.op}` again, and draws other random numbers than the forward",
        fix,
        locations=_with_setting(news.places, news.caller),
        confirmed=news.is_certain,
        gradients="wrong" if news.is_certain else "unknown",
        repaired_by_run=True,
        notes=[proof, "PyTorch compares nothing inside a graph, so it raises no error"],
        _key=f"compile redrawn {news.is_certain or news.op}",
    )


def reread_key(news: Reread) -> str:
    return f"compile reread {news.places[:1] or news.caller.lines[:1]}"


def reread(news: Reread) -> Finding:
    name = tensor_name(news.tensor)
    return Finding(
        Cause.COMPILE,
        f"{name} in a torch.compile graph",
        f"a compiled backward recomputes from `{name}`, which has changed since the forward read it",
        f"change `{name}` after backward, outside the compiled function",
        locations=_with_setting(news.places, news.caller),
        confirmed=True,
        gradients="raises" if news.is_noticed else "wrong",
        repaired_by_run=True,
        notes=["confirmed: it held other values when backward began than when the forward did"],
        _key=reread_key(news),
    )


def overwritten(news: Uncopied, fetched: Iterator[Fingerprint | None]) -> Finding | None:
    tensor = follow(news.tensor)
    if not gap(next(fetched), next(fetched)) or tensor is None:
        return None
    finding = reread(Reread(tensor, news.places, news.caller, False))
    finding.repaired_by_run = False
    return finding


def _with_setting(places: Sequence[Location], caller: Stack) -> list[Location]:
    called = frames.places(caller, "the compiled function is called here")
    return [*places, *locate.in_users_files(caller, _BUDGET, "set here"), *called]

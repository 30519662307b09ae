"""`dispatch-state`: a backward node starts the recomputation while it holds a dispatch guard."""

from __future__ import annotations

from collections.abc import Sequence

from rematch._torch import autograd
from rematch._torch.threadstate import DispatchKeys
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import Evidence, region_name
from rematch.diagnosis.describe.naming import module_path
from rematch.recompute import frames
from rematch.report.finding import Cause, Finding
from rematch.state.change import Change


def key() -> str:
    return f"dispatch {autograd.current_node_name()}"


def finding(evidence: Evidence, change: Change, doubts: Sequence[str] = ()) -> Finding:
    region, node = evidence.lab.region, autograd.current_node_name()
    held = _held(change.then, change.now)
    at = region.unpacking
    saver = evidence.lab.expected[at].stack if 0 <= at < len(evidence.lab.expected) else None
    module = module_path(saver and saver.module) or region_name(region)
    inside = frames.inside_backward()
    lines: list[locate.Labelled] = [
        (locate.innermost(inside), "unpacks here, under the guard"),
        *zip(
            (saver.preferred[:2] if saver else []),
            ["its forward runs here", "called from here"],
            strict=False,
        ),
    ]
    return evidence.finding(
        Cause.DISPATCH_STATE,
        node,
        f"the backward of an op in `{module}` starts the recomputation under {held}",
        f"make that backward read its saved tensors before it takes the guard, or have `{module}` use unfused ops",
        lines,
        module=module,
        confirmed=not doubts,
        repaired_by_run=not doubts,
        first_op=None,
        notes=[
            f"`{node}` is the first node to unpack, so all of `{region_name(region)}` is recomputed inside it",
            *(doubts or ["confirmed: with the forward's dispatch state restored, the recomputation matches"]),
        ],
        _key=key(),
    )


def _held(then: DispatchKeys, now: DispatchKeys) -> str:
    if now.inference and not then.inference:
        return "inference mode"
    if now.torch_function != then.torch_function:
        return "a guard that turns `__torch_function__` off"
    off = {"autograd" if name.startswith("Autograd") else name for name in now.excluded - then.excluded}
    return (
        f"a guard that turns {'autograd' if 'autograd' in off else ', '.join(sorted(off))} off"
        if off
        else "other dispatch keys"
    )

"""The finding for one piece of state that an experiment, or a guess, has blamed."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rematch._support.origin import Origin
from rematch._torch import engine
from rematch._torch.tensors import storage_id
from rematch._torch.threadstate import DispatchKeys, Unobserved
from rematch.diagnosis.advice import LIBRARY_DROPS_RNG, advise
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import Evidence, region_name, whereabouts
from rematch.diagnosis.describe.naming import module_path, path_names, path_text, show
from rematch.diagnosis.op_trace import Op, Trace
from rematch.recompute import frames
from rematch.recompute.region import Region
from rematch.report.finding import Finding
from rematch.state.change import Aspect, Change, Path, Root
from rematch.state.kinds.streams import NOT_PRESERVED


def key_of(path: Path) -> str:
    """Findings about one piece of state are one finding, whichever symptom it gave."""
    if path.root is Root.DISPATCH:
        return f"dispatch {_node_name()}"
    if path.aspect is Aspect.BUFFER:
        return f"state buffers of {type(path.module).__name__}"
    return f"state {path.root.name} {path.group[1:]}"


def touching(trace: Trace, change: Change, writes: bool) -> Op | None:
    """The first op that reads, or writes, the tensor of this change."""
    with Unobserved():
        storages = {storage_id(value) for value in (change.then, change.now) if isinstance(value, Tensor)}
    return next((op for op in trace.ops if storages & (op.writes if writes else op.reads)), None)


def writer(trace: Trace, change: Change) -> frames.Line | None:
    """The line inside the region that changes this place."""
    names = path_names(change.path)
    op = touching(trace, change, writes=True)
    assigned = locate.mentioning(trace.lines, names, assigns=True)
    if op is not None and (op.stack.lines or assigned is None):
        return locate.innermost(op.stack)
    return assigned or locate.mentioning(trace.lines, names)


def changed_by_forward(region: Region, path: Path) -> bool:
    return any(effect.path.group == path.group for effect in region.forward_effects.values())


def blame(evidence: Evidence, change: Change, confirmed: bool, notes: list[str]) -> Finding:
    region, path = evidence.lab.region, change.path
    if path.root is Root.DISPATCH:
        return _guard(evidence, change, confirmed, notes)
    by_forward = changed_by_forward(region, path)
    subject = path_text(path)
    block = (
        module_path(path.module) if path.root is Root.MODULE and path.aspect is not Aspect.PARAMETER else ""
    )
    headline, fix = advise(
        path,
        path_text(path, with_module=not block),
        block or region_name(region),
        by_forward,
        whereabouts(region).is_direct,
    )
    op = touching(evidence.forward, change, writes=False)
    names = path_names(path)
    if path.root is Root.AMBIENT and (found_as := region.state.variables.get(path.chain()[0].step)):
        names += path_names(found_as)
        if (known_as := path_text(found_as)).lower() not in subject.lower():
            subject += f" ({known_as})"
    reader = locate.mentioning(evidence.forward.lines, names) or locate.innermost(op.stack if op else None)
    is_stream = path.aspect is Aspect.STREAM
    lines: list[locate.Labelled] = [(reader, "drawn here" if is_stream else "read here")]
    if by_forward and not is_stream:
        lines.append((writer(evidence.forward, change), "changed here, by the forward itself"))
    if subject == NOT_PRESERVED and (passed := whereabouts(region).passing("preserve_rng_state")):
        lines.append((passed, "turned off here"))
        fix = fix if passed.origin is Origin.USER else LIBRARY_DROPS_RNG
    is_entered = path.aspect in (Aspect.MODE, Aspect.SETTING)
    lines.append(
        (
            region.changed_at.get(path.group),
            "entered or left here" if is_entered else "changed here, before backward",
        )
    )
    undone = "the stream rewound" if is_stream else "it restored"
    proof = f"confirmed: with {undone}, the recomputation matches the forward"
    values = (None, None) if is_stream else (change.then, change.now) if is_entered else _two_values(change)
    fields: dict[str, Any] = {"module": block} if block else {}
    return evidence.finding(
        path.cause,
        subject,
        headline,
        fix,
        lines,
        confirmed=confirmed,
        repaired_by_run=change.restore is not None,
        forward_value=values[0],
        recomputed_value=values[1],
        notes=[proof] if confirmed else notes,
        _key=key_of(path),
        **fields,
    )


def _two_values(change: Change) -> tuple[str, str]:
    then, now = show(change.then), show(change.now)
    return then, now if now != then else f"another one ({now})"


def _node_name() -> str:
    node = engine.current_node()
    name = "the code that unpacks" if node is None else node.name()
    return (
        name.removeprefix("torch::autograd::CppNode<")
        .replace("(anonymous namespace)::", "")
        .removesuffix(">")
    )


def _guard(evidence: Evidence, change: Change, confirmed: bool, notes: list[str]) -> Finding:
    region, node = evidence.lab.region, _node_name()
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
    finding = evidence.finding(
        "dispatch-state",
        node,
        f"the backward of an op in `{module}` starts the recomputation under {held}",
        f"make that backward read its saved tensors before it takes the guard, or have `{module}` use unfused ops",
        lines,
        module=module,
        confirmed=confirmed,
        repaired_by_run=True,
        first_op=None,
        notes=[
            f"`{node}` is the first node to unpack, so all of `{region_name(region)}` is recomputed inside it",
            *(
                ["confirmed: with the forward's dispatch state restored, the recomputation matches"]
                if confirmed
                else notes
            ),
        ],
        _key=key_of(change.path),
    )
    return finding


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

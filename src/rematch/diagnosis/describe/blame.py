"""The parts that findings about a piece of state share: its name, the lines that use it, and its values."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from rematch._support.origin import is_platform_module
from rematch._torch.tensors import storage_id
from rematch._torch.threadstate import Unobserved
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import Evidence, place_of, region_name
from rematch.diagnosis.describe.naming import model_of, module_path, path_names, path_text, show
from rematch.diagnosis.op_trace import Op, OpTrace
from rematch.recompute import frames
from rematch.recompute.region import Region
from rematch.report.finding import Finding
from rematch.state.change import Aspect, Change, Path, Root
from rematch.state.kinds.ambient import AUTOCAST
from rematch.state.kinds.streams import DEFAULT_GENERATOR, TRACKER
from rematch.state.search.code import by_line

_labels: Any = WeakIdKeyDictionary()  # by the module that owns a place. No user's `__eq__` may be run.
_numbers: Any = WeakIdKeyDictionary()  # by model
_models = itertools.count()


class Suspect(NamedTuple):
    """A changed place, in the words that advice needs."""

    path: Path
    name: str
    block: str  # the region, or the module that owns the place
    by_forward: bool  # the region itself changes it
    is_direct: bool  # the user's own code calls `checkpoint`
    is_torchs: bool  # and that is torch's


class Advice(NamedTuple):
    headline: str
    fix: str
    lines: tuple[locate.Labelled, ...] = ()


def key_of(region: Region, path: Path) -> str:
    """Findings about one piece of state are one finding, whichever symptom it gave."""
    model = _model_label(region, path.module)
    if path.aspect is Aspect.BUFFER:
        return f"state buffers of {type(path.module).__name__}{model}"
    if path.parent is not None and path.parent.aspect is Aspect.PARAMETER and path.aspect is Aspect.VALUE:
        return f"state {path.name} of weights{model}"
    return f"state {path.root.name} {path.group[1:]}{model}"


def _model_label(region: Region, owner: nn.Module | None) -> str:
    """Equal for the blocks of one model, on every rank, and different for two models."""
    if owner is None:
        return ""
    if owner not in _labels:
        model = model_of(owner)
        if model is region.module or isinstance(model, nn.ModuleList | nn.ModuleDict):
            # These may be one model's blocks or several models. The lines that call them tell.
            label = " ".join(map(locate.brief, region.outermost_stack.preferred[:2]))
        else:
            label = _numbers.get(model) or _numbers.setdefault(model, str(next(_models)))
        _labels[owner] = f" in {label}"
    return str(_labels[owner])


def touching(trace: OpTrace, change: Change, writes: bool) -> Op | None:
    """The first op that reads, or writes, the tensor of this change."""
    with Unobserved():
        storages = {storage_id(value) for value in (change.then, change.now) if isinstance(value, Tensor)}
    return next((op for op in trace.ops if storages & (op.writes if writes else op.reads)), None)


def writer(trace: OpTrace, change: Change) -> frames.Line | None:
    """The line inside the region that changes this place."""
    names = path_names(change.path)
    op = touching(trace, change, writes=True)
    # A traced pass ends at its last saved tensor, so it may not have reached the line.
    codes = dict.fromkeys(line.code for line in trace.lines)
    written = [*trace.lines, *(frames.Line(code, number) for code in codes for number in by_line(code))]
    assigned = locate.mentioning(written, names, assigns=True)
    if op is not None and (op.stack.lines or assigned is None):
        return locate.innermost(op.stack)
    return assigned or locate.mentioning(trace.lines, names)


def suspect_at(region: Region, path: Path) -> Suspect:
    owner = (
        module_path(path.module) if path.root is Root.MODULE and path.aspect is not Aspect.PARAMETER else ""
    )
    by_forward = any(write.path.group == path.group for write in region.writes.values())
    name, is_direct = path_text(path, with_module=not owner), place_of(region).is_direct
    return Suspect(path, name, owner or region_name(region), by_forward, is_direct, calls_torchs(region))


def calls_torchs(region: Region) -> bool:
    return place_of(region).is_direct and region.call.traits.dialect is None


def once(path: Path, name: str, can_swap: bool) -> str:
    """How to keep the region from changing this place twice."""
    is_torchs = path.module is not None and is_platform_module(type(path.module).__module__)
    fix = (
        "keep that layer out of the checkpoint"
        if is_torchs
        else f"update `{name}` outside the checkpointed function"
    )
    return f"{fix}, or " + (
        "use `rematch.checkpoint` in place of torch's" if can_swap else "call `rematch.enable()` first"
    )


def other_value(suspect: Suspect) -> Advice:
    """For a plain attribute or variable."""
    path, name, block, by_forward, is_direct, is_torchs = suspect
    headline = f"`{block}` is recomputed with another `{name}` than its forward used"
    if by_forward:
        return Advice(headline, f"the forward itself changes `{name}`: {once(path, name, is_torchs)}")
    passing = ", or pass its value to the checkpointed function" * is_direct
    return Advice(headline, f"call backward before `{name}` changes{passing}")


def blame(
    evidence: Evidence,
    change: Change,
    advise: Callable[[Suspect, Region], Advice],
    doubts: Sequence[str] = (),
) -> Finding:
    """The finding is confirmed unless there are `doubts`, which become its notes."""
    region, path = evidence.lab.region, change.path
    suspect, subject = suspect_at(region, path), path_text(path)
    advice = advise(suspect, region)
    changed_at, library = region.changed_at.get(path.group, (None, None))
    if library is not None:
        advice = _inside_library(region, suspect, advice, library)
    op = touching(evidence.forward, change, writes=False)
    names = path_names(path)
    if path.root is Root.AMBIENT and (found_as := region.state.variables.get(path.chain()[0].step)):
        names += path_names(found_as)
        if (known_as := path_text(found_as)).lower() not in subject.lower():
            subject += f" ({known_as})"
    reader = locate.mentioning(evidence.forward.lines, names) or locate.innermost(op.stack if op else None)
    is_stream = path.aspect is Aspect.STREAM
    if subject in (DEFAULT_GENERATOR, TRACKER) and evidence.op is not None:
        reader, subject = locate.innermost(evidence.stack), f"{_draw(evidence.op)} ({subject})"
    if path.aspect is Aspect.DETACHED:
        subject = f"input.{subject}, lost by reentrant checkpointing"
    if path is AUTOCAST:
        reader = None
        advice = advice._replace(
            lines=((locate.enclosing(region.stack, "autocast"), "autocast is entered here"),)
        )
    lines: list[locate.Labelled] = [(reader, "drawn here" if is_stream else "read here")]
    if suspect.by_forward and not is_stream:
        lines.append((writer(evidence.forward, change), "changed here, by the forward itself"))
    is_entered = path.aspect in (Aspect.MODE, Aspect.SETTING)
    changed = "entered or left here" if is_entered else "changed here, before backward"
    lines += [
        *advice.lines,
        (None if path is AUTOCAST or library else changed_at, changed),
    ]
    undone = "the stream rewound" if is_stream else "it restored"
    values = (None, None) if is_stream else (change.then, change.now) if is_entered else two_values(change)
    is_owned = path.root is Root.MODULE and path.aspect is not Aspect.PARAMETER
    fields: dict[str, Any] = {"module": suspect.block} if is_owned else {}
    return evidence.finding(
        path.cause,
        subject,
        advice.headline,
        advice.fix,
        lines,
        confirmed=not doubts,
        repaired_by_run=not doubts,
        forward_value=values[0],
        recomputed_value=values[1],
        notes=list(doubts) or [f"confirmed: with {undone}, the recomputation matches the forward"],
        _key=key_of(region, path),
        **fields,
    )


def _inside_library(region: Region, suspect: Suspect, advice: Advice, library: frames.Line) -> Advice:
    """Backward cannot come first if the library changes the state before the user's call returns."""
    called = locate.innermost(region.stack)
    argument = locate.shared_argument(called, library)
    asking = f"pass no `{argument}` to that call" if argument else "drop the argument that asks for this"
    return Advice(
        f"{advice.headline}: a library changes it before the call that ran the forward returns",
        f"{asking}, and set `{suspect.name}` for good before it, so that it holds until backward is over",
        ((called, f"`{argument}` is passed here" if argument else "called here"), (library, "changed here")),
    )


def _draw(op: Op) -> str:
    """The user knows these ops as dropout, unless they wrote them out."""
    line = locate.innermost(op.stack)
    is_written = line is not None and locate.mentioning([line], [op.name]) is not None
    return "dropout" if ("dropout" in op.name or op.name == "bernoulli_") and not is_written else op.name


def two_values(change: Change) -> tuple[str, str]:
    then, now = show(change.then), show(change.now)
    return then, now if now != then else f"another one ({now})"

"""`changed-model`, and other crashes that no comparison of passes explains.

An error that an engine's own code raised is a finding at once. For any other there is only a suspect, which
the command confirms or drops by running the script once more without its checkpointing.
"""

from __future__ import annotations

import gc
import traceback
from types import FrameType

import torch.utils.checkpoint
from torch import nn

from rematch._support.origin import Origin
from rematch._torch import modules
from rematch.diagnosis.causes import reentrant
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import first_line
from rematch.engines import candidates
from rematch.recompute import frames
from rematch.recompute.frames import Line, Stack
from rematch.report.finding import Cause, Finding, RecomputationError
from rematch.state.search.code import by_line

_TORCHS = "`torch.utils.checkpoint.checkpoint(..., use_reentrant=False)`"
# By words of the error: what the engine cannot do, and the fix.
_REFUSALS = {
    "does not require grad": (
        "asks for the gradients of frozen weights or inputs",
        f"give it only the tensors that require grad, or use {_TORCHS}",
    ),
    "can only save variables": (
        "cannot save an argument that is no tensor",
        f"bind that argument with `functools.partial`, or use {_TORCHS}",
    ),
    "Unexpected keyword arguments": (
        "takes no keyword arguments in reentrant mode",
        "set `use_reentrant=False`, or bind them with `functools.partial`",
    ),
    "forward mode AD": (
        "cannot carry the tangents of forward-mode AD",
        "compute the tangent in a pass of its own, under `torch.no_grad()` and without the checkpoint",
    ),
    "incorrect number of gradients": (
        "returns another number of gradients than it has inputs",
        f"return one value for each argument of its `forward`, or use {_TORCHS}",
    ),
}
_OTHER_REFUSAL = "raises in its own code", f"check what it is given, or use {_TORCHS}"


def in_engine(error: BaseException) -> Finding | None:
    """For an error whose last frame outside torch, or whose last frame of all, is an engine's."""
    if isinstance(error, RecomputationError) or not isinstance(error, Exception):
        return None
    steps = list(traceback.walk_tb(error.__traceback__))[::-1]
    known = next((refusal for words, refusal in _REFUSALS.items() if words in str(error)), None)
    for frame, number in steps:
        line, engine = Line(frame.f_code, number), _engine_of(frame)
        is_torchs = frame.f_code.co_filename == torch.utils.checkpoint.__file__
        if (engine and line.origin is not Origin.PLATFORM) or (is_torchs and known):
            (why, fix), name = known or _OTHER_REFUSAL, engine or "checkpoint"
            if known is None and steps[0][0].f_code.co_name == "run_backward":
                return None  # The error is that of an op's backward, which may fail without the engine too.
            lines = frames.raised_at(error).preferred
            labelled = zip(
                dict.fromkeys([*lines[:1], *lines[-1:]]), ("raised here", "called here"), strict=False
            )
            return Finding(
                Cause.INCOMPATIBLE_OP,
                f"{name}, which {why}",
                f"the checkpoint `{name}` {why}",
                fix,
                locations=[frames.location(*pair) for pair in labelled],
                confirmed=True,
                gradients="raises",
                notes=[f"confirmed: its own code raised {first_line(error)}"],
            )
        if line.origin is not Origin.PLATFORM:
            break
    return None


def _engine_of(frame: FrameType) -> str:
    """The name of the Function that recomputes, if this frame is its `forward` or `backward`."""
    for kind, candidate in list(candidates.known.items()):
        methods = (getattr(kind, name) for name in ("forward", "backward"))
        codes = {getattr(getattr(method, "__wrapped__", method), "__code__", None) for method in methods}
        if candidate is not None and frame.f_code in codes:
            return kind.__name__
    return ""


def suspect(
    error: BaseException, latest: reentrant.ReentrantCall | None, has_regions: bool
) -> Finding | None:
    """What to report if the script gets past `error` without checkpointing. None if it has had none."""
    if latest is not None and (shared := reentrant.refusal(latest, error, shares_graph=True)):
        shared.notes.clear()
        return shared
    switches = [stack for reference, stack in locate.switched_on.values() if reference() is not None]
    if not switches and not has_regions:
        return None
    switch, changed = next(iter(switches), Stack()), None
    subject, what = "the model with checkpointing on", "changes the model"
    fix = "turn checkpointing on after the code that fails, or call `checkpoint` in the model's `forward` instead"
    if "leaf Variable" in str(error) and (changed := _hook_that_makes_leaves()):
        subject, what = (
            "an output that a hook has made a leaf",
            "adds a hook that makes an output require grad",
        )
        fix = "call `.clone()` on that tensor before you write into it"
    elif any(modules.CHECKPOINT_WRAPPED in modules.children(module) for module in _all_modules()):
        subject, what = "modules in checkpoint_wrapper", "puts modules into wrappers, of another class"
        fix = f"look at the modules before they are wrapped, or reach each through `.{modules.CHECKPOINT_WRAPPED}`"
        if modules.CHECKPOINT_WRAPPED in str(error) or isinstance(error, KeyError):
            subject, what = "names under checkpoint_wrapper", f"adds `{modules.CHECKPOINT_WRAPPED}.` to names"
            fix = f'use `state_dict()`, whose names stay, or `name.replace("{modules.CHECKPOINT_WRAPPED}.", "")`'
    elif not switches:
        subject, what = "checkpointing", ""
        fix = "take one checkpoint out at a time, to find the one that this line cannot bear"
    library = changed or next((line for line in switch.lines if line.origin is Origin.LIBRARY), None)
    lines = [
        (locate.innermost(frames.raised_at(error)), "fails here"),
        (locate.innermost(switch), "checkpointing is turned on here"),
        (library, "the library changes the model here"),
    ]
    return Finding(
        Cause.CHANGED_MODEL if what else Cause.UNKNOWN,
        subject,
        f"turning checkpointing on {what}, and the script fails on that"
        if what
        else "the script fails only with checkpointing",
        fix,
        locations=locate.locations(lines, locate.CallPlace(Stack(), None)),
        gradients="raises",
        notes=[f"it raised {first_line(error)}"],
    )


def _all_modules() -> list[nn.Module]:
    found = (value for value in gc.get_objects() if issubclass(type(value), nn.Module))
    return [module for module in found if modules.CHILDREN in vars(module)]


def _hook_that_makes_leaves() -> Line | None:
    hooks = (hook for module in _all_modules() for hook in vars(module)[modules.HOOKS[1]].values())
    for code in filter(None, (getattr(hook, "__code__", None) for hook in hooks)):
        for number, (reads, _) in by_line(code).items():
            if "requires_grad_" in reads:
                return Line(code, number)
    return None

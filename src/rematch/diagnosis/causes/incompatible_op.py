"""`incompatible-op`: a region's forward raises because it is checkpointed."""

from __future__ import annotations

import re
from contextlib import ExitStack, nullcontext

import torch

from rematch._torch import autograd, devices, distributed
from rematch.diagnosis.causes.reentrant import ReentrantCall
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import first_line, place_of, region_name
from rematch.diagnosis.op_trace import OpTrace
from rematch.recompute import frames
from rematch.recompute.region import Region, running
from rematch.recompute.writes import restore, undo
from rematch.report.finding import Cause, Finding, RecomputationError
from rematch.state.kinds.context import isolated

# Any other error is the script's own, and is worth no second run of its code.
_ABOUT_AUTOGRAD = re.compile(r"grad|hook|checkpoint|backward", re.IGNORECASE)
_UNDER_HOOKS = "saved tensor hooks"


def raised(region: Region, error: BaseException) -> Finding | None:
    """Call it once the forward has left its engine's contexts."""
    source = " ".join([str(error), *map(locate.source, frames.raised_at(error).lines[:1])])
    if (
        not isinstance(error, Exception)
        or isinstance(error, RecomputationError)
        or not _ABOUT_AUTOGRAD.search(source)
    ):
        return None
    can_try = running.forward is None and running.recomputing is None and not region.state.consumables
    backwards = _run_without_checkpoint(region) if can_try else None
    if backwards is None and _UNDER_HOOKS not in str(error):
        return None
    block, has_grad, scene = (
        region_name(region),
        region.call.traits.forward_has_grad,
        ReentrantCall.of(region),
    )
    if _UNDER_HOOKS in str(error):
        subject, why = "torch.func.grad", "refuses the saved-tensor hooks of a checkpoint"
        fix = "use `torch.autograd.grad(..., create_graph=True)` in its place, or keep that layer out of the checkpoint"
    elif not has_grad:
        subject, why = (
            f"{_culprit(error)} under {scene.mode}",
            "needs gradients, which are off in a reentrant forward",
        )
        fix = scene.fix
    else:
        subject, why, fix = (
            _culprit(error),
            "cannot run under this checkpoint",
            "keep that line out of the checkpoint",
        )
    proof = (
        "confirmed: without the checkpoint, the same call runs"
        if backwards is not None
        else "confirmed: torch says so"
    )
    return Finding(
        Cause.INCOMPATIBLE_OP,
        subject,
        f"the forward of `{block}` raises: `{subject.partition(' under ')[0]}` {why}",
        fix,
        module=block,
        locations=locate.locations(
            [(locate.innermost(frames.raised_at(error)), "raised here")], place_of(region)
        ),
        confirmed=True,
        gradients="raises",
        # A converted forward that runs a backward pass of its own is taken back.
        repaired_by_run=not has_grad and scene.can_convert and backwards == 0,
        notes=[f"it raised {first_line(error)}", proof],
    )


def _culprit(error: BaseException) -> str:
    """The function of torch's that the program called, or else the program's own."""
    return frames.entry_into_torch(error) or "".join(
        line.code.co_name for line in frames.raised_at(error).lines[:1]
    )


def _run_without_checkpoint(region: Region) -> int | None:
    """Run the function plainly, take back what it did, and count its backward passes. None if it raises."""
    changes, present = region.state.survey()
    call, backwards, rewind = region.call, list[None](), devices.generator_rewinder()
    if any(change.restore is None for change in changes):
        return None

    def count(*_: object) -> nullcontext[None]:
        backwards.append(None)
        return nullcontext()

    def run() -> None:
        with ExitStack() as stack, torch.enable_grad():
            restore(changes, stack)
            stack.enter_context(
                OpTrace(detailed=False).watching() if distributed.is_distributed() else nullcontext()
            )
            autograd.observe_backward(stack, count)
            call.run_plainly()

    try:
        running.recomputing = region
        isolated(run)
    except Exception:
        return None
    finally:
        running.recomputing = None
        undo(region.state.since(present))
        rewind()
    return len(backwards)

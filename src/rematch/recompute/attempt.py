"""Running a region's function once more."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rematch._torch import autograd, checkpointing, devices, distributed, modules
from rematch._torch.distributed import Counts
from rematch._torch.tensors import is_zero3
from rematch.recompute import decisions
from rematch.recompute.decisions import Playback
from rematch.recompute.difference import Comparison, Difference
from rematch.recompute.region import Region, record_output, running
from rematch.recompute.saved import PassRecord, Recorder
from rematch.recompute.site import Conditions, Fact
from rematch.recompute.writes import Box, restore
from rematch.state.change import Change
from rematch.state.kinds.context import isolated


@dataclass(eq=False, slots=True)
class Attempt:
    """What one recomputation gave. Until `release`, it holds that pass's activations."""

    conditions: Conditions
    boxes: list[Box] = field(default_factory=list)
    output: Any = None
    error: Exception | None = None  # what the function raised
    saves: PassRecord = field(default_factory=PassRecord)
    collectives: tuple[Counts, Counts] = ((), ())  # as counted before it and after it
    seconds: Callable[[], float] | None = None  # the function's run time; calling this waits for the device
    writes: list[Change] = field(default_factory=list)  # how it left the state, against how it found it
    undone: list[Change] = field(default_factory=list)  # those of `writes` that are taken back as repeats
    standing: bool = False  # one of them stands, and the region may read it
    difference: Difference = field(default_factory=Difference)
    unread: Comparison | None = None  # set if the values are still on the device, and not in `difference`
    playback: Playback | None = None
    first_node: int = field(default_factory=autograd.nodes_made)

    @property
    def communicated(self) -> bool:
        return self.collectives[0] != self.collectives[1]

    def release(self) -> None:
        """Free the activations, and keep only what was learned."""
        self.boxes.clear()
        self.output = None
        if self.error is not None:
            traceback.clear_frames(self.error.__traceback__)


Around = Callable[[Attempt], AbstractContextManager[Any]]
_NOTHING = nullcontext()


def recompute(
    region: Region,
    args: Sequence[Any],
    attempt: Attempt,
    recorder: Recorder | None,
    around: Around | None = None,
    like: PassRecord | None = None,
    isolate: bool = True,
) -> None:
    """Fill in `attempt`. Restored places are left as the pass leaves them, and its exception is not raised.

    Without a `recorder` nothing is kept for backward. With `isolate`, context variables end as they began.
    """
    call, conditions, boxes = region.call, attempt.conditions, attempt.boxes
    stop_at = None if conditions.to_end else call.stops_after
    each = None if recorder is None or recorder.is_plain else recorder
    is_dry = recorder is None and Fact.RECOMPUTES_IN_FORWARD not in region.site.facts

    def pack(tensor: Tensor) -> Box:
        if len(boxes) == stop_at:  # The function caught the stop below and went on.
            raise checkpointing.StopEarly
        if each is not None:
            each.try_add(tensor)
        # ZeRO-3 empties a weight once its layer has run, and a frozen one would be saved as it is.
        box = [] if is_dry else [tensor.detach() if tensor.requires_grad or is_zero3(tensor) else tensor]
        boxes.append(box)
        if len(boxes) == stop_at:
            raise checkpointing.StopEarly
        return box

    def run() -> None:
        with (
            checkpointing.collecting(pack) if call.traits.forward_has_grad else _NOTHING,
            _NOTHING if torch.is_grad_enabled() else torch.enable_grad(),
            _NOTHING if around is None else around(attempt),
        ):
            stop = devices.stopwatch() if region.located else None
            try:
                attempt.output = call.run(_own(region, args), conditions.context and conditions.context())
            except checkpointing.StopEarly:
                pass
            except Exception as error:
                attempt.error = error
            attempt.seconds = stop and stop()
        if recorder is not None:
            if not call.traits.forward_has_grad:
                record_output(recorder, attempt.output)
            elif each is None:
                recorder.tensors = [box[0] for box in boxes]
            attempt.saves = recorder.of_recomputation(like)

    def run_altered() -> None:
        with ExitStack() as stack:
            restore(conditions.restore, stack)
            for script in conditions.cold:
                modules.forget_optimisation(script)
            if region.is_pinned:
                stack.enter_context(torch.jit.optimized_execution(False))
            run()

    start = run_altered if conditions.restore or conditions.cold or region.is_pinned else run
    outer, running.recomputing = running.recomputing, region
    collectives, listeners = distributed.collectives_issued(), decisions.swap((), attempt.playback)
    try:
        isolated(start) if isolate else start()
    finally:
        running.recomputing = outer
        decisions.swap(*listeners)
        attempt.collectives = (collectives, distributed.collectives_issued())
        if recorder is not None:
            recorder.clear()
    if attempt.playback is not None and attempt.playback.fault is not None:
        raise attempt.playback.fault


def _own(region: Region, args: Sequence[Any]) -> Sequence[Any]:
    """An input that has been overwritten once must not be overwritten again by each attempt."""
    if not region.refused_inputs:
        return args
    spoilt = {id(change.now) for change in region.refused_inputs if change.restore is None}
    return [arg.clone() if id(arg) in spoilt else arg for arg in args]

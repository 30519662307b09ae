"""What one device holds besides activations, tick by tick."""

from typing import NamedTuple

from rematch.planner.measure.curves import Curve, curve
from rematch.planner.measure.tape import NEVER, Span
from rematch.planner.parallelism.base import Parallelism, Workload
from rematch.planner.records import MemoryKind


class HeldState(NamedTuple):
    curves: list[
        dict[MemoryKind, Curve]
    ]  # for each micro-batch of an optimizer step that could hold the peak
    host: int  # bytes of main memory


def held_state(work: Workload, parallelism: Parallelism, accumulation: int) -> HeldState:
    curves, host = [], 0
    for turn in parallelism.turns(accumulation):
        buffers = parallelism.buffers(work, turn)
        spans: dict[MemoryKind, list[Span]] = {
            "weights": [(0, NEVER, work.step.constant_bytes), *buffers.weights],
            "gradients": buffers.gradients,
            "optimizer": buffers.optimizer,
            "communication": buffers.communication,
            "workspace": [(0, NEVER, work.hardware.workspace)],
        }
        curves.append({kind: curve(each, work.step.tape.now) for kind, each in spans.items()})
        host = max(host, buffers.host)
    return HeldState(curves, host)

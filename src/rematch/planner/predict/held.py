"""What one device holds besides activations, tick by tick."""

from typing import NamedTuple

from rematch.planner.measure.curves import Curve, curve
from rematch.planner.measure.tape import NEVER, Span
from rematch.planner.parallelism.base import Parallelism, Workload
from rematch.planner.records import MemoryKind


class HeldState(NamedTuple):
    curves: list[dict[MemoryKind, Curve]]  # for each micro-batch that could hold the peak
    host: int  # bytes of main memory


def held_state(work: Workload, parallelism: Parallelism, accumulation: int) -> HeldState:
    curves, host = [], 0
    for turn in parallelism.turns(accumulation):
        buffers = parallelism.buffers(work, turn)
        spans: dict[MemoryKind, list[Span]] = {
            "weights": [
                (0, NEVER, work.step.constant_bytes + work.step.loop.resident_bytes),
                *buffers.weights,
            ],
            "gradients": [*buffers.gradients, *([] if turn.follows else _uncleared(work, parallelism))],
            "optimizer": buffers.optimizer,
            "communication": buffers.communication,
            "workspace": [(0, NEVER, work.hardware.workspace)],
        }
        curves.append({kind: curve(item, work.step.tape.now) for kind, item in spans.items()})
        host = max(host, buffers.host)
    return HeldState(curves, host)


def _uncleared(work: Workload, parallelism: Parallelism) -> list[Span]:
    """The last step's gradients. DeepSpeed clears its own, and offloaded ones are in main memory."""
    zeroing = work.step.loop.zeroing
    if zeroing == "before-forward" or parallelism.name.startswith("zero") or "optimizer" in work.offload:
        return []
    if zeroing == "after-forward":
        return [(0, work.step.backward, sum(unit.stored_gradient for unit in work.units))]
    if parallelism.shards_weights:
        return [(0, unit.reduce, unit.stored_gradient) for unit in work.units]
    return [(0, tick, size) for unit in work.units for tick, size in unit.weight_gradients()]

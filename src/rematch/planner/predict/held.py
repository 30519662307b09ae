"""What one device holds besides activations, tick by tick."""

from rematch.planner.hardware import Hardware
from rematch.planner.job import Job
from rematch.planner.measure.curves import Curve, curve
from rematch.planner.measure.optimizers import Update
from rematch.planner.measure.step import RecordedStep
from rematch.planner.measure.tape import NEVER, Span
from rematch.planner.parallelism.base import Workload
from rematch.planner.records import MemoryKind


def state_curves(
    step: RecordedStep, job: Job, hardware: Hardware, update: Update, accumulation: int
) -> list[dict[MemoryKind, Curve]]:
    """Bytes by kind, for each micro-batch of an optimizer step that could hold the peak."""
    work = Workload(step, job.parallelism.units(step), job.precision.mixed, hardware.cuda)
    curves = []
    for turn in job.parallelism.turns(accumulation):
        buffers = job.parallelism.buffers(work, turn)
        borrowed = [(step.update, NEVER, update.borrowed)] if turn.reduces else []
        spans: dict[MemoryKind, list[Span]] = {
            "weights": [(0, NEVER, step.constant_bytes + sum(unit.stored for unit in work.units))],
            "gradients": buffers.gradients,
            "optimizer": [(0, NEVER, update.state), *borrowed],
            "communication": buffers.communication,
            "workspace": [(0, NEVER, hardware.workspace)],
        }
        curves.append({kind: curve(each, step.tape.now) for kind, each in spans.items()})
    return curves

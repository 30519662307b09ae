"""The predicted time of an optimizer step."""

from rematch.planner.hardware import Hardware
from rematch.planner.job import Job
from rematch.planner.measure.optimizers import Update
from rematch.planner.measure.step import RecordedStep


class Clock:
    """Times at one micro-batch size. Checkpointing changes only the backward, by what it recomputes."""

    def __init__(
        self, step: RecordedStep, job: Job, hardware: Hardware, update: Update, accumulation: int
    ) -> None:
        self.job, self.hardware, self.accumulation = job, hardware, accumulation
        ops, units = step.tape.ops, job.parallelism.units(step)
        self.forward = sum(map(hardware.seconds, ops[step.forward : step.backward]))
        self.backward = sum(map(hardware.seconds, ops[step.backward :]))
        self.flops = accumulation * sum(op.flops for op in ops[step.forward :])
        # Each later micro-batch reads two gradients and writes their sum.
        added = sum(unit.gradient if job.parallelism.no_sync else unit.stored_gradient for unit in units)
        self.update = update.seconds + (accumulation - 1) * 3 * added / hardware.bandwidth

        self.root, self.gather, reductions = job.parallelism.transfers(units, hardware.link)
        self.reduce, self.last_reduce = sum(reductions), reductions[0]

    def seconds(self, recompute: float) -> tuple[float, float]:
        """Seconds in all, and of communication that is waited for, with `recompute` seconds a micro-batch."""
        backward = self.backward + recompute
        reducing = 1 if self.job.parallelism.no_sync else self.accumulation
        # Nothing hides the root's gather, which comes first, or its reduction, which comes last.
        waiting = self.accumulation * (self.root + self._exposed(self.gather, self.forward))
        waiting += (self.accumulation - reducing) * self._exposed(self.gather, backward)
        waiting += reducing * (
            self.last_reduce + self._exposed(self.gather + self.reduce - self.last_reduce, backward)
        )
        return self.accumulation * (self.forward + backward) + self.update + waiting, waiting

    def _exposed(self, transfer: float, computation: float) -> float:
        """A GPU transfers while it computes; CPU ranks take turns."""
        return max(0.0, transfer - computation) if self.hardware.cuda else transfer

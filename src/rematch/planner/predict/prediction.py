"""One device's memory and time, put together."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from rematch.planner.machine.hardware import Hardware
from rematch.planner.measure.curves import Curve
from rematch.planner.measure.optimizers import Update
from rematch.planner.measure.step import RecordedStep
from rematch.planner.parallelism.base import Workload
from rematch.planner.predict.activations import KEEP_ALL, RECOMPUTE_ALL, Activations, Choice
from rematch.planner.predict.held import held_state
from rematch.planner.predict.timing import Clock
from rematch.planner.question.job import Job
from rematch.planner.question.options import Checkpointing
from rematch.planner.records import Candidate, Memory, Point


class Prediction:
    """Memory and time at one micro-batch size, for any choice of checkpointing.

    `choices` always has one entry for each block. Nothing here runs the model or changes after construction.
    """

    def __init__(
        self, step: RecordedStep, micro_batch: int, job: Job, hardware: Hardware, update: Update
    ) -> None:
        self.step, self.micro_batch, self.accumulation = step, micro_batch, job.accumulation(micro_batch)
        offload = job.offload if hardware.cuda else ()  # a CPU's memory is the main memory
        self.work = Workload(
            step, job.parallelism.units(step), update, hardware, job.precision.mixed, offload
        )
        self.activations = Activations(step, hardware, "inputs" in offload)
        self.clock = Clock(self.work, job, self.accumulation)
        self._states, self._host = held_state(self.work, job.parallelism, self.accumulation)
        self._state_totals = np.array([sum(state.values()) for state in self._states])
        self.none = [KEEP_ALL] * len(self.activations.replays)
        self.full = [RECOMPUTE_ALL if "" in replay else KEEP_ALL for replay in self.activations.replays]

    def total(self, choices: Sequence[Choice]) -> Curve:
        return self._state_totals.max(axis=0) + sum(self.activations.by_kind(choices).values())

    def least(self) -> list[Choice]:
        """Every block recomputed; or none, where the peak lies in a place that checkpointing cannot lower."""
        return min(self.none, self.full, key=lambda choices: self.total(choices).max())

    def candidate(self, choices: Sequence[Choice], limit: int) -> Candidate:
        tick = int(self.total(choices).argmax())
        held = dict.fromkeys((field.name for field in dataclasses.fields(Memory)), 0)
        for curves in (
            self._states[int(self._state_totals[:, tick].argmax())],
            self.activations.by_kind(choices),
        ):
            for kind, item in curves.items():
                held[kind] += int(item[tick])
        cost = self.activations.cost(enumerate(choices))
        whole, recomputing, waiting = self.clock.seconds(cost)
        return Candidate(
            micro_batch=self.micro_batch,
            accumulation=self.accumulation,
            fits=sum(held.values()) <= limit,
            peak_bytes=sum(held.values()),
            memory=Memory(**held),
            blocks_kept=choices.count(KEEP_ALL),
            blocks_partly_recomputed=sum(choice not in (KEEP_ALL, RECOMPUTE_ALL) for choice in choices),
            blocks_recomputed=choices.count(RECOMPUTE_ALL),
            step_seconds=whole,
            recompute_seconds=recomputing,
            communication_seconds=waiting,
            step_flops=self.clock.flops,
            recompute_flops=cost.flops * self.accumulation,
            host_bytes=self._host + cost.offloaded,
        )

    def stock(self) -> list[Point]:
        rows = {
            Checkpointing.NONE: self.candidate(self.none, 0),
            Checkpointing.FULL: self.candidate(self.full, 0),
        }
        return [
            Point(self.micro_batch, way.value, row.peak_bytes, row.step_seconds) for way, row in rows.items()
        ]

"""Every device holds all weights and gradients: one device alone, or DDP."""

import math
from abc import abstractmethod
from typing import final

from rematch.planner.measure.step import RecordedStep, TensorSpec, Weight
from rematch.planner.measure.tape import NEVER
from rematch.planner.parallelism.base import Buffers, Parallelism, Traffic, Turn, Unit, Workload, ring_seconds
from rematch.planner.question.precision import Dtypes, Precision


class _Replicated(Parallelism):
    shards_weights = False
    headroom = 0.1

    @property
    def shards(self) -> int:
        return 1

    def dtypes(self, precision: Precision) -> Dtypes:
        return Dtypes(precision, False)

    def offloaded(self, asked: frozenset[str]) -> frozenset[str]:
        if asked:
            raise ValueError(
                f"strategy {self.name} can offload only inputs: zero1 and zero2 offload the optimizer, and "
                "zero3 the weights too, also on one device"
            )
        return asked

    def optimized(self, trained: list[Weight]) -> list[TensorSpec]:
        return [(weight.shape, weight.stored) for weight in trained]

    def turns(self, accumulation: int) -> list[Turn]:
        return [Turn(follows=accumulation > 1, reduces=True)]

    def buffers(self, work: Workload, turn: Turn) -> Buffers:
        return Buffers(
            weights=[(0, NEVER, sum(unit.stored for unit in work.units))],
            gradients=[
                (0 if turn.follows else tick, NEVER, size)
                for unit in work.units
                for tick, size in unit.weight_gradients()
            ],
            optimizer=[(0, NEVER, work.update.state), (work.step.update, NEVER, work.update.borrowed)],
            communication=[(0, NEVER, self._buckets(work.units))],
        )

    def traffic(self, work: Workload, reduces: bool) -> Traffic:
        """Gradients are copied into their buckets and back. The root's are the last, so nothing hides them."""
        if not reduces:
            return Traffic()
        hardware = work.hardware
        root, *rest = (
            2 * ring_seconds(u.gradient, self.devices, hardware.link, hardware) for u in work.units
        )
        return Traffic(backward=sum(rest), alone=root, copied=4 * self._buckets(work.units))

    def update_traffic(self, work: Workload) -> Traffic:
        return Traffic()

    def notes(self, work: Workload) -> list[str]:
        return []

    def _elements(self, weight: Weight) -> int:
        return math.prod(weight.shape)

    def _has_gradient(self, weight: Weight, unit: Unit, step: RecordedStep) -> bool:
        return weight.gradient is not None

    @abstractmethod
    def _buckets(self, units: list[Unit]) -> int:
        """Bytes of the copies in which gradients are reduced."""


@final
class SingleDevice(_Replicated):
    name = "single"

    def _buckets(self, units: list[Unit]) -> int:
        return 0


@final
class Ddp(_Replicated):
    name = "ddp"

    def _buckets(self, units: list[Unit]) -> int:
        return sum(unit.gradient for unit in units)

"""Every device holds all weights and gradients: one device alone, or DDP."""

import math
from abc import abstractmethod
from typing import final

from rematch.planner.measure.step import TensorSpec, Weight
from rematch.planner.measure.tape import NEVER, Span
from rematch.planner.parallelism.base import Buffers, Parallelism, Transfers, Turn, Unit, Workload


class _Replicated(Parallelism):
    shards_weights = False

    def optimized(self, trained: list[Weight]) -> list[TensorSpec]:
        return [(each.shape, each.stored) for each in trained]

    def turns(self, accumulation: int) -> list[Turn]:
        return [Turn(follows=accumulation > 1, reduces=True)]

    def buffers(self, work: Workload, turn: Turn) -> Buffers:
        gradients = [
            (0 if turn.follows else tick, NEVER, size)
            for unit in work.units
            for tick, size in unit.weight_gradients()
        ]
        return Buffers(gradients, self._buckets(work.units))

    def transfers(self, units: list[Unit], link: float) -> Transfers:
        """An all-reduce is a scatter and a gather."""
        return Transfers(0.0, 0.0, [self._ring_seconds_a_byte(link) * unit.gradient * 2 for unit in units])

    def _elements(self, weight: Weight) -> int:
        return math.prod(weight.shape)

    def _has_gradient(self, weight: Weight, unit: Unit) -> bool:
        return weight.gradient is not None

    @abstractmethod
    def _buckets(self, units: list[Unit]) -> list[Span]:
        """The copies in which gradients are reduced."""


@final
class SingleDevice(_Replicated):
    name = "single"

    def _buckets(self, units: list[Unit]) -> list[Span]:
        return []


@final
class Ddp(_Replicated):
    name = "ddp"

    def _buckets(self, units: list[Unit]) -> list[Span]:
        return [(0, NEVER, sum(unit.gradient for unit in units))]

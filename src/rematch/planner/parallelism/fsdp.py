"""FSDP1 and FSDP2, with one unit for each block and one, the root, for all other weights.

The root stays gathered. A block is gathered for its forward, and again one block ahead of its backward.
"""

import math
from abc import abstractmethod
from collections import Counter
from itertools import pairwise
from typing import ClassVar, final

import torch

from rematch.planner.measure.step import RecordedStep, TensorSpec, Weight
from rematch.planner.measure.tape import NEVER, Span
from rematch.planner.parallelism.base import Buffers, Parallelism, Transfers, Turn, Unit, Workload

_Forward = tuple[int, int, Unit]  # first tick, the tick after the last, and whose forward it is


class _Fsdp(Parallelism):
    shards_weights = True
    _gathered_while_reducing: ClassVar[int]  # ticks for which a unit's weights outlast its last gradient

    def turns(self, accumulation: int) -> list[Turn]:
        if accumulation > 1 and self.no_sync:
            return [Turn(follows=accumulation > 2, reduces=False), Turn(follows=True, reduces=True)]
        return [Turn(follows=accumulation > 1, reduces=True)]

    def buffers(self, work: Workload, turn: Turn) -> Buffers:
        trained = sorted((unit for unit in work.units if unit.gradient), key=lambda unit: unit.reduce)
        gradients = [span for unit in trained for span in self._whole_gradients(unit, turn)]
        communication = self._gathers(work)
        if turn.reduces:
            adds = turn.follows and not self.no_sync  # to a shard that an earlier micro-batch left
            for unit in trained:
                gradients.append((0 if adds else unit.reduce + 1, NEVER, unit.stored_gradient))
                communication.append((unit.reduce + 1, unit.reduce + 2, self._reducing(work, unit, adds)))
            communication += self._reduction_inputs(trained, work.step)
        return Buffers(gradients, communication)

    def transfers(self, units: list[Unit], link: float) -> Transfers:
        per_byte = self._ring_seconds_a_byte(link)
        return Transfers(
            root_gather=per_byte * units[0].gathered,
            gathers=per_byte * sum(unit.gathered * len(unit.calls) for unit in units),
            reductions=[per_byte * unit.gradient for unit in units],
        )

    def _gathers(self, work: Workload) -> list[Span]:
        step, root, longer = work.step, work.units[0], self._gathered_while_reducing
        runs = [(call.start, call.end, unit) for unit in work.units for call in unit.calls]
        runs.sort(key=lambda run: run[0])
        backwards = [
            (min(ticks), unit)
            for unit in work.units
            if (ticks := [call.backward for call in unit.calls if call.backward])
        ]
        backwards.sort(key=lambda each: each[0])

        spans = [(step.forward, root.reduce + longer if root.gradient else step.update, root.gathered)]
        spans += [(start, end, unit.gathered) for start, end, unit in runs]
        for (early, _), (_, unit) in pairwise([(step.backward, root), *backwards]):
            spans.append((early, unit.reduce + longer, unit.gathered))
            spans.append((early, early + 1, self._gathering(work, unit)))
        return spans + self._gather_buffers(work, [(step.forward, step.forward + 1, root), *runs], backwards)

    def _gathering(self, work: Workload, unit: Unit) -> int:
        """Bytes borrowed while a gather runs: the shard in 16 bits, and on the CPU gloo's copy of the whole."""
        return int(unit.gathered * ((1 / self.devices if work.mixed else 0) + (0 if work.cuda else 1)))

    def _reducing(self, work: Workload, unit: Unit, adds: bool) -> int:
        """Bytes borrowed by a reduction: its result before it is widened or added, or gloo's copy of the whole."""
        result = unit.gradient // self.devices
        borrowed = (unit.stored_gradient if adds else 0) + (result if work.mixed else 0)
        if work.cuda:
            return borrowed
        return max(borrowed, unit.gradient + result - (0 if adds else unit.stored_gradient))

    @abstractmethod
    def _gather_buffers(
        self, work: Workload, forwards: list[_Forward], backwards: list[tuple[int, Unit]]
    ) -> list[Span]:
        """What gathers hold besides the weights in use. Both lists are in the order of time."""

    @abstractmethod
    def _whole_gradients(self, unit: Unit, turn: Turn) -> list[Span]:
        """A unit's gradients until they are sharded. Under no_sync, earlier micro-batches leave them whole."""

    @abstractmethod
    def _reduction_inputs(self, trained: list[Unit], step: RecordedStep) -> list[Span]:
        """Copies of the whole gradients that are made in order to reduce them."""


@final
class Fsdp1(_Fsdp):
    """A unit's weights are one flat parameter, which is split evenly."""

    name = "fsdp"
    _gathered_while_reducing = 1

    def optimized(self, trained: list[Weight]) -> list[TensorSpec]:
        flat: Counter[tuple[int | None, torch.dtype]] = Counter()
        for each in trained:
            flat[each.block, each.stored] += math.prod(each.shape)
        return [((-(-size // self.devices),), dtype) for (_, dtype), size in flat.items()]

    def _elements(self, weight: Weight) -> int:
        return math.prod(weight.shape)

    def _has_gradient(self, weight: Weight, unit: Unit) -> bool:
        """The flat gradient covers the whole unit, even where most of it is frozen."""
        return any(each.gradient is not None for each in unit.weights)

    def _gather_buffers(
        self, work: Workload, forwards: list[_Forward], backwards: list[tuple[int, Unit]]
    ) -> list[Span]:
        spans = [(start, start + 1, self._gathering(work, unit)) for start, _, unit in forwards]
        if work.cuda:  # the host runs ahead, so each gather overlaps the block before
            spans += [(early, start, unit.gathered) for (early, _, _), (start, _, unit) in pairwise(forwards)]
        return spans

    def _whole_gradients(self, unit: Unit, turn: Turn) -> list[Span]:
        tick, left = unit.reduce, turn.follows and self.no_sync
        # Each weight's gradient waits until all are joined into the flat one.
        spans = [(start, tick + 1, size) for start, size in unit.weight_gradients()]
        spans.append((0 if left else tick, tick + 2 if turn.reduces else NEVER, unit.gradient))
        if left:  # the new flat gradient, until it is added to the old
            spans.append((tick, tick + 1, unit.gradient))
        return spans

    def _reduction_inputs(self, trained: list[Unit], step: RecordedStep) -> list[Span]:
        return []  # the flat gradient is reduced as it is


@final
class Fsdp2(_Fsdp):
    """Each weight is split along its first dimension, which is padded to a multiple of the devices."""

    name = "fsdp2"
    _gathered_while_reducing = 0

    def optimized(self, trained: list[Weight]) -> list[TensorSpec]:
        return [(self._slice(each), each.stored) for each in trained]

    def _slice(self, weight: Weight) -> tuple[int, ...]:
        rows, *rest = weight.shape or (1,)
        return -(-rows // self.devices), *rest

    def _elements(self, weight: Weight) -> int:
        return math.prod(self._slice(weight)) * self.devices if weight.shape else 1

    def _has_gradient(self, weight: Weight, unit: Unit) -> bool:
        return weight.gradient is not None

    def _gather_buffers(
        self, work: Workload, forwards: list[_Forward], backwards: list[tuple[int, Unit]]
    ) -> list[Span]:
        """FSDP2 gathers into a flat buffer, copies out of it, and frees it at the next gather."""
        ends = [start + (not work.cuda) for start, _, _ in forwards[1:]] + [work.step.backward]
        spans = [(start, end, unit.gathered) for (start, _, unit), end in zip(forwards, ends, strict=True)]
        # In the backward only the last flat buffer adds memory: the next gather takes the place of the others.
        return spans + [(start, start + 1, unit.gathered) for start, unit in backwards[-1:]]

    def _whole_gradients(self, unit: Unit, turn: Turn) -> list[Span]:
        left, end = turn.follows and self.no_sync, unit.reduce + 1 if turn.reduces else NEVER
        return [(0 if left else start, end, size) for start, size in unit.weight_gradients()]

    def _reduction_inputs(self, trained: list[Unit], step: RecordedStep) -> list[Span]:
        """Each unit's copy lives until the next unit's is made."""
        ends = [unit.reduce for unit in trained[1:]] + [step.update]
        return [(unit.reduce, end, unit.gradient) for unit, end in zip(trained, ends, strict=False)]

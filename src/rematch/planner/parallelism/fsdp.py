"""FSDP1 and FSDP2, with one unit for each block and one, the root, for all other weights.

The root stays gathered. A block is gathered for its forward, and again one block ahead of its backward.
Hybrid sharding does the same within each node, and all-reduces the shards between the nodes.
"""

import math
from abc import abstractmethod
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, final

import torch

from rematch.planner.measure.step import RecordedStep, TensorSpec, Weight
from rematch.planner.measure.tape import NEVER, Span
from rematch.planner.parallelism.base import Buffers, Parallelism, Traffic, Turn, Unit, Workload, ring_seconds
from rematch.planner.question.precision import Dtypes, Precision

_Forward = tuple[int, int, Unit]  # first tick, the tick after the last, and whose forward it is
_ADAPTERS_APART = (
    "Adapters are taken to be wrapped apart, as the Trainer does with peft's `fsdp_auto_wrap_policy`. "
    "Wrapped with their blocks, they would give the frozen weights gradients too."
)


@dataclass(frozen=True)
class Fsdp(Parallelism):
    shards_weights = True
    headroom = 0.15
    _gathered_while_reducing: ClassVar[int]  # ticks for which a unit's weights outlast its last gradient
    _gather_copies: ClassVar[int]  # how often a gathered weight is copied on the device
    _gradient_copies: ClassVar[int]  # the same of a gradient, on its way to the reduction

    group: int | None = None  # in hybrid sharding, the devices that share one copy of the weights

    @property
    def shards(self) -> int:
        return self.group or self.devices

    def dtypes(self, precision: Precision) -> Dtypes:
        return Dtypes(precision, precision.mixed)

    def offloaded(self, asked: frozenset[str]) -> frozenset[str]:
        if asked == {"optimizer"}:
            raise ValueError(
                f"strategy {self.name} offloads the optimizer only together with the weights: offload both, "
                "or take zero2 or zero3"
            )
        return asked | {"optimizer"} if asked else asked

    def turns(self, accumulation: int) -> list[Turn]:
        if accumulation > 1 and self.no_sync:
            return [Turn(follows=accumulation > 2, reduces=False), Turn(follows=True, reduces=True)]
        return [Turn(follows=accumulation > 1, reduces=True)]

    def buffers(self, work: Workload, turn: Turn) -> Buffers:
        trained = sorted((unit for unit in work.units if unit.gradient), key=lambda unit: unit.reduce)
        gradients = [span for unit in trained for span in self._whole_gradients(unit, turn)]
        communication = self._gathers(work)
        offloads = "weights" in work.offload
        if turn.reduces:
            adds = turn.follows and not self.no_sync and not offloads  # to a shard that is still there
            for unit in trained:
                end = unit.reduce + 2 if offloads else NEVER
                gradients.append((0 if adds else unit.reduce + 1, end, unit.stored_gradient))
                communication.append((unit.reduce + 1, unit.reduce + 2, self._reducing(work, unit, adds)))
            communication += self._reduction_inputs(trained, work.step)
        stored, update = sum(unit.stored for unit in work.units), work.update
        if offloads:
            host = stored + sum(unit.stored_gradient for unit in trained) + update.state
            return Buffers([], gradients, [], communication, host)
        optimizer = [(0, NEVER, update.state), (work.step.update, NEVER, update.borrowed * turn.reduces)]
        return Buffers([(0, NEVER, stored)], gradients, optimizer, communication)

    def traffic(self, work: Workload, reduces: bool) -> Traffic:
        """Nothing hides the root's gather, which comes first, or its reduction, which comes last."""
        hardware, (root, *blocks) = work.hardware, work.units
        link = hardware.node_link if self.group else hardware.link
        host_link = hardware.host_link if "weights" in work.offload else math.inf

        def gather(unit: Unit) -> float:
            return ring_seconds(unit.gathered, self.shards, link, hardware) + unit.stored / host_link

        def reduce(unit: Unit) -> float:
            """Between groups all of a node's devices all-reduce their shards at once, over its one link."""
            between = 2 * ring_seconds(unit.gradient, self.devices // self.shards, hardware.link, hardware)
            within = ring_seconds(unit.gradient, self.shards, link, hardware)
            return within + between + unit.stored_gradient / host_link if reduces else 0.0

        gathers = sum(gather(unit) * len(unit.calls) for unit in blocks)
        gathered = root.gathered + 2 * sum(unit.gathered * len(unit.calls) for unit in blocks)
        gradients = sum(unit.gradient for unit in work.units) if reduces else 0
        ahead = 0.0 if self._wraps_apart(work.step) else gathers
        return Traffic(
            forward=ahead,
            backward=ahead + sum(map(reduce, blocks)),
            alone=gather(root) + reduce(root) + 2 * (gathers - ahead),
            copied=2 * (gathered * self._gather_copies + gradients * self._gradient_copies),
        )

    def update_traffic(self, work: Workload) -> Traffic:
        return Traffic()

    def _gathers(self, work: Workload) -> list[Span]:
        step, root, longer = work.step, work.units[0], self._gathered_while_reducing
        runs = [(call.start, call.end, unit) for unit in work.units for call in unit.calls]
        runs.sort(key=lambda run: run[0])
        backwards = [
            (min(ticks), unit)
            for unit in work.units
            if (ticks := [call.backward for call in unit.calls if call.backward])
        ]
        backwards.sort(key=lambda item: item[0])

        spans = [(step.forward, root.reduce + longer if root.gradient else step.update, root.gathered)]
        spans += [(start, end, unit.gathered) for start, end, unit in runs]
        for (early, before), (start, unit) in pairwise([(step.backward, root), *backwards]):
            if self._wraps_apart(step) and before is not root:
                early = min(max(early, before.reduce), start)
            spans.append((early, unit.reduce + longer, unit.gathered))
            spans.append((early, early + 1, self._gathering(work, unit)))
        return spans + self._gather_buffers(work, [(step.forward, step.forward + 1, root), *runs], backwards)

    def _gathering(self, work: Workload, unit: Unit) -> int:
        """Bytes borrowed while a gather runs: the shard in 16 bits, and on the CPU gloo's copy of the whole."""
        return int(unit.gathered * ((1 / self.shards if work.mixed else 0) + (0 if work.cuda else 1)))

    def _reducing(self, work: Workload, unit: Unit, adds: bool) -> int:
        """Bytes borrowed by a reduction: its result before it is widened or added, or gloo's copy of the whole."""
        result = unit.gradient // self.shards
        borrowed = (unit.stored_gradient if adds else 0) + (result if work.mixed else 0)
        if work.cuda:
            return borrowed
        return max(borrowed, unit.gradient + result - (0 if adds else unit.stored_gradient))

    @abstractmethod
    def _wraps_apart(self, step: RecordedStep) -> bool:
        """Whether each adapter is a unit. Prefetching then fetches the next adapter, and a block comes late."""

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


class Fsdp1(Fsdp):
    """A unit's weights are one flat parameter, which is split evenly."""

    name = "fsdp"
    _gathered_while_reducing = 1
    _gather_copies = 0
    _gradient_copies = 2  # joined, then divided

    def optimized(self, trained: list[Weight]) -> list[TensorSpec]:
        flat: Counter[tuple[int | None, torch.dtype]] = Counter()
        for weight in trained:
            flat[weight.block, weight.stored] += math.prod(weight.shape)
        return [((-(-size // self.shards),), dtype) for (_, dtype), size in flat.items()]

    def notes(self, work: Workload) -> list[str]:
        return [_ADAPTERS_APART] if self._wraps_apart(work.step) else []

    def _wraps_apart(self, step: RecordedStep) -> bool:
        return step.adapters

    def _elements(self, weight: Weight) -> int:
        return math.prod(weight.shape)

    def _has_gradient(self, weight: Weight, unit: Unit, step: RecordedStep) -> bool:
        """The flat gradient covers the whole unit, frozen weights too, unless peft wraps the others apart."""
        if step.adapters:
            return weight.gradient is not None
        return any(weight.gradient is not None for weight in unit.weights)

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


class Fsdp2(Fsdp):
    """Each weight is split along its first dimension, which is padded to a multiple of the devices."""

    name = "fsdp2"
    _gathered_while_reducing = 0
    _gather_copies = 1
    _gradient_copies = 1

    def notes(self, work: Workload) -> list[str]:
        return []

    def _wraps_apart(self, step: RecordedStep) -> bool:
        return False

    def optimized(self, trained: list[Weight]) -> list[TensorSpec]:
        return [(self._slice(weight), weight.stored) for weight in trained]

    def _slice(self, weight: Weight) -> tuple[int, ...]:
        rows, *rest = weight.shape or (1,)
        return -(-rows // self.shards), *rest

    def _elements(self, weight: Weight) -> int:
        return math.prod(self._slice(weight)) * self.shards if weight.shape else 1

    def _has_gradient(self, weight: Weight, unit: Unit, step: RecordedStep) -> bool:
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


@final
class Hsdp1(Fsdp1):
    name = "hsdp"


@final
class Hsdp2(Fsdp2):
    name = "hsdp2"

"""What every kind of parallelism tells the planner.

A step is recorded on the unwrapped model. Each kind lays its own buffers over that record, in the order in
which torch's hooks allocate and free them with their default settings.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from rematch.planner.measure.step import ModuleRun, RecordedStep, TensorSpec, Weight
from rematch.planner.measure.tape import Span


@dataclass
class Unit:
    """A block, or the root with all other weights: what FSDP gathers and reduces at once. Sizes are bytes."""

    weights: list[Weight] = field(default_factory=list)
    calls: list[ModuleRun] = field(default_factory=list)
    gathered: int = 0
    stored: int = 0  # on one device
    gradient: int = 0  # whole, as it is computed
    stored_gradient: int = 0  # on one device, after reduction
    reduce: int = 0  # the tick at which its gradients are complete; they are reduced in this one and the next

    def weight_gradients(self) -> list[tuple[int, int]]:
        """For each trained weight, the tick at which its whole gradient is complete, and its bytes."""
        return [
            (each.gradient, math.prod(each.shape) * each.computed.itemsize)
            for each in self.weights
            if each.gradient is not None
        ]


class Turn(NamedTuple):
    """A micro-batch's place among those of one optimizer step."""

    follows: bool  # earlier micro-batches have left gradients
    reduces: bool  # its gradients are reduced across the devices


class Workload(NamedTuple):
    """What decides a parallelism's buffers, besides the parallelism itself."""

    step: RecordedStep
    units: list[Unit]  # the root comes first
    mixed: bool  # mixed precision
    cuda: bool


class Buffers(NamedTuple):
    gradients: list[Span]
    communication: list[Span]


class Transfers(NamedTuple):
    """Seconds on the link."""

    root_gather: float  # once in each micro-batch
    gathers: float  # of all blocks, in the forward and again in the backward
    reductions: list[float]  # by unit


@dataclass(frozen=True)
class Parallelism(ABC):
    """One way to spread a job over `devices`, as one device sees it. It holds no state of any step.

    A new kind is a subclass and an entry in `job.py`: nothing else in the planner tests for a kind.
    """

    name: ClassVar[str]  # in `--strategy` and in the plan file
    shards_weights: ClassVar[bool]

    devices: int
    no_sync: bool  # gradients are reduced after the last micro-batch only

    @abstractmethod
    def optimized(self, trained: list[Weight]) -> list[TensorSpec]:
        """The parameters that one device's optimizer is given."""

    @abstractmethod
    def turns(self, accumulation: int) -> list[Turn]:
        """The micro-batches of an optimizer step that could hold its peak."""

    @abstractmethod
    def buffers(self, work: Workload, turn: Turn) -> Buffers:
        """What one device holds during that micro-batch."""

    @abstractmethod
    def transfers(self, units: list[Unit], link: float) -> Transfers:
        """`link` is in bytes a second."""

    @abstractmethod
    def _elements(self, weight: Weight) -> int:
        """Of the whole weight, with any padding."""

    @abstractmethod
    def _has_gradient(self, weight: Weight, unit: Unit) -> bool:
        """Whether the unit's gradient has room for this weight."""

    def units(self, step: RecordedStep) -> list[Unit]:
        """The root comes first."""
        units: dict[int | None, Unit] = defaultdict(Unit, {None: Unit()})
        for call in step.calls:
            units[call.block].calls.append(call)
        for weight in step.weights:
            units[weight.block].weights.append(weight)
        shards = self.devices if self.shards_weights else 1
        for unit in units.values():
            ticks = [each.gradient for each in unit.weights if each.gradient is not None]
            unit.reduce = max(ticks, default=max((call.done for call in unit.calls), default=step.update))
            for each in unit.weights:
                count = self._elements(each)
                unit.gathered += count * each.computed.itemsize
                unit.stored += count * each.stored.itemsize // shards
                if self._has_gradient(each, unit):
                    unit.gradient += count * each.computed.itemsize
                    unit.stored_gradient += count * each.stored.itemsize // shards
        return list(units.values())

    def _ring_seconds_a_byte(self, link: float) -> float:
        """To gather or scatter, a ring moves all of a buffer but the device's own share."""
        return (self.devices - 1) / self.devices / link

"""What every kind of parallelism tells the planner.

A step is recorded on the unwrapped model. Each kind lays its own buffers over that record, in the order in
which its library allocates and frees them with its default settings.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from rematch.planner.machine.hardware import Hardware
from rematch.planner.measure.optimizers import Update
from rematch.planner.measure.step import ModuleRun, RecordedStep, TensorSpec, Weight
from rematch.planner.measure.tape import Span
from rematch.planner.question.precision import Dtypes, Precision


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
            (weight.gradient, math.prod(weight.shape) * weight.computed.itemsize)
            for weight in self.weights
            if weight.gradient is not None
        ]


class Turn(NamedTuple):
    """A micro-batch's place among those of one optimizer step."""

    follows: bool  # earlier micro-batches have left gradients
    reduces: bool  # its gradients are reduced across the devices


class Workload(NamedTuple):
    """What decides a parallelism's buffers and traffic, besides the parallelism itself."""

    step: RecordedStep
    units: list[Unit]  # the root comes first
    update: Update
    hardware: Hardware
    mixed: bool  # mixed precision
    offload: tuple[str, ...]  # what is kept in main memory

    @property
    def cuda(self) -> bool:
        return self.hardware.cuda


class Buffers(NamedTuple):
    weights: list[Span]
    gradients: list[Span]
    optimizer: list[Span]
    communication: list[Span]
    host: int = 0  # bytes of main memory


class Traffic(NamedTuple):
    """What a parallelism adds to one micro-batch, or to the optimizer's step."""

    forward: float = 0.0  # seconds on a link while the forward runs
    backward: float = 0.0
    alone: float = 0.0  # seconds on a link while nothing is computed
    copied: int = 0  # bytes read and written in the device's memory


@dataclass(frozen=True)
class Parallelism(ABC):
    """One way to spread a job over `devices`, as one device sees it. It holds no state of any step.

    A new kind is a subclass and an entry in `job.py`: nothing else in the planner tests for a kind.
    """

    name: ClassVar[str]  # in `--strategy` and in the plan file
    shards_weights: ClassVar[bool]
    headroom: ClassVar[float]  # the default

    devices: int
    no_sync: bool  # gradients are reduced after the last micro-batch only

    @property
    @abstractmethod
    def shards(self) -> int:
        """Into how many parts each weight is split."""

    @abstractmethod
    def dtypes(self, precision: Precision) -> Dtypes:
        """How this kind carries out a precision."""

    @abstractmethod
    def offloaded(self, asked: frozenset[str]) -> frozenset[str]:
        """What goes to main memory if `asked` is to, of "optimizer" and "weights". Raises if it cannot."""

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
    def traffic(self, work: Workload, reduces: bool) -> Traffic:
        """Of one micro-batch."""

    @abstractmethod
    def update_traffic(self, work: Workload) -> Traffic:
        """Of the optimizer's step."""

    @abstractmethod
    def notes(self, work: Workload) -> list[str]:
        """What the user must set for the prediction to hold."""

    @abstractmethod
    def _elements(self, weight: Weight) -> int:
        """Of the whole weight, with any padding."""

    @abstractmethod
    def _has_gradient(self, weight: Weight, unit: Unit, step: RecordedStep) -> bool:
        """Whether the unit's gradient has room for this weight."""

    def units(self, step: RecordedStep) -> list[Unit]:
        """The root comes first."""
        units: dict[int | None, Unit] = defaultdict(Unit, {None: Unit()})
        for call in step.calls:
            units[call.block].calls.append(call)
        for weight in step.weights:
            units[weight.block].weights.append(weight)
        for unit in units.values():
            ticks = [weight.gradient for weight in unit.weights if weight.gradient is not None]
            unit.reduce = max(ticks, default=max((call.done for call in unit.calls), default=step.update))
            for each in unit.weights:
                count = self._elements(each)
                unit.gathered += count * each.computed.itemsize
                unit.stored += count * each.stored.itemsize // self.shards
                if self._has_gradient(each, unit, step):
                    unit.gradient += count * each.computed.itemsize
                    unit.stored_gradient += count * each.stored.itemsize // self.shards
        return list(units.values())


def ring_seconds(size: float, devices: int, link: float, hardware: Hardware) -> float:
    """To gather or scatter, a ring moves all of a buffer but the device's own share. An all-reduce does both."""
    return (devices - 1) * (size / devices / link + hardware.hop_seconds) if size else 0.0

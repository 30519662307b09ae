"""DeepSpeed's ZeRO, as its release 0.20 allocates.

At every stage the optimizer works on this device's share of the trained weights, copied into one flat float32
tensor. Gradients are copied into a bucket of a fixed size, which is reduced whenever the next would not fit.
"""

import math
from abc import abstractmethod
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, final

import torch

from rematch.planner.measure.step import RecordedStep, TensorSpec, Weight
from rematch.planner.measure.tape import NEVER, Span
from rematch.planner.parallelism.base import Buffers, Parallelism, Traffic, Turn, Unit, Workload, ring_seconds
from rematch.planner.parallelism.zero_config import ZeroSettings
from rematch.planner.question.precision import PRECISIONS, Dtypes, Precision

_MASTER = 4  # bytes of a float32
_NORM = 8  # each gradient is widened to float64 for its norm


class _Gradients(NamedTuple):
    """The trained weights' gradients."""

    arrivals: list[tuple[int, int]]  # when each is complete, and its elements, in the order of time
    itemsize: int
    share: int  # elements that one device optimizes

    @property
    def size(self) -> int:
        return self.itemsize * sum(count for _, count in self.arrivals)

    @property
    def end(self) -> int:
        """The tick in which the backward's last bucket is reduced."""
        return self.arrivals[-1][0] + 1


@dataclass(frozen=True)
class Zero(Parallelism):
    headroom = 0.15

    settings: ZeroSettings = field(default_factory=ZeroSettings)

    def dtypes(self, precision: Precision) -> Dtypes:
        """DeepSpeed converts the model and uses no autocast. The float32 weights are its optimizer's."""
        return Dtypes(PRECISIONS[precision.name.replace("mixed", "true")], False)

    def optimized(self, trained: list[Weight]) -> list[TensorSpec]:
        return [((-(-sum(map(self._elements, trained)) // self.devices),), torch.float32)]

    def turns(self, accumulation: int) -> list[Turn]:
        return [Turn(follows=accumulation > 1, reduces=True)]

    def notes(self, work: Workload) -> list[str]:
        gradients, count = self._gradients(work), self.settings.reduce_bucket_size
        if count < ZeroSettings.reduce_bucket_size:
            return []
        return [
            f"DeepSpeed's `reduce_bucket_size` is taken as {count:,} elements, so a bucket holds "
            f"{count * gradients.itemsize / 2**30:.1f} GiB. Your configuration may set less."
        ]

    def _has_gradient(self, weight: Weight, unit: Unit, step: RecordedStep) -> bool:
        return weight.gradient is not None

    def _gradients(self, work: Workload) -> _Gradients:
        trained = [weight for weight in work.step.weights if weight.gradient is not None]
        arrivals = sorted((weight.gradient or 0, self._elements(weight)) for weight in trained)
        itemsize = max((weight.computed.itemsize for weight in trained), default=_MASTER)
        return _Gradients(arrivals or [(work.step.backward, 0)], itemsize, self.optimized(trained)[0][0][0])

    def _flushes(self, gradients: _Gradients) -> list[tuple[int, int, int]]:
        """For each reduction: its tick, the bytes in the bucket, and those of the gradient that waits for it."""
        flushes, held = [], 0
        for tick, count in gradients.arrivals:
            if held and held + count > self.settings.reduce_bucket_size:
                flushes.append((tick, held * gradients.itemsize, count * gradients.itemsize))
                held = 0
            held += count
        return [*flushes, (gradients.end, held * gradients.itemsize, 0)]

    def _unbucketed(self, gradients: _Gradients) -> list[Span]:
        """A gradient that waits for the bucket to be emptied, or that is too large for it."""
        spans = [(tick, tick + 1, waiting) for tick, _, waiting in self._flushes(gradients)]
        ends = [tick for tick, _ in gradients.arrivals[1:]] + [gradients.end]
        for (tick, count), end in zip(gradients.arrivals, ends, strict=True):
            if count > self.settings.reduce_bucket_size:
                spans.append((tick + 1, end + 1, count * gradients.itemsize))
        return spans

    def _ring(self, work: Workload, size: float) -> float:
        return ring_seconds(size, self.devices, work.hardware.link, work.hardware)


class _WholeWeights(Zero):
    """Stages 1 and 2. A device's share is a run of whole weights, so its gradients fill a larger buffer."""

    shards_weights = False

    @property
    def shards(self) -> int:
        return 1

    def offloaded(self, asked: frozenset[str]) -> frozenset[str]:
        if "weights" in asked:
            raise ValueError(f"strategy {self.name} cannot offload weights: zero3, fsdp and fsdp2 can")
        return asked

    def buffers(self, work: Workload, turn: Turn) -> Buffers:
        gradients, update, last = self._gradients(work), work.update, work.step.update
        share, itemsize = gradients.share, gradients.itemsize
        offloads = "optimizer" in work.offload
        own = 0 if offloads else self._own_elements(work, share) * itemsize
        held, reducing = self._backward(gradients, own, turn)
        bucket = self.settings.reduce_bucket_size * itemsize * (2 if self.settings.overlap_comm else 1)
        weights = [(0, NEVER, sum(unit.stored for unit in work.units))]
        communication = [(gradients.arrivals[0][0], gradients.end + 1, bucket), *reducing]
        if offloads:  # float32 weights and gradients, and a buffer through which each passes
            return Buffers(weights, held, [], communication, update.state + 2 * share * (_MASTER + itemsize))
        # The step joins the gradients, widens them, and frees the originals before the optimizer runs.
        largest = min(share, max(count for _, count in gradients.arrivals))
        joining = own + max(share * (_MASTER + (itemsize if itemsize < _MASTER else 0)), _NORM * largest)
        stepping = share * _MASTER + update.borrowed
        held.append((last, NEVER, joining if joining > stepping else share * _MASTER))
        borrowed = 0 if joining > stepping else update.borrowed
        optimizer = [(0, NEVER, share * _MASTER + update.state), (last, NEVER, borrowed)]
        return Buffers(weights, held, optimizer, communication)

    def traffic(self, work: Workload, reduces: bool) -> Traffic:
        """Both stages all-reduce, and then drop what is not theirs."""
        if not reduces:
            return Traffic()
        gradients = self._gradients(work)
        *early, last = (2 * self._ring(work, size) for _, size, _ in self._flushes(gradients))
        if "optimizer" in work.offload:  # to be added to, the sum so far is fetched and sent back
            last += (
                (1 if self.no_sync else 2) * gradients.share * gradients.itemsize / work.hardware.host_link
            )
        hidden = sum(early) if self.settings.overlap_comm else 0.0
        return Traffic(backward=hidden, alone=sum(early) - hidden + last, copied=6 * gradients.size)

    def update_traffic(self, work: Workload) -> Traffic:
        gradients = self._gradients(work)
        return _updating(work, gradients, self._ring(work, gradients.size), fetched=True)

    def _elements(self, weight: Weight) -> int:
        return math.prod(weight.shape)

    def _own_elements(self, work: Workload, share: int) -> int:
        """The most that any device has in the weights that reach into its share."""
        own, start = [0] * self.devices, 0
        for count in (self._elements(weight) for weight in work.step.weights if weight.gradient is not None):
            for device in range(start // share, -(-(start + count) // share)):
                own[device] += count
            start += count
        return max(own)

    def _reduced_as_they_come(self, gradients: _Gradients, own: int) -> tuple[list[Span], list[Span]]:
        flushes = self._flushes(gradients)
        held = [*self._unbucketed(gradients), (flushes[0][0] + 1, gradients.end + 1, own)]
        # A bucket is joined anew to be reduced. The first one's copy is freed before `own` is made.
        limit = self.settings.reduce_bucket_size * gradients.itemsize
        copies = [(tick, tick + 1, size if size <= limit else 0) for tick, size, _ in flushes]
        tick, _, first = copies[0]
        return held, [(tick, tick + 1, max(first, own)), *copies[1:]]

    @abstractmethod
    def _backward(self, gradients: _Gradients, own: int, turn: Turn) -> tuple[list[Span], list[Span]]:
        """The gradients, and the copies that their reduction makes. `own` is the bytes of those that stay."""


@final
class Zero1(_WholeWeights):
    """Whole gradients add up over the micro-batches, and are reduced in or after the last backward."""

    name = "zero1"

    def _backward(self, gradients: _Gradients, own: int, turn: Turn) -> tuple[list[Span], list[Span]]:
        end = gradients.end
        if self.settings.overlap_comm:
            held, copies = self._reduced_as_they_come(gradients, own)
            earlier = [(0, tick, count * gradients.itemsize) for tick, count in gradients.arrivals]
            return held + (earlier if turn.follows else []), copies
        held = [(0 if turn.follows else at, end + 1, n * gradients.itemsize) for at, n in gradients.arrivals]
        # The first bucket's gradients are freed before the buffer for those that stay is made.
        full = min(gradients.size, self.settings.reduce_bucket_size * gradients.itemsize)
        return [*held, (end, end + 1, own if gradients.size > full else max(0, own - full))], []


@final
class Zero2(_WholeWeights):
    """Each backward reduces its gradients as they come."""

    name = "zero2"

    def _backward(self, gradients: _Gradients, own: int, turn: Turn) -> tuple[list[Span], list[Span]]:
        held, copies = self._reduced_as_they_come(gradients, own)
        return held + ([(0, gradients.end + 1, own)] if turn.follows else []), copies


@final
class Zero3(Zero):
    """Each weight is split evenly, and gathered for the module that uses it."""

    name = "zero3"
    shards_weights = True

    @property
    def shards(self) -> int:
        return self.devices

    def offloaded(self, asked: frozenset[str]) -> frozenset[str]:
        return asked

    def buffers(self, work: Workload, turn: Turn) -> Buffers:
        gradients, update, last = self._gradients(work), work.update, work.step.update
        share, itemsize = gradients.share, gradients.itemsize
        stored = sum(unit.stored for unit in work.units)
        host = stored if "weights" in work.offload else 0
        weights = [(0, NEVER, stored - host)]
        communication = [(0, NEVER, self.settings.reduce_bucket_size * itemsize), *self._gathered(work)]
        for tick, size, _ in self._flushes(gradients):  # a copy to reduce, and on the CPU gloo's own
            communication.append((tick, tick + 1, size * (1 if work.cuda else 2)))
        held = self._unbucketed(gradients)
        if "optimizer" in work.offload:
            return Buffers(
                weights, held, [], communication, host + update.state + share * (2 * _MASTER + itemsize)
            )
        # The step takes one sub-group at a time: it joins the gradients, widens them and runs the optimizer.
        group = min(share, max(self.settings.sub_group_size, 1) + self._largest(work) // self.devices)
        borrowed = max(update.borrowed * group // max(share, 1), group * itemsize * (itemsize < _MASTER))
        held += [(0, NEVER, share * itemsize), (last, NEVER, group * _MASTER)]
        master = (
            0 if itemsize == _MASTER and not host else share * _MASTER
        )  # float32 shards serve as they are
        optimizer = [(0, NEVER, master + update.state), (last, NEVER, borrowed)]
        return Buffers(weights, held, optimizer, communication, host)

    def traffic(self, work: Workload, reduces: bool) -> Traffic:
        gradients, hardware = self._gradients(work), work.hardware
        sizes = [self._size(weight) for weight in work.step.weights if not self._persists(weight)]
        kept = sum(map(self._size, self._kept(work)))
        whole = sum(sizes)
        gather = self._ring(work, whole) + len(sizes) * (self.devices - 1) * hardware.hop_seconds
        gather += whole / self.devices / hardware.host_link if "weights" in work.offload else 0.0
        *early, last = (self._ring(work, size) for _, size, _ in self._flushes(gradients))
        last += gradients.size / self.devices / hardware.host_link if "optimizer" in work.offload else 0.0
        forward, backward = gather, gather * (1 - kept / max(whole, 1)) + sum(early)
        copied = 2 * (2 * whole - kept) + 6 * gradients.size
        if self.settings.overlap_comm is False:
            return Traffic(alone=forward + backward + last, copied=copied)
        return Traffic(forward, backward, last, copied)

    def update_traffic(self, work: Workload) -> Traffic:
        return _updating(work, self._gradients(work), 0.0, fetched="weights" not in work.offload)

    def _elements(self, weight: Weight) -> int:
        return -(-math.prod(weight.shape) // self.devices) * self.devices

    def _size(self, weight: Weight) -> int:
        return self._elements(weight) * weight.computed.itemsize

    def _largest(self, work: Workload) -> int:
        return max(map(self._elements, work.step.weights))

    def _persists(self, weight: Weight) -> bool:
        return math.prod(weight.shape) <= self.settings.param_persistence_threshold

    def _kept(self, work: Workload) -> list[Weight]:
        """The last weights stay gathered, because the backward is back at them within the reuse distance."""
        kept, distance = [], 0
        for weight in reversed(work.step.weights):
            if distance >= self.settings.max_reuse_distance:
                break
            distance += 2 * self._elements(weight)
            kept += [] if self._persists(weight) else [weight]
        return kept

    def _gathered(self, work: Workload) -> list[Span]:
        """Every module prefetches more than it uses, so gathering runs ahead until the limit on live weights."""
        step, settings = work.step, self.settings
        done = {id(weight): weight.gradient or unit.reduce for unit in work.units for weight in unit.weights}
        passing = [weight for weight in step.weights if not self._persists(weight)]
        passing.sort(key=lambda weight: done[id(weight)])
        spans = [
            (0, step.update, sum(self._size(weight) for weight in step.weights if self._persists(weight)))
        ]
        by_block: Counter[int | None] = Counter()
        for weight in passing:
            by_block[weight.block] += 0 if weight.block is None else self._elements(weight)
        block = max(by_block.values(), default=0)
        ahead = settings.max_live_parameters if settings.prefetch_bucket_size else 0
        limit = max(ahead, sum(map(self._elements, self._kept(work))), block)
        # The backward frees each weight at its gradient, which makes room for the next that it will need.
        start, live, oldest = step.forward, 0, 0
        for weight in passing:
            while live and live >= limit:
                start = done[id(passing[oldest])] + 1
                live -= self._elements(passing[oldest])
                oldest += 1
            live += self._elements(weight)
            spans.append((start, done[id(weight)] + 1, self._size(weight)))
        return spans + self._prefetch_buffers(work, passing)

    def _prefetch_buffers(self, work: Workload, passing: list[Weight]) -> list[Span]:
        """Weights that are prefetched together are copied out of one buffer, which lives until the last is used."""
        step, bucket = work.step, self.settings.prefetch_bucket_size
        if bucket <= min(map(self._elements, passing), default=bucket):
            return []
        itemsize = max(weight.computed.itemsize for weight in passing)
        whole = sum(map(self._elements, passing))
        again = whole - sum(map(self._elements, self._kept(work)))
        end = max((call.end for call in step.calls), default=step.backward)
        backwards = sorted(call.backward for call in step.calls if call.backward) or [step.backward]
        return [
            (step.forward, end, min(bucket, whole) * itemsize),
            (backwards[0], backwards[-1], min(bucket, again) * itemsize),
        ]


def _updating(work: Workload, gradients: _Gradients, gathering: float, fetched: bool) -> Traffic:
    """Gradients are joined, widened and scaled for the optimizer, and its result is narrowed again."""
    size = gradients.share * gradients.itemsize
    if "optimizer" not in work.offload:
        return Traffic(alone=gathering, copied=4 * size + 4 * _MASTER * gradients.share)
    return Traffic(alone=gathering + (size / work.hardware.host_link if fetched else 0.0))

"""The predicted time of an optimizer step."""

import math
from typing import NamedTuple

from rematch.planner.parallelism.base import Traffic, Workload
from rematch.planner.predict.activations import Cost
from rematch.planner.question.job import Job

_HOST_BANDWIDTH = 100e9  # assumed, for an optimizer in main memory; a node's devices share it


class Seconds(NamedTuple):
    whole: float
    recomputing: float
    waiting: float  # for any link


class Clock:
    """Times at one micro-batch size. Checkpointing changes only the backward, by what it recomputes.

    A pass takes as long as the device needs for its kernels or the host to launch them, whichever is longer.
    """

    def __init__(self, work: Workload, job: Job, accumulation: int) -> None:
        step, hardware, parallelism = work.step, work.hardware, job.parallelism
        self._hardware, self._accumulation = hardware, accumulation
        forward, backward = step.tape.ops[step.forward : step.backward], step.tape.ops[step.backward :]
        self.flops = accumulation * sum(op.flops for op in (*forward, *backward))
        self._forward = max(sum(map(hardware.seconds, forward)), hardware.host_seconds(forward))
        self._backward = sum(map(hardware.seconds, backward))
        self._launching = hardware.host_seconds(backward)
        self.host_lead = self._backward - self._launching  # negative where the device waits for the host

        reducing = 1 if parallelism.no_sync else accumulation
        self._turns = [
            (reducing, parallelism.traffic(work, True)),
            (accumulation - reducing, parallelism.traffic(work, False)),
        ]
        # Each later micro-batch reads two gradients and writes their sum.
        added = sum(unit.gradient if parallelism.no_sync else unit.stored_gradient for unit in work.units)
        updating = parallelism.update_traffic(work)
        copied = (accumulation - 1) * 3 * added + updating.copied
        copied += sum(count * traffic.copied for count, traffic in self._turns)
        optimizer = work.update.seconds
        if "optimizer" in work.offload:  # it reads gradients, and reads and writes weights and state
            optimized = parallelism.optimized(
                [weight for weight in step.weights if weight.gradient is not None]
            )
            masters = sum(math.prod(shape) * dtype.itemsize for shape, dtype in optimized)
            optimizer = (3 * masters + 2 * work.update.state) * job.node_devices / _HOST_BANDWIDTH
        self._update, self._update_waiting = optimizer + copied / hardware.bandwidth, updating.alone

    def seconds(self, recompute: Cost) -> Seconds:
        """`recompute` is that of one micro-batch."""
        plain = max(self._backward, self._launching)
        offloading = recompute.offloaded * 2 / self._hardware.host_link
        backward = max(self._backward + recompute.seconds - offloading, self._launching + recompute.launching)
        waiting = self._update_waiting + self._accumulation * offloading
        waiting += sum(count * self._waiting(traffic, backward) for count, traffic in self._turns)
        whole = self._accumulation * (self._forward + backward) + self._update + waiting
        return Seconds(whole, self._accumulation * max(backward - plain, 0.0), waiting)

    def _waiting(self, traffic: Traffic, backward: float) -> float:
        pairs = (traffic.forward, self._forward), (traffic.backward, backward)
        hidden = sum(min(pair) for pair in pairs) * (1 - self._hardware.unhidden)
        return traffic.forward + traffic.backward + traffic.alone - hidden

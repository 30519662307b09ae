"""One device's budget, and the calls whose tensors rematch keeps on it."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch

from rematch._torch import autograd, devices, memory
from rematch.budget.forecast import CallOutcome, Forecast, Moment
from rematch.report.text import size

_USED = 0.99  # of the budget
# Shares of the device's available memory that are left free, for fragments and for NCCL's and cuBLAS's own.
_MARGIN, _MARGIN_PER_RETRY, _MOST_MARGIN = 0.05, 0.02, 0.3
_AUTO_ON_A_CPU = 0.9  # of what is available, since the kernel kills a process that takes the rest
_HEAP_SHARE = 0.25  # of a CPU's room; a job that takes more cannot afford the holes in malloc's heap
_TIMED_PASSES = 8
_MOST_CALLS = 8192  # in one pass; a loop that never calls backward must not fill a list

Seconds = Callable[[], float]


class Evictable(Protocol):
    def evict(self) -> None:
        """Drop the call's saved tensors, unless that is no longer allowed."""

    def offload(self) -> None:
        """Move the call's inputs to main memory, if they can be."""


@dataclass
class Timed:
    """One call's forward, which takes about as long as its recomputation would."""

    seconds: Seconds
    is_recomputed: bool = False


class _Began(NamedTuple):
    forecast: Forecast
    moment: Moment
    kept: int


@dataclass
class _Pass:
    """From a checkpointed call until the next backward ends."""

    start: memory.Usage
    stop: Callable[[], Seconds] = field(default_factory=devices.stopwatch)
    peak: int = 0
    calls: list[_Began] = field(default_factory=list)
    timed: list[Timed] = field(default_factory=list)
    is_disturbed: bool = False  # all was evicted or the peak was reset, so the peak says nothing of `calls`


class Room:
    """Keeps the latest calls that fit and evicts the oldest, since backward frees the latest first.

    - `kept` counts each storage that is alive only because of rematch, less the inputs that it has offloaded.
    - A call is held weakly, so its tensors go with its graph.
    """

    def __init__(self, device: torch.device, asked: int | float | None) -> None:
        """`asked` is as `sizes.read_budget` gives it."""
        self.device, self.asked = device, asked
        self.kept = self.peak = self.calls = self.kept_calls = self.offloaded_calls = 0
        self.weight_bytes = 0  # a bound on the weights and gradients that one op or block copies for a moment
        self.shortfall = ""
        self.refilled: set[int] = set()  # addresses of buffers that some site's recomputation refills
        self._margin = _MARGIN
        self._overshoot = 0  # by which a peak has exceeded its forecast
        self._evictable: deque[weakref.ref[Evictable]] = deque()
        self._on_device: deque[weakref.ref[Evictable]] = deque()  # calls whose inputs could be offloaded
        self._pass: _Pass | None = None
        self._ends_with = -1  # the backward pass at whose end `_pass` ends
        self._timed: deque[tuple[Seconds, list[Timed]]] = deque(maxlen=_TIMED_PASSES)
        usage = memory.usage(device)
        self._retries = usage.retries
        self._read_budget()
        self._heap_limit = usage.now + _HEAP_SHARE * (self.budget - usage.now)
        self.bypasses_heap = False

    def _usage(self) -> memory.Usage:
        usage = memory.usage(self.device)
        if self.device.type == "cpu" and not self.bypasses_heap and usage.peak > self._heap_limit:
            self.bypasses_heap = True
            memory.bypass_heap(True)
        return usage

    def close(self) -> None:
        if self.bypasses_heap:
            self.bypasses_heap = False
            memory.bypass_heap(False)

    def _read_budget(self) -> None:
        """Another process may take memory, or give it back."""
        total, available = memory.capacity(self.device)
        if self.asked is None:
            self.budget = int(available * (_AUTO_ON_A_CPU if self.device.type == "cpu" else 1))
        else:
            self.budget = min(
                self.asked if isinstance(self.asked, int) else int(self.asked * total), available
            )
        self._usable = int(available * (1 - self._margin))
        self.limit = min(int(self.budget * _USED), self._usable) - self._overshoot

    @property
    def is_in_pass(self) -> bool:
        return self._pass is not None

    def _limit_at(self, usage: memory.Usage) -> int:
        """Fragments that the device has no spare memory for come out of the budget."""
        return min(self.limit, self._usable - usage.stranded)

    def begin(self, forecast: Forecast, elements: int, last_bytes: int) -> tuple[Moment, float]:
        """A call begins. Return the moment, and how much may be kept in all while it runs.

        `last_bytes` is what the call before it saved.
        """
        usage = self._usage()
        if self._pass is None:
            self._read_budget()
            self._pass = _Pass(usage._replace(now=usage.now - self.kept), peak=usage.peak)
        self._note_peak(self._pass, usage.peak)
        resident = self._pass.start.now
        moment = Moment(max(elements, 1), resident, usage.now - self.kept - resident)
        peak, is_measured = forecast.peak_without_keeping(moment)
        if not is_measured and self.limit - peak <= 0:
            self.shrink_to(0)
            # A guess that errs high: backward holds a block's activations, their gradients and scratch.
            peak, allowance = min(peak, usage.now - self.kept + 4 * last_bytes), 0.0
        else:
            allowance = self._limit_at(usage) - peak
        if peak > self.budget:
            self.shrink_to(self.limit - peak, may_offload=True)
        self.shrink_to(max(allowance, 0))
        self.calls += 1
        return moment, allowance

    def add(self, call: Evictable) -> None:
        for calls in self._evictable, self._on_device:
            while calls and calls[0]() is None:
                calls.popleft()
            calls.append(weakref.ref(call))

    def end(self, forecast: Forecast, moment: Moment, timed: Timed) -> None:
        if self._pass is not None and len(self._pass.calls) < _MOST_CALLS:
            self._pass.calls.append(_Began(forecast, moment, self.kept))
            self._pass.timed.append(timed)

    def shrink_to(self, allowance: float, may_offload: bool = False) -> None:
        while self.kept > allowance and self._evictable:
            if (call := self._evictable.popleft()()) is not None:
                call.evict()
        while may_offload and self.kept > allowance and self._on_device:
            if (call := self._on_device.popleft()()) is not None:
                call.offload()

    def evict_all(self) -> None:
        """Something begins whose need of memory is not known."""
        if self._pass is not None and self.kept > 0:
            self._pass.is_disturbed = True
        self.shrink_to(-math.inf)

    def make_room(self, needed: int) -> None:
        """For bytes that are about to be allocated."""
        usage, kept = self._usage(), self.kept
        now, limit = usage.now, self._limit_at(usage)
        if now + needed > limit:
            self.shrink_to(max(kept + limit - now - needed, 0))
            if now + self.kept - kept + needed > self.budget:
                self.shrink_to(kept + self.limit - now - needed, may_offload=True)
            if self._pass is not None:  # What the calls had kept was not there at the peak.
                self._pass.calls = [
                    call._replace(kept=min(call.kept, self.kept)) for call in self._pass.calls
                ]

    def could_hold(self, needed: int) -> bool:
        """Whether so many more bytes would fit if nothing were kept."""
        return memory.usage(self.device).now - max(self.kept, 0) + needed <= self.budget

    def in_backward(self) -> None:
        if (backward := autograd.backward_id()) != self._ends_with and backward >= 0:
            self._ends_with = backward
            autograd.when_backward_ends(self._end_pass)

    def _note_peak(self, current: _Pass, peak: int) -> None:
        current.is_disturbed |= peak < current.peak
        current.peak, self.peak = peak, max(self.peak, peak)

    def _end_pass(self) -> None:
        (ended, self._pass), usage = (self._pass, None), self._usage()
        if usage.retries > self._retries:
            self._retries, self._margin = usage.retries, min(self._margin + _MARGIN_PER_RETRY, _MOST_MARGIN)
        if ended is None:
            return
        self._note_peak(ended, usage.peak)
        self._timed.append((ended.stop(), ended.timed))
        is_exact, has_kept = usage.peak > ended.start.peak, any(call.kept > 0 for call in ended.calls)
        if is_exact and has_kept:
            self._overshoot += max(usage.peak - self.limit, 0)
        elif is_exact and usage.peak > self.budget and ended.calls:
            self.shortfall = self._describe_shortfall(ended.calls[-1], usage.peak)
        fixed = max(usage.now - self.kept - ended.start.now, 0) + self.weight_bytes
        for forecast, moment, kept in () if ended.is_disturbed else ended.calls:
            forecast.learn(CallOutcome(moment, kept, usage.peak, fixed, is_exact))

    def _describe_shortfall(self, last: _Began, peak: int) -> str:
        resident, inputs = last.moment.resident, max(last.moment.activations + last.kept, 0)
        return (
            f"this job needs {size(peak)} on {self.device}, {size(peak - self.budget)} more than its budget, with "
            f"nothing kept: {size(resident)} held before the forward (weights, optimizer state and accumulated "
            f"gradients{', and Python itself' * (self.device.type == 'cpu')}), {size(inputs)} of the blocks' inputs "
            f"and other activations, and {size(peak - resident - inputs)} for the loss, one block's recomputation "
            "and the new gradients"
        )

    def summary(self) -> str:
        """On an accelerator this waits for the device."""
        peak = max(self.peak, memory.usage(self.device).peak)
        words = f"peak {size(peak)} of {size(self.budget)} on {self.device}"
        words += f"; kept {self.kept_calls / max(self.calls, 1):.0%} of {self.calls:,} checkpointed calls"
        if self.offloaded_calls:
            words += f", and offloaded the inputs of {self.offloaded_calls / self.calls:.0%}"
        calls = [(call.seconds(), call.is_recomputed) for _, timed in self._timed for call in timed]
        if total := sum(seconds() for seconds, _ in self._timed):
            spent, spared = (
                sum(time for time, is_so in calls if is_so is wanted) for wanted in (True, False)
            )
            words += (
                f"; recomputing now takes about {spent / total:.0%} of forward and backward, "
                f"against {(spent + spared) / (total + spared):.0%} with nothing kept"
            )
        return words

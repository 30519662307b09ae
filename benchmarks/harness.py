"""Side-by-side timing and allocator-level memory measurement, shared by the benchmarks and tests."""

import os
import platform
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile


def steady_allocator() -> None:
    """Restart with glibc keeping freed memory, so that page faults do not drown the differences."""
    settings = {"MALLOC_MMAP_THRESHOLD_": str(1 << 32), "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
    if not settings.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **settings})


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next(
        (line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine()
    )
    return f"{name}, {torch.get_num_threads()} thread(s), torch {torch.__version__}"


def side_by_side(steps: dict[str, Callable[[], object]], rounds: int, warm_up: int = 2) -> dict[str, float]:
    """Median seconds per call. Contenders take turns in rotating order, so drift hits all alike.

    On one thread the clock is CPU time, which other processes disturb least.
    """
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    names = list(steps)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(-warm_up, rounds):
        shift = turn % len(names)
        for name in names[shift:] + names[:shift]:
            start = clock()
            steps[name]()
            if turn >= 0:
                times[name].append(clock() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def peak_bytes(step: Callable[[], object]) -> int:
    """The most that `step` holds at once above its start, from the CPU allocator's own events.

    The allocator reports no release of memory that was taken before the call.
    """
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(
        events, key=lambda one: one.start_ns() if hasattr(one, "start_ns") else one.start_us()
    ):
        held += event.nbytes()
        peak = max(peak, held)
    return peak

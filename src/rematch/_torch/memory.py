"""How much memory a device has, and how much of it this process uses. No counter of the script's is reset."""

import ctypes
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef


class Usage(NamedTuple):
    now: int
    peak: int  # since the process began, or since the script last reset it
    retries: int = 0  # how often the caching allocator had to free its cache to serve a request
    stranded: int = 0  # free bytes that it cannot give back, since they share a segment with a live tensor


class _HeapInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "e", "f", "g", "used", "free", "top")
    ]


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_heap_info: Any = None
with suppress(OSError, AttributeError, TypeError):  # Only glibc has it, from 2.33 on.
    _heap_info = ctypes.CDLL(None).mallinfo2
    _heap_info.restype = _HeapInfo


def _module(device: torch.device) -> Any:
    return getattr(torch, device.type, None)


def is_measurable(device: torch.device) -> bool:
    if device.type == "cpu":
        return os.path.exists("/proc/self/status")
    return hasattr(_module(device), "memory_stats_as_nested_dict") and hasattr(
        _module(device), "mem_get_info"
    )


def usage(device: torch.device) -> Usage:
    """On an accelerator, what torch's tensors hold. On a CPU, the resident memory less what `malloc` has cached."""
    if device.type != "cpu":
        stats = _module(device).memory_stats_as_nested_dict(device)
        held = stats["allocated_bytes"]["all"]
        stranded = stats["inactive_split_bytes"]["all"]["current"] if "inactive_split_bytes" in stats else 0
        return Usage(held["current"], held["peak"], stats.get("num_alloc_retries", 0), stranded)
    with open("/proc/self/status", "rb") as file:
        peak, now = (int(found) << 10 for found in re.findall(rb"Vm(?:HWM|RSS):\s*(\d+)", file.read()))
    return Usage(max(now - (_heap_info().free if _heap_info else 0), 0), peak)


def bypass_heap(is_on: bool) -> None:
    """Have a freed CPU tensor's memory go back to the system, at the price of page faults.

    glibc comes to put blocks of up to 32 MiB on its heap, where holes can double the memory of a training step.
    """
    if _heap_info:
        libc, largest = ctypes.CDLL(None), 64 << 10 if is_on else 32 << 20
        libc.mallopt(_M_MMAP_THRESHOLD, largest)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * largest)
        libc.malloc_trim(0)


def capacity(device: torch.device) -> tuple[int, int]:
    """All that the device has, and the most that this process could hold just now, beside others."""
    if device.type != "cpu":
        free, total = _module(device).mem_get_info(device)
        share = getattr(_module(device), "get_per_process_memory_fraction", lambda _: 1.0)(device)
        return total, min(free + _module(device).memory_reserved(device), int(share * total))
    import resource  # only here, since Windows has none

    found = re.findall(r"Mem(?:Total|Available):\s*(\d+)", Path("/proc/meminfo").read_text())
    total, free = (int(kibibytes) << 10 for kibibytes in found)
    for limit in "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes":
        with suppress(OSError, ValueError):  # Without a container's limit the file is missing, or says "max".
            total = min(total, int(Path(limit).read_text()))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    free //= ranks
    if (most := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:  # as `ulimit -v` sets
        free = min(free, most - int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize())
    return total // ranks, min(total // ranks, free + usage(device).now)


class WeakView:
    """Where a tensor's elements lay. It keeps no memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage, self.dtype = StorageWeakRef(tensor.untyped_storage()), tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.size = tensor.untyped_storage().nbytes()

    def read(self) -> Tensor | None:
        """What lies there now. None if the memory has been freed, and an empty tensor if it has been shrunk."""
        storage = torch.UntypedStorage._new_with_weak_ptr(self.storage.cdata)
        if storage is None:
            return None
        view = torch.empty(0, dtype=self.dtype, device=storage.device)
        return view if storage.nbytes() < self.size else view.set_(storage, *self.layout)

"""Timing the device at hand, in place of a row of the table."""

import functools
import os
import time
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from rematch.planner.machine.cards import table_name
from rematch.planner.machine.hardware import Hardware, from_table
from rematch.planner.machine.kernels import AttentionKernels

_SMALL_OPS = 50


@functools.cache
def calibrate(name: str, dtype: torch.dtype) -> Hardware:
    """Takes about a second. The result is kept, so that one process's plans agree with each other."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"cannot read the device {name!r}: write cpu, cuda or cuda:N") from None
    cuda = device.type == "cuda"
    if cuda and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"there is no {name} device here to time: name the GPU to plan for, as in --gpu A100"
        )

    def seconds(work: Callable[[], object]) -> float:
        """The best of several runs: other work on the machine only ever adds time."""
        times: list[float] = []
        while len(times) < 2 or (len(times) < 6 and sum(times[1:]) < 0.1):  # the first run warms up
            start = time.perf_counter()
            work()
            if cuda:
                torch.cuda.synchronize(device)
            times.append(time.perf_counter() - start)
        return min(times)

    def noise(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        """Equal values draw less power, so a GPU would clock higher on them than it does in training."""
        return torch.rand(shape, dtype=dtype, device=device, generator=torch.Generator(device)).sub_(0.5)

    def matmul_rate(dtype: torch.dtype, precision: str = "highest") -> float:
        matrix, before = noise(side, side, dtype=dtype), torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision(precision)
        try:
            return 2 * side**3 / seconds(lambda: matrix @ matrix)
        finally:
            torch.set_float32_matmul_precision(before)

    def small_ops() -> None:
        for _ in range(_SMALL_OPS):
            small + small

    def small_ops_under_a_policy() -> None:
        with create_selective_checkpoint_contexts([])[0]:
            small_ops()

    side = 4096 if cuda else 512
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        small, large, heads = (
            noise(1),
            torch.ones(3, 1 << 23, dtype=torch.float32, device=device),
            noise(1, side // 128, side, 64),
        )
        float32 = matmul_rate(torch.float32)
        tf32 = matmul_rate(torch.float32, "high") if cuda else float32
        half = float32 if dtype == torch.float32 else matmul_rate(dtype)
        bandwidth = large.nbytes / seconds(lambda: torch.mul(large[0], large[1], out=large[2]))
        attend = functools.partial(F.scaled_dot_product_attention, heads, heads, heads, is_causal=True)
        attention = 2 * heads.numel() * side / seconds(attend)
        op_seconds = seconds(small_ops) / _SMALL_OPS
        hook_seconds = seconds(small_ops_under_a_policy) / _SMALL_OPS
        leaf = noise(1).requires_grad_()
        region_seconds = seconds(lambda: checkpoint(torch.sin, leaf, use_reentrant=False).backward())

    if cuda:
        properties = torch.cuda.get_device_properties(device)
        untimed = replace(
            from_table(table_name(properties.name) or "A40"),  # PCIe, unless the table knows better
            name=properties.name,
            memory=properties.total_memory,
            processors=properties.multi_processor_count,
            kernels=AttentionKernels.of(None if torch.version.hip else (properties.major, properties.minor)),
        )
        # The short kernels that are timed here show neither attention's rate nor the device's own latency.
        return replace(untimed, float32=float32, tf32=tf32, half=half, bandwidth=bandwidth, calibrated=True)
    link = bandwidth / 4  # copied in and out on both sides
    return Hardware(
        name="CPU",
        cuda=False,
        memory=_physical_memory(),
        float32=float32,
        tf32=float32,
        half=half,
        attention=attention / half,
        bandwidth=bandwidth,
        link=link,
        node_link=link,
        op_seconds=op_seconds,
        hook_seconds=hook_seconds,
        region_seconds=region_seconds,
        calibrated=True,
    )


def _physical_memory() -> int:
    """0 where the system does not say."""
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return 0

"""Where an accelerator differs from the CPU. The rest of rematch asks here, and names no kind of device."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

_C: Any = torch._C

# Healthy TF32 convolutions have been seen 2.5e-4 apart, because each thread picks its own algorithm.
_TF32_CONVOLUTION = 1e-3
_MATMUL = {"tf32": 4e-3, "high": 4e-3, "bf16": 2e-2, "medium": 2e-2}


def accelerator() -> Any:
    """The module of the accelerator that this process has started to use, such as `torch.cuda`, or None."""
    for name in ("cuda", "xpu", _C._get_privateuse1_backend_name()):
        module = vars(torch).get(name)
        if module is not None and getattr(module, "_initialized", False):
            return module
    return None


def default_generator() -> torch.Generator | None:
    """The current accelerator's."""
    module = accelerator()
    generators = getattr(module, "default_generators", ())
    return generators[module.current_device()] if generators else None


def wait() -> None:
    if (module := accelerator()) is not None:
        module.synchronize()


def stopwatch() -> Callable[[], Callable[[], float]]:
    """Start timing. Calling the result stops it, and gives a function for the seconds, which may wait."""
    event = getattr(accelerator(), "Event", None)
    if event is None:
        start = time.perf_counter()
        return lambda: partial(float, time.perf_counter() - start)
    first, second = event(enable_timing=True), event(enable_timing=True)
    first.record()

    def read() -> float:
        second.synchronize()
        return float(first.elapsed_time(second)) / 1000

    def stop() -> Callable[[], float]:
        second.record()
        return read

    return stop


def is_out_of_memory(error: BaseException | None) -> bool:
    """The CPU's allocator raises a plain RuntimeError."""
    is_cpus = (
        isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error) and "memory" in str(error)
    )
    return is_cpus or isinstance(error, torch.cuda.OutOfMemoryError | MemoryError)


def bytes_in_use(device: torch.device) -> int:
    """Zero for the CPU, whose allocator keeps no count."""
    read = getattr(vars(torch).get(device.type), "memory_allocated", None)
    return 0 if read is None else int(read(device))


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, during which nothing may be read back."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def float32_rounding(convolves: bool) -> float:
    """How far apart two passes can be because the backends' settings let float32 ops work with fewer bits."""
    if hasattr(_C, "_get_fp32_precision_getter"):
        matmul = [_C._get_fp32_precision_getter(backend, "matmul") for backend in ("cuda", "mkldnn")]
        is_tf32 = _C._get_fp32_precision_getter("cuda", "conv") == "tf32"
    else:
        matmul, is_tf32 = [torch.get_float32_matmul_precision()], _C._get_cudnn_allow_tf32()
    return max(_TF32_CONVOLUTION * (convolves and is_tf32), *(_MATMUL.get(one, 0.0) for one in matmul))


def generator_rewinder() -> Callable[[], None]:
    """A function that puts torch's default generators back where they are now."""
    modules = list(filter(None, (torch, accelerator())))
    states = [module.get_rng_state() for module in modules]

    def rewind() -> None:
        for module, state in zip(modules, states, strict=True):
            module.set_rng_state(state)

    return rewind


@contextmanager
def own_randomness() -> Iterator[None]:
    """Leave torch's default generators where they are, whatever the block draws."""
    rewind = generator_rewinder()
    try:
        yield
    finally:
        rewind()

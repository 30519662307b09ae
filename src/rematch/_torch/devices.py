"""Where an accelerator differs from the CPU. The rest of rematch asks here, and names no kind of device."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from rematch._torch.tensors import local

_C: Any = torch._C

# TF32 keeps 10 bits of mantissa, and cuDNN picks an algorithm for each thread.
_TF32_CONVOLUTION = 1e-3
_MATMUL = {"tf32": 4e-3, "high": 4e-3, "bf16": 2e-2, "medium": 2e-2}


def accelerator() -> Any:
    """The module of the accelerator that this process has started to use, such as `torch.cuda`, or None."""
    for name in ("cuda", "xpu", _C._get_privateuse1_backend_name()):
        module = vars(torch).get(name)
        if module is not None and getattr(module, "_initialized", False):
            return module
    return None


def default_generators() -> tuple[Any, ...]:
    """The accelerator's, by the device's index."""
    return tuple(getattr(accelerator(), "default_generators", ()))


def current_index() -> int:
    return int(accelerator().current_device())


def wait() -> None:
    if (module := accelerator()) is not None and not is_capturing():
        module.synchronize()


def current_stream(tensor: torch.Tensor) -> Any:
    """That of the tensor's device. None where there are no streams."""
    read = getattr(_C, "_accelerator_getStream", None)
    if (module := accelerator()) is None or tensor.is_meta:
        return None
    return read(tensor.get_device()) if read else module.current_stream(tensor.device)


def follow(streams: Iterable[Any], tensors: Sequence[torch.Tensor]) -> None:
    """Let each device's current stream wait for these, so that it can read `tensors`. The host does not wait."""
    for stream in filter(None, streams):
        own = [tensor for tensor in tensors if tensor.device == stream.device]
        if own and (current := current_stream(own[0])) != stream:
            current.wait_stream(stream)
            for dense in map(local, own):
                if dense is not None:  # The side stream must not reuse its memory meanwhile.
                    dense.record_stream(current)


def reseed_rnn_dropout() -> None:
    """cuDNN's RNNs draw from a state of their own, which is seeded anew after each `set_rng_state`.

    A recomputation starts with that call, so its forward must too (aten/src/ATen/native/cudnn/RNN.cpp).
    """
    if (module := accelerator()) is not None:
        module.set_rng_state(module.get_rng_state())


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
    ask = getattr(accelerator(), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


def float32_rounding(convolves: bool) -> float:
    """How far apart two passes can be because the backends' settings let float32 ops work with fewer bits."""
    if hasattr(_C, "_get_fp32_precision_getter"):
        matmul = [_C._get_fp32_precision_getter(backend, "matmul") for backend in ("cuda", "mkldnn")]
        is_tf32 = _C._get_fp32_precision_getter("cuda", "conv") == "tf32"
    else:
        matmul, is_tf32 = [torch.get_float32_matmul_precision()], _C._get_cudnn_allow_tf32()
    return max(_TF32_CONVOLUTION * (convolves and is_tf32), *(_MATMUL.get(item, 0.0) for item in matmul))


def generator_rewinder() -> Callable[[], None]:
    """A function that puts torch's default generators back where they are now."""
    states = [
        (generator, generator.get_state()) for generator in (torch.default_generator, *default_generators())
    ]

    def rewind() -> None:
        for generator, state in states:
            if not torch.equal(generator.get_state(), state):
                generator.set_state(state)

    return rewind


@contextmanager
def own_randomness() -> Iterator[None]:
    """Leave torch's default generators where they are, whatever the block draws."""
    rewind = generator_rewinder()
    try:
        yield
    finally:
        rewind()

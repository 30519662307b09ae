"""`sim`, a simulated accelerator: what a machine with two GPUs does to a program, on a machine without any.

After `load()`, `tensor.to("sim")` works and `torch.sim` stands where `torch.cuda` does. As on a GPU, backward
runs in autograd's own threads, random ops draw from their device's generator, autocast follows CUDA's lists,
and tensors of two devices do not mix. The numbers are those of the CPU's kernels. Memory, launches and waits
are counted over `sim:0` and `sim:1` together.

A default stream's work is done at once. What a side stream writes reads as garbage (NaN, -1, inverted bools)
on any other stream, until that stream or the host has waited for it. That is the only race simulated: a side
stream never reads too late, and freed memory is not reused. Events are `torch.Event`s, and cannot time.

torch cannot forget a device, so only a process that is meant for it should call `load()`.
"""

import contextlib
import ctypes
import functools
import sys
import types
from pathlib import Path

import torch

from simulated.build import Unavailable, library

__all__ = ["Unavailable", "capacity", "capturing", "launches", "load", "waits"]


def launches():
    """Kernels launched so far: one for each op that computes or copies. Views and `empty` are none."""
    return load().sim_launches()


def waits():
    """How often the host has waited for the device so far.

    It waits for `.item()`, `torch.equal`, a blocking copy in either direction, `synchronize`, and an op such
    as `nonzero` whose output's size depends on values. A stream that waits for another does not hold up the host.
    """
    return load().sim_waits()


@contextlib.contextmanager
def capturing():
    """As while a CUDA graph is captured, whatever `waits` counts raises, in any thread. Ops still run."""
    before = load().sim_exchange_capturing(True)
    try:
        yield
    finally:
        load().sim_exchange_capturing(before)


@contextlib.contextmanager
def capacity(size):
    """The device has `size` bytes, served by a caching allocator. Beyond them it raises `torch.OutOfMemoryError`."""
    load().sim_set_capacity(ctypes.c_int64(size))
    try:
        yield
    finally:
        load().sim_set_capacity(ctypes.c_int64(0))


@functools.cache
def load():
    """Register the device, building it first if need be. Raises `Unavailable` where it cannot be built."""
    native = ctypes.CDLL(str(library()))
    for counter in "launches waits bytes_held peak_bytes capacity reserved retries stranded".split():  # noqa: SIM905
        getattr(native, f"sim_{counter}").restype = ctypes.c_int64
    native.sim_start()
    torch.utils.rename_privateuse1_backend("sim")
    module = types.ModuleType("torch.sim")
    torch._register_device_module("sim", module)
    sys.modules[module.__name__] = module
    generators = tuple(torch.Generator(f"sim:{index}") for index in range(2))
    for generator in generators:
        native.sim_set_default_generator(ctypes.c_void_p(generator._cdata))
    vars(module).update(
        {name: _as_torchs_own(value) for name, value in _like_torch_cuda(native, generators).items()}
    )
    native.kernels = torch.library.Library("aten", "IMPL")  # They last as long as this object.
    native.kernels.impl("histc", _histc, "PrivateUse1")
    return native


def _histc(values, *args):
    """CUDA's takes integers, which transformers' routers give to any accelerator. The CPU's does not."""
    return torch.histc(values.cpu().double(), *args).to(values.device, values.dtype)


def _as_torchs_own(value):
    """rematch watches what the user's code reads, and tells that code from torch's by its file."""
    if isinstance(value, types.FunctionType):
        value.__code__ = value.__code__.replace(co_filename=str(Path(torch.__file__).with_name("sim.py")))
    return value


def _like_torch_cuda(native, generators):
    accelerator = torch.accelerator

    @_as_torchs_own
    def index(device):
        return accelerator._get_device_index(device, optional=True)

    @_as_torchs_own
    def stream_like(stream, stream_id):
        return torch.Stream(stream_id, stream.device_index, stream.device_type)

    def stream(stream):
        """A `torch.Stream` keeps what to restore on itself, so each block gets a handle of its own."""
        return contextlib.nullcontext() if stream is None else stream_like(stream, stream.stream_id)

    def manual_seed_all(seed):
        for generator in generators:
            generator.manual_seed(int(seed))

    def mem_get_info(device=None):
        total = native.sim_capacity() or 1 << 40
        return total - native.sim_reserved(), total

    def memory_stats_as_nested_dict(device=None):
        held = {"current": native.sim_bytes_held(), "peak": native.sim_peak_bytes()}
        return {
            "allocated_bytes": {"all": held},
            "inactive_split_bytes": {"all": {"current": native.sim_stranded()}},
            "num_alloc_retries": native.sim_retries(),
        }

    return {
        "mem_get_info": mem_get_info,
        "memory_stats_as_nested_dict": memory_stats_as_nested_dict,
        "memory_reserved": lambda device=None: native.sim_reserved(),
        "_initialized": True,
        "_is_in_bad_fork": lambda: False,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: len(generators),
        "current_device": lambda: accelerator.current_device_index(),
        "set_device": lambda device: accelerator.set_device_index(device),
        "device": lambda device: accelerator.device_index(index(device)),
        "get_device_name": lambda device=None: "simulated accelerator",
        "synchronize": lambda device=None: accelerator.synchronize(device),
        "Stream": torch.Stream,
        "stream": stream,
        "current_stream": lambda device=None: accelerator.current_stream(device),
        "default_stream": lambda device=None: stream_like(accelerator.current_stream(device), 0),
        "set_stream": lambda stream: accelerator.set_stream(stream),
        "is_current_stream_capturing": lambda: bool(native.sim_is_capturing()),
        "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16],
        "default_generators": generators,
        "manual_seed": lambda seed: generators[index(None)].manual_seed(int(seed)),
        "manual_seed_all": manual_seed_all,
        "get_rng_state": lambda device="sim": generators[index(device)].get_state(),
        "set_rng_state": lambda new_state, device="sim": generators[index(device)].set_state(new_state),
        "memory_allocated": lambda device=None: native.sim_bytes_held(),
        "max_memory_allocated": lambda device=None: native.sim_peak_bytes(),
        "reset_peak_memory_stats": lambda device=None: native.sim_reset_peak(),
    }

"""`sim`, a simulated accelerator: what a GPU does to a program, on a machine without one.

After `load()`, `tensor.to("sim")` works and `torch.sim` stands where `torch.cuda` does. As on a GPU, backward
runs in autograd's own thread, random ops draw from the device's generator, autocast follows CUDA's lists, and
tensors of two devices do not mix. The numbers are those of the CPU's kernels, and nothing is asynchronous.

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

__all__ = ["Unavailable", "launches", "load", "waits"]


def launches():
    """Kernels launched so far: one for each op that computes or copies. Views and `empty` are none."""
    return load().sim_launches()


def waits():
    """How often the host has waited for the device so far.

    It waits for `.item()`, `torch.equal`, a blocking copy in either direction, `synchronize`, and an op such
    as `nonzero` whose output's size depends on values.
    """
    return load().sim_waits()


@functools.cache
def load():
    """Register the device, building it first if need be. Raises `Unavailable` where it cannot be built."""
    native = ctypes.CDLL(str(library()))
    for counter in (native.sim_launches, native.sim_waits, native.sim_bytes_held, native.sim_peak_bytes):
        counter.restype = ctypes.c_int64
    native.sim_start()
    torch.utils.rename_privateuse1_backend("sim")
    module = types.ModuleType("torch.sim")
    torch._register_device_module("sim", module)
    sys.modules[module.__name__] = module
    generator = torch.Generator("sim")
    native.sim_set_default_generator(ctypes.c_void_p(generator._cdata))
    vars(module).update(
        {name: _as_torchs_own(value) for name, value in _like_torch_cuda(native, generator).items()}
    )
    return native


def _as_torchs_own(value):
    """rematch watches what the user's code reads, and tells that code from torch's by its file."""
    if isinstance(value, types.FunctionType):
        value.__code__ = value.__code__.replace(co_filename=str(Path(torch.__file__).with_name("sim.py")))
    return value


def _like_torch_cuda(native, generator):
    return {
        "_initialized": True,
        "_is_in_bad_fork": lambda: False,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "device": lambda device: contextlib.nullcontext(),
        "get_device_name": lambda device=None: "simulated accelerator",
        "synchronize": lambda device=None: torch.accelerator.synchronize(),
        "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16],
        "default_generators": (generator,),
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "get_rng_state": lambda device="sim": generator.get_state(),
        "set_rng_state": lambda state, device="sim": generator.set_state(state),
        "memory_allocated": lambda device=None: native.sim_bytes_held(),
        "max_memory_allocated": lambda device=None: native.sim_peak_bytes(),
        "reset_peak_memory_stats": lambda device=None: native.sim_reset_peak(),
    }

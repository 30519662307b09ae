"""Showing a script a GPU that this machine lacks, as far as planning needs. Its tensors stay on the CPU."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils._device
from torch.overrides import TorchFunctionMode

from rematch._support.origin import Origin, of_file
from rematch._support.patching import after_import, replace

_CPU = torch.device("cpu")
_DO_NOTHING = """init synchronize empty_cache ipc_collect graph_pool_handle set_stream set_rng_state set_rng_state_all
    reset_peak_memory_stats reset_max_memory_allocated reset_accumulated_memory_stats
    set_per_process_memory_fraction nvtx.range_push nvtx.range_pop nvtx.mark""".split()  # noqa: SIM905
_COUNT_NOTHING = "memory_allocated max_memory_allocated memory_reserved max_memory_reserved".split()  # noqa: SIM905

on_card: weakref.WeakSet[Any] = weakref.WeakSet()  # the storages that the script has put on the GPU


def _is_card(device: Any) -> bool:
    is_named = isinstance(device, str | torch.device) and str(device).partition(":")[0] == "cuda"
    return is_named or type(device) is int


def _moved(tensor: torch.Tensor) -> torch.Tensor:
    """A slice of a dataset becomes a copy, so that the rest does not count as being on the GPU."""
    if type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_meta:
        tensor = tensor.clone() if tensor.untyped_storage().nbytes() > 2 * tensor.nbytes > 0 else tensor
        on_card.add(tensor.untyped_storage())
    return tensor


class OnTheCpu(TorchFunctionMode):
    """Factories that are asked for the GPU, or for pinned memory, make ordinary tensors."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if not _is_card(kwargs.get("device")):
            return function(*args, **kwargs)
        result = function(*args, **{**kwargs, "device": _CPU})
        return _moved(result) if isinstance(result, torch.Tensor) else result


class _Stream(contextlib.nullcontext[Any]):
    """Stands for a stream, an event, a graph or `torch.cuda.device`. All its work is done, in a millisecond."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self if name == "record_event" else 1.0


def _only_for_the_script(forever: ExitStack, owner: Any, name: str, answer: Any) -> None:
    """torch itself gets the truth, and so does a library with native code, which would load its CUDA kernels."""
    stock = getattr(owner, name, None)

    def function(*args: Any, **kwargs: Any) -> Any:
        frame = sys._getframe(1)
        origin, package = (
            of_file(frame.f_code.co_filename),
            str(frame.f_globals.get("__name__")).partition(".")[0],
        )
        is_shown = origin is Origin.USER or (origin is Origin.LIBRARY and not _has_native_code(package))
        return answer if is_shown else stock(*args, **kwargs)  # type: ignore[misc]

    if stock is not None:
        replace(forever, owner, name, function)


@functools.cache
def _has_native_code(package: str) -> bool:
    folders = getattr(sys.modules.get(package), "__path__", ())
    return any(any(Path(folder).glob(pattern)) for folder in folders for pattern in ("*.so", "*/*.so"))


def show(forever: ExitStack, name: str, memory: int, capability: tuple[int, int], processors: int) -> None:
    """The calling thread is put under `OnTheCpu` for good. Another thread that runs the script's code must enter it."""
    properties = SimpleNamespace(name=name, total_memory=memory, multi_processor_count=processors)
    properties.major, properties.minor = capability
    answers = dict.fromkeys(_DO_NOTHING) | dict.fromkeys(_COUNT_NOTHING, 0)
    answers |= {
        "get_device_name": name,
        "get_device_properties": properties,
        "get_device_capability": capability,
    }
    answers |= {
        "is_bf16_supported": capability >= (8, 0),
        "mem_get_info": (memory, memory),
        "memory_summary": "",
    }
    answers |= {"set_device": None, "current_device": 0, "get_rng_state": torch.get_rng_state()}
    answers |= {"get_rng_state_all": [], "memory_stats": _Zeros(), "is_current_stream_capturing": False}
    for path, answer in answers.items():
        owner, _, attribute = path.rpartition(".")
        owner_module = getattr(torch.cuda, owner) if owner else torch.cuda
        replace(forever, owner_module, attribute, lambda *args, _answer=answer, **kwargs: _answer)
    for attribute in (
        "Stream",
        "Event",
        "device",
        "stream",
        "current_stream",
        "default_stream",
        "CUDAGraph",
        "graph",
    ):
        replace(forever, torch.cuda, attribute, _Stream)
    replace(forever, torch.cuda, "make_graphed_callables", lambda callables, *args, **kwargs: callables)
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    presence: dict[str, Any] = {"is_available": True, "device_count": devices}
    for attribute, answer in presence.items():
        _only_for_the_script(forever, torch.cuda, attribute, answer)
    presence |= {
        "current_accelerator": torch.device("cuda"),
        "current_device_index": 0,
        "set_device_index": None,
    }
    for attribute, answer in (answers | presence).items():
        _only_for_the_script(forever, getattr(torch, "accelerator", None), attribute, answer)
    os.environ["DS_ACCELERATOR"] = "cpu"  # DeepSpeed would look for a CUDA compiler.
    _keep_tensors_on_the_cpu(forever)
    if torch.distributed.is_available():
        _use_gloo(forever)
    OnTheCpu().__enter__()


class _Zeros(dict[str, int]):
    def __missing__(self, key: str) -> int:
        return 0


def _rewrite(forever: ExitStack, owner: Any, name: str, change: Callable[[Any], Any], **fixed: Any) -> None:
    """Pass each argument of a function through `change`, and override the keywords in `fixed` if they are given."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def function(*args: Any, **kwargs: Any) -> Any:
        return stock(
            *map(change, args), **{key: fixed.get(key, change(value)) for key, value in kwargs.items()}
        )

    replace(forever, owner, name, function)


def _as_cpu(value: Any) -> Any:
    return "cpu" if type(value) is not int and _is_card(value) else value


def _keep_tensors_on_the_cpu(forever: ExitStack) -> None:
    stock_to, stock_load, stock_generator = torch.Tensor.to, torch.load, torch.Generator

    def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if args and _is_card(args[0]):
            return _moved(stock_to(tensor, _CPU, *args[1:], **kwargs))
        if _is_card(kwargs.get("device")):
            return _moved(stock_to(tensor, *args, **{**kwargs, "device": _CPU}))
        return stock_to(tensor, *args, **kwargs)

    def load(file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return stock_load(file, "meta" if str(map_location) == "meta" else "cpu", *args, **kwargs)

    class AnyGenerator(type):
        def __call__(cls, device: Any = "cpu") -> Any:
            return stock_generator()

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, stock_generator)

    replace(forever, torch.Tensor, "to", to)
    replace(forever, torch.Tensor, "cuda", lambda tensor, *args, **kwargs: _moved(tensor))
    replace(forever, torch.Tensor, "pin_memory", lambda tensor, *args, **kwargs: tensor)
    replace(forever, torch.Tensor, "record_stream", lambda tensor, stream: None)
    replace(forever, torch, "load", load)
    replace(forever, torch, "Generator", AnyGenerator("Generator", (), {}))
    _rewrite(forever, torch.utils._device.DeviceContext, "__init__", _as_cpu)  # as `set_default_device` makes
    _rewrite(forever, torch.utils.data.DataLoader, "__init__", lambda value: value, pin_memory=False)


def _use_gloo(forever: ExitStack) -> None:
    def as_gloo(value: Any) -> Any:
        return "gloo" if isinstance(value, str) and "nccl" in value.lower() else value

    replace(forever, torch.distributed, "is_nccl_available", lambda: True)
    for name in "init_process_group", "new_group", "barrier":
        _rewrite(forever, torch.distributed, name, as_gloo, device_id=None, device_ids=None)
    meshes = "torch.distributed.device_mesh"
    after_import(
        forever, meshes, lambda: _rewrite(forever, sys.modules[meshes].DeviceMesh, "__init__", _as_cpu)
    )

"""Reading how a script spreads its job, from torch's and DeepSpeed's wrappers, which are then left out."""

import contextlib
import functools
import inspect
import json
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rematch._support.patching import after_import, replace
from rematch._torch.modules import FSDP_WRAPPED, children
from rematch._torch.planning_fakes import is_fake
from rematch.planner.measure.nested import tensors_in
from rematch.planner.question.options import not_data_parallel
from rematch.planner.script.reading import Ending, Seen

PLANNING = "rematch plan"  # the name of the thread that plans
MIXED: dict[Any, str] = {torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}
_COLLECTIVES = ("all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor", "gather")
_OTHER_PARALLELISM = {
    "torch.distributed.tensor.parallel": ("parallelize_module",),
    "torch.distributed.tensor.experimental": ("context_parallel",),
    "torch.distributed.pipelining": ("pipeline", "PipelineStage"),
}
_FSDP2_SWITCHES = (
    *("set_requires_all_reduce", "set_is_last_backward", "set_reshard_after_backward", "reshard", "unshard"),
    *("set_modules_to_forward_prefetch", "set_modules_to_backward_prefetch", "set_gradient_divide_factor"),
)


def read_fsdp(seen: Seen, version: int, sharding: object, offloads: bool, mesh: Any = None) -> None:
    """`sharding` is FSDP1's `ShardingStrategy` or its name, or FSDP2's `reshard_after_forward`."""
    kind = str(getattr(sharding, "name", sharding)).upper()
    shape = tuple(getattr(mesh, "shape", mesh) or ())
    is_hybrid = "HYBRID" in kind or (len(shape) == 2 and shape[0] > 1)
    seen.strategy = ("hsdp" if is_hybrid else "fsdp") + ("2" if version == 2 else "")
    if is_hybrid and len(shape) == 2:
        seen.node_devices = shape[1]
    if kind == "NO_SHARD":
        seen.strategy = "ddp"
    elif kind in ("SHARD_GRAD_OP", "_HYBRID_SHARD_ZERO2", "FALSE", "0"):
        seen.assume(
            "FSDP frees each block's gathered weights after its forward. The script keeps them until the backward "
            "(SHARD_GRAD_OP, or reshard_after_forward=False), so add a whole 16-bit copy of the blocks to the peak.",
            True,
        )
    if offloads:
        seen.offload |= {"weights", "optimizer"}


def read_deepspeed(seen: Seen, given: Any) -> dict[str, Any]:
    """`given` is a configuration, or the path of one."""
    config = dict(given) if isinstance(given, Mapping) else json.loads(Path(given).read_text())
    seen.strategy = config
    for key, precision in ("bf16", "bf16-mixed"), ("bfloat16", "bf16-mixed"), ("fp16", "16-mixed"):
        if config.get(key, {}).get("enabled") is True:
            seen.precision = precision
    if name := str(config.get("optimizer", {}).get("type", "")).lower():
        seen.optimizer_name = "adamw-fused" if "adam" in name else None
    if config.get("activation_checkpointing", {}).get("cpu_checkpointing"):
        seen.assume(
            "DeepSpeed's cpu_checkpointing is left out. For the plan to do the same, give --offload inputs."
        )
    return config


def follow_ranks(undo: ExitStack, seen: Seen, ending: Ending) -> None:
    for name, functions in _OTHER_PARALLELISM.items():
        after_import(undo, name, functools.partial(_refuse, undo, ending, name, functions))
    if not torch.distributed.is_available():
        return
    _follow_ddp(undo, seen)
    after_import(undo, "torch.distributed.fsdp", lambda: _follow_fsdp(undo, seen))


def skip_fake_collectives(forever: ExitStack) -> None:
    """The other ranks have nothing to add to a tensor without values, and no longer listen once one plans."""

    def skipping(stock: Any) -> Any:
        @functools.wraps(stock)
        def collective(*args: Any, **kwargs: Any) -> Any:
            is_skipped = threading.current_thread().name == PLANNING or any(map(is_fake, tensors_in(args)))
            return None if is_skipped else stock(*args, **kwargs)

        return collective

    for name in (*_COLLECTIVES, "barrier") if torch.distributed.is_available() else ():
        replace(forever, torch.distributed, name, skipping(getattr(torch.distributed, name)))


def _refuse(undo: ExitStack, ending: Ending, module: str, names: tuple[str, ...]) -> None:
    for name in names:

        def refuse(*args: Any, name: str = name, **kwargs: Any) -> None:
            ending.refuse(not_data_parallel(f"the script calls {name}"))

        stock = getattr(sys.modules[module], name, None)
        if isinstance(stock, type):
            replace(undo, stock, "__init__", refuse)
        elif stock is not None:
            replace(undo, sys.modules[module], name, refuse)


def _thin(undo: ExitStack, seen: Seen, kind: Any, child: str, read: Any) -> None:
    """Make the wrapper `kind` hold its module and pass calls on, and no more."""

    def __init__(self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        nn.Module.__init__(self)
        children(self)[child] = module
        vars(self).update(_rematch_thin=True, require_backward_grad_sync=True)
        read(inspect.signature(stock).bind(self, module, *args, **kwargs).arguments)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name == "require_backward_grad_sync" and not value:
            seen.no_sync = True
        nn.Module.__setattr__(self, name, value)

    @contextlib.contextmanager
    def no_sync(self: Any) -> Iterator[None]:
        seen.no_sync = True
        yield

    stock = kind.__init__
    for function in __init__, __setattr__, no_sync:
        replace(undo, kind, function.__name__, function)
    replace(undo, kind, "forward", lambda self, *args, **kwargs: getattr(self, child)(*args, **kwargs))
    replace(undo, kind, "register_comm_hook", lambda *args, **kwargs: None)
    replace(undo, kind, "train", nn.Module.train)


def _follow_ddp(undo: ExitStack, seen: Seen) -> None:
    def read(options: dict[str, Any]) -> None:
        seen.strategy, seen.devices = seen.strategy or "ddp", _world(seen)

    _thin(undo, seen, nn.parallel.DistributedDataParallel, "module", read)


def _follow_fsdp(undo: ExitStack, seen: Seen) -> None:
    library: Any = sys.modules["torch.distributed.fsdp"]
    kind = library.FullyShardedDataParallel

    def read(options: dict[str, Any]) -> None:
        offloads = getattr(options.get("cpu_offload"), "offload_params", False)
        is_nested = isinstance(seen.strategy, str) and "sdp" in seen.strategy
        read_fsdp(seen, 1, options.get("sharding_strategy"), offloads, options.get("device_mesh"))
        seen.devices = _world(seen)
        seen.precision = MIXED.get(
            getattr(options.get("mixed_precision"), "param_dtype", None), seen.precision
        )
        seen.is_one_unit = not (is_nested or options.get("auto_wrap_policy"))

    def fully_shard(
        module: Any, *, mesh: Any = None, reshard_after_forward: Any = None, **options: Any
    ) -> Any:
        if set(getattr(mesh, "mesh_dim_names", None) or ()) & {"tp", "cp"}:
            raise not_data_parallel("the mesh of `fully_shard`")
        offloads = type(options.get("offload_policy")).__name__ == "CPUOffloadPolicy"
        is_first = seen.strategy not in ("fsdp2", "hsdp2")  # a block; the root usually keeps its weights
        if is_first:
            read_fsdp(seen, 2, reshard_after_forward, offloads, mesh)
            seen.devices = _world(seen)
        seen.is_one_unit = is_first
        seen.precision = MIXED.get(getattr(options.get("mp_policy"), "param_dtype", None), seen.precision)

        def set_requires_gradient_sync(syncs: bool, **_: Any) -> None:
            seen.no_sync = seen.no_sync or not syncs

        modules: list[nn.Module] = module if isinstance(module, list) else [module]
        for each in modules:
            vars(each).update(dict.fromkeys(_FSDP2_SWITCHES, lambda *args, **kwargs: None))
            vars(each)["set_requires_gradient_sync"] = set_requires_gradient_sync
        return module

    _thin(undo, seen, kind, FSDP_WRAPPED, read)
    replace(undo, kind, "clip_grad_norm_", lambda *args, **kwargs: torch.ones(()))
    for name in "apply", "named_parameters", "named_buffers":
        replace(undo, kind, name, getattr(nn.Module, name))
    if hasattr(library, "fully_shard"):
        fully_shard.state = library.fully_shard.state  # type: ignore[attr-defined]
        replace(undo, library, "fully_shard", fully_shard)


def follow_deepspeed(undo: ExitStack, seen: Seen, ending: Ending) -> None:
    library: Any = sys.modules["deepspeed"]
    stock = library.initialize

    def initialize(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        config = given.get("config") or given.get("config_params") or given["args"].deepspeed_config
        config, seen.devices = read_deepspeed(seen, config), _world(seen)
        total, steps = config.get("train_batch_size", 0), config.get("gradient_accumulation_steps")
        size = config.get("train_micro_batch_size_per_gpu") or total // (seen.devices * (steps or 1))
        seen.accumulation = steps or (total // (seen.devices * size) if total else 1)
        seen.settings = lambda plan: (
            f'set "train_micro_batch_size_per_gpu": {plan.micro_batch} and "gradient_accumulation_steps": '
            f"{plan.accumulation} in the DeepSpeed configuration"
        )
        seen.precision = seen.precision or "32-true"
        dtype = next((dtype for dtype, name in MIXED.items() if name == seen.precision), None)
        engine = _Engine(given["model"].to(dtype), size, seen.accumulation or 1, dtype)
        data = given.get("training_data")
        loader = data and torch.utils.data.DataLoader(data, size, collate_fn=given.get("collate_fn"))
        return engine, given.get("optimizer"), loader, given.get("lr_scheduler")

    _refuse(undo, ending, "deepspeed", ("PipelineModule",))
    replace(undo, library, "initialize", initialize)
    replace(undo, library.zero, "Init", lambda *args, **kwargs: contextlib.nullcontext())


class _Engine:
    """As much of DeepSpeed's engine as a loop uses before its first backward."""

    def __init__(self, module: nn.Module, size: int, accumulation: int, dtype: torch.dtype | None) -> None:
        self.module, self.device = module, torch.device("cpu")
        self.local_rank, self.global_rank = (int(os.environ.get(name, 0)) for name in ("LOCAL_RANK", "RANK"))
        self.global_steps = 0
        self.train_micro_batch_size_per_gpu = lambda: size
        self.gradient_accumulation_steps = lambda: accumulation
        self.bfloat16_enabled, self.fp16_enabled = (
            lambda: dtype == torch.bfloat16,
            lambda: dtype == torch.float16,
        )
        self.step = module.zero_grad
        self.load_checkpoint = lambda *args, **kwargs: (None, None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def backward(self, loss: torch.Tensor, **_: Any) -> None:
        loss.backward()


def _world(seen: Seen) -> int:
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else seen.devices

"""Reading Lightning's `Trainer` and Fabric. Both are made to run in one process on the CPU."""

import contextlib
import functools
import importlib
import sys
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import nn

from rematch._support.patching import replace
from rematch.planner.question.options import not_data_parallel
from rematch.planner.result import Plan
from rematch.planner.script import batches
from rematch.planner.script.models import live_models, loose_storages
from rematch.planner.script.ranks import MIXED, read_deepspeed, read_fsdp
from rematch.planner.script.reading import Ending, ScriptJob, Seen
from rematch.planner.script.structures import places

_SHORT_PRECISIONS = {"16": "16-mixed", "bf16": "bf16-mixed", "32": "32-true"}


def follow_fabric(undo: ExitStack, seen: Seen, ending: Ending, package: str) -> None:
    kind = sys.modules[package].Fabric
    stock = kind.__init__

    @functools.wraps(stock)
    def __init__(fabric: Any, **options: Any) -> None:
        stock(fabric, **_on_one_cpu(seen, ending, options) | {"loggers": None})

    def no_backward_sync(fabric: Any, module: nn.Module, enabled: bool = True) -> Any:
        seen.no_sync = seen.no_sync or enabled
        return contextlib.nullcontext()

    replace(undo, kind, "__init__", __init__)
    replace(undo, kind, "no_backward_sync", no_backward_sync)
    # Its hook refuses any backward but `fabric.backward`.
    replace(
        undo,
        sys.modules[f"{package}.wrappers"]._FabricModule,
        "_register_backward_hook",
        lambda _, output: output,
    )
    replace(undo, kind, "save", lambda *args, **kwargs: None)


def follow_lightning(undo: ExitStack, seen: Seen, ending: Ending, package: str, take_over: Any) -> None:
    library = sys.modules[package]
    kind = library.Trainer
    stock_init, stock_fit = kind.__init__, kind.fit

    @functools.wraps(stock_init)
    def __init__(trainer: Any, **options: Any) -> None:
        options = _on_one_cpu(seen, ending, options) | {"num_sanity_val_steps": 0, "sync_batchnorm": False}
        if options.get("logger") is not False:
            options["logger"] = importlib.import_module(f"{package}.loggers").CSVLogger(seen.scratch)
        stock_init(trainer, **options | {"profiler": None, "default_root_dir": seen.scratch})

    @functools.wraps(stock_fit)  # LightningCLI reads the signatures.
    def fit(trainer: Any, model: Any, *args: Any, **options: Any) -> None:
        if trainer.progress_bar_callback is not None:
            trainer.progress_bar_callback.disable()
        options.pop("ckpt_path", None)  # Restoring changes no shape.
        if model.automatic_optimization:  # Otherwise `training_step` is a plain loop's body.
            take_over()
            trainer.strategy.training_step = functools.partial(training_step, trainer)
        stock_fit(trainer, model, *args[:3], **options)

    def training_step(trainer: Any, batch: Any, *more: Any) -> NoReturn:
        ending.plan(lambda: _read(seen, trainer, batch, more))

    replace(undo, kind, "__init__", __init__)
    replace(undo, kind, "fit", fit)
    replace(undo, kind, "validate", functools.wraps(kind.validate)(lambda *args, **kwargs: [{}]))
    replace(undo, kind, "save_checkpoint", lambda *args, **kwargs: None)


def _on_one_cpu(seen: Seen, ending: Ending, options: dict[str, Any]) -> dict[str, Any]:
    devices = options.get("devices", "auto")
    if isinstance(devices, str) and devices not in ("auto", "-1"):
        devices = [name for name in devices.split(",") if name] if "," in devices else int(devices)
    if devices in ("auto", "-1", -1):
        devices = max(torch.cuda.device_count(), 1) if options.get("accelerator") != "cpu" else 1
    count = devices if isinstance(devices, int) else len(devices)
    seen.devices, seen.replicates = count * int(options.get("num_nodes", 1)), True
    seen.node_devices = count if seen.devices > count else None
    precision = str(options.get("precision") or "32")
    seen.precision = _SHORT_PRECISIONS.get(precision, precision)
    try:
        _read_strategy(seen, options.get("strategy", "auto"))
    except ValueError as error:
        ending.refuse(error)
    if options.get("plugins"):
        seen.assume("Lightning's plugins change no memory. If one sets the precision, give --precision.")
    here = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto", "plugins": None}
    return options | here | {"precision": "bf16-mixed" if seen.precision == "16-mixed" else seen.precision}


def _read_strategy(seen: Seen, strategy: Any) -> None:
    kinds = {kind.__name__ for kind in type(strategy).__mro__}
    if isinstance(strategy, str) and strategy.startswith("fsdp"):
        read_fsdp(seen, 1, None, "offload" in strategy)
        seen.is_one_unit = True
    elif isinstance(strategy, str) and strategy.startswith("deepspeed"):
        stage = next((int(name) for name in strategy if name.isdigit()), 2)
        offload = {"device": "nvme" if "nvme" in strategy else "cpu" if "offload" in strategy else "none"}
        zero = {"stage": stage, "offload_optimizer": offload, "offload_param": offload, "overlap_comm": True}
        read_deepspeed(seen, {"zero_optimization": zero | {"reduce_bucket_size": 200_000_000}})
    elif "DeepSpeedStrategy" in kinds:
        read_deepspeed(seen, strategy.config)
    elif "FSDPStrategy" in kinds:
        options = getattr(strategy, "kwargs", None) or vars(strategy).get("_fsdp_kwargs", {})
        read_fsdp(
            seen,
            1,
            strategy.sharding_strategy,
            strategy.cpu_offload.offload_params,
            options.get("device_mesh"),
        )
        seen.precision = MIXED.get(getattr(strategy.mixed_precision, "param_dtype", None), seen.precision)
        seen.checkpoints_all |= bool(vars(strategy).get("_activation_checkpointing_kwargs"))
        seen.is_one_unit = not options.get("auto_wrap_policy")
    elif "ModelParallelStrategy" in kinds:
        if vars(strategy)["_tensor_parallel_size"] != 1:
            raise not_data_parallel("Lightning's ModelParallelStrategy, unless tensor_parallel_size=1")
        seen.strategy = "fsdp2"


def _read(seen: Seen, trainer: Any, first: Any, more: tuple[Any, ...]) -> ScriptJob:
    model, loaded = trainer.lightning_module, seen.loaded[-1] if seen.loaded else None
    batch, extent, whence = batches.batch_function(loaded, first, loaded.size if loaded else None)
    seen.no_sync = True
    # Logging reads values, and keeps nothing of the step.
    vars(model).update(log=_ignore, log_dict=_ignore)
    if metrics := sys.modules.get("torchmetrics"):
        for module in model.modules():
            if isinstance(module, metrics.Metric):
                vars(module).update(update=_ignore, forward=_no_metric, compute=_no_metric)

    def loss(_: nn.Module, batch: dict[str, Any]) -> Any:
        with trainer.precision_plugin.train_step_context():
            return model.training_step(batches.unpacked(batch), *more)

    def settings(plan: Plan) -> str:
        return (
            f"set the DataLoader's batch_size={plan.micro_batch} and the Trainer's "
            f"accumulate_grad_batches={plan.accumulation}"
        )

    own = {
        item.untyped_storage().data_ptr()
        for _, item in places((first, [loaded.batch for loaded in seen.loaded]))
    }
    loose = sum(
        size for address, size in loose_storages(live_models(), seen.shows_card).items() if address not in own
    )
    steps = trainer.accumulate_grad_batches
    return ScriptJob(
        "Lightning",
        model,
        batch,
        loss,
        extent.samples,
        steps,
        extent.length,
        whence,
        settings,
        "after-forward",
        loose,
    )


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def _no_metric(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.zeros(())

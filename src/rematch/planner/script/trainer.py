"""Reading accelerate, transformers' `Trainer`, and the trainers of TRL that derive from it."""

import collections
import functools
import inspect
import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from rematch._support.patching import replace
from rematch.planner.question.options import not_data_parallel
from rematch.planner.result import Plan
from rematch.planner.script import batches
from rematch.planner.script.models import live_models, loose_storages
from rematch.planner.script.ranks import read_deepspeed, read_fsdp
from rematch.planner.script.reading import Ending, ScriptJob, Seen
from rematch.planner.script.structures import places

_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed"}
_OTHER_DEGREES = ("tp_size", "cp_size", "sp_size")


def read_launcher(seen: Seen) -> None:
    """Take in what `accelerate launch` asks for. accelerate then finds no request, and wraps nothing."""

    def is_on(name: str) -> bool:
        return os.environ.pop(name, "").lower() in ("true", "1")

    get = os.environ.get
    if is_on("ACCELERATE_USE_MEGATRON_LM"):
        raise not_data_parallel("accelerate's Megatron-LM")
    if is_on("ACCELERATE_USE_FSDP"):
        version, sharding = int(get("FSDP_VERSION", 1)), get("FSDP_RESHARD_AFTER_FORWARD", "none")
        if version == 1 and (older := get("FSDP_SHARDING_STRATEGY", "None")) not in ("None", "FULL_SHARD"):
            sharding = older
        read_fsdp(seen, version, sharding, is_on("FSDP_OFFLOAD_PARAMS"))
        seen.checkpoints_all = is_on("FSDP_ACTIVATION_CHECKPOINTING")
        seen.is_one_unit = get("FSDP_AUTO_WRAP_POLICY") == "NO_WRAP"
    if is_on("ACCELERATE_USE_PARALLELISM_CONFIG"):
        _read_degrees(seen, lambda name: int(get(f"PARALLELISM_CONFIG_{name.upper()}", 1)))
    if is_on("ACCELERATE_USE_DEEPSPEED"):
        offloads = {
            f"offload_{what}": {"device": get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{what.upper()}_DEVICE", "none")}
            for what in ("optimizer", "param")
        }
        stock = {"zero_optimization": {"stage": int(get("ACCELERATE_DEEPSPEED_ZERO_STAGE", 2)), **offloads}}
        file = get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
        read_deepspeed(seen, stock if file == "none" else file)


def _read_degrees(seen: Seen, degree: Any) -> None:
    for name in _OTHER_DEGREES:
        if (degree(name) or 1) > 1:
            raise not_data_parallel(f"accelerate's {name} is {degree(name)}")
    if (degree("dp_replicate_size") or 1) > 1 and (shards := degree("dp_shard_size") or 1) > 1:
        seen.strategy, seen.node_devices = "hsdp2", shards


def _read_config(seen: Seen, ending: Ending, config: Any) -> None:
    try:
        _read_degrees(
            seen, lambda name: config.get(name) if isinstance(config, dict) else getattr(config, name, 1)
        )
    except ValueError as error:
        ending.refuse(error)


def follow_accelerator(undo: ExitStack, seen: Seen, ending: Ending) -> None:
    kind = sys.modules["accelerate.accelerator"].Accelerator
    stock = kind.__init__

    @functools.wraps(stock)
    def __init__(*args: Any, **kwargs: Any) -> None:
        options = inspect.signature(stock).bind(*args, **kwargs).arguments
        if options.pop("megatron_lm_plugin", None) or options.pop("torch_tp_plugin", None):
            ending.refuse(not_data_parallel("accelerate's plugin"))
        if plugin := options.pop("fsdp_plugin", None):
            offload = plugin.cpu_offload
            offloads = getattr(offload, "offload_params", type(offload).__name__ == "CPUOffloadPolicy")
            sharding = getattr(plugin, "sharding_strategy", None) or plugin.reshard_after_forward
            read_fsdp(seen, plugin.fsdp_version, sharding, offloads)
            seen.checkpoints_all |= bool(plugin.activation_checkpointing)
        if plugin := options.pop("deepspeed_plugin", None) or options.pop("deepspeed_plugins", None):
            read_deepspeed(
                seen, (next(iter(plugin.values())) if isinstance(plugin, dict) else plugin).deepspeed_config
            )
        if config := options.pop("parallelism_config", None):
            _read_config(seen, ending, config)
        options.pop("log_with", None)
        stock(**options)
        accelerator = options["self"]
        seen.precision = _PRECISIONS.get(accelerator.mixed_precision, seen.precision)
        seen.replicates, seen.no_sync = (
            True,
            not accelerator.gradient_state.plugin_kwargs.get("sync_each_batch"),
        )
        if accelerator.mixed_precision == "fp8":
            seen.assume("The script's fp8 is planned as it was read here, in 16 or 32 bits.")
        if accelerator.gradient_accumulation_steps > 1:
            seen.accumulation = accelerator.gradient_accumulation_steps
            seen.settings = lambda plan: (
                f"set the DataLoader's batch_size={plan.micro_batch} and the Accelerator's "
                f"gradient_accumulation_steps={plan.accumulation}"
            )
        for name in "gather", "gather_for_metrics", "reduce", "pad_across_processes":
            setattr(
                accelerator, name, lambda value, *args, **kwargs: value
            )  # No other rank has values to add.

    replace(undo, kind, "__init__", __init__)
    for name in "save_state", "load_state", "save_model":
        replace(undo, kind, name, lambda *args, **kwargs: None)


def follow_arguments(undo: ExitStack, seen: Seen, ending: Ending) -> None:
    """`TrainingArguments` would refuse a GPU's settings on a machine that has none."""
    library: Any = sys.modules["transformers.training_args"]
    stock = library.TrainingArguments.__post_init__

    def __post_init__(args: Any) -> None:
        if args.fsdp:
            _read_fsdp_arguments(seen, args)
        if args.deepspeed:
            is_text = isinstance(args.deepspeed, str) and args.deepspeed.startswith("{")
            read_deepspeed(seen, json.loads(args.deepspeed) if is_text else args.deepspeed)
        if config := getattr(args, "parallelism_config", None):
            _read_config(seen, ending, config)
        seen.compiled |= bool(args.torch_compile or args.torch_compile_backend or args.torch_compile_mode)
        unset = {"fsdp": "", "fsdp_config": None, "deepspeed": None, "parallelism_config": None, "tf32": None}
        unset |= {"ddp_backend": None, "torch_compile_backend": None, "torch_compile_mode": None}
        vars(args).update(unset, torch_compile=False, push_to_hub=False, report_to="none")
        stock(args)

    replace(undo, library.TrainingArguments, "__post_init__", __post_init__)


def _read_fsdp_arguments(seen: Seen, args: Any) -> None:
    given = args.fsdp_config or {}
    if isinstance(given, str):
        given = json.loads(given if given.startswith("{") else Path(given).read_text())
    config = {key.removeprefix("fsdp_"): value for key, value in given.items()}
    words = (
        args.fsdp.split() if isinstance(args.fsdp, str) else args.fsdp if isinstance(args.fsdp, list) else []
    )
    words = [getattr(word, "value", word) for word in words]
    sharding = next((word for word in words if "shard" in word), config.get("reshard_after_forward"))
    # The default moved to FSDP2 when `fsdp` became a switch.
    default = 2 if hasattr(args, "_apply_legacy_fsdp_to_config") else 1
    read_fsdp(
        seen,
        int(config.get("version", default)),
        sharding,
        "offload" in words or bool(config.get("cpu_offload")),
    )
    seen.checkpoints_all |= str(config.get("activation_checkpointing")).lower() == "true"
    seen.is_one_unit = config.get("auto_wrap_policy") == "NO_WRAP"


def follow_trainer(undo: ExitStack, seen: Seen, ending: Ending) -> None:
    kind = sys.modules["transformers.trainer"].Trainer

    def train(trainer: Any, *args: Any, **kwargs: Any) -> NoReturn:
        seen.loaded.clear()
        # On every rank, since they may share batches.
        first = next(iter(trainer.get_train_dataloader()), None)
        ending.plan(lambda: _read(seen, trainer, first))

    def evaluate(trainer: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """Scripts evaluate once before they train, for a baseline."""
        return collections.defaultdict(lambda: 1.0, {f"{metric_key_prefix}_loss": 1.0})

    replace(undo, kind, "train", train)
    replace(undo, kind, "evaluate", evaluate)
    for name in "save_model", "save_state", "save_metrics":
        replace(undo, kind, name, lambda *args, **kwargs: None)


def _read(seen: Seen, trainer: Any, first: Any) -> ScriptJob:
    args, model = trainer.args, trainer.model
    if first is None:
        raise ValueError("the trainer's dataset gives no batch")
    loaded = seen.loaded[-1] if seen.loaded else None
    size, steps = args.per_device_train_batch_size, args.gradient_accumulation_steps
    batch, extent, whence = batches.batch_function(loaded, first, size)
    limit = getattr(args, "max_length", None)
    if whence and limit and (extent.length or 0) < limit and not extent.is_of_all:
        seen.assume(
            f"No unread sample is longer. The trainer allows {limit:,} tokens: for those, give --seq-len.",
            True,
        )
    if type(trainer).training_step.__module__.partition(".")[0] not in ("transformers", "trl"):
        seen.assume(
            f"{type(trainer).__name__}.training_step does no more than compute_loss and its backward."
        )
    if hasattr(trainer, "_generate_and_score_completions"):
        raise ValueError(
            f"{type(trainer).__name__} trains on text that it generates, which needs the model's weights"
        )
    if getattr(args, "gradient_checkpointing", False) or getattr(args, "activation_checkpointing", False):
        # As `train` does, for the embeddings' output then needs a gradient, under a plan too.
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    seen.fused_loss = getattr(args, "use_liger_kernel", False) and not type(args).__module__.startswith(
        "trl."
    )
    if getattr(args, "use_liger_kernel", False):
        seen.assume(
            "Liger's kernels within the blocks save what stock ones do, so the peak is an upper bound."
        )
    if (
        seen.on_gpu
        and "trl.kernels.chunked_logprob" in sys.modules
        and type(args).__module__.startswith("trl.")
    ):
        seen.assume(
            "TRL's fused head holds what its CPU code does, which is at least what its Triton kernels do."
        )
    if getattr(args, "activation_offloading", False):
        seen.assume("activation_offloading is left out, so the peak is an upper bound.")
    _read_optimizer(seen, trainer)
    if isinstance(seen.strategy, dict):
        _resolve_auto(seen.strategy, model)
    else:
        model = trainer.accelerator.unwrap_model(
            trainer.accelerator.prepare_model(model, evaluation_mode=True)
        )
    model.train()
    trainer.current_gradient_accumulation_steps = steps

    def loss(model: nn.Module, batch: dict[str, Any]) -> Any:
        inputs = batches.unpacked(batch)
        count = trainer.get_batch_samples(iter([inputs]), 1, torch.device("cpu"))[1]
        return trainer.compute_loss(model, inputs, num_items_in_batch=count)

    def settings(plan: Plan) -> str:
        return (
            f"set per_device_train_batch_size={plan.micro_batch} and gradient_accumulation_steps="
            f"{plan.accumulation} in {type(args).__name__}"
        )

    own = {
        item.untyped_storage().data_ptr()
        for _, item in places((first, [loaded.batch for loaded in seen.loaded]))
    }
    loose = sum(
        size for address, size in loose_storages(live_models(), seen.shows_card).items() if address not in own
    )
    # The Trainer fetches all of a step's batches first, and its loader one more.
    waiting = steps * sum(item.nbytes for _, item in places(first))
    name = type(trainer).__name__
    return ScriptJob(
        name,
        model,
        batch,
        loss,
        size,
        steps,
        extent.length,
        whence,
        settings,
        "before-forward",
        loose,
        waiting,
        shards_others=hasattr(trainer, "ref_model"),
    )


def _read_optimizer(seen: Seen, trainer: Any) -> None:
    name = str(getattr(trainer.args.optim, "value", trainer.args.optim))
    if trainer.optimizer is not None or seen.optimizer_name:
        return
    if (
        not trainer.optimizer_cls_and_kwargs
        and "adam" in name
        and name.endswith("8bit")
        and "torch" not in name
    ):
        seen.optimizer_name = "adamw-8bit"
    elif name == "paged_adamw_32bit":
        seen.optimizer_name = "adamw-fused"
    else:
        trainer.create_optimizer()
    if name.startswith("paged"):
        seen.assume("The paged optimizer's state stays on the device.")


def _resolve_auto(config: dict[str, Any], model: Any) -> None:
    """The Trainer derives these from the model's width."""
    text = (
        model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None
    )
    if width := getattr(text, "hidden_size", None):
        derived = {
            "reduce_bucket_size": width * width,
            "stage3_prefetch_bucket_size": int(0.9 * width * width),
            "stage3_param_persistence_threshold": 10 * width,
        }
        zero = config.get("zero_optimization", {})
        config["zero_optimization"] = zero | {
            key: value for key, value in derived.items() if zero.get(key) == "auto"
        }

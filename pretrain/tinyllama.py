"""Pretrain TinyLlama with FSDP and activation checkpointing. The manual is docs/recipe.md.

python pretrain/tinyllama.py --model_name micro --devices 2
python pretrain/tinyllama.py --devices 8 --train_data_dir data --val_data_dir data --resume true
"""

import gc
import logging
import math
import signal
import time
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import XLAStrategy
from torch import Tensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import data
import options
import planning
import ranks
import saves
from config import Settings
from errors import RecipeError, reported
from legacy_swiglu import LEGACY
from logs import Log
from model import GPT, NATIVE, Block, blueprint, materialize
from rematch.lightning import FSDPStrategy


def setup(
    devices: int | Literal["auto"] = "auto",
    train_data_dir: Path | None = None,
    val_data_dir: Path | None = None,
    precision: Literal["32-true", "bf16-mixed", "bf16-true", "16-mixed"] | None = None,
    tpu: bool = False,
    resume: bool | Path = False,
    **others: Any,
) -> None:
    """Pretrain TinyLlama with FSDP and activation checkpointing.

    Args:
        devices: Ranks on each node. With auto, what the launcher started, or every GPU, or one CPU rank.
        train_data_dir: A folder of packed token files. Without it, text that comes with Python, as bytes.
        val_data_dir: A folder of packed token files to validate on.
        precision: Without it, bf16-mixed on a GPU that has bf16, 16-mixed on an older one, 32-true on a CPU.
        tpu: Hand over to Lightning's XLA strategy.
        resume: true for the newest whole save in out_dir, or the path of a save or of a folder of saves.
        others: The fields of Settings.
    """
    settings = Settings.from_options(**others)
    accelerator = ranks.accelerator(tpu)
    devices, nodes = ranks.layout(accelerator, devices, settings.num_nodes)
    settings.check_batch(devices * nodes)
    train_data, val_data = data.load(settings, train_data_dir, val_data_dir)

    strategy: Any = "auto"
    if tpu and devices * nodes > 1:
        strategy = XLAStrategy(sync_module_states=False)
    elif devices * nodes > 1:
        strategy = FSDPStrategy(
            auto_wrap_policy={Block},
            activation_checkpointing_policy={Block} if settings.checkpoints_blocks else None,
            state_dict_type="full",
            limit_all_gathers=True,
            cpu_offload=False,
            sharding_strategy="FULL_SHARD",
        )
        if ranks.one_gpu_each(accelerator):
            # Lightning counts a node's ranks by this list, and checks `devices` against the GPUs in sight.
            strategy.parallel_devices, devices = [torch.device("cuda", 0)] * devices, 1
    chosen: Any = precision or ranks.default_precision(accelerator)
    fabric = Fabric(
        accelerator=accelerator, devices=devices, num_nodes=nodes, strategy=strategy, precision=chosen
    )
    fabric.launch(main, settings, train_data, val_data, resume)  # type: ignore[arg-type]


def main(
    fabric: Fabric,
    settings: Settings,
    train_data: data.Samples,
    val_data: data.Samples | None,
    resume: bool | Path,
) -> None:
    with ExitStack() as stack:
        if torch.distributed.is_initialized() and fabric.device.type == "cpu":  # Fabric ends only NCCL's.
            stack.callback(torch.distributed.destroy_process_group)
        with ranks.together(fabric):
            found = saves.find(resume, settings) if fabric.is_global_zero else None
        found = fabric.broadcast(found)

        fabric.print(f"Data: {train_data.describe()}")
        model = blueprint(settings.model, LEGACY if settings.kernels == "legacy" else NATIVE, settings.seed)
        if settings.planned:
            settings = planning.settle(fabric, settings, model)
        if settings.activation_checkpointing == "fit":
            planning.fit(fabric, settings, stack)
        state = saves.State(*build(fabric, settings, model), train_data.identity())
        if found:
            saves.restore(fabric, state, found, settings)
        if state.step >= settings.max_steps:
            fabric.print(f"Nothing to do: --max_steps is {settings.max_steps:,}")
            return

        log = None
        with ranks.together(fabric):
            if fabric.is_global_zero:
                saves.clear_the_way(settings.folder, found, state.step)
                log = stack.enter_context(closing(Log(settings, state.step, fabric.device)))
        train(fabric, settings, state, train_data, val_data, log, stack.enter_context(ranks.StopRequest()))


def build(fabric: Fabric, settings: Settings, model: GPT) -> tuple[Any, Any]:
    """The model with weights, and its optimizer. Under FSDP a rank makes one block at a time."""
    precision = fabric.strategy.precision.precision
    fabric.print(
        f"Model: {settings.model_name}, {sum(weight.numel() for weight in model.parameters()):,} parameters, "
        f"{precision} on {fabric.world_size} {fabric.device.type} rank(s)"
    )
    if settings.kernels == "legacy":
        fabric.print("Kernels: stand-ins for the original's fused ones, for reproducing its failure")
    if settings.compile:
        for block in model.transformer.h:
            block.compile()
    if not isinstance(fabric.strategy, FSDPStrategy):
        materialize(model, "cpu" if fabric.device.type == "xla" else fabric.device)
        if settings.checkpoints_blocks:
            apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, Block))
    wrapped = fabric.setup_module(model)
    optimizer = torch.optim.AdamW(
        wrapped.parameters(),
        lr=settings.learning_rate,
        betas=(settings.beta1, settings.beta2),
        weight_decay=settings.weight_decay,
        # Fabric cannot clip for a fused optimizer under float16's loss scaling, and XLA has none.
        fused=precision != "16-mixed" and fabric.device.type != "xla",
    )
    return wrapped, fabric.setup_optimizers(optimizer)


def train(
    fabric: Fabric,
    settings: Settings,
    state: saves.State,
    train_data: data.Samples,
    val_data: data.Samples | None,
    log: Log | None,
    stop: ranks.StopRequest,
) -> None:
    model, optimizer = state.model, state.optimizer
    # With loss scaling, gradients overflow now and then by design, and the scaler skips that step.
    may_overflow = fabric.strategy.precision.precision == "16-mixed"
    shares = train_data.steps(
        state.samples, settings.global_batch_size, fabric.global_rank, fabric.world_size
    )

    for step in range(state.step + 1, settings.max_steps + 1):
        started = time.perf_counter()
        with ranks.together(fabric):
            share = next(shares)
        loss = accumulate(fabric, model, share.to(fabric.device).split(int(settings.micro_batch_size)))
        norm = fabric.clip_gradients(model, optimizer, max_norm=settings.grad_clip, error_if_nonfinite=False)
        assert norm is not None
        mean_loss, grad_norm, signals = ranks.total(
            fabric, loss / fabric.world_size, norm / fabric.world_size, stop.signal
        )
        if not math.isfinite(mean_loss) or not (may_overflow or math.isfinite(grad_norm)):
            with ranks.together(fabric):
                raise RecipeError(
                    f"step {step:,} is not finite (loss {mean_loss}, gradient norm {grad_norm}). It was not "
                    f"applied, and the saves in {settings.folder} are untouched"
                )
        for group in optimizer.param_groups:
            group["lr"] = settings.rate(step)
        optimizer.step()
        optimizer.zero_grad()
        state.step, state.samples = step, state.samples + settings.global_batch_size
        seconds = time.perf_counter() - started

        last = step == settings.max_steps
        validating = last or step % settings.eval_interval == 0
        saving = last or step % settings.save_interval == 0 or signals
        val_loss = validate(fabric, settings, model, val_data) if val_data and validating else None
        with ranks.together(fabric):
            if log:
                log.record(
                    step,
                    seconds,
                    loss=mean_loss,
                    val_loss=val_loss,
                    learning_rate=settings.rate(step),
                    grad_norm=grad_norm,
                    tokens=state.samples * settings.model.context,
                )
                if saving:
                    log.commit()
        if saving:
            fabric.print(f"Saved {saves.save(fabric, state, settings)}", flush=True)
        if saving or val_loss is not None:
            with ranks.together(fabric):
                if log:
                    log.plot()
        if signals and not last:
            fabric.print("Stopped by a signal: go on with --resume true")
            raise SystemExit(128 + (stop.signal or signal.SIGTERM) if fabric.is_global_zero else 0)


def accumulate(fabric: Fabric, model: Any, micro_batches: tuple[Tensor, ...]) -> Tensor:
    """Add up this rank's gradients and return its mean loss. Only the last backward exchanges gradients."""
    gradient_accumulation_steps = len(micro_batches)
    total = torch.zeros((), device=fabric.device)
    for number, batch in enumerate(micro_batches, start=1):
        hold = number < gradient_accumulation_steps and isinstance(fabric.strategy, FSDPStrategy)
        with fabric.no_backward_sync(model) if hold else nullcontext():
            loss = model(batch[:, :-1], batch[:, 1:])
            fabric.backward(loss / gradient_accumulation_steps)
        total += loss.detach()
    return total / gradient_accumulation_steps


@torch.no_grad()
def validate(fabric: Fabric, settings: Settings, model: Any, val_data: data.Samples) -> float:
    """The mean loss on the same samples every time, whatever the number of ranks."""
    count = min(settings.eval_samples, val_data.blocks)
    per_round = int(settings.micro_batch_size) * fabric.world_size
    total = torch.zeros((), device=fabric.device)
    model.eval()
    for first in range(0, count, per_round):
        numbers = range(first + fabric.global_rank, min(first + per_round, count), fabric.world_size)
        with ranks.together(fabric):
            # A rank with nothing left still has to join FSDP's exchanges. Its result counts for nothing.
            batch = val_data.batch(numbers or [0]).to(fabric.device)
        total += model(batch[:, :-1], batch[:, 1:]) * len(numbers)
    model.train()
    return ranks.total(fabric, total)[0] / count


if __name__ == "__main__":
    for banner in ("fabric.utilities.distributed", "pytorch.utilities.rank_zero"):
        logging.getLogger(f"lightning.{banner}").setLevel(logging.WARNING)
    torch.set_float32_matmul_precision("high" if torch.cuda.is_available() else "highest")
    gc.freeze()  # A collection that walked all the imported modules would hold up every rank.
    with reported():
        setup(**options.parse(setup, Settings))

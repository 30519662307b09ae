"""The choices that depend on memory: `auto` asks rematch's planner, and `fit` gives rematch a budget."""

from contextlib import ExitStack
from dataclasses import replace

from lightning.fabric import Fabric

import rematch
from config import Settings
from errors import RecipeError
from model import GPT, job
from ranks import together

CHECKPOINTING = {"auto": "auto", "blocks": "full", "none": "none", "fit": "full"}


def fit(fabric: Fabric, settings: Settings, stack: ExitStack) -> None:
    """Until `stack` closes, recompute only as many of the checkpointed blocks as the memory requires."""
    with together(fabric):
        try:
            stack.enter_context(rematch.enabled(memory=settings.memory or "auto"))
        except ValueError as error:
            raise RecipeError(f"--memory: {error}") from error


def settle(fabric: Fabric, settings: Settings, model: GPT) -> Settings:
    """Put the planned checkpointing into `model`, and return the settings with the planned micro-batch.

    Rank 0 plans for all: the planner times the device, so ranks could come to different plans.
    """
    text = ""
    with together(fabric):
        if fabric.device.type == "xla":
            raise RecipeError(
                "the planner knows no TPU: give --micro_batch_size and --activation_checkpointing"
            )
        if fabric.is_global_zero:
            try:
                text = rematch.plan(
                    **job(model, settings.model.context),
                    seq_len=settings.model.context,
                    gpu=str(fabric.device),
                    devices=fabric.world_size,
                    memory=settings.memory,
                    global_batch=settings.global_batch_size,
                    micro_batch=None if settings.micro_batch_size == "auto" else settings.micro_batch_size,
                    checkpointing=CHECKPOINTING[settings.activation_checkpointing],
                    precision=fabric.strategy.precision.precision,
                ).to_json()
            except (ValueError, ImportError) as error:
                raise RecipeError(f"no plan: {error}") from error
    plan = rematch.Plan.from_json(fabric.broadcast(text))
    fabric.print(plan)
    if settings.activation_checkpointing == "auto":
        plan.apply(model)
    return replace(settings, micro_batch_size=plan.micro_batch)

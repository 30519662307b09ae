"""Everything that is patched in a script's process under `rematch plan`."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from rematch._support.patching import after_import, replace
from rematch._torch import absent_gpu
from rematch._torch.following import watch_loaders
from rematch.planner.machine.cards import CARDS, read_card
from rematch.planner.script import lightning, pretrained, ranks, trainer
from rematch.planner.script.optimizers import watch_optimizers
from rematch.planner.script.plain import PlainLoop
from rematch.planner.script.reading import Ending, Seen
from rematch.planner.script.weightless import drop_large_weights, save_without_weights

_FLEX = "torch.nn.attention.flex_attention"


def follow(
    undo: ExitStack, forever: ExitStack, seen: Seen, ending: Ending, gpu: str
) -> dict[str, Callable[[], None]]:
    """Patch torch, and return what patches each other library once that is imported.

    `undo` closes before planning starts.
    """
    if seen.shows_card:
        card = CARDS[name := read_card(gpu)]
        absent_gpu.show(forever, name, card.mebibytes << 20, card.capability or (9, 4), card.processors)
    loop = PlainLoop(seen, ending)
    loop.install(undo)
    watch_loaders(undo, loop.on_batch)
    watch_optimizers(forever, seen)
    drop_large_weights(undo)
    _follow_autocast(undo, seen)
    _skip_compiling(forever, seen)
    after_import(
        forever, _FLEX, lambda: replace(forever, sys.modules[_FLEX], "flex_attention", _flex_attention)
    )
    ranks.follow_ranks(forever, seen, ending)
    ranks.skip_fake_collectives(forever)
    take_over = functools.partial(setattr, loop, "is_active", False)
    followers: dict[str, Callable[[], None]] = {
        "transformers.modeling_utils": lambda: pretrained.follow_pretrained(forever, seen, ending),
        "transformers.generation.utils": lambda: pretrained.skip_generation(undo),
        "transformers.training_args": lambda: trainer.follow_arguments(undo, seen, ending),
        "transformers.trainer": lambda: trainer.follow_trainer(undo, seen, ending),
        "accelerate.accelerator": lambda: trainer.follow_accelerator(undo, seen, ending),
        "deepspeed": lambda: ranks.follow_deepspeed(undo, seen, ending),
        "safetensors.torch": lambda: save_without_weights(forever),
    }
    for name in "lightning.pytorch", "pytorch_lightning":
        followers[name] = functools.partial(lightning.follow_lightning, undo, seen, ending, name, take_over)
    for name in "lightning.fabric", "lightning_fabric":
        followers[name] = functools.partial(lightning.follow_fabric, forever, seen, ending, name)
    try:
        trainer.read_launcher(seen)
    except (ValueError, OSError) as error:
        ending.refuse(error)
    return followers


def _follow_autocast(undo: ExitStack, seen: Seen) -> None:
    """Fake tensors lie on the CPU, so for a GPU's plan CUDA's autocast becomes the CPU's."""
    stock_init, stock_scaler = torch.autocast.__init__, torch.amp.GradScaler.__init__

    def __init__(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda" and seen.on_gpu:
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        stock_init(self, device_type, dtype, *args, **kwargs)

    def scaler(self: Any, *args: Any, **kwargs: Any) -> None:
        """It would look for infinities in gradients that have no values, and could skip the step."""
        stock_scaler(self, enabled=False)

    replace(undo, torch.autocast, "__init__", __init__)
    replace(undo, torch.amp.GradScaler, "__init__", scaler)


def _flex_attention(
    query: Any, key: Any, value: Any, score_mod: Any = None, block_mask: Any = None, **options: Any
) -> Any:
    """It has no backward on a CPU. Compiled for a GPU it saves what fused attention does; a mask is taken as causal."""
    is_causal = block_mask is not None and query.shape[-2] == key.shape[-2]
    output = F.scaled_dot_product_attention(
        query, key, value, is_causal=is_causal, enable_gqa=query.shape[1] != key.shape[1]
    )
    if options.get("return_aux") is not None:
        sums = (output[..., 0].float() if is_asked else None for is_asked in options["return_aux"])
        return output, sys.modules[_FLEX].AuxOutput(*sums)
    return (output, output[..., 0].float()) if options.get("return_lse") else output


def _skip_compiling(forever: ExitStack, seen: Seen) -> None:
    def compile(model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(compile, **options)
        if options.get("disable") or not isinstance(model, nn.Module):
            return model if options.get("disable") else noting(model)
        seen.compiled = True
        return model

    def noting(function: Any) -> Any:
        """Libraries compile functions that this job never calls."""

        @functools.wraps(function)
        def called(*args: Any, **kwargs: Any) -> Any:
            seen.compiled = True
            return function(*args, **kwargs)

        return called

    replace(forever, torch, "compile", compile)
    replace(
        forever, nn.Module, "compile", lambda module, *args, **options: compile(module, **options) and None
    )

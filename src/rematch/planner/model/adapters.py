"""Adding LoRA to a model. peft does it, so that the plan is for the very layers that will train."""

import copy
import functools
import sys
import warnings
from collections.abc import Sequence
from typing import cast

import torch
from torch import nn

from rematch.planner.model import huggingface, layers
from rematch.planner.model.quantized import QuantizedLinear

_TASKS = {"ForSequenceClassification": "SEQ_CLS", "ForTokenClassification": "TOKEN_CLS"}  # their heads train


def add_lora(model: nn.Module, rank: int, targets: Sequence[str]) -> nn.Module:
    """In place, with peft's defaults. Returns the model as its user would hold it, inside peft's wrapper."""
    try:
        import peft
    except ImportError:
        raise ImportError("planning with --lora needs peft: pip install peft") from None
    inner = huggingface.pretrained_inside(model)
    base = inner or model
    names = [name for name, _ in base.named_modules()]
    if missing := [each for each in targets if not any(f".{name}".endswith(f".{each}") for name in names)]:
        known = dict.fromkeys(_target_name(name) for name in layers.linear_layers(base))
        raise ValueError(
            f"the model has no layer {', '.join(missing)} for --lora-targets: choose from {', '.join(known)}"
        )
    chosen = list(targets) or ("all-linear" if inner else list(layers.all_but_head(base)))
    if not chosen:
        raise ValueError("the model has no linear layer for --lora, besides its head")
    task = next((task for ending, task in _TASKS.items() if type(base).__name__.endswith(ending)), None)
    with warnings.catch_warnings(), torch.device("meta"):
        warnings.simplefilter("ignore")
        adapted = peft.get_peft_model(base, peft.LoraConfig(r=rank, target_modules=chosen, task_type=task))
    if base is model:
        return adapted
    layers.put(model, {base: adapted})
    return model


def without_adapters(model: nn.Module) -> nn.Module:
    """In place. Returns the model, or what it wrapped if it was peft's."""
    library = sys.modules.get("peft")
    wrappers = [module for module in model.modules() if library and isinstance(module, library.PeftModel)]
    bare = {wrapper: wrapper.unload() for wrapper in wrappers}
    if model in bare:
        return bare[model]
    layers.put(model, bare)
    return model


def follow_bitsandbytes(model: nn.Module) -> None:
    """peft took the stand-ins for plain layers. Give their adapters the name and habits that it gives real ones."""
    replacements = {}
    for module in model.modules():
        base, kind = getattr(module, "base_layer", None), cast(type, type(module))
        if isinstance(base, QuantizedLinear) and kind.__name__ == "Linear":
            replacements[module] = copy.copy(module)
            replacements[module].__class__ = _around_quantized(kind, type(base).__name__)
    layers.put(model, replacements)


@functools.cache
def _around_quantized(kind: type, name: str) -> type:
    """Under CUDA's autocast such an adapter reads its input as it is, without a float32 copy."""
    return type(
        name, (kind,), {"cast_input_dtype_enabled": property(lambda _: not torch.is_autocast_enabled())}
    )


def _target_name(path: str) -> str:
    """The shortest ending of `path` that is more than a number."""
    parts = path.split(".")
    return ".".join(parts[-2:] if parts[-1].isdigit() else parts[-1:])

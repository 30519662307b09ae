"""The batch and the loss of a training step, where the user gave none or only an example."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from rematch.planner.measure.nested import map_tensors, tensors_in
from rematch.planner.model import huggingface

BatchMaker = Callable[[int], Any]  # from a batch size to a batch
Loss = Callable[[Any, Any], Any]  # from the model and a batch to the loss, and what is held with it


def batch_maker(model: nn.Module, batch: Any, seq_len: int | None) -> BatchMaker:
    if callable(batch):
        return functools.partial(batch, seq_len=seq_len) if seq_len and _takes_length(batch) else batch
    if batch is not None:
        return _resizer(batch)
    if inner := huggingface.pretrained_inside(model):
        return huggingface.batch_maker(inner, seq_len)
    if seq_len is None or not any(isinstance(module, nn.Embedding) for module in model.modules()):
        raise ValueError(
            "cannot tell what the model takes: give `batch`, an example or a function of the batch size "
            '(a factory returns {"model": ..., "batch": ...}), or --seq-len for a model that takes tokens'
        )
    return lambda size: torch.zeros(size, seq_len, dtype=torch.int64)


def follows_length(model: nn.Module, batch: Any) -> bool:
    """Whether the batches of `batch_maker` are as long as its `seq_len` says."""
    if batch is not None:
        return callable(batch) and _takes_length(batch)
    inner = huggingface.pretrained_inside(model)
    return not inner or huggingface.has_length(inner)


def _takes_length(batch: Callable[..., Any]) -> bool:
    try:
        return "seq_len" in inspect.signature(batch).parameters
    except ValueError:  # a built-in function such as torch.ones
        return False


def _resizer(example: Any) -> BatchMaker:
    example = map_tensors(
        lambda tensor: tensor.detach() if tensor.is_meta else tensor.detach().cpu(), example
    )
    sizes = [len(tensor) for tensor in tensors_in(example) if tensor.dim()]
    if not sizes or not sizes[0]:
        raise ValueError("`batch` holds no sample: give tensors, or a function of the batch size")

    def resized(size: int) -> Any:
        def resize(each: torch.Tensor) -> torch.Tensor:
            return each[:1].expand(size, *each.shape[1:]) if each.shape[:1] == (sizes[0],) else each

        return map_tensors(resize, example)

    return resized


def default_loss(model: Any, batch: Any) -> Any:
    """A LightningModule's `training_step`, else the loss that the model returns, else one made of its output."""
    if hasattr(model, "training_step"):
        numbered = len(inspect.signature(model.training_step).parameters) > 1
        return model.training_step(batch, 0) if numbered else model.training_step(batch)
    if isinstance(batch, Mapping):
        output = model(**batch)
    else:
        output = model(*batch) if isinstance(batch, list | tuple) else model(batch)
    loss = find_loss(output)
    if loss is not None:
        return loss
    first = next((tensor for tensor in tensors_in(output) if tensor.requires_grad), None)
    if first is None:
        raise ValueError("nothing that the model returns needs a gradient: unfreeze a weight, or give `loss`")
    tokens = isinstance(batch, torch.Tensor) and not batch.is_floating_point()
    if tokens and first.shape[:-1] == batch.shape:
        return F.cross_entropy(first.flatten(0, -2), batch.flatten().long())
    return first.float().square().mean()


def find_loss(output: Any) -> torch.Tensor | None:
    """The scalar to differentiate: `output` itself, its `loss`, or its first item."""
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif isinstance(output, list | tuple):
        output = next(iter(output), None)
    elif not isinstance(output, torch.Tensor):
        output = getattr(output, "loss", None)
    return output if isinstance(output, torch.Tensor) and output.numel() == 1 else None

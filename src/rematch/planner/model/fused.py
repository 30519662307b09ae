"""A head and a cross-entropy in one, which never holds all the logits."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from rematch.planner.model import layers
from rematch.planner.model.quantized import QuantizedLinear
from rematch.planner.model.steps import Loss, default_loss


@dataclass(frozen=True)
class FusedLoss:
    """Runs `loss` until it reaches the model's head, and ends with the fused kernel in place of the rest."""

    loss: Loss = default_loss

    def __call__(self, model: nn.Module, batch: Any) -> torch.Tensor:
        def fuse(head: Any, args: tuple[torch.Tensor, ...]) -> None:
            if torch.is_grad_enabled():  # a reference model's pass goes on
                raise _HeadReached(_HeadAndLoss.apply(args[0], head.weight, head.bias))

        hooks = [module.register_forward_pre_hook(fuse) for module in _heads(model)]
        try:
            self.loss(model, batch)
        except _HeadReached as reached:
            return reached.args[0]
        finally:
            for hook in hooks:
                hook.remove()
        raise ValueError("--loss fused takes the place of the model's head, which the step never called")


class _HeadReached(BaseException):
    """Carries the loss out of the model's forward, past the model's own `except Exception`."""


def _heads(model: nn.Module) -> list[nn.Module]:
    """peft keeps the frozen original beside a head that it trains in full."""
    head = layers.head_of(model)
    found = [
        module for module in (head.modules() if head is not None else ()) if isinstance(module, nn.Linear)
    ]
    if not found or hasattr(head, "lora_A") or isinstance(found[0], QuantizedLinear):
        raise ValueError(
            "--loss fused needs a model that ends in a linear head, neither quantised nor with an adapter"
        )
    return list(found)


class _HeadAndLoss(torch.autograd.Function):
    """Holds what Liger's kernel does. The forward makes the logits a chunk at a time, turns each chunk into its
    gradient in place, and saves only the gradients of its inputs."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        rows = hidden.reshape(-1, hidden.shape[-1])
        # A chunk of logits is about as large as the hidden states, and its rows are a power of two.
        chunks = -(-weight.shape[0] // weight.shape[1])
        chunk = 1 << (-(-len(rows) // chunks) - 1).bit_length()
        to_rows = torch.zeros_like(rows)
        to_weight, to_bias = (
            torch.zeros_like(tensor) if tensor is not None and tensor.requires_grad else None
            for tensor in (weight, bias)
        )
        for part, to_part in zip(rows.split(chunk), to_rows.split(chunk), strict=True):
            logits = F.linear(part, weight, bias).exp_()
            to_part.copy_(logits @ weight)
            if to_weight is not None:
                to_weight += (logits.t() @ part).float()
            if to_bias is not None:
                to_bias += logits.sum(0)
        ctx.save_for_backward(to_rows.view(hidden.shape), to_weight, to_bias)
        return rows[0, 0].to(torch.float32, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return tuple(tensor if tensor is None else tensor.mul_(gradient) for tensor in ctx.saved_tensors)

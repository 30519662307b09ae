"""A cross-entropy that is taken a few rows at a time.

torch's own holds the log-probabilities for backward, and there makes two more tensors of the logits' size. This one
holds only the logits, and makes only their gradient. Its sums have another order, so its last bits may differ.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rematch._support.patching import after_import, replace
from rematch._torch import compiler, threadstate
from rematch._torch.tensors import is_dense

_PIECES = 64
_SMALLEST = 1 << 16  # elements; pieces of smaller logits would save nothing
_TRANSFORMERS = "transformers.loss.loss_utils"

# Is given the logits and the bytes of one float tensor of their shape, and says whether to take pieces.
Decide = Callable[[Tensor, int, bool], bool]


class _Thread(threading.local):
    skipped_float = False  # transformers' float32 copy of these logits was left out


_thread = _Thread()


def install(undo: ExitStack, wants_pieces: Decide) -> None:
    stock = functional.cross_entropy
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def cross_entropy(*args: Any, **kwargs: Any) -> Tensor:
        if compiler.is_dynamo_tracing():
            return stock(*args, **kwargs)
        (is_forced, _thread.skipped_float), options = (
            (_thread.skipped_float, False),
            signature.bind(*args, **kwargs).arguments,
        )
        logits, target = options.pop("input"), options.pop("target")
        is_widened = is_forced or (
            logits.device.type in threadstate.autocast_by_device() and logits.element_size() < 4
        )
        is_usual = not (options.get("size_average") is not None or options.get("reduce") is not None)
        if (
            is_usual
            and _is_divisible(logits)
            and not target.is_floating_point()
            and len(target) == len(logits)
        ):
            size = logits.numel() * (4 if is_widened else logits.element_size())
            if is_forced or wants_pieces(logits, size, is_widened):
                return _in_pieces(stock, logits, target, is_widened, **options)
        return stock(logits.float() if is_forced else logits, target, **options)

    def patch_transformers() -> None:
        losses = getattr(sys.modules[_TRANSFORMERS], "LOSS_MAPPING", {})
        if (causal := losses.get("ForCausalLM")) is None:
            return

        @functools.wraps(causal)
        def loss(logits: Any, *args: Any, **kwargs: Any) -> Any:
            is_narrow = (
                not compiler.is_dynamo_tracing() and _is_divisible(logits) and logits.element_size() < 4
            )
            try:
                is_pieced = is_narrow and wants_pieces(logits, 4 * logits.numel(), True)
                return causal(_Unwidened(logits) if is_pieced else logits, *args, **kwargs)
            finally:
                _thread.skipped_float = False

        for name in [name for name, function in losses.items() if function is causal]:
            undo.callback(losses.__setitem__, name, causal)
            losses[name] = loss

    replace(undo, functional, "cross_entropy", cross_entropy)
    after_import(undo, _TRANSFORMERS, patch_transformers)


class _Unwidened:
    """Logits whose `float()` makes no copy. The cross-entropy that follows widens them piece by piece."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits

    def float(self) -> Tensor:
        _thread.skipped_float = True
        return self._logits

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logits, name)


def _is_divisible(logits: Any) -> bool:
    is_plain = type(logits) is Tensor and is_dense(logits) and not threadstate.is_tracing()
    return is_plain and logits.requires_grad and logits.dim() > 1 and logits.numel() >= _SMALLEST


def _in_pieces(
    stock: Callable[..., Tensor],
    logits: Tensor,
    target: Tensor,
    widens: bool,
    reduction: str = "mean",
    **options: Any,
) -> Tensor:
    def losses_of(rows: Tensor, classes: Tensor) -> Tensor:
        return stock(rows.float() if widens else rows, classes, reduction="none", **options)

    losses: Tensor = _Pieces.apply(logits, target, losses_of)
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    is_counted, weight = target != options.get("ignore_index", -100), options.get("weight")
    counts = is_counted if weight is None else weight[target * is_counted] * is_counted
    # Summed in 16 bits, many losses could overflow before they are divided.
    return (losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32)) / counts.sum()).to(
        losses.dtype
    )


class _Pieces(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, losses_of: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        ctx.save_for_backward(logits, target)
        ctx.losses_of = losses_of
        # One result for all pieces: small ones between the large temporaries would fragment a CPU's heap.
        losses = losses_of(logits[:1], target[:1]).new_empty(target.shape)
        for rows, classes, written in zip(
            *(each.chunk(_PIECES) for each in (logits, target, losses)), strict=True
        ):
            written.copy_(losses_of(rows, classes))
        return losses

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logits, target = ctx.saved_tensors
        if torch.is_grad_enabled():  # `create_graph=True` needs the whole graph in any case.
            return (
                torch.autograd.grad(ctx.losses_of(logits, target), logits, gradient, create_graph=True)[0],
                None,
                None,
            )
        result = torch.empty_like(logits)
        pieces = (tensor.chunk(_PIECES) for tensor in (logits.detach(), target, gradient, result))
        for rows, classes, weights, written in zip(*pieces, strict=True):
            with torch.enable_grad():
                rows = rows.detach().requires_grad_()
                (found,) = torch.autograd.grad(ctx.losses_of(rows, classes), rows, weights)
            written.copy_(found)
        return result, None, None

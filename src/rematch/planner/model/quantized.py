"""Stand-ins for bitsandbytes' quantised layers, so that planning needs neither it nor any weights.

They have its class names, hold as many bytes, and keep and borrow what its CUDA kernels do. They run on fake
tensors only: the values of their results mean nothing.
"""

import functools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import nn

from rematch.planner.model import huggingface, layers

_BLOCK = 64  # weights that share a scale
_NESTED_BLOCK = 256  # scales that share a scale, under double quantisation


class QuantizedLinear(nn.Linear, ABC):
    """A frozen linear layer. `weight` is packed, and the buffer `scales` has the bytes that unpack it."""

    kind: str  # as `--quantize` spells it

    def __init__(self, like: Any, kind: str, packed: torch.Tensor, scale_bytes: int) -> None:
        nn.Module.__init__(self)
        self.kind, (self.out_features, self.in_features) = kind, _features(like)
        self.weight, self.bias = nn.Parameter(packed, requires_grad=False), like.bias
        self.register_buffer("scales", _meta(torch.uint8, scale_bytes), persistent=False)
        self.train(like.training)

    @abstractmethod
    def unpacked(self, dtype: torch.dtype) -> torch.Tensor:
        """A new tensor with the whole weight."""

    # peft's DoRA needs the whole weight, and asks a layer that has `W_q` to dequantise itself.
    W_q = property(lambda self: self.weight)

    def dequantize(self) -> torch.Tensor:
        return self.unpacked(torch.bfloat16)


class Linear4bit(QuantizedLinear):
    """Two weights a byte. The product is taken in `compute_dtype`, by default autocast's, and widened again."""

    def __init__(
        self, like: Any, kind: str, compute_dtype: torch.dtype | None = None, block: int = _BLOCK
    ) -> None:
        count = math.prod(_features(like))
        scales = -(-count // block)
        scale_bytes = 4 * scales
        if kind.endswith("-dq"):  # a byte for each scale, their own scales, a table of 256 values and a mean
            scale_bytes = scales + 4 * (-(-scales // _NESTED_BLOCK) + 256 + 1)
        super().__init__(like, kind, _meta(torch.uint8, -(-count // 2), 1), scale_bytes + 4 * 16)
        self.compute_dtype = compute_dtype

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
        dtype = self.compute_dtype or autocast
        bias = None if self.bias is None else self.bias.to(dtype)
        return _Product.apply(input.to(dtype), bias, self).to(input.dtype)

    def unpacked(self, dtype: torch.dtype) -> torch.Tensor:
        pairs = self.weight.expand(-1, 2).to(dtype)
        return pairs.as_strided((self.out_features, self.in_features), (self.in_features, 1))

    def product(self, ctx: Any, input: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return F.linear(input, self.unpacked(input.dtype), bias)


class Linear8bitLt(QuantizedLinear):
    """A byte for each weight, and a scale for each row."""

    cuda_kernels = True  # on a CPU bitsandbytes unpacks the weight, where CUDA quantises the input

    def __init__(self, like: Any) -> None:
        rows, columns = _features(like)
        super().__init__(like, "int8", _meta(torch.int8, rows, columns), 4 * rows)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _Product.apply(input, self.bias, self)

    def unpacked(self, dtype: torch.dtype) -> torch.Tensor:
        return self.weight.to(dtype).mul_(2)

    def product(self, ctx: Any, input: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        # bitsandbytes keeps the input where autograd cannot see it, so a checkpoint cannot free it either.
        ctx.input = input.detach() if any(ctx.needs_input_grad) else None
        if not self.cuda_kernels:
            return F.linear(input, self.unpacked(input.dtype), None if bias is None else bias.to(input.dtype))
        with torch.autocast("cpu", enabled=False):
            narrow = input.half().to(torch.int8)
            weight = self.weight[:1, :1].half().expand_as(self.weight)  # the kernel reads it as it is
            sums = F.linear(narrow.half(), weight).to(torch.int32)
            return sums.half().to(input.dtype)


class _Product(torch.autograd.Function):
    """The weight is unpacked for each pass, and never saved."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, bias: torch.Tensor | None, layer: Any) -> torch.Tensor:
        ctx.layer = layer
        return layer.product(ctx, input, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        to_input, to_bias, _ = ctx.needs_input_grad
        return (
            gradient @ ctx.layer.unpacked(gradient.dtype) if to_input else None,
            gradient.reshape(-1, gradient.shape[-1]).sum(0) if to_bias else None,
            None,
        )


def quantize(model: nn.Module, kind: str) -> None:
    """All linear layers but the head, in place; of a model that has frozen ones, those alone."""
    found = _unless_skipped(layers.all_but_head(model), huggingface.kept_in_float32(model))
    if not found:
        raise ValueError("the model has no linear layer to quantise, besides its head")
    frozen = [item for item in found if not item.weight.requires_grad]
    layers.put(model, {item: _stand_in(item, kind) for item in frozen or found})


def quantize_as(model: nn.Module, config: Any) -> None:
    """In place, as loading does with `config`: transformers' quantisation config, or the dict that it saves."""
    given = config if isinstance(config, Mapping) else config.to_dict()
    method = given.get("quant_method", "bitsandbytes")
    if method != "bitsandbytes" or given.get("llm_int8_has_fp16_weight"):
        raise ValueError(
            f"weights quantised with {getattr(method, 'value', method)} in this way cannot be planned for, only "
            "bitsandbytes' frozen ones: name the model that this one was made from, with --quantize nf4 or int8"
        )
    kind = given.get("bnb_4bit_quant_type", "fp4") + ("-dq" if given.get("bnb_4bit_use_double_quant") else "")
    kind = "int8" if given.get("load_in_8bit") or given.get("_load_in_8bit") else kind
    dtype = getattr(torch, str(given.get("bnb_4bit_compute_dtype") or "float32").removeprefix("torch."))
    skipped = given.get("llm_int8_skip_modules")
    found = layers.all_but_head(model) if skipped is None else layers.linear_layers(model)
    chosen = _unless_skipped(found, [*(skipped or ()), *huggingface.kept_in_float32(model)])
    layers.put(model, {item: _stand_in(item, kind, dtype) for item in chosen})


def stand_ins_for_real_layers(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """For bitsandbytes' own layers, whether or not a move to a device has quantised them yet."""
    made: dict[nn.Module, nn.Module] = {}
    for name, module in model.named_modules():
        weight: Any = dict(module.named_parameters(recurse=False)).get("weight")
        if not type(weight).__module__.startswith("bitsandbytes."):
            continue
        stock = isinstance(module, nn.Linear) and type(module).forward.__module__.startswith("bitsandbytes.")
        if not (name and stock) or getattr(weight, "has_fp16_weights", False):
            raise ValueError(
                f"`{name or 'the model'}` ({type(module).__name__}) cannot be planned for: of bitsandbytes' "
                "layers only Linear4bit can, and Linear8bitLt with has_fp16_weights=False, inside a model "
                "and with their own forward"
            )
        if hasattr(weight, "quant_type"):
            kind = weight.quant_type + ("-dq" if weight.compress_statistics else "")
            made[module] = Linear4bit(module, kind, vars(module)["compute_dtype"], weight.blocksize)
        else:
            made[module] = Linear8bitLt(module)
        made[module].__class__ = _named(
            cast(type, type(made[module])), type(module).__name__
        )  # such as LinearNF4
    return made


@functools.cache
def _named(kind: Any, name: str) -> Any:
    return type(name, (kind,), {})


def _unless_skipped(found: dict[str, nn.Module], skipped: list[str]) -> list[Any]:
    """transformers takes each of `skipped` as the end of a name, or as a pattern for its beginning."""
    return [
        layer
        for name, layer in found.items()
        if not any(name.endswith(each) or re.match(rf"({each})(\.|$)", name) for each in skipped)
    ]


def _stand_in(like: nn.Module, kind: str, compute_dtype: torch.dtype | None = None) -> QuantizedLinear:
    return Linear8bitLt(like) if kind == "int8" else Linear4bit(like, kind, compute_dtype)


def _features(layer: Any) -> tuple[int, int]:
    if layers.is_transposed(layer):
        return layer.weight.shape[1], layer.weight.shape[0]
    return layer.out_features, layer.in_features


def _meta(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")

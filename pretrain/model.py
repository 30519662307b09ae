"""TinyLlama on PyTorch's own kernels. Parameters have the original's names, order and layout."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import MODELS, ModelConfig
from loss import head_cross_entropy


class NormalWeight(nn.Module):
    """Draws its weight from a normal distribution, with a seed of its own once it is given one.

    FSDP makes weights one block at a time, in an order of its own. With a seed each, they come out
    the same on any number of ranks.
    """

    weight: Tensor
    std: float
    seed: int | None = None

    def reset_parameters(self) -> None:
        if self.weight.is_meta:
            return
        device = self.weight.device
        generator = None if self.seed is None else torch.Generator(device).manual_seed(self.seed)
        with torch.no_grad():
            self.weight.normal_(std=self.std, generator=generator)


class Linear(NormalWeight, nn.Linear):
    def __init__(self, inputs: int, outputs: int, std: float) -> None:
        self.std = std
        super().__init__(inputs, outputs, bias=False)


class Embedding(NormalWeight, nn.Embedding):
    def __init__(self, tokens: int, width: int, std: float) -> None:
        self.std = std
        super().__init__(tokens, width)


def input_std(config: ModelConfig) -> float:
    return math.sqrt(2 / (5 * config.width))


def residual_std(config: ModelConfig) -> float:
    """For the projections that write to the residual stream."""
    return 1 / (math.sqrt(config.width) * config.layers)


def rotary_angles(config: ModelConfig, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Cosines and sines, shaped (length, 1, head_size / 2). As buffers, FSDP would round them to bf16."""
    exponents = torch.arange(0, config.head_size, 2, device=device, dtype=torch.float32) / config.head_size
    positions = torch.arange(length, device=device, dtype=torch.float32)
    angles = positions[:, None, None] * config.rope_base**-exponents
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding on halves, for x shaped (batch, length, heads, head_size)."""
    first, second = x.chunk(2, dim=-1)
    halves = torch.addcmul(first * cos, second, sin, value=-1), torch.addcmul(second * cos, first, sin)
    return torch.cat(halves, dim=-1).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention with grouped queries, for tensors shaped (batch, length, heads, head_size).

    A GPU has a fused kernel for grouped queries only in half precision, and only from Ampere on. Older cards
    train in float16, so outside bfloat16 each query head gets its own copy of its keys and values. That costs
    memory in proportion to the length, where the unfused kernel's grows with its square.
    """
    if q.dtype != torch.bfloat16:
        k, v = (x.unsqueeze(3).expand(-1, -1, -1, q.shape[2] // x.shape[2], -1).flatten(2, 3) for x in (k, v))
        k, v = k.contiguous(), v.contiguous()  # With one group they would still be views.
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped).transpose(1, 2)


class RMSNorm(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config.width))
        self.eps = config.norm_eps

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


class SwiGLU(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.w1 = Linear(config.width, config.mlp_width, input_std(config))
        self.w2 = Linear(config.width, config.mlp_width, input_std(config))
        self.w3 = Linear(config.mlp_width, config.width, residual_std(config))

    def forward(self, x: Tensor) -> Tensor:
        return self.w3(F.silu(self.w1(x)) * self.w2(x))


@dataclass(frozen=True)
class Kernels:
    """The four operations for which the original TinyLlama needed compiled extensions."""

    norm: Callable[[ModelConfig], nn.Module] = RMSNorm
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor] = rotate
    attend: Callable[[Tensor, Tensor, Tensor], Tensor] = attend
    swiglu: Callable[[ModelConfig], nn.Module] = SwiGLU


NATIVE = Kernels()


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config, self.kernels = config, kernels
        rows = (config.heads + 2 * config.query_groups) * config.head_size
        self.attn = Linear(config.width, rows, input_std(config))
        self.proj = Linear(config.width, config.width, residual_std(config))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        config = self.config
        # The rows go group by group: a group's query heads, its key head, its value head.
        groups = self.attn(x).unflatten(-1, (config.query_groups, -1, config.head_size))
        q, k, v = (
            part.flatten(2, 3) for part in groups.split([config.heads // config.query_groups, 1, 1], 3)
        )
        q, k = self.kernels.rotate(q, cos, sin), self.kernels.rotate(k, cos, sin)
        # As a view, v would keep the whole projection alive until backward.
        return self.proj(self.kernels.attend(q, k, v.contiguous()).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: ModelConfig, kernels: Kernels) -> None:
        super().__init__()
        self.swiglu = kernels.swiglu(config)

    def forward(self, x: Tensor) -> Tensor:
        return self.swiglu(x)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, kernels: Kernels = NATIVE) -> None:
        super().__init__()
        self.norm_1 = kernels.norm(config)
        self.attn = Attention(config, kernels)
        self.norm_2 = kernels.norm(config)
        self.mlp = MLP(config, kernels)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attn(self.norm_1(x), cos, sin)
        return x + self.mlp(self.norm_2(x))


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config = config
        self.wte = Embedding(config.vocab_size, config.width, input_std(config))
        self.h = nn.ModuleList(Block(config, kernels) for _ in range(config.layers))
        self.ln_f = kernels.norm(config)

    def forward(self, tokens: Tensor) -> Tensor:
        cos, sin = rotary_angles(self.config, tokens.shape[1], tokens.device)
        x = self.wte(tokens)
        for block in self.h:
            x = block(x, cos, sin)
        return self.ln_f(x)


class GPT(nn.Module):
    def __init__(self, config: ModelConfig, kernels: Kernels = NATIVE) -> None:
        super().__init__()
        self.config = config
        self.lm_head = Linear(config.width, config.vocab_size, input_std(config))
        self.transformer = Transformer(config, kernels)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """The logits, or with `targets` the mean loss. The loss is made here, where FSDP holds the head."""
        hidden = self.transformer(tokens)
        if targets is None:
            return self.lm_head(hidden)
        return head_cross_entropy(hidden, self.lm_head.weight, targets)


def blueprint(config: ModelConfig, kernels: Kernels = NATIVE, seed: int = 0) -> GPT:
    """The model without any memory. FSDP, or `materialize`, makes its weights."""
    with torch.device("meta"):
        model = GPT(config, kernels)
    for name, module in model.named_modules():
        if isinstance(module, NormalWeight):
            module.seed = zlib.crc32(f"{seed} {name}".encode())
    return model


def materialize(model: GPT, device: torch.device | str) -> GPT:
    for module in model.to_empty(device=device).modules():
        if isinstance(module, NormalWeight | RMSNorm):
            module.reset_parameters()
    return model


def job(model: GPT, seq_len: int) -> dict[str, Any]:
    """How the recipe trains `model`, as arguments for `rematch.plan`."""
    return {
        "model": model,
        "batch": lambda size: torch.zeros(size, seq_len + 1, dtype=torch.int64),
        "loss": lambda model, batch: model(batch[:, :-1], batch[:, 1:]),
        "optimizer": "adamw-fused",
    }


def tiny_llama_1b(seq_len: int = 2048) -> dict[str, Any]:
    """For `rematch plan --model pretrain/model.py:tiny_llama_1b`."""
    return job(GPT(MODELS["tiny_LLaMA_1b"]), seq_len)

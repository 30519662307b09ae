"""Stand-ins for the models and losses of published GPU runs.

Each runs the kernels that its source ran and saves the same tensors. Its values mean nothing.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    groups: int
    hidden: int
    vocabulary: int


TINYLLAMA = Size(22, 2048, 32, 4, 5632, 32000)
PHI = Size(24, 2048, 32, 32, 8192, 51200)
LLAMA2_13B = Size(40, 5120, 40, 40, 13824, 32000)
LLAMA3_3B = Size(28, 3072, 24, 8, 8192, 128256)
LLAMA3_8B = Size(32, 4096, 32, 8, 14336, 128256)
MISTRAL = LLAMA3_8B._replace(vocabulary=32000)


def mpt_size(layers: int, width: int, heads: int) -> Size:
    return Size(layers, width, heads, heads, 4 * width, 50368)


def kernel_norm(x, weight):
    return F.layer_norm(x, weight.shape, weight)


def float32_norm(x, weight):
    y = x.float()
    return weight * (y * (y.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype)


class KernelRotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clone()


def complex_rotary(x):
    angles = torch.view_as_complex(torch.ones(x.shape[1], 1, x.shape[3] // 2, 2))
    turned = torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * angles
    return torch.view_as_real(turned).flatten(-2).to(x.dtype)


def half_rotary(x):
    """Of the first half of each head, with tables in float16."""
    half = x.shape[3] // 2
    turning, table = x[..., :half], torch.ones(x.shape[1], 1, half, dtype=torch.float16)
    swapped = torch.cat([-turning[..., half // 2 :], turning[..., : half // 2]], -1)
    return torch.cat([(turning * table + swapped * table).to(x.dtype), x[..., half:]], -1)


@dataclass(frozen=True)
class Code:
    """How one code base writes a decoder."""

    norm: Callable = kernel_norm
    rotary: Callable = lambda x: x
    gated: bool = True
    one_qkv: bool = True
    grouped_kernel: bool = False  # attention takes fewer keys than queries, so they are not repeated
    parallel: bool = False  # attention and the MLP read the same norm
    tied: bool = False
    lora: bool = False  # of rank 8, on queries and values
    checkpoints: str = ""  # "layers": every second block; "ops": every second product of each block


LITGPT_PHI = Code(rotary=half_rotary, gated=False, parallel=True, lora=True)
TINYLLAMA_KERNELS = Code(rotary=KernelRotary.apply, grouped_kernel=True)
TORCHTITAN = Code(norm=float32_norm, rotary=complex_rotary, one_qkv=False)
TORCHTITAN_TRITON_NORM = replace(TORCHTITAN, norm=kernel_norm)
TORCHTUNE = replace(TORCHTITAN, tied=True)
LLM_FOUNDRY = Code(gated=False, tied=True)


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def keep_odd_products():
    counters = {False: itertools.count(1), True: itertools.count(1)}

    def policy(context, op, *args, **kwargs):
        odd = op is torch.ops.aten.mm.default and next(counters[context.is_recompute]) % 2
        return (
            CheckpointPolicy.MUST_SAVE if odd or "attention" in str(op) else CheckpointPolicy.PREFER_RECOMPUTE
        )

    return create_selective_checkpoint_contexts(policy)


class Block(nn.Module):
    def __init__(self, size: Size, code: Code, index: int) -> None:
        super().__init__()
        self.size, self.code, self.index = size, code, index
        width, shared = size.width, size.width // size.heads * size.groups
        self.widths = [width, shared, shared]
        self.norms = nn.ParameterList(torch.ones(width) for _ in range(1 if code.parallel else 2))
        self.qkv = nn.ModuleList(
            linear(width, n) for n in ([sum(self.widths)] if code.one_qkv else self.widths)
        )
        self.mix = linear(width, width)
        self.widen = nn.ModuleList(linear(width, size.hidden) for _ in range(1 + code.gated))
        self.narrow = linear(size.hidden, width)
        if code.lora:
            self.lora_in, self.lora_out = (
                nn.Parameter(torch.ones(16, width)),
                nn.Parameter(torch.ones(2, 8, width)),
            )

    def forward(self, x):
        """A plan cannot be told a source's own selective checkpointing, so the block holds it."""
        options = {"use_reentrant": False, "preserve_rng_state": False}
        if self.code.checkpoints == "ops":
            return checkpoint(self.compute, x, context_fn=keep_odd_products, **options)
        if self.code.checkpoints == "layers" and self.index % 2:
            return checkpoint(self.compute, x, **options)
        return self.compute(x)

    def compute(self, x):
        normed = self.code.norm(x, self.norms[0])
        x = x + self.attend(normed)
        return x + self.feed_forward(normed if self.code.parallel else self.code.norm(x, self.norms[1]))

    def feed_forward(self, x):
        first = self.widen[0](x)
        return self.narrow(F.silu(first) * self.widen[1](x) if self.code.gated else F.gelu(first))

    def attend(self, x):
        size, code = self.size, self.code
        projected = [each(x) for each in self.qkv]
        if code.lora:  # litgpt scatters the two updates into zeros
            halves = F.linear(F.dropout(x, 0.05), self.lora_in).chunk(2, -1)
            update = torch.cat([half @ self.lora_out[at] for at, half in enumerate(halves)], -1)
            spread = torch.zeros_like(projected[0]).index_copy(-1, torch.arange(update.shape[-1]), update)
            projected = [projected[0] + 2 * spread]
        three = projected[0].split(self.widths, -1) if code.one_qkv else projected
        q, k, v = (each.unflatten(-1, (-1, size.width // size.heads)) for each in three)
        q, k, repeats = code.rotary(q), code.rotary(k), size.heads // size.groups
        if repeats > 1 and not code.grouped_kernel:
            k, v = (each[:, :, :, None].expand(-1, -1, -1, repeats, -1).flatten(2, 3) for each in (k, v))
        heads = [each.transpose(1, 2) for each in (q, k, v)]
        y = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=code.grouped_kernel)
        return self.mix(y.transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    """Its losses apply the head."""

    def __init__(self, size: Size, code: Code) -> None:
        super().__init__()
        self.code, self.embed = code, nn.Embedding(size.vocabulary, size.width)
        self.blocks = nn.ModuleList(Block(size, code, index) for index in range(size.layers))
        self.norm, self.head = nn.Parameter(torch.ones(size.width)), linear(size.width, size.vocabulary)
        if code.tied:
            self.head.weight = self.embed.weight
        for name, weight in self.named_parameters():
            weight.requires_grad = "lora" in name or not code.lora

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.code.norm(x, self.norm)


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


@torch.autocast("cpu", enabled=False)
def loss_in_16_bits(model, tokens):
    return cross_entropy(model.head(model(tokens)), tokens)


@torch.autocast("cpu", enabled=False)
def torchtitan_loss(model, tokens):
    logits = model.head(model(tokens))
    return cross_entropy(logits.float(), tokens)


@torch.autocast("cpu", enabled=False)
def early_torchtitan_loss(model, tokens):
    """The loop held the float32 logits through the backward."""
    logits = model.head(model(tokens)).float()
    return cross_entropy(logits, tokens), logits


def litgpt_loss(model, tokens):
    chunks = list(map(model.head, model(tokens).split(128, 1)))
    losses = [
        cross_entropy(*pair, reduction="none") for pair in zip(chunks, tokens.split(128, 1), strict=True)
    ]
    return torch.cat(losses).mean(), chunks


def torchtune_loss(model, tokens):
    chunks = list(map(model.head, model(tokens).chunk(8, 1)))
    pairs = zip(chunks, tokens.chunk(8, 1), strict=True)
    return sum(cross_entropy(logits.float(), labels, reduction="sum") for logits, labels in pairs)


def transformers_model(size: Size, family: str, lora: bool = False) -> nn.Module:
    import peft
    import transformers

    names = (
        "num_hidden_layers hidden_size num_attention_heads num_key_value_heads intermediate_size vocab_size"
    )
    settings = dict(zip(names.split(), size, strict=True), max_position_embeddings=32768, sliding_window=None)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings)
    )
    adapters = peft.LoraConfig(r=16, lora_dropout=0.1, target_modules=[f"{each}_proj" for each in "qkvo"])
    return peft.get_peft_model(model, adapters) if lora else model


def own_loss(model, batch):
    return model(**batch, use_cache=False).loss


def transformers_4_48_loss(model, batch):
    """It held the logits, their float32 copy and a shifted copy of that."""
    logits = model(input_ids=batch["input_ids"], use_cache=False).logits
    widened = logits.float()
    return cross_entropy(widened[:, :-1].contiguous(), batch["labels"][:, 1:])

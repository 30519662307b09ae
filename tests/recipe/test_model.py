"""The model, its loss, and the stand-in kernels."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointError, checkpoint

import rematch
from config import MODELS
from harness import peak_bytes
from legacy_swiglu import LEGACY
from loss import head_cross_entropy
from model import GPT, NATIVE, attend, blueprint, job, materialize, rotary_angles

MICRO = MODELS["micro"]


def made(kernels=NATIVE, seed=0):
    return materialize(blueprint(MICRO, kernels, seed), "cpu")


def pack(model):
    """Put each block's w1 and w2 in one storage, as FSDP does."""
    for block in model.transformer.h:
        w1, w2 = block.mlp.swiglu.w1.weight, block.mlp.swiglu.w2.weight
        w1.data, w2.data = torch.stack([w1.data, w2.data])
    return model


@pytest.mark.parametrize(
    ("name", "count"), [("tiny_LLaMA_1b", 1_100_048_384), ("tiny_LLaMA_120M", 121_129_728)]
)
def test_parameter_counts_are_the_published_ones(name, count):
    weights = list(blueprint(MODELS[name]).parameters())
    assert sum(weight.numel() for weight in weights) == count
    assert all(weight.is_meta for weight in weights)


def test_weights_start_at_the_published_deviations():
    for name, weight in made().named_parameters():
        if weight.ndim == 1:
            assert (weight == 1).all()
        elif name.endswith(("proj.weight", "w3.weight")):
            assert weight.std().item() == pytest.approx(1 / (math.sqrt(128) * 2), rel=0.03)
        else:
            assert weight.std().item() == pytest.approx(math.sqrt(2 / (5 * 128)), rel=0.03)


def test_the_seed_alone_decides_the_weights():
    first, again, other = (made(seed=seed).transformer.h[0].mlp.swiglu for seed in (1, 1, 2))
    assert torch.equal(first.w1.weight, again.w1.weight)
    assert not torch.equal(first.w1.weight, other.w1.weight)
    assert not torch.equal(first.w1.weight, first.w2.weight)


@pytest.mark.parametrize("rows", [1, 512, 1100])
@pytest.mark.parametrize("spread", [1, 300], ids=["ordinary", "probabilities underflow"])
def test_the_chunked_loss_is_cross_entropy(rows, spread):
    torch.manual_seed(0)
    hidden = (torch.randn(1, rows, 16, dtype=torch.float64) * spread).requires_grad_()
    weight, targets = (
        torch.randn(50, 16, dtype=torch.float64, requires_grad=True),
        torch.randint(50, (1, rows)),
    )
    ours, plain = (
        head_cross_entropy(hidden, weight, targets),
        F.cross_entropy(hidden[0] @ weight.T, targets[0]),
    )
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(loss * 3, (hidden, weight)) for loss in (ours, plain)))
    with torch.no_grad():
        assert head_cross_entropy(hidden, weight, targets) == ours


@pytest.mark.parametrize("frozen", [False, True])
def test_the_chunked_loss_follows_autocast(frozen):
    torch.manual_seed(0)
    hidden, weight = torch.randn(600, 16, requires_grad=True), torch.randn(50, 16, requires_grad=not frozen)
    targets, inputs = torch.randint(50, (600,)), [hidden] if frozen else [hidden, weight]
    with torch.autocast("cpu", torch.bfloat16):
        ours, plain = head_cross_entropy(hidden, weight, targets), F.cross_entropy(hidden @ weight.T, targets)
    torch.testing.assert_close(ours, plain)
    assert ours != head_cross_entropy(hidden, weight, targets)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, inputs) for loss in (ours, plain)), atol=3e-4, rtol=0.02
    )


def test_the_loss_never_holds_all_the_logits():
    model, tokens = GPT(replace(MICRO, layers=0, width=32, vocab_size=4000)), torch.randint(4000, (32, 128))
    logits = tokens.numel() * 4000 * 4
    assert (
        peak_bytes(lambda: F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()) > logits
    )
    assert peak_bytes(lambda: model(tokens, tokens).backward()) < logits / 4


@pytest.mark.parametrize("layout", [pack, lambda model: model], ids=["one storage", "separate"])
def test_stand_ins_give_the_native_values_and_gradients(layout):
    tokens, results = torch.randint(256, (2, 17)), []
    for model in (made().double(), layout(made(LEGACY).double())):
        loss = model(tokens[:, :-1], tokens[:, 1:])
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-12)


def test_each_stand_in_saves_its_share_of_the_27_and_the_8():
    block, saved, inside = pack(made(LEGACY)).transformer.h[0], Counter(), []
    for name in ("norm_1", "norm_2", "attn", "attn.attn", "attn.proj", "mlp"):
        block.get_submodule(name).register_forward_pre_hook(lambda *_, name=name: inside.append(name))
        block.get_submodule(name).register_forward_hook(lambda *_: inside.__delitem__(-1))
    inputs = torch.randn(2, 8, 128, requires_grad=True), *rotary_angles(MICRO, 8, "cpu")
    with torch.autograd.graph.saved_tensors_hooks(lambda _: saved.update(inside[-1:]), lambda _: None):
        block(*inputs)
        assert saved == {"norm_1": 4, "norm_2": 4, "attn.attn": 2, "attn.proj": 2, "attn": 4 + 6, "mlp": 5}
        saved.clear()
        with torch._C._AutoDispatchBelowADInplaceOrView():
            block(*inputs)
        assert saved == {"norm_1": 4, "norm_2": 4}


def test_the_stand_in_fails_only_when_its_weights_share_a_storage():
    model, inputs = (
        made(LEGACY),
        (torch.randn(2, 8, 128, requires_grad=True), *rotary_angles(MICRO, 8, "cpu")),
    )
    checkpoint(model.transformer.h[0], *inputs, use_reentrant=False).sum().backward()
    with pytest.raises(CheckpointError, match=r"forward: 27\n.*recomputation: 8"):
        checkpoint(pack(model).transformer.h[0], *inputs, use_reentrant=False).sum().backward()


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_copied_keys_and_values_give_grouped_attention(groups):
    q, k, v = (torch.randn(2, 5, heads, 8) for heads in (4, groups, groups))
    by_head = (x.transpose(1, 2) for x in (q, k, v))
    expected = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(attend(q, k, v), expected.transpose(1, 2))


@pytest.mark.parametrize(
    ("precision", "gpu"), [("bf16-mixed", "A100"), ("32-true", "A100"), ("16-mixed", "T4")]
)
def test_attention_is_planned_as_fused(precision, gpu):
    def peak(length):
        options = {"gpu": gpu, "precision": precision, "micro_batch": 1, "checkpointing": "none"}
        return rematch.plan(**job(blueprint(MICRO), length), **options).peak_bytes

    assert peak(16384) < 2.1 * peak(8192)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_attention_is_fused_on_this_gpu(dtype):
    if dtype is torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this card has no bfloat16")
    q, k, v = (
        torch.randn(1, 256, heads, 64, device="cuda", dtype=dtype, requires_grad=True) for heads in (8, 2, 2)
    )
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        attend(q, k, v).sum().backward()

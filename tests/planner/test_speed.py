"""The parts of the time model, the cards, and how speeds are shown. plan_gpus.py scores it on real runs."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rematch
from rematch.planner.machine.cards import CARDS


def on_meta(build, *args, **options):
    with torch.device("meta"):
        return build(*args, **options)


def product_rate(rows, width, gpu="A100", **options):
    """TFLOP/s over the forward and backward of a stack of linear layers."""
    model = on_meta(lambda: nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(8))))
    options = {"precision": "bf16-true", "optimizer": "sgd", "micro_batch": 1} | options
    chosen = rematch.plan(model, torch.empty(1, rows, width, device="meta"), gpu=gpu, **options).chosen
    return chosen.step_flops / chosen.step_seconds / 1e12


def test_narrow_short_and_unaligned_products_are_slower():
    best = product_rate(32768, 8192)
    assert 0.7 * 312 < best < CARDS["A100"].measured
    assert product_rate(32768, 512) < 0.8 * best
    assert product_rate(256, 8192) < 0.6 * best
    assert product_rate(32768, 8191) < 0.6 * best


@pytest.mark.parametrize("gpu", ["T4", "V100"])
def test_old_cards_are_slow_in_bfloat16(gpu):
    assert product_rate(8192, 4096, gpu) < 0.2 * product_rate(8192, 4096, gpu, precision="16-true")


def test_the_host_sets_a_floor(stack):
    def seconds(size, gpu):
        return rematch.plan(stack(depth=8), torch.empty(1, 8, 64), gpu=gpu, micro_batch=size).step_seconds

    assert seconds(16, "A100") == pytest.approx(seconds(1, "H100"), rel=0.02)
    assert seconds(1 << 16, "A100") > 3 * seconds(16, "A100")


def test_even_a_fast_link_is_only_partly_hidden(stack):
    model, x = on_meta(stack, width=2048, depth=16), torch.empty(1, 2048, 2048, device="meta")
    job = {"gpu": "A100", "devices": 8, "micro_batch": 8, "precision": "bf16-true", "interconnect": 100}
    chosen = rematch.plan(model, x, **job).chosen
    on_the_link = 3 * 2 * sum(each.numel() for each in model.parameters()) * 7 / 8 / 100e9
    assert on_the_link < 0.2 * chosen.step_seconds
    assert 0.3 * on_the_link < chosen.communication_seconds < 0.9 * on_the_link


class Attention(nn.Linear):
    def forward(self, x):
        heads = super().forward(x).unflatten(-1, (4, -1)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads[:, :2], heads[:, :2], enable_gqa=True)


@pytest.mark.parametrize(
    ("gpu", "width", "fused"),
    [(gpu, 64, gpu not in ("T4", "V100", "V100-32GB")) for gpu in CARDS]
    + [("L4", 208, False), ("B200", 208, True)],
)
def test_each_card_has_its_attention_kernels(gpu, width, fused):
    """Only flash attention takes grouped keys."""
    x = torch.empty(1, 8192, 64, device="meta")
    plan = rematch.plan(Attention(64, 4 * width), x, gpu=gpu, precision="16-true", micro_batch=1)
    assert (plan.peak_bytes < 4 * 8192**2 * 2) == fused


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch prefers cuDNN's attention from 2.9 on")
@pytest.mark.parametrize(("gpu", "fused"), [("A100", False), ("H100", True)])
def test_a_mask_with_grouped_keys_has_a_fused_kernel_on_an_h100(gpu, fused):
    def loss(model, x):
        heads, mask = (
            model(x).unflatten(-1, (4, -1)).transpose(1, 2),
            torch.ones(4096, 4096, dtype=torch.bool),
        )
        return F.scaled_dot_product_attention(heads, heads[:, :2], heads[:, :2], mask, enable_gqa=True).sum()

    x = torch.empty(1, 4096, 64, device="meta")
    plan = rematch.plan(nn.Linear(64, 256), x, loss=loss, gpu=gpu, precision="bf16-true", micro_batch=1)
    assert (plan.peak_bytes < 8 * 4096**2 * 2) == fused


@pytest.mark.parametrize(
    ("reported", "name"),
    [
        ("Tesla T4", "T4"),
        ("Tesla V100-SXM2-32GB", "V100-32GB"),
        ("NVIDIA RTX A6000", "A6000"),
        ("NVIDIA GeForce RTX 5090", "RTX5090"),
        ("AMD Instinct MI300X", "MI300X"),
    ],
)
def test_a_drivers_name_finds_the_card(reported, name):
    assert rematch.plan(nn.Linear(8, 8), torch.empty(1, 8), gpu=reported, micro_batch=1).setup.device == name


def test_a_speed_is_shown_as_a_range_around_the_prediction(stack):
    plan = rematch.plan(stack(), torch.empty(1, 8, 64), gpu="L4", micro_batch=8)
    low, high = (
        float(each.replace(",", "")) for each in re.search(r"(\S+) to (\S+) samples/s", str(plan)).groups()
    )
    assert 0.75 < low / (8 / plan.step_seconds) < 0.9 and 1.1 < high / (8 / plan.step_seconds) < 1.25


def test_the_published_runs_of_the_smallest_models():
    from plan_gpus import RUNS

    runs = [run for run in RUNS if run.name.startswith(("tinyllama", "mpt 125M", "mpt 1B"))]
    assert len(runs) == 4
    for run in runs:
        assert run.tokens / run.plan().step_seconds == pytest.approx(run.speed, rel=0.15), run.name

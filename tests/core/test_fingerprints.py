"""A fingerprint shows any difference, and tells a large one from rounding."""

import math

import pytest
import torch
from torch import nn

from rematch.recompute import fingerprint

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
SHAPES = [(7,), (64, 100), (33, 257), (3, 1 << 16)]


def gap(a, b):
    return fingerprint.gap(*fingerprint.fetch(fingerprint.fingerprints([a, b])))


def normal(shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@pytest.mark.parametrize("shape", SHAPES)
def test_distances_and_rearrangements(shape):
    x = normal(shape)
    assert not gap(x, x.clone())
    assert 3e-4 < gap(x, x * 1.001).size < 3e-3
    assert min(gap(x, -x).size, gap(x, x.flip(0)).size, gap(x, x.roll(1, -1)).size) > 0.1


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", SHAPES)
def test_one_element_shows_with_the_size_of_its_change(shape, dtype):
    x = normal(shape, dtype).abs() + 1
    for at in 0, x.numel() // 3, x.numel() - 1:
        far, near = x.clone(), x.clone()
        far.view(-1)[at] *= 1.5
        near.view(-1)[at] *= 1 + torch.finfo(dtype).eps
        assert gap(x, far).depth > 0.2
        assert 0 < gap(x, near).depth <= 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize("constant", [-math.inf, math.nan, -1e9, -1e4, -1e3])
@pytest.mark.parametrize("share", [0.1, 0.9])
def test_a_mask_hides_none_of_its_neighbours(constant, share, dtype):
    mask = normal((256, 128), seed=1).erf() < 2 * share - 1
    x, other = (normal((256, 128), dtype, seed).masked_fill(mask, constant) for seed in (2, 3))
    assert not gap(x, x.clone())
    assert gap(x, other).size > 0.3


@pytest.mark.parametrize("rows", [17, 777, 5000])
def test_rounding_in_an_almost_constant_tensor_is_not_magnified(rows):
    x = torch.ones(rows, 96)
    found = gap(x, x + 1e-5 * normal(x.shape))
    assert 2e-6 < found.size < 5e-5 and found.bias < 0.3 < 0.9 < gap(x, x * 1.00001).bias


def test_a_weight_that_is_a_witness_is_only_sampled():
    weight = normal((512, 512))
    first = fingerprint.take(weight.t(), partial=True)
    assert first.sums is None and first.sample.numel() <= 1024
    weight.mul_(1.1)
    assert fingerprint.gap(*fingerprint.fetch([first, fingerprint.take(weight.t(), first)])).size > 0.05


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
@pytest.mark.parametrize("rows", [7, 40_001])
def test_one_changed_index_and_a_swap_of_two_show(dtype, rows):
    x = nn.functional.one_hot(torch.arange(rows) % 4, 4).to(dtype)
    changed, swapped = x.clone(), x.clone()
    changed[-1, 0], swapped[1], swapped[2] = not x[-1, 0], x[2], x[1]
    assert [bool(gap(x, other)) for other in (x.clone(), changed, swapped)] == [False, True, True]


def test_a_view_that_starts_at_an_odd_byte():
    x = normal((4097,), torch.bfloat16)
    assert not gap(x[1:], x[1:].clone()) and gap(x[1:], x[:-1])

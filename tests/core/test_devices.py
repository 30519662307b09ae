"""What only a GPU shows: backward in its own thread, device generators, fused attention and cuDNN."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from core.parts import WIDTH, batch, stack, through
from trials import train, trial

pytestmark = pytest.mark.gpu


def job_on_gpu(make_middle, precision=torch.float32, **options):
    def job(on):
        def loss_of(model):
            with torch.autocast("cuda", torch.bfloat16, enabled=precision is torch.bfloat16):
                return through(model, on, x=batch(64).cuda(), **options)

        return train(stack(make_middle).cuda(), loss_of)

    return job


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_attention_with_dropout_is_healthy(precision):
    def attend(x):
        heads = x.view(1, 1, *x.shape)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1, is_causal=True)[0, 0]

    trial(job_on_gpu(lambda: attend, precision)).assert_healthy()


def test_batch_norm_statistics():
    trial(job_on_gpu(lambda: nn.BatchNorm1d(WIDTH))).assert_repaired(
        "running_mean", "repeated-side-effect", "middle."
    )


def test_the_devices_generator():
    trial(job_on_gpu(nn.Dropout, preserve_rng_state=False)).assert_repaired(
        "gradient", "randomness", "preserve_rng_state"
    )


def test_pythons_generator_from_the_backward_thread():
    trial(job_on_gpu(lambda: lambda x: x * random.random())).assert_repaired(
        "gradient", "randomness", "random"
    )

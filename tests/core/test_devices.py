"""What differs most between devices: fused attention, autocast, and whose generator a region draws from."""

import pytest
import torch
import torch.nn.functional as F

from core.parts import batch, call, stack, through
from trials import train, trial


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("half", [False, True], ids=["float32", "bfloat16"])
def test_attention_is_healthy(device, half, dropout):
    def attend(x):
        heads = x.view(1, 1, *x.shape)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=dropout, is_causal=True)[0, 0]

    def job(on):
        def loss_of(model):
            with torch.autocast(device, torch.bfloat16, enabled=half):
                return through(model, on, x=batch(64))

        return train(stack(lambda: attend), loss_of)

    trial(job).assert_healthy()


@pytest.mark.accelerator
def test_a_generator_that_torch_misses_because_no_argument_is_on_its_device(device):
    def job(on):
        def loss_of(model):
            return call(on, lambda x: model[0](x.to(device)), batch().cpu()).square().mean()

        return train(stack(torch.nn.Dropout, 1), loss_of)

    trial(job).assert_repaired("gradient", "randomness", "default generator")

"""diffusers' `enable_gradient_checkpointing`, on a U-Net and on a transformer."""

from functools import partial

import pytest
import torch

from core.parts import source_of
from trials import AMPLE, NO_ROOM, train, trial, under_budgets

diffusers = pytest.importorskip("diffusers")


def unet():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
        dropout=0.1,
    )


def denoising(model, **options):
    latents, prompt = torch.randn(2, 4, 8, 8), torch.randn(2, 3, 8)
    predicted = model(latents, torch.randint(1000, (2,)), prompt, **options).sample
    return (predicted - torch.randn_like(predicted)).square().mean()


def fit(model, loss_of, checkpointed):
    if checkpointed:
        model.enable_gradient_checkpointing()
    return train(model, loss_of)


def test_lora_scale_is_taken_back_before_the_recomputation():
    """The fault is the library's own: it applies `scale` for the length of the forward call."""
    peft = pytest.importorskip("peft")

    def run(checkpointed):
        model = unet()
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
        return fit(model, partial(denoising, cross_attention_kwargs={"scale": 0.5}), checkpointed)

    finding = trial(run).assert_repaired("gradient", "module-state", "scaling")
    assert "before the call" in finding.headline and "call backward" not in finding.fix
    assert "unscale_lora_layers" in source_of(finding, "changed here")


def test_unet_is_healthy():
    trial(lambda checkpointed: fit(unet(), denoising, checkpointed), check_rate=1).assert_healthy()


def test_unet_under_a_memory_budget():
    switched, added = under_budgets(lambda on: fit(unet(), denoising, on), (True, AMPLE), (False, NO_ROOM))
    assert switched[0] == [] and switched[1] >= 50 and added[:2] == ([], 0)


def test_transformer_that_drops_labels_inside_its_blocks_is_healthy():
    def loss_of(model):
        steps, labels = torch.randint(1000, (8,)), torch.randint(10, (8,))
        return model(torch.randn(8, 4, 4, 4), steps, labels).sample.square().mean()

    def run(checkpointed):
        model = diffusers.DiTTransformer2DModel(
            2, 8, num_layers=2, dropout=0.1, sample_size=4, num_embeds_ada_norm=10
        )
        return fit(model, loss_of, checkpointed)

    trial(run, check_rate=1).assert_healthy()

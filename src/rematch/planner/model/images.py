"""One image in each sample of a vision-language model's batch."""

import inspect
from typing import Any

import torch


def takes_images(model: Any) -> bool:
    """Whether this transformers model reads images among its tokens."""
    takes = inspect.signature(model.forward).parameters
    sees = "pixel_values" in takes and getattr(model.config, "vision_config", None) is not None
    return sees and model.main_input_name == "input_ids" and "labels" in takes


def pixels(model: Any, side: int, size: int) -> dict[str, torch.Tensor]:
    """`size` square images, in the form that the model's processor gives them."""
    vision, takes = model.config.vision_config, inspect.signature(model.forward).parameters
    channels = getattr(vision, "num_channels", None) or getattr(vision, "in_channels", 3)
    if "image_grid_thw" in takes:  # any size, cut into patches, of which squares are merged into a token
        merged = vision.spatial_merge_size
        grid = merged * max(1, round(side / (vision.patch_size * merged)))
        width = channels * vision.temporal_patch_size * vision.patch_size**2
        return {
            "pixel_values": torch.ones(size * grid**2, width),
            "image_grid_thw": torch.tensor([[1, grid, grid]] * size),
        }
    if vision.model_type == "pixtral":  # any size
        sizes = torch.tensor([[side, side]] * size)
        return {"pixel_values": torch.ones(size, channels, side, side), "image_sizes": sizes}
    if hasattr(model.config, "image_grid_pinpoints"):
        raise unknown_form(model, "it cuts images into tiles")
    fixed = getattr(vision, "image_size", side)
    if side != (fixed := fixed if isinstance(fixed, int) else fixed[0]):
        raise ValueError(f"{type(model).__name__} takes images of one size: give --image-size {fixed}")
    images_a_sample = (1,) if "pixel_attention_mask" in takes else ()
    return {"pixel_values": torch.ones(size, *images_a_sample, channels, side, side)}


def count_tokens(model: Any, side: int) -> int:
    """How many tokens an image becomes. It runs the vision tower, so call it on fake tensors."""
    output = model.base_model.get_image_features(**pixels(model, side, 1))
    features = getattr(output, "pooler_output", output)
    parts = [features] if isinstance(features, torch.Tensor) else features
    return sum(part.numel() // part.shape[-1] for part in parts)


def with_images(
    model: Any, batch: dict[str, torch.Tensor], side: int, tokens: int
) -> dict[str, torch.Tensor]:
    """The image takes `tokens` of each sample's places, after the first."""
    ids = batch["input_ids"]
    ids[:, 1 : 1 + tokens] = model.config.image_token_id
    takes = inspect.signature(model.forward).parameters
    kinds = [name for name in ("mm_token_type_ids", "token_type_ids") if name in takes]
    marks = {name: (ids == model.config.image_token_id).long() for name in kinds}
    return batch | marks | pixels(model, side, len(ids))


def unknown_form(model: Any, reason: str) -> ValueError:
    return ValueError(
        f"cannot make up an image for {type(model).__name__} ({reason}): plan the training script, or use a "
        'factory that returns a "batch" too'
    )

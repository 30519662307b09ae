"""Finding a model's linear layers and its head, and putting another layer in the place of one."""

from torch import nn

from rematch._torch.modules import children
from rematch.planner.model import huggingface


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Those that are called as modules. `nn.MultiheadAttention` only reads the weight of its `out_proj`."""
    uncalled = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    return {
        name: module
        for name, module in model.named_modules()
        if name and (isinstance(module, nn.Linear) or is_transposed(module)) and module not in uncalled
    }


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight has a row for each input."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def head_of(model: nn.Module) -> nn.Module | None:
    """The layer that makes the logits: the one that transformers names, else the last linear layer."""
    inner = huggingface.pretrained_inside(model)
    if inner and (head := inner.get_output_embeddings()) is not None:
        return head
    name, last = next(reversed(linear_layers(model).items()), ("", None))
    # A layer inside a numbered block is no head, though a numbered layer of a Sequential may be.
    return None if any(part.isdigit() for part in name.split(".")[:-1]) else last


def all_but_head(model: nn.Module) -> dict[str, nn.Module]:
    head = head_of(model)
    inside = set(head.modules()) if head is not None else set()
    return {name: layer for name, layer in linear_layers(model).items() if layer not in inside}


def put(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> None:
    """Under each name of a module that has several."""
    for held in [children(module) for module in model.modules()]:
        held.update({name: replacements[child] for name, child in held.items() if child in replacements})

"""Finding a script's models among the objects of its process."""

import gc
from collections.abc import Iterable

import torch
from torch import nn

from rematch._torch.absent_gpu import on_card
from rematch._torch.modules import CHILDREN, PARAMETERS, children, class_name
from rematch._torch.wrappers import unwrap


def live_models() -> list[nn.Module]:
    """As `live_roots`, without their wrappers."""
    return list(dict.fromkeys(map(unwrap, live_roots())))


def live_roots() -> list[nn.Module]:
    """The modules with parameters that no other module holds. The largest comes first."""
    modules = [
        item
        for item in gc.get_objects()
        if issubclass(type(item), nn.Module) and {CHILDREN, PARAMETERS} <= vars(item).keys()
    ]
    held = {id(child) for module in modules for child in children(module).values()}
    return sorted(
        (module for module in modules if id(module) not in held and size_of(module)),
        key=size_of,
        reverse=True,
    )


class Together(nn.Module):
    """Modules that train as one model, although the script keeps them apart. Plans name them by class and size."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        super().__init__()
        for at, model in enumerate(
            sorted(map(unwrap, models), key=lambda one: (-size_of(one), class_name(one)))
        ):
            self.add_module(f"{class_name(model)}_{at}", model)


def size_of(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def holding(models: Iterable[nn.Module], parameters: Iterable[object]) -> list[nn.Module]:
    wanted = set(map(id, parameters))
    return [model for model in models if any(id(parameter) in wanted for parameter in model.parameters())]


def is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def tensors_of(models: Iterable[nn.Module]) -> list[torch.Tensor]:
    found = {id(tensor): tensor for model in models for tensor in (*model.parameters(), *model.buffers())}
    return list(found.values())


def loose_storages(models: Iterable[nn.Module], shows_card: bool) -> dict[int, int]:
    """Bytes by address of the real tensors that belong to no model, on the device that the script trains on."""
    device = "cuda" if torch.cuda.is_initialized() else "cpu"

    def storages(tensors: Iterable[torch.Tensor]) -> dict[int, int]:
        plain = (tensor for tensor in tensors if type(tensor) in (torch.Tensor, nn.Parameter))
        found = (t.untyped_storage() for t in plain if t.layout == torch.strided and t.device.type == device)
        # One that cannot be resized is NumPy's memory or a mapped file.
        held = (item for item in found if (item in on_card if shows_card else item.resizable()))
        return {item.data_ptr(): item.nbytes() for item in held}

    owned = storages(tensors_of(models))
    return {address: size for address, size in storages(gc.get_objects()).items() if address not in owned}

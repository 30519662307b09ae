"""The tensors inside nested lists, tuples and mappings."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

SEQUENCES = (list, tuple)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, SEQUENCES):
        return [tensor for item in value if type(item) is not int for tensor in tensors_in(item)]
    if isinstance(value, torch.Tensor):
        return [value]
    return tensors_in(tuple(value.values())) if isinstance(value, Mapping) else []


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping) and tensors_in(value):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value

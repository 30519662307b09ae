"""The tensors inside a script's own containers, which keep their classes: outputs, batches and arguments."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

Place = tuple[Any, ...]  # the keys, indices and attribute names that lead to a value
_DEEPEST = 6


def places(value: Any, kind: Any = torch.Tensor, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(value, kind):
        yield place, value
    elif len(place) < _DEEPEST:
        for key, item in _parts(value).items():
            yield from places(item, kind, (*place, key))


def rebuilt(value: Any, change: Callable[[Any], Any], kind: Any = torch.Tensor, depth: int = 0) -> Any:
    """A copy with `change` of each instance of `kind`. What holds none is shared."""
    if isinstance(value, kind):
        return change(value)
    parts = _parts(value) if depth < _DEEPEST else {}
    new = {key: rebuilt(item, change, kind, depth + 1) for key, item in parts.items()}
    if all(new[key] is item for key, item in parts.items()):
        return value
    if isinstance(value, list | tuple):
        return type(value)(*new.values()) if hasattr(value, "_fields") else type(value)(list(new.values()))
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return new
    made = copy.copy(value)
    if isinstance(made, MutableMapping):
        for key, item in new.items():  # transformers' outputs refuse `update`
            made[key] = item
    else:
        vars(made).update(new)
    return made


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return (
            {}
            if value and type(value[0]) in (int, float, str) and len(value) > 64
            else dict(enumerate(value))
        )
    # Do not enter callables, modules or key-value caches (objects with `get_seq_length`).
    if callable(value) or isinstance(value, nn.Module) or hasattr(value, "get_seq_length"):
        return {}
    own = getattr(value, "__dict__", {})
    is_record = dataclasses.is_dataclass(value) or any(
        isinstance(value, torch.Tensor | Slot) for value in own.values()
    )
    return own if is_record else {}


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands in a container for the tensor with this number."""

    number: int

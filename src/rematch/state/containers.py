"""Looking into the program's containers and plain objects, without running any of its code."""

from collections import deque
from collections.abc import Iterator
from types import MemberDescriptorType
from typing import Any

from torch import Tensor, nn

from rematch.state.change import ATOMS, MISSING, Path
from rematch.state.search import bounds

_SEQUENCES = (list, tuple, deque, set, frozenset)


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's `__dict__`, or an empty one."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except Exception:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def slots_of(value: Any) -> list[tuple[str, Any]]:
    classes = (vars(base) for base in type(value).__mro__ if "__slots__" in vars(base))
    return [item for scope in classes for item in scope.items() if type(item[1]) is MemberDescriptorType]


def read_slot(slot: Any, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return MISSING


def children(value: Any) -> dict[Any, Any] | None:
    """A container's items, or a plain object's attributes. None for atoms, tensors, modules and opaque objects."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict(dict.items(value))
    if issubclass(kind, _SEQUENCES):
        return dict(enumerate(value))
    if kind in ATOMS or issubclass(kind, Tensor | nn.Module) or bounds.is_opaque(kind):
        return None
    return attributes_of(value) | {name: read_slot(slot, value) for name, slot in slots_of(value)}


def tensors_in(value: Any, path: Path, seen: set[int], depth: int = 6) -> Iterator[tuple[Tensor, Path]]:
    """Each tensor behind `value` whose id is not in `seen`, with its path. `seen` gains all that is visited."""
    if type(value) in ATOMS or id(value) in seen or not depth:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value, path
    step = path.item if issubclass(type(value), (dict, *_SEQUENCES)) else path.attribute
    for key, child in (children(value) or {}).items():
        yield from tensors_in(child, step(key), seen, depth - 1)


def leaves(value: Any) -> list[Any]:
    """What lies in nested lists, tuples and dicts, such as an op's arguments or a function's outputs."""
    if isinstance(value, tuple | list | dict):
        return [
            leaf
            for child in (dict.values(value) if isinstance(value, dict) else value)
            for leaf in leaves(child)
        ]
    return [value]

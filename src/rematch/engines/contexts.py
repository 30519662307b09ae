"""What the context of a recomputation holds, so that one pass does not use it up for the next."""

from __future__ import annotations

import enum
from collections import deque
from types import ModuleType
from typing import Any

from torch import Tensor

from rematch.state.change import ATOMS, same
from rematch.state.containers import attributes_of
from rematch.state.search import bounds

_MOST_CONTAINERS = 4096


class Contents:
    """The items of every container and the attributes of every plain object behind `root`, one level each.

    It copies no tensor, and enters nothing that can be called, such as a module.
    """

    def __init__(self, root: Any) -> None:
        self._held: list[tuple[Any, list[Any]]] = []
        todo, seen = deque([root]), set()
        while todo and len(self._held) < _MOST_CONTAINERS:
            value = todo.popleft()
            kind = type(value)
            if kind in ATOMS or id(value) in seen or issubclass(kind, Tensor | ModuleType | enum.Enum):
                continue
            seen.add(id(value))
            if issubclass(kind, dict):
                self._held.append((value, list(value.items())))
                todo += value.values()
            elif issubclass(kind, list | deque):
                self._held.append((value, list(value)))
                todo += value
            elif issubclass(kind, tuple):
                todo += value
            elif value is root or not (callable(value) or bounds.is_opaque(kind)):
                todo += [] if bounds.is_service(attributes_of(value)) else [attributes_of(value)]

    def put_back(self) -> None:
        for container, items in self._held:
            if _holds(container, items):
                continue
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(items)


def _holds(container: Any, items: list[Any]) -> bool:
    now = list(container.items() if isinstance(container, dict) else container)
    return len(now) == len(items) and all(map(same, now, items))

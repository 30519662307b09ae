"""Catching an engine's calls of the modules that it was given, without replacing those modules."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from rematch._torch.functions import MODULE_CALL, call_unwatched
from rematch.state.change import MISSING


class Door(NamedTuple):
    """One way into a module: calling it, or its `forward`."""

    module: nn.Module
    name: str = MODULE_CALL

    @property
    def key(self) -> tuple[int, str]:
        return id(self.module), self.name

    @property
    def function(self) -> Any:
        """What the door leads to, while it has no trap."""
        module = self.module
        if self.name != MODULE_CALL:
            return getattr(module, self.name)
        return module if type(module).__call__ is nn.Module.__call__ else nn.Module.__call__.__get__(module)


class _Thread(threading.local):
    open: tuple[Traps, ...] = ()


_thread = _Thread()


class Traps:
    """Attributes on module instances that send this thread's calls to `on_call`.

    They are there only while the engine's own code runs. No snapshot, compiler or copy of a module meets one.
    """

    def __init__(self, on_call: Callable[[Door, Any, Any], Any]) -> None:
        self._on_call, self._thread = on_call, threading.get_ident()
        self._set: list[tuple[Door, Any]] = []  # each with what its trap has displaced

    @property
    def doors(self) -> list[Door]:
        return [door for door, _ in self._set]

    @contextmanager
    def only(self, doors: Iterable[Door]) -> Iterator[None]:
        earlier, outer = self.doors, _thread.open
        self._move_to(doors)
        others = tuple(one for one in outer if one is not self)
        _thread.open = (*others, self) if self._set else others
        try:
            yield
        finally:
            _thread.open = outer
            self._move_to(earlier)

    def _move_to(self, doors: Iterable[Door]) -> None:
        while self._set:
            (module, name), displaced = self._set.pop()
            if displaced is MISSING:
                vars(module).pop(name, None)
            else:
                vars(module)[name] = displaced
        for door in doors:
            scope = vars(door.module)
            displaced = scope.get(door.name, MISSING)
            scope[door.name] = partial(self._sprung, door, displaced)
            self._set.append((door, displaced))

    def _sprung(self, door: Door, displaced: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == self._thread and self._set:
            return self._on_call(door, args, kwargs)
        if displaced not in (MISSING, None):
            return displaced(*args, **kwargs)
        stock = call_unwatched if door.name == MODULE_CALL else getattr(type(door.module), door.name)
        return stock(door.module, *args, **kwargs)


def without_traps(function: Callable[..., Any], *args: Any) -> Any:
    if not _thread.open:
        return function(*args)
    with ExitStack() as stack:
        for traps in reversed(_thread.open):
            stack.enter_context(traps.only(()))
        return function(*args)

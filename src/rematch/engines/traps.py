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


class EntryPoint(NamedTuple):
    """One way into a module: calling it, or its `forward`."""

    module: nn.Module
    name: str = MODULE_CALL

    @property
    def key(self) -> tuple[int, str]:
        return id(self.module), self.name

    @property
    def function(self) -> Any:
        """The callable behind this entry point. Read it only while no trap is set there."""
        module = self.module
        if self.name != MODULE_CALL:
            return getattr(module, self.name)
        return module if type(module).__call__ is nn.Module.__call__ else nn.Module.__call__.__get__(module)


class _Thread(threading.local):
    open: tuple[Traps, ...] = ()


thread = _Thread()


class Traps:
    """Attributes on module instances that send this thread's calls to `on_call`.

    They are there only while the engine's own code runs. No snapshot, compiler or copy of a module meets one.
    """

    def __init__(self, on_call: Callable[[EntryPoint, Any, Any], Any]) -> None:
        self._on_call, self._thread = on_call, threading.get_ident()
        self._set: list[tuple[EntryPoint, Any]] = []  # each with what its trap has displaced

    @property
    def entry_points(self) -> list[EntryPoint]:
        return [entry_point for entry_point, _ in self._set]

    @contextmanager
    def only(self, entry_points: Iterable[EntryPoint]) -> Iterator[None]:
        earlier, outer = self.entry_points, thread.open
        self._move_to(entry_points)
        others = tuple(traps for traps in outer if traps is not self)
        thread.open = (*others, self) if self._set else others
        try:
            yield
        finally:
            thread.open = outer
            self._move_to(earlier)

    def _move_to(self, entry_points: Iterable[EntryPoint]) -> None:
        while self._set:
            (module, name), displaced = self._set.pop()
            if displaced is MISSING:
                vars(module).pop(name, None)
            else:
                vars(module)[name] = displaced
        for entry_point in entry_points:
            scope = vars(entry_point.module)
            displaced = scope.get(entry_point.name, MISSING)
            scope[entry_point.name] = partial(self._intercept, entry_point, displaced)
            self._set.append((entry_point, displaced))

    def _intercept(self, entry_point: EntryPoint, displaced: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == self._thread and self._set:
            return self._on_call(entry_point, args, kwargs)
        if displaced not in (MISSING, None):
            return displaced(*args, **kwargs)
        stock = (
            call_unwatched
            if entry_point.name == MODULE_CALL
            else getattr(type(entry_point.module), entry_point.name)
        )
        return stock(entry_point.module, *args, **kwargs)


def without_traps(function: Callable[..., Any], *args: Any) -> Any:
    if not thread.open:
        return function(*args)
    with ExitStack() as stack:
        for traps in reversed(thread.open):
            stack.enter_context(traps.only(()))
        return function(*args)

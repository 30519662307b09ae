"""Which Functions may recompute, and which of the modules that they are given they may call."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from rematch._support.origin import Origin, of_file
from rematch._torch.modules import children
from rematch.engines import dialects
from rematch.engines.traps import EntryPoint
from rematch.state.search.code import mentions

_TURNS_GRAD_ON = frozenset({"enable_grad", "set_grad_enabled", "vjp"})
_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_DEEPEST = 3  # helpers behind helpers


class FunctionKind:
    """A Function whose backward is not torch's own.

    Its bytecode suggests which modules its backward may call, and the calls that are observed confirm it.
    """

    def __init__(self, cls: type) -> None:
        self.dialect = dialects.of_function(cls)
        self.names = _names([getattr(cls, "backward", None), getattr(cls, "vjp", None)], cls)
        self.turns_grad_on = not _TURNS_GRAD_ON.isdisjoint(self.names)
        self.idle: Any = WeakIdKeyDictionary()  # modules that its backward does not call again
        self._names_for: dict[type, frozenset[str]] = {}

    def names_for(self, module: nn.Module) -> frozenset[str]:
        """What backward mentions, and those methods of the module that it may call, such as `backward_pass`."""
        kind = type(module)
        if kind not in self._names_for:
            methods = [inspect.getattr_static(kind, name, None) for name in self.names - {"forward"}]
            self._names_for[kind] = self.names | _names(methods, kind)
        return self._names_for[kind]

    def may_recompute(self, args: Sequence[Any]) -> bool:
        """Gradients may also be turned on by a module's method, or by an object that recomputes for it."""
        found = [
            self.names,
            *(self.names_for(module) for top in modules_among(args) for module in _members(top)),
        ]
        helpers = {type(arg) for arg in args if not isinstance(arg, nn.Module | Tensor)}
        found += [_names(vars(kind).values(), kind) for kind in helpers]
        return not all(map(_TURNS_GRAD_ON.isdisjoint, found))

    def entry_points(self, modules: Sequence[nn.Module]) -> list[EntryPoint]:
        """A forward may call what it was given, or its parts. A reversible one calls blocks in a list."""
        entry_points = [
            EntryPoint(module, "forward")
            for module in modules
            if not isinstance(module, nn.ModuleList | nn.ModuleDict)
        ]
        for member in (module for top in modules for module in _members(top)):
            entry_points += [
                EntryPoint(member),
                *(EntryPoint(child) for child in children(member).values() if child is not None),
            ]
        return list({entry_point.key: entry_point for entry_point in entry_points}.values())

    def parts(self, module: nn.Module, is_flagged: bool) -> list[EntryPoint]:
        """The children that backward may call in place of `module`: those it names, or all if `module` got a flag."""
        names = self.names_for(module)
        named = [
            item
            for name, item in children(module).items()
            if item is not None and (is_flagged or name in names)
        ]
        return [EntryPoint(member) for item in named for member in _members(item)]


# None for an ordinary Function.
known: weakref.WeakKeyDictionary[type, FunctionKind | None] = weakref.WeakKeyDictionary()


def judge(cls: Any, args: Sequence[Any]) -> FunctionKind | None:
    """Decide at a Function's first call whether it may recompute. `safety_net.py` reports any that this misses."""
    known[cls] = None
    with suppress(Exception):
        if _is_programs(inspect.unwrap(cls.forward)) and (found := FunctionKind(cls)).may_recompute(args):
            known[cls] = found
    return known[cls]


def suspect(cls: Any) -> None:
    """Follow this Function from now on: its backward built a graph, whatever `judge` read in its code."""
    if known.get(cls) is None and _is_programs(inspect.unwrap(cls.forward)):
        known[cls] = FunctionKind(cls)


def modules_among(args: Iterable[Any]) -> list[nn.Module]:
    flat = (item for arg in args for item in (arg if type(arg) in (list, tuple) else [arg]))
    return [module for module in flat if isinstance(module, nn.Module)]


def _members(module: nn.Module) -> Iterator[nn.Module]:
    """The module, and what it holds if it is a container."""
    yield module
    for child in children(module).values() if isinstance(module, _CONTAINERS) else ():
        if child is not None:
            yield from _members(child)


def _is_programs(function: Any) -> bool:
    return type(function) is FunctionType and of_file(function.__code__.co_filename) is not Origin.PLATFORM


def _names(functions: Iterable[Any], owner: type) -> frozenset[str]:
    found: set[str] = set()
    for _ in range(_DEEPEST):
        helpers: list[Any] = []
        for function in functions:
            function = getattr(function, "__func__", function)
            if type(function) is not FunctionType:
                continue
            if "decorate_context" in function.__code__.co_name:  # as `@torch.enable_grad()` makes
                cells = [cell.cell_contents for cell in function.__closure__ or ()]
                found.update(type(getattr(cell, "__self__", cell)).__name__ for cell in cells)
            function = inspect.unwrap(function)
            if _is_programs(function):
                used = mentions(function.__code__)
                outer = [function.__globals__.get(name) for name in used.globals]
                holders = [*owner.__mro__, *(item for item in outer if isinstance(item, type | ModuleType))]
                helpers += outer + [
                    vars(holder).get(name) for holder in holders for name in used.names - {"forward"}
                ]
                found.update(used.names, used.globals)
        functions = [helper for helper in helpers if helper is not None]
    return frozenset(found)

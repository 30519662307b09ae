"""The walk that runs at every call, over what the call was handed: its arguments, partials and closures.

It stops at what outlives the call (modules, classes, the code of functions) and lists those as roots.
`cache.py` goes on from the roots.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from rematch._support.origin import is_platform_module
from rematch._torch.modules import children, identity
from rematch._torch.threadstate import FUNCTION_MODES, Unobserved, is_observer
from rematch.state.change import ATOMS, Path, Root
from rematch.state.containers import attributes_of, slots_of
from rematch.state.kinds.references import named
from rematch.state.kinds.tensors import is_input
from rematch.state.search import bounds
from rematch.state.search.code import ANY_NAME, Names
from rematch.state.search.walk import Walk, is_decorated

_NO_NAMES = Names()


class _Mentioned:
    """The names that the region's code mentions, for scopes that are listed before those are known."""

    names = _NO_NAMES

    def __contains__(self, name: object) -> bool:
        return name in self.names.mentioned


class ArgumentWalk(Walk):
    def __init__(self) -> None:
        super().__init__(_NO_NAMES, is_per_call=True)
        self.roots: list[tuple[Any, Path]] = []
        # The marks of the places that the cached search left to this walk.
        self.visited: set[Hashable] = set()
        self._mentioned = _Mentioned()
        self._waiting: list[tuple[str, Callable[[], None]]] = []

    @classmethod
    def of_call(
        cls, fn: Any, args: Sequence[Any], kwargs: dict[str, Any], holds_little: bool
    ) -> ArgumentWalk:
        """`holds_little` is for an engine that lets go of the inputs, so that a snapshot must too."""
        arguments = cls()
        with Unobserved():
            arguments.push(fn, Path(Root.OUTER, "self"))
            bound = len(fn.args) if type(fn) is partial else 0
            callee = fn.func if bound else fn
            for index, arg in enumerate(args, bound):
                if type(arg) not in ATOMS:
                    path = Path(Root.ARGUMENT, (callee, index))
                    if isinstance(arg, Tensor) and is_input(arg, path, holds_little):
                        arguments.inputs.append((arg, path))
                        arguments.attributes(arg, path)
                    else:
                        arguments.push(arg, path)
            arguments.keywords(kwargs)
            for mode in FUNCTION_MODES.read() if FUNCTION_MODES.size() else ():
                if not is_observer(mode):
                    arguments.push(mode, Path(Root.AMBIENT, type(mode).__name__))
            arguments.finish()
        return arguments

    def first_module(self) -> nn.Module | None:
        return next((root for root, _ in self.roots if isinstance(root, nn.Module)), None)

    def anchors(self) -> list[Any]:
        """What tells this call's site from others: the code of its first two functions, and its first module."""
        anchors: list[Any] = [root.__code__ for root, _ in self.roots if type(root) is types.FunctionType][:2]
        module = self.first_module()
        while type(module) in (nn.Sequential, nn.ModuleList) and module:  # Slicing makes these anew.
            module = next(iter(children(module).values()))
        return anchors if module is None else [*anchors, identity(module)]

    def learn(self, names: Names) -> None:
        """Go on behind the attributes that the region's code turns out to mention."""
        self.names = self._mentioned.names = names
        self.finish()
        while due := [pair for pair in self._waiting if pair[0] in names.mentioned]:
            self._waiting = [pair for pair in self._waiting if pair[0] not in names.mentioned]
            for _, visit in due:
                visit()
            self.finish()

    def close(self) -> None:
        """Drop the pending visits to attributes that no code mentions."""
        self._waiting.clear()

    def defer(self, mark: Hashable, visit: Callable[[Walk], None], always: bool = False) -> bool:
        return False

    def cell(self, cell: types.CellType, name: str, by_user: bool) -> None:
        self.add_cell(cell, name)

    def attributes(self, value: Any, path: Path) -> None:
        """Every attribute of an argument is watched, and of another object those that code mentions."""
        found, kind = attributes_of(value), type(value)
        if not found and isinstance(value, Tensor):
            return
        if not is_platform_module(kind.__module__):
            self.push(kind, path)
        is_plain = not bounds.is_service(found)
        is_whole = is_plain and path.root is not Root.OUTER
        self.references.add_scope(found, named(path, None) if is_whole else named(path, self._mentioned))
        for name, item in list(found.items()):
            where = path.attribute(name)
            if is_whole:
                self.add_entry(found, name, where, follow=isinstance(item, Tensor))
                if type(item) not in ATOMS:
                    self._waiting.append((name, partial(self.push, item, where)))
            else:
                watch = partial(self.add_entry, found, name, where)
                is_dynamic = is_plain and type(item) in ATOMS
                self._waiting += [(word, watch) for word in (name, ANY_NAME)[: 1 + is_dynamic]]
        for name, slot in slots_of(value):
            self._waiting.append((name, partial(self.slot, value, slot, path.attribute(name))))

    def code(self, function: types.FunctionType, path: Path) -> None:
        self.roots.append((function, path))

    def module(self, value: nn.Module, path: Path) -> None:
        self.roots.append((value, path))

    def cls(self, value: type, path: Path) -> None:
        self.roots.append((value, path))

    def package(self, value: types.ModuleType, path: Path) -> None:
        self.roots.append((value, path))

    def function(self, value: types.FunctionType, path: Path) -> None:
        if is_decorated(value):
            self.roots.append((value, path))
        else:
            self.open_function(value, path)

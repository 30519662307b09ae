"""Finding the data that a call is handed: its arguments, partials and closures.

This walk runs at every call, so it stops at what outlives the call (modules, classes, the code of
functions) and lists those as roots. `reach.py` goes on from the roots, and its result is cached.
"""

from __future__ import annotations

import contextvars
import functools
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from rematch._support.origin import Origin, of_file
from rematch._torch import modules as module_internals
from rematch._torch.tensors import is_sharded, is_zero3
from rematch.state.change import ATOMS, MISSING, Path, Root
from rematch.state.kinds import streams, values
from rematch.state.kinds.references import Detached, Place, References, contents, named
from rematch.state.kinds.tensors import LARGEST_COPY, TensorIndex, is_input
from rematch.state.search import bounds

_VISITORS = (
    (Tensor, "tensor"),
    (nn.Module, "module"),
    (type, "cls"),
    (types.ModuleType, "package"),
    (types.FunctionType, "function"),
    (functools.partial, "partial"),
    (types.MethodType | types.BuiltinMethodType, "method"),
    (staticmethod | classmethod | property | functools.cached_property | weakref.ref, "wrapper"),
    (dict, "mapping"),
    (list | deque | set, "sequence"),
    (tuple | frozenset, "fixed"),
    (contextvars.ContextVar | threading.local, "variable"),
)
visitor_names: dict[type, str] = {}


def _visitor_name(kind: type) -> str:
    numpy = sys.modules.get("numpy")
    if streams.is_stream_type(kind):
        return "stream"
    if numpy is not None and kind is numpy.ndarray:
        return "array"
    name = next((name for base, name in _VISITORS if issubclass(kind, base)), None)
    return name or ("opaque" if bounds.is_opaque(kind) else "instance")


class Walk:
    def __init__(self) -> None:
        self.references = References()
        self.tensors = TensorIndex()
        self.inputs: list[tuple[Tensor, Path]] = []
        self.streams: list[streams.Stream] = []
        self.arrays: list[values.Value] = []
        self.locals: list[tuple[Any, Path]] = []
        self.variables: dict[str, Path] = {}  # where each context variable was found, by its own name
        self.consumables: list[tuple[str, Path]] = []
        self.roots: list[tuple[Any, Path]] = []
        self.compiled = self.scripted = self.zero3 = False
        self.seen: set[int] = set()
        self.todo: deque[tuple[Any, Path]] = deque()

    def add_call(self, fn: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        self.push(fn, Path(Root.OUTER, "self"))
        bound = len(fn.args) if type(fn) is functools.partial else 0
        callee = fn.func if bound else fn
        for index, arg in enumerate(args, bound):
            if type(arg) not in ATOMS:
                path = Path(Root.ARGUMENT, (callee, index))
                if isinstance(arg, Tensor) and is_input(arg, path):
                    self.inputs.append((arg, path))
                else:
                    self.push(arg, path)
        self._keywords(kwargs)

    def push(self, value: Any, path: Path) -> None:
        if type(value) not in ATOMS and id(value) not in self.seen and id(value) not in bounds.excluded:
            self.seen.add(id(value))
            self.todo.append((value, path))

    def finish(self) -> None:
        todo = self.todo
        while todo:
            value, path = todo.popleft()
            if len(self.seen) > bounds.MOST_OBJECTS:
                raise bounds.too_many(path)
            kind = type(value)
            name = visitor_names.get(kind) or visitor_names.setdefault(kind, _visitor_name(kind))
            getattr(self, name)(value, path)

    def keep(self, value: Any, path: Path) -> Any:
        """Follow `value`, and return what a snapshot should hold for it."""
        if path.root is not Root.ARGUMENT and issubclass(type(value), Tensor) and not value.is_leaf:
            stand_in = Detached(value)
            self.push(stand_in.values, path)
            return stand_in
        self.push(value, path)
        return value

    def entry(
        self, mapping: dict[Any, Any], key: Any, path: Path, owner: type | None = None, follow: bool = True
    ) -> None:
        value = dict.get(mapping, key, MISSING)
        self.references.add_entry(mapping, key, self.keep(value, path) if follow else value, path, owner)

    def cell(self, cell: types.CellType, name: str, by_user: bool = True) -> None:
        value = contents(cell)
        kept = value if type(value) in ATOMS else self.keep(value, Path(Root.OUTER, name))
        self.references.add_cell(cell, name, kept)

    def place(self, read: Callable[[], Any], write: Callable[[Any], object], path: Path) -> None:
        self.references.add_place(Place(read, write, path), self.keep(read(), path))

    def _keywords(self, kwargs: dict[str, Any]) -> None:
        for name, value in kwargs.items():
            if type(value) not in ATOMS:
                self.push(value, Path(Root.ARGUMENT, name))

    # One visitor for each sort of value.

    def module(self, value: Any, path: Path) -> None:
        self.roots.append((value, path))

    def cls(self, value: Any, path: Path) -> None:
        self.roots.append((value, path))

    def package(self, value: Any, path: Path) -> None:
        self.roots.append((value, path))

    def code(self, function: types.FunctionType, path: Path) -> None:
        self.roots.append((function, path))

    def tensor(self, value: Tensor, path: Path) -> None:
        if is_sharded(value):
            self.zero3 |= is_zero3(value)
        else:
            self.tensors.add(value, path)

    def stream(self, value: Any, path: Path) -> None:
        self.streams.append(streams.stream(value, path))

    def array(self, value: Any, path: Path) -> None:
        if value.nbytes <= LARGEST_COPY and value.flags.writeable and not value.dtype.hasobject:
            self.arrays.append(values.array(value, path))

    def opaque(self, value: Any, path: Path) -> None:
        self.scripted |= module_internals.is_scripted(type(value))
        self.push(module_internals.python_behind(value), path)
        if bounds.is_consumable(type(value)):
            self.consumables.append((type(value).__name__, path))

    def partial(self, value: Any, path: Path) -> None:
        self.push(value.func, path)
        for index, arg in enumerate(value.args):
            self.push(arg, Path(Root.ARGUMENT, (value.func, index)) if path.root is not Root.MODULE else path)
        self._keywords(value.keywords)

    def method(self, value: Any, path: Path) -> None:
        if not isinstance(value.__self__, types.ModuleType):
            self.push(value.__self__, path)
        self.push(getattr(value, "__func__", None), path)

    def wrapper(self, value: Any, path: Path) -> None:
        if isinstance(value, weakref.ref):
            self.push(weakref.ref.__call__(value), path)
        for name in ("__func__", "fget", "fset", "func"):
            self.push(getattr(value, name, None), path)

    def function(self, value: types.FunctionType, path: Path) -> None:
        if is_decorated(value):
            self.roots.append((value, path))
        else:
            self.open_function(value, path)

    def open_function(self, value: types.FunctionType, path: Path) -> None:
        code, cells = value.__code__, value.__closure__
        origin = of_file(code.co_filename)
        if origin is Origin.PLATFORM or bounds.is_driver(value.__module__):
            self.compiled |= module_internals.is_compiled(value)
            self._look_through(dict(zip(code.co_freevars, map(contents, cells or ()), strict=True)), path)
            return
        for name, cell in zip(code.co_freevars, cells or (), strict=True):
            self.cell(cell, name, origin is Origin.USER)
        if value.__defaults__ and not ATOMS.issuperset(map(type, value.__defaults__)):
            for name, default in zip(
                code.co_varnames[: code.co_argcount][::-1], value.__defaults__[::-1], strict=False
            ):
                self.push(default, Path(Root.OUTER, name))
        for name, default in (value.__kwdefaults__ or {}).items():
            self.push(default, Path(Root.OUTER, name))
        self.code(value, path)

    def _look_through(self, closure: dict[str, Any], path: Path) -> None:
        """A decorator or wrapper of torch's: only what it calls, and with which keywords, is the user's."""
        if closure.keys() == {"start", "end", "functions"}:  # one segment of `checkpoint_sequential`
            closure = dict(enumerate(closure["functions"][closure["start"] : closure["end"] + 1]))  # type: ignore[arg-type]
        if type(closure.get("kwargs")) is dict:
            self._keywords(closure["kwargs"])
        for value in closure.values():
            if callable(value) and not isinstance(value, type):
                self.push(value, path)

    def fixed(self, value: Any, path: Path) -> None:
        if self._fits(value, value, path):
            for index, item in enumerate(value):
                if type(item) not in ATOMS:
                    self.push(item, path.item(index))

    def sequence(self, value: Any, path: Path) -> None:
        if self._fits(value, value, path):
            items = tuple(value)
            if not ATOMS.issuperset(map(type, items)):
                items = tuple(self.keep(item, path.item(index)) for index, item in enumerate(items))
            self.references.add_sequence(value, items, path)
        elif isinstance(value, list):
            self.references.add_log(value, len(value), path)

    def mapping(self, value: dict[Any, Any], path: Path) -> None:
        if self._fits(value, dict.values(value), path):
            self.references.add_scope(value, lambda key, _: path.item(key))
            for key in self.references.scopes[-1].keys:
                self.entry(value, key, path.item(key))

    def _fits(self, container: Any, items: Any, path: Path) -> bool:
        size = len(container)
        if size <= bounds.MOST_ITEMS or (
            size <= bounds.MOST_PLAIN_ITEMS and ATOMS.issuperset(map(type, items))
        ):
            return True
        bounds.warn_too_long(container, path)
        return False

    def instance(self, value: Any, path: Path) -> None:
        """An argument was handed to the region, so all of it is watched. Anything else is a root."""
        attributes = attributes_of(value)
        is_handed = path.root is not Root.OUTER or not type(value).__weakrefoffset__
        if not is_handed or (type(value).__weakrefoffset__ and bounds.is_service(attributes)):
            self.roots.append((value, path))
        elif not bounds.is_service(attributes):
            self.push(type(value), path)
            self.references.add_scope(attributes, named(path, None))
            for name in self.references.scopes[-1].keys:
                self.entry(attributes, name, path.attribute(name))
            for name, slot in slots_of(value):
                self.slot(value, slot, path.attribute(name))

    def slot(self, value: Any, slot: Any, path: Path) -> None:
        self.place(
            functools.partial(_read_slot, slot, value), functools.partial(_write_slot, slot, value), path
        )

    def variable(self, variable: Any, path: Path) -> None:
        """Watch what a context variable or a thread-local holds in this thread, at this call."""
        if isinstance(variable, contextvars.ContextVar):
            self.variables[variable.name] = path
            self.push(variable.get(None), Path(Root.AMBIENT, variable.name))
            return
        path = Path(Root.AMBIENT, path.step if isinstance(path.step, str) else "threading.local")
        self.locals.append((variable, path))
        for key, value in vars(variable).items():
            self.push(value, path.attribute(key))


def is_decorated(function: types.FunctionType) -> bool:
    """Whether a library wrapped this when its class or module was defined. Its closure then lasts too."""
    is_wrapper = "__wrapped__" in vars(function) and "<locals>" not in function.__qualname__
    return is_wrapper and of_file(function.__code__.co_filename) is Origin.LIBRARY


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's `__dict__`, without running any code of its own."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except Exception:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def slots_of(value: Any) -> list[tuple[str, Any]]:
    classes = (vars(base) for base in type(value).__mro__ if "__slots__" in vars(base))
    return [
        item for scope in classes for item in scope.items() if type(item[1]) is types.MemberDescriptorType
    ]


def _read_slot(slot: Any, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return MISSING


def _write_slot(slot: Any, owner: Any, value: Any) -> None:
    if value is MISSING:
        slot.__delete__(owner)
    else:
        slot.__set__(owner, value)

"""Visiting values and listing the places in them. `arguments.py` and `reach.py` each make one such walk."""

from __future__ import annotations

import abc
import contextvars
import enum
import functools
import sys
import threading
import types
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Container, Hashable
from typing import Any

from torch import Tensor, nn

from rematch._support.origin import Origin, is_platform_module, of_file
from rematch._torch import distributed
from rematch._torch import modules as module_internals
from rematch._torch.tensors import is_dense, is_sharded, is_weight, is_zero3
from rematch._torch.threadstate import Unobserved
from rematch.state.change import ATOMS, MISSING, Label, Path, Root
from rematch.state.containers import attributes_of, read_slot
from rematch.state.kinds import streams, values
from rematch.state.kinds.copies import LARGEST_GUESS, SMALL
from rematch.state.kinds.references import Detached, Place, References, Unkept, contents
from rematch.state.kinds.tensors import TensorIndex
from rematch.state.search import bounds
from rematch.state.search.code import Names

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
replaced: set[Label] = set()  # places whose large tensors the program has been seen to replace


def _visitor_name(kind: type) -> str:
    numpy = sys.modules.get("numpy")
    if streams.is_stream_type(kind):
        return "stream"
    if numpy is not None and kind is numpy.ndarray:
        return "array"
    name = next((name for base, name in _VISITORS if issubclass(kind, base)), None)
    return name or ("opaque" if bounds.is_opaque(kind) else "instance")


class Feature(enum.Flag):
    """What a walk has met that changes how a region must be treated."""

    NOTHING = 0
    COMPILED = enum.auto()
    FSDP = enum.auto()
    ZERO3 = enum.auto()
    GRAD_MODE = enum.auto()  # the user's code asks whether gradients are on
    GRADIENT_HOOK = enum.auto()  # the user's code registers a gradient hook
    CONVOLUTION = enum.auto()
    RNN_DROPOUT = enum.auto()
    SIDE_STREAM = enum.auto()  # the program's code waits for a stream
    PROCESS_GROUP = enum.auto()
    TOO_MUCH = enum.auto()  # the walk ended at one of its bounds


class Walk(abc.ABC):
    """A breadth-first visit that runs none of the user's code and lists each place once.

    Subclasses decide how far to follow modules, classes, code and objects.
    """

    def __init__(self, names: Names, is_per_call: bool) -> None:
        self.is_per_call = is_per_call
        self.needed: Container[Label] = ()  # the places whose values are worth holding whatever their size
        self.names, self.features = names, Feature.NOTHING
        self.references = References()
        self.tensors = TensorIndex()
        self.inputs: list[tuple[Tensor, Path]] = []
        self.streams: list[streams.Stream] = []
        self.arrays: list[values.Value] = []
        self.locals: list[tuple[Any, Path]] = []
        self.variables: dict[str, Path] = {}  # where each context variable was found, by its own name
        self.consumables: list[tuple[str, Path]] = []
        self.scripts: list[Any] = []  # TorchScript's functions and modules
        self.tables: list[tuple[Any, Path]] = []  # containers too long to look into at every call
        self.large: dict[int, Path] = {}  # where it has found each large tensor, by the tensor's id
        self.seen: set[int] = set()
        self.todo: deque[tuple[Any, Path]] = deque()

    def push(self, value: Any, path: Path) -> None:
        if type(value) not in ATOMS and id(value) not in self.seen and id(value) not in bounds.excluded:
            self.seen.add(id(value))
            self.todo.append((value, path))

    def finish(self) -> None:
        todo = self.todo
        while todo:
            value, path = todo.popleft()
            if len(self.seen) > bounds.MOST_OBJECTS:
                self.features |= Feature.TOO_MUCH
                todo.clear()
                return
            kind = type(value)
            name = visitor_names.get(kind) or visitor_names.setdefault(kind, _visitor_name(kind))
            getattr(self, name)(value, path)

    def keep(self, value: Any, path: Path) -> Any:
        """Visit `value`. Return what a snapshot holds: the value, or a stand-in if holding it could leak memory."""
        if (
            path.root is not Root.ARGUMENT
            and issubclass(type(value), Tensor)
            and not (value.is_leaf and value.requires_grad)
        ):
            is_large = is_dense(value) and not value.is_inference() and value.nbytes > SMALL
            if is_large:
                if self.names.is_output(path) and not is_weight(value):
                    return Unkept(value)
                self.large[id(value)] = path
            if not value.is_leaf or (is_large and self.is_per_call and path.pattern in replaced):
                stand_in = Detached.of(value, path.pattern in self.needed or not self.is_per_call)
                if id(value) not in self.seen and id(value) not in bounds.excluded:
                    self.seen.add(id(value))
                    self.tensors.add(stand_in.values, path, is_alias=True)
                    self.attributes(value, path)
                return stand_in
        self.push(value, path)
        return value

    def let_go(self) -> None:
        """Stop holding the large tensors that the program has replaced, unless they fit the budget.

        A script that loads each block's weights anew would otherwise have them all in memory.
        """

        def stand_in(value: Any) -> Any:
            path = self.large.pop(id(value), None)
            if path is None:
                return value
            replaced.add(path.pattern)
            found = Detached.of(value, path.pattern in self.needed)
            self.tensors.swap(value, found.values)
            return found

        if self.large and not self.references.is_current():
            with Unobserved():
                self.references.rewrap_replaced(stand_in)

    def add_entry(
        self, mapping: dict[Any, Any], key: Any, path: Path, owner: type | None = None, follow: bool = True
    ) -> None:
        value = dict.get(mapping, key, MISSING)
        self.references.add_entry(mapping, key, self.keep(value, path) if follow else value, path, owner)

    def add_cell(self, cell: types.CellType, name: str) -> None:
        value = contents(cell)
        kept = value if type(value) in ATOMS else self.keep(value, Path(Root.OUTER, name))
        self.references.add_cell(cell, name, kept)

    def place(self, read: Callable[[], Any], write: Callable[[Any], object], path: Path) -> None:
        self.references.add_place(Place(read, write, path), self.keep(read(), path))

    def keywords(self, kwargs: dict[str, Any]) -> None:
        for name, value in kwargs.items():
            if type(value) not in ATOMS:
                self.push(value, Path(Root.ARGUMENT, name))

    @abc.abstractmethod
    def defer(self, mark: Hashable, visit: Callable[[Walk], None], always: bool = False) -> bool:
        """Whether to leave a place out of the cached search. If so, each call's own walk runs `visit` for it.

        `mark` identifies the place, as in `References.stale`.
        """

    @abc.abstractmethod
    def cell(self, cell: types.CellType, name: str, by_user: bool) -> None: ...

    @abc.abstractmethod
    def attributes(self, value: Any, path: Path) -> None:
        """Watch what an object, a tensor or a container's subclass has as attributes."""

    @abc.abstractmethod
    def code(self, function: types.FunctionType, path: Path) -> None: ...

    # One visitor for each sort of value.

    @abc.abstractmethod
    def module(self, value: nn.Module, path: Path) -> None: ...

    @abc.abstractmethod
    def cls(self, value: type, path: Path) -> None: ...

    @abc.abstractmethod
    def package(self, value: types.ModuleType, path: Path) -> None: ...

    @abc.abstractmethod
    def function(self, value: types.FunctionType, path: Path) -> None: ...

    def instance(self, value: Any, path: Path) -> None:
        self.attributes(value, path)
        # The standard library's methods read these attributes, and its code is not searched for names.
        for name in ("data", "maps") if isinstance(value, UserDict | UserList | ChainMap) else ():
            if name in (attributes := attributes_of(value)):
                self.entry(attributes, name, path.attribute(name))

    def tensor(self, value: Tensor, path: Path) -> None:
        if not is_sharded(value):
            self.tensors.add(value, path)
            self.attributes(value, path)
        elif is_zero3(value):
            self.features |= Feature.ZERO3

    def stream(self, value: Any, path: Path) -> None:
        self.streams.append(streams.stream(value, path))

    def array(self, value: Any, path: Path) -> None:
        if value.nbytes <= LARGEST_GUESS and value.flags.writeable and not value.dtype.hasobject:
            self.arrays.append(values.array(value, path))

    def opaque(self, value: Any, path: Path) -> None:
        if module_internals.is_scripted(type(value)):
            self.scripts.append(value)
        self.push(module_internals.python_behind(value), path)
        if distributed.is_group(value):
            self.features |= Feature.PROCESS_GROUP
        if bounds.is_consumable(type(value)):
            self.consumables.append((type(value).__name__, path))

    def partial(self, value: Any, path: Path) -> None:
        self.push(value.func, path)
        for index, arg in enumerate(value.args):
            self.push(arg, Path(Root.ARGUMENT, (value.func, index)) if path.root is not Root.MODULE else path)
        self.keywords(value.keywords)

    def method(self, value: Any, path: Path) -> None:
        if not isinstance(value.__self__, types.ModuleType):
            self.push(value.__self__, path)
        self.push(getattr(value, "__func__", None), path)

    def wrapper(self, value: Any, path: Path) -> None:
        if isinstance(value, weakref.ref):
            self.push(weakref.ref.__call__(value), path)
        for name in ("__func__", "fget", "fset", "func"):
            self.push(getattr(value, name, None), path)

    def open_function(self, value: types.FunctionType, path: Path) -> None:
        code, cells = value.__code__, value.__closure__
        origin = of_file(code.co_filename)
        if origin is Origin.PLATFORM or bounds.is_driver(value.__module__):
            if module_internals.is_compiled(value):
                self.features |= Feature.COMPILED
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
        """Follow only the callables and keywords in a framework wrapper's closure. The rest is not user state."""
        if closure.keys() == {"start", "end", "functions"}:  # one segment of `checkpoint_sequential`
            closure = dict(enumerate(closure["functions"][closure["start"] : closure["end"] + 1]))  # type: ignore[arg-type]
        if type(closure.get("kwargs")) is dict:
            self.keywords(closure["kwargs"])
        for value in closure.values():
            if callable(value) and not isinstance(value, type):
                self.push(value, path)

    def fixed(self, value: Any, path: Path) -> None:
        if len(value) <= bounds.MOST_ITEMS and not ATOMS.issuperset(map(type, value)):
            for index, item in enumerate(value):
                self.push(item, path.item(index))

    def sequence(self, value: Any, path: Path) -> None:
        if self._is_watched_whole(value, path):
            items = tuple(value)
            if not ATOMS.issuperset(map(type, items)):
                items = tuple(self.keep(item, path.item(index)) for index, item in enumerate(items))
            self.references.add_sequence(value, items, path)

    def mapping(self, value: dict[Any, Any], path: Path) -> None:
        if not self._is_watched_whole(value, path):
            return
        if ATOMS.issuperset(map(type, dict.values(value))):
            self.references.add_plain_items(value, path)
        else:
            self.references.add_scope(value, lambda key, _: path.item(key))
            for key in self.references.scopes[-1].keys:
                self.entry(value, key, path.item(key))

    def _is_watched_whole(self, container: Any, path: Path) -> bool:
        if self.defer(id(container), lambda walk: walk.push(container, path)):
            return False
        if not is_platform_module(type(container).__module__) and attributes_of(container) is not container:
            self.attributes(container, path)
        if len(container) <= bounds.MOST_ITEMS:
            return True
        if isinstance(container, list):
            self.references.add_log(container, len(container), path)
        self.tables.append((container, path))
        return False

    def entry(self, mapping: dict[Any, Any], key: Any, path: Path, owner: type | None = None) -> None:
        if not self.defer((id(mapping), key), lambda walk: walk.add_entry(mapping, key, path, owner)):
            self.add_entry(mapping, key, path, owner)

    def slot(self, value: Any, slot: Any, path: Path) -> None:
        self.place(
            functools.partial(read_slot, slot, value), functools.partial(_write_slot, slot, value), path
        )

    def variable(self, variable: Any, path: Path) -> None:
        """Watch what a context variable or a thread-local holds in this thread, at this call."""
        if self.defer(id(variable), lambda walk: walk.variable(variable, path), always=True):
            return
        if isinstance(variable, contextvars.ContextVar):
            self.variables[variable.name] = path
            self.push(variable.get(None), Path(Root.AMBIENT, variable.name))
            return
        path = Path(Root.AMBIENT, path.step if isinstance(path.step, str) else "threading.local")
        self.locals.append((variable, path))
        for key, value in vars(variable).items():
            self.push(value, path.attribute(key))


def is_decorated(function: types.FunctionType) -> bool:
    """Whether this is a library's wrapper, made at definition time. Its closure outlives a call, so is cached."""
    is_wrapper = "__wrapped__" in vars(function) and "<locals>" not in function.__qualname__
    return is_wrapper and of_file(function.__code__.co_filename) is Origin.LIBRARY


def _write_slot(slot: Any, owner: Any, value: Any) -> None:
    if value is MISSING:
        slot.__delete__(owner)
    else:
        slot.__set__(owner, value)

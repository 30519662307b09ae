"""Finding the state behind a call's roots: modules, classes, globals, and the objects that these hold.

The search is bounded by names. An attribute of a plain object or class is followed only if some code
that the region can reach mentions it, so a module's trainer or logger stays untouched unless the
forward uses it. Modules are watched whole, because torch's own code reads them.
"""

from __future__ import annotations

import functools
import gc
import importlib
import os
import sys
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

from rematch._support.origin import Origin, is_platform_module, of_file
from rematch._torch import modules as internals
from rematch._torch.tensors import is_sharded, is_zero3
from rematch.state.change import ATOMS, MISSING, Aspect, Path, Root
from rematch.state.containers import attributes_of, slots_of
from rematch.state.kinds.references import References, contents, hook_path, named
from rematch.state.search import bounds
from rematch.state.search.code import ALWAYS, ANY_NAME, Names, mentions
from rematch.state.search.walk import Feature, Walk, is_decorated

# Through these, code reads attributes that it does not name.
_DYNAMIC = frozenset({"getattr", "vars", "__dict__", "asdict", "astuple"})
_GRAD_MODE = frozenset({"is_grad_enabled", "requires_grad"})
_CONVOLUTIONS = frozenset(f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in "123")
_CODE = (
    types.FunctionType,
    types.BuiltinFunctionType,
    types.ModuleType,
    type,
    staticmethod,
    classmethod,
    property,
)


class Reach(Walk):
    """The places behind some roots. It is kept for later calls while none of its references changes.

    What changes from call to call, such as a counter, would make it stale at once. So the places marked in
    `volatile` are listed in `each_call` instead. Unless `is_deep`, a module's children are not entered.
    """

    def __init__(
        self, roots: list[tuple[Any, Path]], volatile: set[Hashable], names: Names, is_deep: bool
    ) -> None:
        super().__init__(names, is_per_call=False)
        self.volatile, self.is_deep = volatile, is_deep
        self.each_call: dict[Hashable, Callable[[Walk], None]] = {}
        self.modules: set[int] = set()
        # Where libraries keep their functions. Patching one is rare, so only thorough snapshots look.
        self.definitions = References()
        self.waiting: dict[str, list[Callable[[], None]]] = {}
        self.watched: set[tuple[int, Any]] = set()
        self.classes: set[int] = set()
        for hooks in internals.global_hooks():
            self._hooks(hooks, Path(Root.OUTER, "torch.nn.modules.module"), "global hooks")
        for value, path in roots:
            if type(value) is types.FunctionType and not is_decorated(value):
                self.code(value, path)  # Its closure may differ per call, so `ArgumentWalk` visits that.
            else:
                self.push(value, path)
        self.finish()
        for scratch in (self.waiting, self.watched, self.classes, self.seen):
            scratch.clear()

    def when_named(self, name: Any, action: Callable[[], None]) -> None:
        if name in self.names.mentioned:
            action()
        else:
            self.waiting.setdefault(name, []).append(action)

    def binding(
        self, scope: dict[str, Any], name: str, path: Path, by_user: bool, owner: type | None = None
    ) -> Any:
        """Watch a global or a class attribute, once."""
        value = scope.get(name, MISSING)
        if (id(scope), name) not in self.watched:
            self.watched.add((id(scope), name))
            if not by_user and _is_definition(value):
                self.definitions.add_entry(scope, name, value, path, owner)
                if not isinstance(value, types.ModuleType):
                    self.push(value, path)
            elif isinstance(value, types.ModuleType):
                self.references.add_entry(scope, name, value, path, owner)
            else:
                self.entry(scope, name, path, owner)
        return value

    def defer(self, mark: Hashable, visit: Callable[[Walk], None], always: bool = False) -> bool:
        if always or mark in self.volatile:
            self.each_call[mark] = visit
            return True
        return False

    def _unfollowed(self, mapping: dict[str, Any], key: str, path: Path) -> None:
        """Watch a reference, and look behind it only if some code mentions its name."""
        mentioned = self.names.mentioned
        if not self.defer(
            (id(mapping), key), lambda walk: walk.add_entry(mapping, key, path, follow=key in mentioned)
        ):
            self.add_entry(mapping, key, path, follow=False)
            self.when_named(key, functools.partial(self.push, mapping[key], path))

    def cell(self, cell: types.CellType, name: str, by_user: bool) -> None:
        if self.defer(id(cell), lambda walk: walk.add_cell(cell, name)):
            return
        if not by_user and _is_definition(value := contents(cell)):
            self.definitions.add_cell(cell, name, value)
            self.push(value, Path(Root.OUTER, name))
        else:
            self.add_cell(cell, name)

    def function(self, value: types.FunctionType, path: Path) -> None:
        self.open_function(value, path)
        if of_file(value.__code__.co_filename) is Origin.USER:
            self._attributes(vars(value), path)

    def code(self, function: types.FunctionType, path: Path) -> None:
        used, scope = mentions(function.__code__), function.__globals__
        by_user = of_file(function.__code__.co_filename) is Origin.USER
        new = used.names - self.names.mentioned
        if by_user and not _GRAD_MODE.isdisjoint(used.names & used.reads):
            self.features |= Feature.GRAD_MODE
        if by_user and not _DYNAMIC.isdisjoint((*used.names, *used.globals)):
            new |= {ANY_NAME}
        if by_user and not used.names.isdisjoint(("register_hook", "register_prehook")):
            self.features |= Feature.GRADIENT_HOOK
        # Code that uses a side stream first makes it wait for another stream.
        if not used.names.isdisjoint(("wait_stream", "wait_event")):
            self.features |= Feature.SIDE_STREAM
        if not _CONVOLUTIONS.isdisjoint((*used.names, *used.globals)):
            self.features |= Feature.CONVOLUTION
        self.names.add(used)
        self.names.mentioned |= new
        for name in sorted(new & self.waiting.keys()):
            for action in self.waiting.pop(name):
                action()
        found = [self.binding(scope, name, Path(Root.OUTER, name), by_user) for name in used.globals]
        found += [sys.modules.get(name) for name in used.imports]
        packages = [value for value in found if isinstance(value, types.ModuleType)]
        for package in packages:  # grows as submodules turn up
            packages += [sub for sub in self._members(package, used.names, by_user) if sub not in packages]
        if by_user and not used.names.isdisjoint(("environ", "getenv")):
            for name in filter(str.isupper, used.names):
                read, write = (
                    functools.partial(os.environ.get, name),
                    functools.partial(_set_environment, name),
                )
                self.place(read, write, Path(Root.OUTER, "os.environ").item(name))

    def _members(self, package: types.ModuleType, names: Any, by_user: bool) -> list[types.ModuleType]:
        """Watch the members of a Python module that are in `names`, and return those that are modules."""
        scope = attributes_of(package)
        title = scope.get("__name__", "")
        if id(package) in bounds.excluded or bounds.is_driver(title):
            return []
        if title == "numpy" and "random" in names:
            importlib.import_module("numpy.random")  # NumPy would import it only after the snapshot.
        found = []
        for name in sorted(scope.keys() & names):
            if isinstance(scope[name], types.ModuleType):
                found.append(scope[name])
            elif callable(scope[name]) or not is_platform_module(title):
                self.binding(scope, name, Path(Root.OUTER, f"{title}.{name}"), by_user)
        return found

    def package(self, value: types.ModuleType, path: Path) -> None:
        scope = attributes_of(value)
        if not is_platform_module(scope.get("__name__")) or scope["__name__"].endswith("random"):
            for name in list(scope):
                self.when_named(name, functools.partial(self._members, value, {name}, False))  # type: ignore[arg-type]

    def cls(self, value: type, path: Path) -> None:
        self._class(value)
        if not issubclass(value, nn.Module) and not bounds.is_opaque(value):  # The region may build one.
            self.push(next((vars(b)["__init__"] for b in value.__mro__ if "__init__" in vars(b)), None), path)

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            if (
                base in Tensor.__mro__
                or id(base) in self.classes
                or id(base) in bounds.excluded
                or bounds.is_driver(base.__module__)
            ):
                continue
            self.classes.add(id(base))
            scope, path = gc.get_referents(vars(base))[0], Path(Root.OUTER, base.__name__)
            if is_platform_module(base.__module__):
                if "forward" in scope:
                    self.binding(scope, "forward", path.attribute("forward"), False, base)
                continue
            by_user = (
                of_file(getattr(sys.modules.get(base.__module__), "__file__", None) or "") is Origin.USER
            )
            (self.references if by_user else self.definitions).add_scope(
                scope, named(path, self.names.mentioned), base
            )
            for name in scope:
                if name in ALWAYS or not name.startswith("__"):
                    self.when_named(
                        name,
                        functools.partial(self.binding, scope, name, path.attribute(name), by_user, base),
                    )

    def attributes(self, value: Any, path: Path) -> None:
        self._class(type(value))
        self._attributes(attributes_of(value), path)
        for name, slot in slots_of(value):
            self.when_named(name, functools.partial(self.slot, value, slot, path.attribute(name)))

    def _attributes(self, attributes: dict[str, Any], path: Path) -> None:
        self.references.add_scope(attributes, named(path, self.names.mentioned))
        is_plain = not bounds.is_service(attributes)
        for name, item in list(attributes.items()):
            watch = functools.partial(self._attribute, attributes, name, path.attribute(name))
            self.when_named(name, watch)
            if is_plain and type(item) in ATOMS:
                self.when_named(ANY_NAME, watch)

    def _attribute(self, attributes: dict[str, Any], name: str, path: Path) -> None:
        if (id(attributes), name) not in self.watched:
            self.watched.add((id(attributes), name))
            self.entry(attributes, name, path)

    def module(self, value: nn.Module, path: Path) -> None:
        path, attributes = Path(Root.MODULE, weakref.ref(value)), attributes_of(value)
        self.modules.add(id(value))
        if internals.is_compiled(value) or type(value).__name__ == "OptimizedModule":
            self.features |= Feature.COMPILED
        if internals.is_sharded(value):
            self.features |= Feature.FSDP
        if internals.convolves(value):
            self.features |= Feature.CONVOLUTION
        if internals.drops_inside_rnn(value):
            self.features |= Feature.RNN_DROPOUT
        has_hooks = any(attributes.get(name) for name in internals.HOOKS)
        for name in internals.HOOKS + internals.HOOK_OPTIONS * has_hooks:
            self._hooks(attributes.get(name, {}), path, name.strip("_").replace("_", " "))
        if internals.is_scripted(type(value)):
            self._scripted(value, path)
            return
        self._registry(attributes.get(internals.CHILDREN, {}), path, Aspect.VALUE)
        if internals.is_wrapper(value):
            return
        self._class(type(value))
        self._registry(attributes.get(internals.BUFFERS, {}), path, Aspect.BUFFER)
        parameters = attributes.get(internals.PARAMETERS, {})
        if any(is_zero3(weight) for weight in parameters.values() if weight is not None):
            self.features |= Feature.ZERO3
        if not internals.is_sharded(value) and not any(map(is_sharded, parameters.values())):
            self._registry(parameters, path, Aspect.PARAMETER)
        self.references.add_scope(
            attributes, lambda name, item: None if is_sharded(item) else path.attribute(name)
        )
        is_torch = is_platform_module(type(value).__module__)
        for name, item in list(attributes.items()):
            if name in internals.INTERNALS or is_sharded(item):
                continue
            watch = self.entry if is_torch or isinstance(item, Tensor) or callable(item) else self._unfollowed
            watch(attributes, name, path.attribute(name))
        for name, slot in slots_of(value):
            self.slot(value, slot, path.attribute(name))
        if cache := internals.parametrization_cache(value):
            for name in cache[1]:
                self.binding(cache[0], name, Path(Root.AMBIENT, "parametrize.cached()").attribute(name), True)

    def _scripted(self, module: nn.Module, path: Path) -> None:
        """TorchScript keeps a module's members in C++, where only its tensors and its mode can be watched."""
        self.scripts.append(module)
        for members, aspect in (
            (module.named_children(), Aspect.VALUE),
            (module.named_buffers(recurse=False), Aspect.BUFFER),
            (module.named_parameters(recurse=False), Aspect.PARAMETER),
        ):
            for name, member in members:
                self.push(member, path.attribute(name, aspect))
        read, write = (functools.partial(access, module, "training") for access in (getattr, setattr))
        if hasattr(module, "training"):
            self.place(read, write, path.attribute("training"))

    def _registry(self, registry: dict[str, Any], path: Path, aspect: Aspect) -> None:
        self.references.add_scope(
            registry, lambda name, item: None if is_sharded(item) else path.attribute(name, aspect)
        )
        for name in list(registry):
            if aspect is Aspect.VALUE and not self.is_deep:
                self.add_entry(registry, name, path.attribute(name), follow=False)
            else:
                self.entry(registry, name, path.attribute(name, aspect))

    def _hooks(self, hooks: dict[int, Any], path: Path, name: str) -> None:
        path_of = hook_path(path, name, _is_observer)
        (self.references.add_scope if hooks else self.references.add_hookless)(hooks, path_of)
        for key, hook in list(hooks.items()):
            if (where := path_of(key, hook)) is not None:
                self.references.add_entry(hooks, key, hook, where)
                self.push(hook, Path(Root.OUTER, getattr(type(hook), "__name__", "hook")))


def _is_definition(value: Any) -> bool:
    return value is MISSING or issubclass(type(value), _CODE) or callable(value)


def _is_observer(hook: Any) -> bool:
    """Whether FSDP or a torch profiling tool owns this hook. They add and remove their own, so it is not restored."""
    module = getattr(getattr(hook, "func", hook), "__module__", None)
    return isinstance(module, str) and module.startswith(
        ("torch.distributed", "torch.utils", "torch.profiler")
    )


def _set_environment(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value

"""Reversible changes to other packages, also to those that are not imported yet."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def replace(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute of a module or class until `undo` closes."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def after_import(undo: ExitStack, name: str, action: Callable[[], object]) -> None:
    """Run `action` now if module `name` is loaded, else when it has loaded, unless `undo` closed first.

    Where one of rematch's own modules imports `name`, `action` also waits for that: it may need it whole.
    """
    if name in sys.modules:
        action()
    else:
        finder = _Finder(name, action)
        sys.meta_path.insert(0, finder)
        undo.callback(finder.remove)


def _with_roomy_stack(execute: Callable[[ModuleType], object], module: ModuleType) -> None:
    """CPython 3.11 keeps frames in chunks of 16 KiB, and maps and unmaps one at each call across a boundary.

    The frames that rematch adds can put a hot loop of torch's import there, which then takes a fifth longer.
    This function's frame is declared so large that it gets a chunk of 1 MiB, with room for all that it calls.
    """
    execute(module)


_with_roomy_stack.__code__ = _with_roomy_stack.__code__.replace(co_stacksize=66_000)


class _Finder:
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name, self.action, self.searching = name, action, False
        self.has_loaded = False
        self.loading = 0  # modules that `action` waits for and that are running just now

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if self.searching or not (name == self.name or name.startswith("rematch.")):
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        # Libraries look a package up without importing it, so only loading it ends the wait.
        def execute_then_act(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            self.loading += 1
            try:
                _with_roomy_stack(execute, module)
                self.has_loaded |= module.__name__ == self.name
            finally:  # One of rematch's modules may fail after it has imported the package.
                self.loading -= 1
                if self.has_loaded and not self.loading and self in sys.meta_path:
                    self.remove()
                    self.action()

        loader.exec_module = execute_then_act
        return spec

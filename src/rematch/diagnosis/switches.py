"""The lines that turn checkpointing on, and whether anything came of them."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import FunctionType
from typing import Any, NamedTuple

import torch.utils.checkpoint
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from rematch._support.patching import after_import, replace
from rematch._torch import compiler
from rematch._torch.modules import CHECKPOINT_WRAPPED, WRAPPER_MODULE, children
from rematch.diagnosis.describe import locate
from rematch.recompute import frames
from rematch.state.search.code import mentions


class Switch(NamedTuple):
    """One of the user's lines, and the outermost modules on which it has set a flag that still holds."""

    stack: frames.Stack
    modules: list[nn.Module]


_flags: Any = WeakIdKeyDictionary()  # for each module, its flags and the lines that set them


def watch(undo: ExitStack, on_no_match: Callable[[nn.Module, str, frames.Stack], None]) -> None:
    """Remember the lines behind each attribute that turns checkpointing on, and tell of policies that wrap nothing."""
    stock = nn.Module.__setattr__

    def __setattr__(module: nn.Module, name: str, value: Any) -> None:
        if not compiler.is_dynamo_tracing() and _turns_on(name, value):
            stack = frames.stack(within_region=False)
            locate.switched_on[id(module)] = (weakref.ref(module), stack)
            if value is True:
                _flags.setdefault(module, {})[name] = stack
        stock(module, name, value)

    def patch_policies() -> None:
        wrappers = sys.modules[WRAPPER_MODULE]
        stock_apply = wrappers.apply_activation_checkpointing

        @functools.wraps(stock_apply)
        def apply(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            before = [id(module) for module in model.modules()]
            result = stock_apply(model, *args, **kwargs)
            is_wrapped = any(CHECKPOINT_WRAPPED in children(module) for module in model.modules())
            if (
                not is_wrapped
                and before == [id(module) for module in model.modules()]
                and _takes_stock_wrapper(args, kwargs)
            ):
                policy = "auto_wrap_policy" if kwargs.get("auto_wrap_policy") or args[2:] else "check_fn"
                on_no_match(model, policy, frames.stack(within_region=False))
            return result

        replace(undo, wrappers, "apply_activation_checkpointing", apply)

    replace(undo, nn.Module, "__setattr__", __setattr__)
    after_import(undo, WRAPPER_MODULE, patch_policies)
    undo.callback(locate.switched_on.clear)
    undo.callback(_flags.clear)


def _takes_stock_wrapper(args: Any, kwargs: dict[str, Any]) -> bool:
    """Another function may change a module in place, and leave no wrapper to find."""
    wrap = args[0] if args else kwargs.get("checkpoint_wrapper_fn")
    return wrap is None or getattr(getattr(wrap, "func", wrap), "__module__", "") == WRAPPER_MODULE


def _turns_on(name: str, value: Any) -> bool:
    if "checkpoint" in name:
        return value is True or callable(value)
    return value is torch.utils.checkpoint.checkpoint


def switches() -> Iterator[Switch]:
    flagged = {
        module: stack
        for module, names in list(_flags.items())
        for name, stack in names.items()
        if vars(module).get(name) is True and any(_obeys(item.__class__, name) for item in module.modules())
    }
    inner = {id(item) for module in flagged for item in module.modules() if item is not module}
    by_line: dict[frames.Line | None, Switch] = {}
    for module, stack in flagged.items():
        if id(module) not in inner:
            by_line.setdefault(locate.innermost(stack), Switch(stack, [])).modules.append(module)
    return iter(by_line.values())


@functools.lru_cache(maxsize=1024)
def _obeys(kind: Any, flag: str) -> bool:
    """Whether a method that computes reads the flag and calls a checkpoint. `save_checkpoint = True` is no switch."""
    methods = (
        item
        for base in kind.__mro__
        for name, item in vars(base).items()
        if "forward" in name or name == "__call__"
    )
    for method in (item for outer in methods for item in _with_wrapped(outer)):
        used = mentions(method.__code__)
        if flag in used.names and any(
            "checkpoint" in name and name != flag for name in (*used.names, *used.globals)
        ):
            return True
    return False


def _with_wrapped(function: Any) -> Iterator[FunctionType]:
    while type(function) is FunctionType:
        yield function
        function = getattr(function, "__wrapped__", None)

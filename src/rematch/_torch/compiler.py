"""Living beside `torch.compile`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import CodeType, FunctionType
from typing import Any

import torch

from rematch._support.patching import after_import, replace

_frames: Any = torch._C._dynamo.eval_frame
CAN_PIN_GRAPHS = hasattr(_frames, "_set_lru_cache")
is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
is_dynamo_tracing: Callable[[], bool] = getattr(torch.compiler, "is_dynamo_compiling", is_compiling)


def pin_graphs(undo: ExitStack) -> None:
    """Make dynamo try a function's graphs oldest first, so that both passes of a call pick the same one.

    By default it tries the latest first. A second forward with another length compiles a graph with dynamic shapes,
    and the first forward is then recomputed with that graph, which saves other tensors.
    https://github.com/pytorch/pytorch/issues/166926
    """
    if CAN_PIN_GRAPHS:
        before = _frames._set_lru_cache(False)
        undo.callback(_frames._set_lru_cache, before is not False)


def count_traced_regions(undo: ExitStack, count: Callable[[], None]) -> None:
    """Call `count` for each checkpoint call that dynamo takes into a graph."""
    name = "torch._dynamo.variables.higher_order_ops"

    def patch() -> None:
        variable = sys.modules[name].CheckpointHigherOrderVariable
        stock = variable.call_function

        def call_function(*args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            count()
            return result

        replace(undo, variable, "call_function", call_function)

    after_import(undo, name, patch)


def hide_from_dynamo(undo: ExitStack) -> None:
    """Keep dynamo from compiling rematch's own frames when they run below a compiled function."""

    def hide() -> None:
        skip = sys.modules["torch._dynamo"].eval_frame.skip_code
        for name, module in list(sys.modules.items()):
            if name.startswith("rematch.") and name not in _hidden:
                _hidden.add(name)
                for code in _code_in(vars(module), name):
                    skip(code)

    after_import(undo, "torch._dynamo", hide)


_hidden: set[str] = set()


def _code_in(scope: Any, module: str) -> Iterator[CodeType]:
    def nested(code: CodeType) -> Iterator[CodeType]:
        yield code
        for const in code.co_consts:
            if isinstance(const, CodeType):
                yield from nested(const)

    for value in list(scope.values()):
        if type(value) in (property, staticmethod, classmethod):
            value = value.fget if type(value) is property else value.__func__
        if type(value) is FunctionType and value.__module__ == module:
            yield from nested(getattr(value, "__wrapped__", value).__code__)
        elif isinstance(value, type) and value.__module__ == module and scope is not vars(value):
            yield from _code_in(vars(value), module)


def eager() -> AbstractContextManager[Any]:
    """Run compiled functions as plain Python, where this torch can."""
    stance = getattr(torch.compiler, "set_stance", None)
    return stance("force_eager") if stance and "torch._dynamo" in sys.modules else nullcontext()


CAN_RUN_EAGERLY = hasattr(torch.compiler, "set_stance")


def is_generated(code: CodeType) -> bool:
    """Whether dynamo wrote this code object in place of a user's function."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils is not None and code in utils.orig_code_map


def is_compiler(code: CodeType) -> bool:
    """Whether this code is part of dynamo's work on a frame, which is too long to watch."""
    return code.co_filename.endswith(os.path.join("_dynamo", "convert_frame.py"))

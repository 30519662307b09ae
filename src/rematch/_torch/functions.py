"""The places through which every autograd Function is applied, and through which its backward runs."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from rematch._support.patching import replace

_C_APPLY = vars(torch._C._FunctionBase)["apply"]
CATCHES_ALIASES = vars(torch.autograd.Function)["apply"] is not _C_APPLY
_OWNER: Any = torch.autograd.function._SingleLevelFunction if CATCHES_ALIASES else torch.autograd.Function
Apply = Callable[..., Any]

# `Module.__call__` runs what an instance has under this name, in place of its hooks and its forward.
MODULE_CALL = "_compiled_call_impl"


def intercept_apply(undo: ExitStack, on_apply: Callable[[Apply, type, Any, Any], Any]) -> None:
    """Route every Function to `on_apply(stock_apply, cls, args, kwargs)`.

    `Function.apply` gets here through `super()`, so aliases that were bound earlier do too. Dynamo never does.
    From torch 2.14 on it is written in C++ and is replaced itself, so an earlier alias goes past.
    """
    bind = vars(_OWNER).get("apply", _C_APPLY).__get__

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        return on_apply(bind(None, cls), cls, args, kwargs)

    replace(undo, _OWNER, "apply", classmethod(apply))


def apply_for_any_class(owner: type) -> Apply:
    """`owner.apply` as it is now, taking the class as its first argument. It may be written in Python or in C++."""
    bind = inspect.getattr_static(owner, "apply").__get__
    return lambda cls, *args, **kwargs: bind(None, cls)(*args, **kwargs)


def class_of(node: Any) -> type | None:
    """The Function behind a backward node, if it is written in Python."""
    return getattr(type(node), "_forward_cls", None)


def node_behind(output: Any, cls: type) -> Any:
    """The backward node that applying `cls` has made, if an output is attached to it."""
    outputs = output if isinstance(output, tuple) else (output,)
    return next(
        (
            output.grad_fn
            for output in outputs
            if isinstance(output, Tensor) and class_of(output.grad_fn) is cls
        ),
        None,
    )


def surround_backward(node: Any, around: Callable[[], AbstractContextManager[Any]]) -> None:
    """Run this one node's backward inside `around()`. A node's hooks would not hear of an exception."""
    reference, name = weakref.ref(node), "apply"
    if getattr(class_of(node), "boxed_grads_call", False) and hasattr(node, "apply_boxed"):
        name = "apply_boxed"
    stock = getattr(type(node), name)

    def apply(*gradients: Any) -> Any:
        with around():
            return stock(reference(), *gradients)

    setattr(node, name, apply)


def call_unwatched(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def saving_hooks() -> tuple[Any, Any] | None:
    """The innermost saved-tensor hooks, where this torch tells them."""
    read = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return None if read is None else read(True)

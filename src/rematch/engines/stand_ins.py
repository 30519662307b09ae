"""A callable that takes another's place among a Function's arguments, and passes for it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from rematch._support.origin import Origin, is_platform_module, of_file

OnCall = Callable[[Any, Any], Any]  # takes the positional arguments and the keywords


def is_replaceable(value: Any) -> bool:
    """torch's own functions hold no state, and a kernel may tell them apart by identity, so they stay."""
    kind = type(value)
    if not callable(value) or issubclass(kind, type | nn.Module | Tensor | BuiltinFunctionType):
        return False
    if kind is FunctionType:
        return bool(value.__closure__) or of_file(value.__code__.co_filename) is not Origin.PLATFORM
    return kind in (MethodType, functools.partial) or not (
        is_platform_module(kind.__module__) or _has_protocols(kind)
    )


def stand_in(value: Any, on_call: OnCall) -> Any:
    """Functions stay real functions, since dynamo's guards see through a proxy."""
    if type(value) is functools.partial:
        made = _Partial(value.func, *value.args, **value.keywords)
        vars(made).update(vars(value), on_call=on_call)
        return made
    if type(value) is FunctionType:
        return functools.wraps(value)(lambda *args, **kwargs: on_call(args, kwargs))
    if type(value) is MethodType:
        method = functools.wraps(value.__func__)(lambda _, /, *args, **kwargs: on_call(args, kwargs))
        return MethodType(method, value.__self__)
    return _Proxy(value, on_call)


class _Partial(functools.partial):
    on_call: OnCall

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.on_call(args, kwargs)


class _Proxy:
    __slots__ = ("_on_call", "_value")

    def __init__(self, value: Any, on_call: OnCall) -> None:
        object.__setattr__(self, "_value", value)
        object.__setattr__(self, "_on_call", on_call)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._on_call(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._value, name, value)

    def __eq__(self, other: object) -> bool:
        return bool(self._value == other)

    def __hash__(self) -> int:
        return hash(self._value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)


def _has_protocols(kind: type) -> bool:
    """Whether such an object can be indexed, counted or entered, which its proxy could not."""
    names = ("__getitem__", "__len__", "__iter__", "__enter__", "__matmul__", "__mul__", "__add__")
    return any(hasattr(kind, name) for name in names)

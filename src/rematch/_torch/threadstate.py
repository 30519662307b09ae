"""torch's thread-local dispatch state: key sets, inference mode, and the two stacks of modes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.utils._python_dispatch
import torch.utils.checkpoint

from rematch._support.patching import replace
from rematch._torch.autograd import backward_id, nodes_made

_C: Any = torch._C
DispatchMode: Any = torch.utils._python_dispatch.TorchDispatchMode
_raw = getattr(_C.DispatchKeySet, "raw_repr", repr)

# These keys follow the mode stacks and autocast, which are restored as such.
_FOLLOW_MODES = ("Python", "PreDispatch", "FuncTorch")
# Modes from these packages of torch watch a program or implement checkpointing: they are never re-entered.
_OBSERVERS = (
    "torch.utils.flop_counter",
    "torch.utils.checkpoint",
    "torch.utils._debug_mode",
    "torch.distributed",
    "torch.testing",
    "torch.profiler",
    "torch.cuda",
    "torch._dynamo",
    "rematch.",
)
_TRACERS = ("FakeTensorMode", "ProxyTorchDispatchMode", "FunctionalTensorMode")


class DispatchKeys(NamedTuple):
    included: frozenset[str]
    excluded: frozenset[str]
    inference: bool
    torch_function: bool


@functools.cache
def _all_keys() -> dict[str, Any]:
    """One key for each functionality bit of a thread's key sets, whose backend bits mean nothing."""
    members = _C.DispatchKey.__members__
    grouped = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor")
    keys = {name: key for name, key in members.items() if int(key) < int(members["StartOfDenseBackends"])}
    keys.pop("Undefined")
    for name in (*grouped, "Conjugate", "Negative", "ZeroTensor"):
        keys.setdefault(name, members.get(name) or _C._dispatch_key_parse(name))
    return keys


_decoded: dict[tuple[Any, ...], DispatchKeys] = {}


def dispatch_keys() -> DispatchKeys:
    include, exclude = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    raw = (_raw(include), _raw(exclude), torch.is_inference_mode_enabled(), _C._is_torch_function_enabled())
    if raw not in _decoded:
        keys = {name: key for name, key in _all_keys().items() if not name.startswith("Autocast")}
        included = (n for n, key in keys.items() if include.has(key) and not n.startswith(_FOLLOW_MODES))
        excluded = (name for name, key in keys.items() if exclude.has(key))
        _decoded[raw] = DispatchKeys(frozenset(included), frozenset(excluded), raw[2], raw[3])
    return _decoded[raw]


def enter_dispatch_keys(stack: ExitStack, wanted: DispatchKeys) -> None:
    if wanted.inference != torch.is_inference_mode_enabled():
        stack.enter_context(torch.inference_mode(wanted.inference))
    now = dispatch_keys()
    for have, want, write in (
        (now.included, wanted.included, _C._dispatch_tls_set_dispatch_key_included),
        (now.excluded, wanted.excluded, _C._dispatch_tls_set_dispatch_key_excluded),
    ):
        for name in have ^ want:
            write(_all_keys()[name], name in want)
            stack.callback(write, _all_keys()[name], name in have)
    if wanted.torch_function != now.torch_function:
        stack.enter_context(
            _C._EnableTorchFunction() if wanted.torch_function else _C.DisableTorchFunctionSubclass()
        )


class ModeStack(NamedTuple):
    size: Callable[[], int]
    at: Callable[[int], Any]
    push: Callable[[Any], None]
    pop: Callable[[], Any]

    def read(self) -> list[Any]:
        return [self.at(index) for index in range(self.size())]

    def write(self, modes: Sequence[Any]) -> None:
        """Set the stack without running any mode's `__enter__` or `__exit__`."""
        while self.size():
            self.pop()
        for mode in modes:
            self.push(mode)


FUNCTION_MODES = ModeStack(
    _C._len_torch_function_stack,
    _C._get_function_stack_at,
    _C._push_on_torch_function_stack,
    _C._pop_torch_function_stack,
)
DISPATCH_MODES = ModeStack(
    _C._len_torch_dispatch_stack,
    _C._get_dispatch_stack_at,
    _C._push_on_torch_dispatch_stack,
    torch.utils._python_dispatch._pop_mode,
)


def is_observer(mode: Any) -> bool:
    return type(mode).__module__.startswith(_OBSERVERS)


def sets_device(mode: Any) -> bool:
    """The mode behind `with torch.device(...)` and `torch.set_default_device`. Backward runs without it."""
    return type(mode).__module__ == "torch.utils._device"


is_transforming: Callable[[], bool] = _C._are_functorch_transforms_active


def is_tracing() -> bool:
    """Whether tensors are stand-ins just now: under fake tensors, `make_fx` or a functorch transform."""
    if is_transforming():
        return True
    return bool(DISPATCH_MODES.size()) and any(type(m).__name__ in _TRACERS for m in DISPATCH_MODES.read())


class Unobserved:
    """Hide rematch's own reads and copies from the user's modes, tensor subclasses and autograd."""

    __slots__ = ("dispatch", "function", "grad")

    def __enter__(self) -> None:
        self.function = _C.DisableTorchFunction()
        self.function.__enter__()
        self.dispatch = None
        if DISPATCH_MODES.size():
            self.dispatch = _C._DisableTorchDispatch()
            self.dispatch.__enter__()
        self.grad = torch.is_grad_enabled()
        _C._set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        _C._set_grad_enabled(self.grad)
        if self.dispatch is not None:
            self.dispatch.__exit__(None, None, None)
        self.function.__exit__(None, None, None)


without_autocast: Callable[[], AbstractContextManager[Any]] = _C._DisableAutocast


def autocast_cache_in_use() -> bool:
    return bool(_C._is_any_autocast_enabled() and torch.is_autocast_cache_enabled())


@contextmanager
def keeping_autocast_cache() -> Iterator[None]:
    """Autocast empties its cache of casts when its outermost block ends. Let that be this one."""
    torch.autocast_increment_nesting()
    try:
        yield
    finally:
        torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()


Casting = tuple[torch.dtype, bool]  # autocast's type, and whether it keeps casts


def autocast_by_device() -> dict[str, Casting]:
    """For each kind of device on which autocast is on."""
    if not _C._is_any_autocast_enabled():
        return {}
    if hasattr(torch, "get_autocast_dtype"):
        kinds = ("cpu", "cuda", "xpu", _C._get_privateuse1_backend_name())
        types = {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
    else:
        types = {"cpu": _C.get_autocast_cpu_dtype()} if _C.is_autocast_cpu_enabled() else {}
        types |= {"cuda": _C.get_autocast_gpu_dtype()} if _C.is_autocast_enabled() else {}
    return {kind: (dtype, torch.is_autocast_cache_enabled()) for kind, dtype in types.items()}


def watch_enable_grad(undo: ExitStack, on_enter: Callable[[FrameType], Callable[[], None] | None]) -> None:
    """Tell `on_enter` who turns gradients on inside backward. Its result is called if that builds a graph."""

    def patch(kind: Any) -> None:
        stock_enter, stock_exit = kind.__enter__, kind.__exit__

        def __enter__(self: Any) -> None:
            stock_enter(self)
            is_new = backward_id() >= 0 and torch.is_grad_enabled()
            if is_new and (caller := sys._getframe(1)).f_globals is not vars(torch.utils.checkpoint):
                self._rematch = (on_enter(caller), nodes_made())

        def __exit__(self: Any, *error: Any) -> Any:
            on_built, nodes = vars(self).pop("_rematch", (None, 0))
            if on_built is not None and nodes_made() != nodes:
                on_built()
            return stock_exit(self, *error)

        replace(undo, kind, "__enter__", __enter__)
        replace(undo, kind, "__exit__", __exit__)

    patch(torch.enable_grad)
    patch(torch.set_grad_enabled)

"""Names for modules, places and values, as the user would write them. None runs a user's `__repr__`."""

from __future__ import annotations

import enum
import gc
import inspect
import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from rematch._torch import modules as internals
from rematch._torch.tensors import local
from rematch._torch.threadstate import Unobserved
from rematch.recompute.saved import form_text
from rematch.state.change import ATOMS, MISSING, Aspect, Path, Root
from rematch.state.kinds.references import Detached, Unkept
from rematch.state.kinds.streams import Position
from rematch.state.search import bounds

Named = tuple[weakref.ref[nn.Module], str, weakref.ref[nn.Module]]  # a module, its path, and its model
_paths: dict[int, Named] = {}


def module_path(module: nn.Module | None) -> str:
    """The path from the largest model that holds `module`; the class name for a model itself."""
    if module is None:
        return ""
    known = _paths.get(id(module))
    if known is None or known[0]() is not module:
        _name_all(module)
    return _paths[id(module)][1] or internals.class_name(module)


def model_of(module: nn.Module) -> nn.Module:
    """The largest module that holds this one."""
    module_path(module)
    model = _paths[id(module)][2]()
    return module if model is None else model


def _name_all(wanted: nn.Module) -> None:
    # Modules do not know their parents. Asking the collector costs one scan, when a finding is made.
    everything = [wanted, *(value for value in gc.get_objects() if issubclass(type(value), nn.Module))]
    held = {id(child) for module in everything for child in internals.children(module).values()}
    trees = [_tree(root) for root in everything if id(root) not in held or root is wanted]
    _paths.clear()
    for tree in sorted(trees, key=len):
        _paths.update(tree)


def _tree(root: nn.Module) -> dict[int, Named]:
    found, todo, title = {}, deque([(root, "")]), ""
    while todo:
        module, path = todo.popleft()
        if module is not None and id(module) not in found:
            title = title if path else internals.class_name(module)
            # A bare index would say too little where the model is just a list of blocks.
            text = f"{title}.{path}" if path[:1].isdigit() else path
            found[id(module)] = (weakref.ref(module), text, weakref.ref(root))
            for name, child in internals.children(module).items():
                is_engines = name == "module" and bounds.is_driver(type(module).__module__)
                is_wrapped = is_engines or internals.is_wrapper_step(module, name)
                todo.append((child, path if is_wrapped else f"{path}.{name}".lstrip(".")))
    return found


def tensor_name(tensor: Tensor) -> str:
    """For a tensor that no search has led to: the module that holds it, if one does."""
    for module in (value for value in gc.get_objects() if issubclass(type(value), nn.Module)):
        scope = vars(module)
        for name, value in (
            *scope.get(internals.BUFFERS, {}).items(),
            *scope.get(internals.PARAMETERS, {}).items(),
            *scope.items(),
        ):
            if value is tensor:
                return f"{module_path(module)}.{name}"
    return f"an input {form_text(tensor.shape, tensor.dtype)}"


def function_name(fn: Any) -> str:
    while hasattr(type(fn), "func") and hasattr(type(fn), "keywords"):
        fn = fn.func
    return module_path(fn) if isinstance(fn, nn.Module) else getattr(fn, "__name__", type(fn).__name__)


def path_text(path: Path, with_module: bool = True) -> str:
    first, *rest = path.chain()
    text = first.start_name if path.root is not Root.MODULE else module_path(path.module) * with_module
    for link in rest:
        separator = " " if link.aspect is Aspect.HOOK else "."
        text += f"[{show(link.step)}]" if link.is_item else f"{separator}{link.step}"
    return text.lstrip(". ")


def path_names(path: Path) -> list[str]:
    """The words by which a line of code could mention this place, the most telling first."""
    first, *rest = path.chain()
    names = [
        link.step for link in rest if isinstance(link.step, str) and link.aspect is not Aspect.REQUIRES_GRAD
    ]
    return names[::-1] if path.root is Root.MODULE else [*names[::-1], *first.start_name.split(".")[::-1]]


def show(value: Any, depth: int = 2) -> str:
    text = _show(value.values if type(value) is Detached else value, depth)
    return text if len(text) <= 70 else text[:69] + "…"


def _show(value: Any, depth: int) -> str:
    kind = type(value)
    if kind in ATOMS or value is MISSING or kind is Unkept:
        return repr(value)
    if issubclass(kind, Tensor):
        return _show_tensor(value)
    if issubclass(kind, nn.Module):
        return f"module {module_path(value)}"
    if issubclass(kind, list | tuple | set | frozenset | deque | dict):
        is_short = depth and len(value) <= 4 and kind in (list, tuple) and ATOMS.issuperset(map(type, value))
        return repr(value) if is_short else f"{kind.__name__} of {len(value)} item{'s' * (len(value) != 1)}"
    if kind is Position:
        return "a position in the stream"
    if kind.__module__ == "numpy":
        return " ".join(repr(value).split())
    if inspect.isroutine(value) or isinstance(value, type):
        return str(getattr(value, "__qualname__", kind.__name__))
    if issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{value.name}"
    return f"a {kind.__name__}"


def _show_tensor(tensor: Tensor) -> str:
    with Unobserved():
        form = form_text(() if tensor.is_nested else tensor.shape, tensor.dtype)
        dense = local(tensor)
        if dense is None or not dense.numel() or dense.is_complex():
            return form if not tensor.numel() else f"{form} (freed or unreadable)"
        if dense.numel() <= 4:
            numbers = ", ".join(f"{number:.5g}" for number in dense.detach().float().flatten().tolist())
            return f"tensor({numbers})" if tensor.dim() == 0 else f"tensor([{numbers}])"
        return f"{form} with mean {dense.detach().sum(dtype=torch.float32).item() / dense.numel():.4g}"

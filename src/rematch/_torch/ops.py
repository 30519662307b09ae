"""What a dispatcher op does, by its schema."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch


def is_collective(op: Any) -> bool:
    return any(word in getattr(op, "namespace", "") for word in ("c10d", "_dtensor", "symm_mem"))


def is_custom(op: Any) -> bool:
    return getattr(op, "namespace", "aten") not in (
        "aten",
        "prim",
        "prims",
        "profiler",
        "higher_order",
        "fsdp",
    )


def is_random(op: Any) -> bool:
    """Fused attention and cuDNN's RNNs are tagged too, though they mostly compute."""
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    return is_tagged and not any(word in op.__name__ for word in ("attention", "rnn"))


_MOVES = {
    "_to_copy",
    "copy_",
    "clone",
    "cat",
    "stack",
    "repeat",
    "_unsafe_view",
    "constant_pad_nd",
    "embedding",
}
_MOVES |= {"index", "index_select", "gather", "masked_fill", "masked_fill_", "fill_", "zero_", "lift_fresh"}


def is_elementwise(op: Any) -> bool:
    """Whether the op only moves or makes elements, or computes each from its own inputs: it has one right result."""
    schema = getattr(op, "_schema", None)
    if schema is None or is_custom(op):
        return False
    has_tensors = any("Tensor" in str(argument.type) for argument in schema.arguments)
    name = op.__name__.partition(".")[0]
    return (
        op.is_view
        or torch.Tag.pointwise in op.tags
        or name in _MOVES
        or name.endswith("_like")
        or not has_tensors
    )


def written_arguments(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, statistics: bool = True
) -> list[torch.Tensor]:
    """The tensors that a dispatcher op writes in place.

    `statistics` adds batch norm's running mean and variance, which training writes though the schema says no.
    """
    written: list[torch.Tensor] = []
    for index, name in _written_places(op, statistics):
        value = args[index] if index < len(args) else kwargs.get(name)
        values = value if isinstance(value, list | tuple) else [value]
        written += [tensor for tensor in values if isinstance(tensor, torch.Tensor)]
    return written


@functools.cache
def _written_places(op: Any, statistics: bool) -> tuple[tuple[int, str], ...]:
    return tuple(
        (index, spec.name)
        for index, spec in enumerate(getattr(getattr(op, "_schema", None), "arguments", ()))
        if (spec.alias_info is not None and spec.alias_info.is_write)
        or (statistics and spec.name in ("running_mean", "running_var"))
    )


CAN_INTERCEPT = "with_keyset" in inspect.signature(torch.library.Library.impl).parameters
Hook = Callable[[Any, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]


def intercept(ops: Iterable[Any], is_wanted: Callable[[], object], hook: Hook) -> Callable[[], None]:
    """While `is_wanted()`, have `hook(op, args, kwargs, run)` give each op's result. Returns the remover.

    The kernels sit just below autograd, so they catch every spelling of an op and leave all other ops alone.
    """
    library: Any = torch.library.Library("aten", "IMPL")
    below = torch._C._after_ADInplaceOrView_keyset  # type: ignore[attr-defined,unused-ignore]

    def kernel_for(op: Any) -> Any:
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_wanted():
                return op.redispatch(keys & below, *args, **kwargs)
            return hook(op, args, kwargs, lambda: op.redispatch(keys & below, *args, **kwargs))

        return kernel

    for op in ops:
        library.impl(op, kernel_for(op), "ADInplaceOrView", with_keyset=True)
    return library._destroy  # type: ignore[no-any-return,unused-ignore]


def argument(op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One argument of a call by its name in the schema, with the default filled in."""
    at, spec = _specs(op)[name]
    return args[at] if at < len(args) and not spec.kwarg_only else kwargs.get(name, spec.default_value)


@functools.cache
def _specs(op: Any) -> dict[str, tuple[int, Any]]:
    return {spec.name: (at, spec) for at, spec in enumerate(op._schema.arguments)}

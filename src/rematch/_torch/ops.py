"""What a dispatcher op does, by its schema."""

import functools
from typing import Any

import torch


def is_collective(op: Any) -> bool:
    return any(word in getattr(op, "namespace", "") for word in ("c10d", "_dtensor", "symm_mem"))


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

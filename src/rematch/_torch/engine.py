"""What the autograd engine and the process groups are doing just now."""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
import torch.distributed as dist

from rematch._support.patching import replace

_C: Any = torch._C
backward_id: Callable[[], int] = _C._current_graph_task_id
current_node: Callable[[], Any] = _C._current_autograd_node
nodes_made: Callable[[], int] = _C._autograd._get_sequence_nr
keeps_graph: Callable[[], bool] = getattr(_C._autograd, "_get_current_graph_task_keep_graph", lambda: True)


def is_custom(node: Any) -> bool:
    """Whether a backward node is hand-written, in Python or C++."""
    return isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name()


def observe_backward(undo: ExitStack, around: Callable[[Any, Any], AbstractContextManager[Any]]) -> None:
    """Run every `backward` and `autograd.grad` inside `around(outputs, inputs)`."""
    variable = torch.autograd.Variable
    stock: Any = variable._execution_engine

    class Engine(_C._ImperativeEngine):
        def run_backward(self, *args: Any, **kwargs: Any) -> Any:
            with around(
                args[0] if args else kwargs["tensors"], args[4] if args[4:] else kwargs.get("inputs")
            ):
                return stock.run_backward(*args, **kwargs)

    replace(undo, variable, "_execution_engine", Engine())


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def rank() -> int:
    if is_distributed():
        return dist.get_rank()
    given = os.environ.get("RANK", "")
    return int(given) if given.isdigit() else 0


def collectives_issued() -> int:
    """A number that grows with each collective that this rank issues."""
    total = 0
    if is_distributed():
        for group in list(dist.distributed_c10d._world.pg_map):
            try:
                total += group._get_sequence_number_for_group()  # type: ignore[attr-defined,unused-ignore]
            except (RuntimeError, AttributeError):
                continue  # A backend that keeps no count: `is_collective` still guards experiments.
    return total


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


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, during which nothing may be read back."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

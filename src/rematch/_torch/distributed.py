"""What the process groups are doing just now."""

import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rematch._support.patching import replace
from rematch._torch.tensors import storage_id

_world = dist.distributed_c10d._world if dist.is_available() else None
_transfers = 0
_EVEN_COLLECTIVES = {
    "allreduce": "all_reduce",
    "broadcast": "broadcast",
    **dict.fromkeys(("_allgather_base", "all_gather_single"), "all_gather"),
    **dict.fromkeys(("_reduce_scatter_base", "reduce_scatter_single"), "reduce_scatter"),
}


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def rank() -> int:
    if is_distributed():
        return dist.get_rank()
    given = os.environ.get("RANK", "")
    return int(given) if given.isdigit() else 0


Counts = tuple[tuple[str, int], ...]  # for each process group by its name, and for sends and receives


def collectives_issued() -> Counts:
    """Numbers that grow with each collective, send or receive that this rank issues."""
    counts = [("", _transfers)]
    groups: Any = _world and _world.pg_map
    for group in list(groups) if groups and is_distributed() else ():
        # Some backends keep no count. Experiments then rely on `ops.is_collective` alone.
        with suppress(RuntimeError, AttributeError):
            counts.append((_name(group), group._get_sequence_number_for_group()))
    return tuple(counts)


def _name(group: Any) -> str:
    return str(_world.pg_names.get(group, ""))  # type: ignore[union-attr]


in_flight: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()  # storages, by their work


def is_being_written(tensor: torch.Tensor) -> bool:
    """Whether a collective or a receive that nobody has waited for yet writes this tensor."""
    return any(storage_id(tensor) in storages for storages in list(in_flight.values()))


def watch_works(undo: ExitStack, is_wanted: Callable[[], bool]) -> None:
    """While `is_wanted()`, note which tensors each `async_op=True` writes, until its `wait`."""
    if not dist.is_available() or not hasattr(dist, "Work"):
        return

    def noting(stock: Any) -> Any:
        def issue(group: Any, *args: Any, **kwargs: Any) -> Any:
            work = stock(group, *args, **kwargs)
            if work is not None and args and is_wanted():
                results = torch.utils._pytree.tree_flatten(args[0])[0]
                in_flight[work] = {
                    storage_id(tensor) for tensor in results if isinstance(tensor, torch.Tensor)
                }
            return work

        return issue

    def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        in_flight.pop(work, None)
        return stock_wait(work, *args, **kwargs)

    stock_wait = dist.Work.wait
    replace(undo, dist.Work, "wait", wait)
    for name in (
        *_EVEN_COLLECTIVES,
        "allgather",
        "reduce_scatter",
        "alltoall",
        "alltoall_base",
        "all_to_all_single",
        "recv",
    ):
        if hasattr(dist.ProcessGroup, name):
            replace(undo, dist.ProcessGroup, name, noting(getattr(dist.ProcessGroup, name)))


def is_group(value: object) -> bool:
    """A process group, or a mesh of them."""
    return dist.is_available() and (
        isinstance(value, dist.ProcessGroup) or type(value).__name__ == "DeviceMesh"
    )


def count_transfers(undo: ExitStack) -> None:
    """NCCL leaves sends and receives out of a group's sequence number, so they are counted here."""

    def counting(stock: Any) -> Any:
        def transfer(*args: Any, **kwargs: Any) -> Any:
            global _transfers
            _transfers += 1
            return stock(*args, **kwargs)

        return transfer

    for name in ("send", "recv", "recv_anysource") if dist.is_available() else ():
        replace(undo, dist.ProcessGroup, name, counting(getattr(dist.ProcessGroup, name)))


def announce_collectives(
    undo: ExitStack, is_wanted: Callable[[], bool], before: Callable[[str, str], None]
) -> None:
    """While `is_wanted()`, call `before(turn, what)` ahead of the collectives whose sizes all ranks share.

    A turn is the same on all ranks of a group, or else on no two: it holds both torch's count and one kept here.
    """
    turns: Counter[int] = Counter()

    def announcing(stock: Any, op: str) -> Any:
        def collective(group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
            turns[id(group)] += 1
            if is_wanted() and (count := dict(collectives_issued()).get(_name(group))) is not None:
                size = sum(tensor.nbytes for tensor in (tensors if isinstance(tensors, list) else [tensors]))
                before(f"{_name(group)}/{count}/{turns[id(group)]}", f"{op} of {size} bytes")
            return stock(group, tensors, *args, **kwargs)

        return collective

    for name, op in _EVEN_COLLECTIVES.items() if dist.is_available() else ():
        if hasattr(dist.ProcessGroup, name):
            replace(undo, dist.ProcessGroup, name, announcing(getattr(dist.ProcessGroup, name), op))


def on_all_ranks(flags: list[bool], groups: Iterable[str], device: torch.device) -> list[bool]:
    """For each flag, whether it is set on every rank of these groups. It is a collective in each, and waits."""
    by_name = {_name(group): group for group in _world.pg_map}  # type: ignore[union-attr]
    tensor = torch.tensor(flags, dtype=torch.int32, device=device)
    for name in groups:
        dist.all_reduce(tensor, dist.ReduceOp.MIN, by_name[name])
    return list(map(bool, tensor.tolist()))


def store() -> Any:
    """The key-value store through which the ranks found each other. Using it is no collective."""
    return dist.distributed_c10d._get_default_store()


def unawaited() -> int:
    """How many functional collectives nobody has waited for. Each holds its result."""
    read = getattr(getattr(torch._C, "_distributed_c10d", None), "_get_work_registry_size", None)
    return 0 if read is None else int(read())


def ddp_searches_for_unused_parameters() -> bool:
    """Whether the forward that is running belongs to a DDP model that marks parameters outside its graph."""
    model: Any = getattr(DistributedDataParallel, "_active_ddp_module", None)
    return (
        bool(model and model.find_unused_parameters and model.require_backward_grad_sync)
        and not model.static_graph
    )

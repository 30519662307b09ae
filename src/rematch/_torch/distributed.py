"""What the process groups are doing just now."""

import os
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rematch._support.patching import replace

_world = dist.distributed_c10d._world if dist.is_available() else None
_transfers = 0


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def rank() -> int:
    if is_distributed():
        return dist.get_rank()
    given = os.environ.get("RANK", "")
    return int(given) if given.isdigit() else 0


def collectives_issued() -> int:
    """A number that grows with each collective, send or receive that this rank issues."""
    total = _transfers
    groups: Any = _world and _world.pg_map
    for group in list(groups) if groups and is_distributed() else ():
        try:
            total += group._get_sequence_number_for_group()
        except (RuntimeError, AttributeError):
            continue  # A backend that keeps no count: `is_collective` still guards experiments.
    return total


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


def ddp_searches_for_unused_parameters() -> bool:
    """Whether the forward that is running belongs to a DDP model that marks parameters outside its graph."""
    model: Any = getattr(DistributedDataParallel, "_active_ddp_module", None)
    return (
        bool(model and model.find_unused_parameters and model.require_backward_grad_sync)
        and not model.static_graph
    )

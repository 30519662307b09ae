"""Counting the bytes that a pass holds for backward. Views of one storage count once."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from rematch._torch import autograd
from rematch._torch.tensors import base, is_sharded, is_weight, local
from rematch._torch.threadstate import Unobserved
from rematch.recompute.attempt import Attempt
from rematch.recompute.call import top_level
from rematch.recompute.region import Region

Storages = dict[StorageWeakRef, int]  # with their sizes; they keep no memory alive


class Footprint(NamedTuple):
    size: int
    tensors: int


def storages(tensors: Iterable[Any]) -> Storages:
    with Unobserved():
        dense = (local(tensor) for tensor in tensors if isinstance(tensor, Tensor))
        found = (tensor.untyped_storage() for tensor in dense if tensor is not None)
        return {StorageWeakRef(item): item.nbytes() for item in found}


def alive(known: Storages) -> Storages:
    return {storage: size for storage, size in known.items() if not storage.expired()}


def without_weights(tensors: Iterable[Any]) -> list[Tensor]:
    """And without the numbers that ops save as tensors."""
    return [
        tensor
        for tensor in tensors
        if isinstance(tensor, Tensor) and tensor.dim() and not _is_weights(tensor)
    ]


def _is_weights(tensor: Tensor) -> bool:
    whole = tensor if base(tensor) is None else base(tensor)
    return is_sharded(tensor) or (is_weight(whole) and type(whole) is not Tensor)


def activations(region: Region, args: Sequence[Any], tensors: Iterable[Any]) -> Storages:
    """Those of the tensors that the region's own pass has made."""
    given = storages([*args, *region.call.kwargs.values(), *region.state.tensors()])
    return {
        storage: size for storage, size in storages(without_weights(tensors)).items() if storage not in given
    }


def held_by(region: Region, args: Sequence[Any], tensors: Iterable[Any]) -> Footprint:
    found = activations(region, args, tensors)
    return Footprint(sum(found.values()), len(found))


def weights_among(saved: Sequence[Tensor]) -> set[int]:
    return {at for at, tensor in enumerate(saved) if _is_weights(tensor)}


def saved_in(region: Region, attempt: Attempt, weights: Container[int]) -> list[Tensor]:
    """What an accepted recomputation holds: in its boxes, or in the graph that backward is about to run through.

    A box has a detached tensor, so only the forward could tell which places hold `weights`.
    """
    if region.call.traits.forward_has_grad:
        return [box[0] for at, box in enumerate(attempt.boxes) if at not in weights]
    outputs = top_level(tuple(attempt.output) if isinstance(attempt.output, list) else attempt.output)
    nodes = autograd.nodes_from([output.grad_fn for output in outputs], attempt.first_node)
    return [tensor for node in nodes for tensor in autograd.saved_by(node)]

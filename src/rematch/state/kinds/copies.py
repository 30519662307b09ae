"""The budget, for the whole process, of the memory that rematch holds in order to restore tensors."""

from __future__ import annotations

import weakref
from functools import partial

import torch
from torch import Tensor

from rematch._torch import devices
from rematch._torch import tensors as internals

SMALL = 1 << 16  # bytes; a tensor up to this size costs next to nothing to hold or compare
LARGEST_GUESS = 1 << 20  # no larger tensor is copied before it has been seen to change
_RELEASED = "_rematch_released"
_SHARE = 50  # An allowance that grows may take one part in this many of an accelerator's memory in use.


class Allowance:
    def __init__(self, mebibytes: int, grows: bool = False) -> None:
        self.free, self.grows = mebibytes << 20, grows

    def hold(self, tensor: Tensor, copy: bool = True) -> Reservation | None:
        """`tensor`'s contents, or only its storage, for as long as the result lives. None if it does not fit."""
        compact = without_repeats(tensor)
        size = compact.nbytes
        # Beside a model of gigabytes, a fixed budget would be too small to hold even one activation.
        room = self.free + (
            devices.bytes_in_use(tensor.device) // _SHARE if self.grows and size > self.free else 0
        )
        return None if size > room else Reservation(compact.clone() if copy else tensor.data, self, size)


class Reservation:
    __slots__ = ("allowance", "bits", "size", "tensor")

    def __init__(self, tensor: Tensor, allowance: Allowance, size: int) -> None:
        self.tensor, self.allowance, self.size = tensor, allowance, size
        self.bits: Tensor | None = None  # a view of `tensor`, made at the first comparison
        allowance.free -= size

    def __del__(self) -> None:
        self.allowance.free += self.size


NEEDED = Allowance(64)  # tensors that a region has been seen to write, or to need restored
LIKELY = Allowance(32)  # arguments, and small tensors
UNLIKELY = Allowance(1)  # other tensors, up to LARGEST_GUESS each
STORAGES = Allowance(2)  # not copied, but kept alive in case `.data` is replaced
REPLACED = Allowance(1, grows=True)  # large tensors that the program has dropped since a forward read them

_shared: dict[int, tuple[weakref.ref[Tensor], tuple[int, int], Reservation]] = {}


def shared_copy(tensor: Tensor, allowance: Allowance, verify: bool) -> Reservation | None:
    """A copy that all regions share while the tensor stays as it is: a mask is copied once, not per layer.

    With `verify`, the tensor may have been written without a new version.
    """
    key, mark = id(tensor), (internals.version(tensor), tensor.data_ptr())
    known = _shared.get(key)
    if known is not None and known[1] == mark and (not verify or (tensor.is_cpu and holds(known[2], tensor))):
        return known[2]
    del known
    _shared.pop(key, None)
    if (copy := allowance.hold(tensor)) is not None:
        _shared[key] = (weakref.ref(tensor, partial(_shared.pop, key)), mark, copy)
    return copy


def release(alias: Tensor) -> None:
    """Free the memory behind one of rematch's own aliases. Snapshots that watch it then pass it over."""
    forget(alias)
    alias.data = alias.new_empty(0)
    vars(alias)[_RELEASED] = True


def is_released(tensor: Tensor) -> bool:
    return _RELEASED in vars(tensor)


def forget(tensor: Tensor) -> None:
    _shared.pop(id(tensor), None)


def without_repeats(tensor: Tensor) -> Tensor:
    """`tensor` without the repetitions that `expand` made."""
    if not tensor.is_contiguous() and 0 in tensor.stride():
        for dim, stride in enumerate(tensor.stride()):
            tensor = tensor if stride else tensor.narrow(dim, 0, 1)
    return tensor


def holds(copy: Reservation, tensor: Tensor) -> bool:
    """Whether `copy` has the very bytes of `tensor`. On an accelerator this waits for the device."""
    a, b = without_repeats(tensor), copy.tensor
    if a.shape != b.shape or a.dtype != b.dtype or a.device != b.device:
        return False
    if copy.bits is None:
        copy.bits = internals.bits(b)
    return torch.equal(internals.bits(a), copy.bits)

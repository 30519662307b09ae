"""State inside tensors: their contents, their storage and their `requires_grad`.

Weights and activations are never copied, or the memory that checkpointing saves would be spent again.
A change to one is noticed through its version counter, and cannot be reversed.
"""

from __future__ import annotations

import weakref
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from rematch._torch import tensors as internals
from rematch.state.change import Aspect, Change, Path, Root

LARGEST_COPY = 1 << 20
NOT_COPIED = f"rematch keeps no copy of weights, activations or tensors over {LARGEST_COPY >> 20} MiB"
# Buffers up to this size are compared by content at every call: some kernels, BatchNorm's among them,
# write without bumping the version. Frozen parameters up to this size count as buffers, not weights.
SMALL = 1 << 16

_flag = attrgetter("requires_grad")
_shared: dict[int, tuple[weakref.ref[Tensor], int, int, Tensor]] = {}


class TensorIndex:
    """The tensors that a walk found, sorted once by how each is watched."""

    def __init__(self) -> None:
        self.all: list[Tensor] = []
        self.paths: list[Path] = []
        self.dense: list[Tensor] = []
        self.dense_at: list[int] = []
        self.held: list[int] = []  # small enough to keep their storage alive
        self.pointers: list[int] | None = None  # and their storages, reused while none has moved
        self.storages: dict[int, Tensor] = {}
        self.copied: list[tuple[int, bool]] = []  # with whether it may change unannounced

    def add(self, tensor: Tensor, path: Path) -> None:
        if tensor.is_inference():
            return
        index = len(self.all)
        self.all.append(tensor)
        self.paths.append(path)
        if not internals.is_dense(tensor):
            return
        self.dense.append(tensor)
        self.dense_at.append(index)
        size = _compact(tensor).nbytes
        if size > LARGEST_COPY or (size and not tensor.untyped_storage().nbytes()):
            return
        if not tensor.requires_grad and (size <= SMALL or not internals.is_weight(tensor)):
            self.copied.append((index, path.aspect is Aspect.BUFFER and size <= SMALL))
        if tensor.is_leaf:
            self.held.append(index)


class Tensors:
    def __init__(self, index: TensorIndex, thorough: bool, also_copy: tuple[int, ...] | None = None) -> None:
        self.index, self.thorough, self.is_present = index, thorough, also_copy is not None
        tensors = index.all
        self.versions = list(map(internals.version, tensors))
        self.flags = list(map(_flag, tensors))
        self.pointers = list(map(Tensor.data_ptr, index.dense))
        if index.pointers != self.pointers:
            index.pointers, index.storages = self.pointers, {at: tensors[at].data for at in index.held}
        self.storages = index.storages
        self.copies = {at: _copy(tensors[at], thorough or unsure) for at, unsure in index.copied}
        for at in also_copy or ():
            self.copies[at] = _compact(tensors[at]).clone()
        self.compared = [at for at, unsure in index.copied if thorough or unsure]

    def changes(self) -> list[Change]:
        index, tensors = self.index, self.index.all
        versions = list(map(internals.version, tensors))
        flags = list(map(_flag, tensors))
        pointers = list(map(Tensor.data_ptr, index.dense))
        if (
            versions == self.versions
            and flags == self.flags
            and pointers == self.pointers
            and not self.compared
        ):
            return []
        moved = {at for at, a, b in zip(index.dense_at, pointers, self.pointers, strict=True) if a != b}
        moved -= {at for at, kept in self.storages.items() if kept.data_ptr() == tensors[at].data_ptr() != 0}
        written = {at for at, (a, b) in enumerate(zip(versions, self.versions, strict=True)) if a != b}
        unannounced = {
            at for at in self.compared if at not in written and at not in moved and self._differs(at)
        }
        found = [self._content_change(at, at in unannounced) for at in sorted(moved | written | unannounced)]
        for at, (now, then) in enumerate(zip(flags, self.flags, strict=True)):
            # A graph that the forward gave to a buffer must stay; one that a recomputation gave it must go.
            if now != then and (
                tensors[at].is_leaf or (self.is_present and internals.base(tensors[at]) is None)
            ):
                path = index.paths[at].attribute("requires_grad", Aspect.REQUIRES_GRAD)
                found.append(Change(path, then, now, partial(_set_flag, tensors[at], then)))
        return found

    def again(self) -> Tensors:
        # A large tensor that has been written to may be written to again: keep it, for this pass alone.
        index = self.index
        written = (at for at in index.dense_at if internals.version(index.all[at]) != self.versions[at])
        large = tuple(
            at for at in written if at not in self.copies and internals.local(index.all[at]) is not None
        )
        return Tensors(index, self.thorough, large)

    def _differs(self, at: int) -> bool:
        tensor = self.index.all[at]
        # Reading an accelerator's answer would stall it: restoring a few small buffers blindly is cheaper.
        return not (self.thorough or tensor.is_cpu) or not _equal(_compact(tensor), self.copies[at])

    def _content_change(self, at: int, unannounced: bool) -> Change:
        tensor, path = self.index.all[at], self.index.paths[at]
        storage, copy = self.storages.get(at), self.copies.get(at)
        is_written = unannounced or internals.version(tensor) != self.versions[at]
        if path.aspect is Aspect.PARAMETER and copy is not None and is_written:
            path = path.seen_as(Aspect.BUFFER)
        is_intact = storage is not None and (storage.untyped_storage().nbytes() > 0 or not storage.numel())
        only_moved = is_intact and internals.version(tensor) == self.versions[at]
        if copy is None and not only_moved:
            return Change(path, Unkept(), tensor, None)
        restore = partial(_rewrite, tensor, storage if is_intact else None, copy, self.versions[at])
        unannounced = unannounced and not dict(self.index.copied)[at]
        return Change(path, storage if copy is None else copy, tensor, restore, tensor, unannounced)


class Inputs:
    """Positional tensors that are activations or large. torch holds them, and rematch must not."""

    def __init__(self, found: list[tuple[Tensor, Path]]) -> None:
        self.watched = [(weakref.ref(tensor), internals.version(tensor), path) for tensor, path in found]

    def changes(self) -> list[Change]:
        return [
            Change(path, Unkept(), tensor, None)
            for reference, version, path in self.watched
            if (tensor := internals.follow(reference)) is not None and internals.version(tensor) != version
        ]

    def again(self) -> None:
        return None


class Unkept:
    def __repr__(self) -> str:
        return "its earlier contents (not kept)"


def is_input(tensor: Tensor, path: Path) -> bool:
    """Whether a positional tensor belongs to `Inputs`."""
    if path.root is not Root.ARGUMENT or internals.is_weight(tensor) or tensor.is_inference():
        return False
    return tensor.requires_grad or not internals.is_dense(tensor) or _compact(tensor).nbytes > LARGEST_COPY


def _compact(tensor: Tensor) -> Tensor:
    """`tensor` without the repetitions that `expand` made."""
    if 0 in tensor.stride() and tensor.numel():
        for dim, stride in enumerate(tensor.stride()):
            tensor = tensor if stride else tensor.narrow(dim, 0, 1)
    return tensor


def _equal(a: Tensor, b: Tensor) -> bool:
    def as_bytes(tensor: Tensor) -> Tensor:
        flat = tensor.resolve_conj().resolve_neg().reshape(-1).contiguous()
        return flat.as_strided(flat.shape, (1,)).view(torch.uint8)

    if a.shape != b.shape or a.dtype != b.dtype or a.device != b.device:
        return False
    return (a.element_size() > 1 and torch.equal(a, b)) or torch.equal(as_bytes(a), as_bytes(b))


def _copy(tensor: Tensor, verify: bool) -> Tensor:
    """A copy that all regions share while the tensor stays as it is: a mask is copied once, not per layer."""
    key, mark = id(tensor), (internals.version(tensor), tensor.data_ptr())
    known = _shared.get(key)
    if (
        known is not None
        and known[1:3] == mark
        and (not verify or (tensor.is_cpu and _equal(_compact(tensor), known[3])))
    ):
        return known[3]
    copy = _compact(tensor).clone()
    _shared[key] = (weakref.ref(tensor, partial(_shared.pop, key)), *mark, copy)
    return copy


def _rewrite(tensor: Tensor, storage: Tensor | None, copy: Tensor | None, version: int, _: Any) -> None:
    _shared.pop(id(tensor), None)
    if storage is not None and (storage.data_ptr(), storage.shape) != (tensor.data_ptr(), tensor.shape):
        tensor.data = storage
    if copy is not None:
        _compact(tensor.data).copy_(copy)
    internals.set_version(tensor, version)


def _set_flag(tensor: Tensor, flag: bool, _: Any) -> None:
    if tensor.is_leaf:
        tensor.requires_grad_(flag)
    else:
        tensor.detach_()

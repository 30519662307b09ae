"""State inside tensors: their contents, their storage and their `requires_grad`.

Weights and activations are never copied, or the memory that checkpointing saves would be spent again.
A change to one is noticed through its version counter, and cannot be reversed.
"""

from __future__ import annotations

import weakref
from collections.abc import Container
from functools import partial
from operator import attrgetter

from torch import Tensor

from rematch._torch import tensors as internals
from rematch.state.change import Aspect, Change, Path, Root, Scoped, Snapshot
from rematch.state.kinds import copies
from rematch.state.kinds.copies import LARGEST_GUESS, SMALL, Allowance, Reservation, without_repeats
from rematch.state.kinds.references import Unkept
from rematch.state.watchlist import Depth, Watchlist

NOT_COPIED = "rematch keeps no copy of weights, activations or tensors beyond its budget"
# Some kernels, BatchNorm's among them, write without a new version, and so does `.data`. On a CPU even a
# quick snapshot compares the contents of a region's small tensors, if there are no more than this.
_FEW_BYTES, _FEW_TENSORS = 1 << 18, 32

_flag = attrgetter("requires_grad")


class TensorIndex:
    """The tensors that a walk found, sorted once by how each is watched."""

    def __init__(self) -> None:
        self.all: list[Tensor] = []
        self.paths: list[Path] = []
        self.dense: list[Tensor] = []
        self.dense_at: list[int] = []
        self.allowances: dict[int, Allowance | None] = {}  # for those that may be copied: None if too large
        self.small: list[int] = []
        self.small_bytes = 0
        self.devices: set[int] = set()  # the accelerators that hold them, by index
        self.movable: list[int] = []  # their storage is worth keeping, in case `.data` is replaced
        self.pointers: list[int] | None = None
        self.storages: dict[int, Reservation] = {}  # reused while `pointers` are unchanged

    @classmethod
    def of(cls, tensors: list[Tensor], paths: list[Path]) -> TensorIndex:
        index = cls()
        for tensor, path in zip(tensors, paths, strict=True):
            index.add(tensor, path)
        return index

    def add(self, tensor: Tensor, path: Path, is_alias: bool = False) -> None:
        if tensor.is_inference():
            return
        at = len(self.all)
        self.all.append(tensor)
        self.paths.append(path)
        if not internals.is_dense(tensor):
            return
        self.dense.append(tensor)
        self.devices.add(tensor.get_device())
        self.dense_at.append(at)
        size, is_argument = without_repeats(tensor).nbytes, path.root is Root.ARGUMENT
        if size and not tensor.untyped_storage().nbytes():
            return
        if tensor.is_leaf and size <= LARGEST_GUESS and not is_alias:
            self.movable.append(at)
        # A small frozen parameter often serves as a buffer.
        if not tensor.requires_grad and (size <= SMALL or not internals.is_weight(tensor)):
            allowance = copies.LIKELY if size <= SMALL or is_argument else copies.UNLIKELY
            self.allowances[at] = allowance if size <= LARGEST_GUESS else None
            if size <= SMALL and not is_argument:
                self.small.append(at)
                self.small_bytes += size

    def swap(self, tensor: Tensor, alias: Tensor) -> None:
        """Watch an alias, which shares the tensor's memory and version, in its place."""
        for at in [at for at, one in enumerate(self.all) if one is tensor]:
            self.all[at] = self.dense[self.dense_at.index(at)] = alias
            self.storages.pop(at, None)
            self.movable = [other for other in self.movable if other != at]

    def compared(self, depth: Depth, watchlist: Watchlist) -> set[int]:
        """The tensors whose version cannot be trusted."""
        if depth is Depth.WAITING:
            return set(self.allowances)
        is_few = len(self.small) <= _FEW_TENSORS and self.small_bytes <= _FEW_BYTES
        cheap = self.allowances if depth is Depth.THOROUGH else self.small if is_few else ()
        found = {at for at in cheap if self.all[at].is_cpu} if cheap else set()
        if known := watchlist.unannounced:
            found.update(at for at in self.allowances if self.paths[at].pattern in known)
        return found


class Tensors(Snapshot):
    """The versions, flags and addresses of an index's tensors, and copies of those that fit the budget."""

    def __init__(
        self, index: TensorIndex, depth: Depth, watchlist: Watchlist, is_present: bool = False
    ) -> None:
        self.index, self.depth, self.watchlist, self.is_present = index, depth, watchlist, is_present
        tensors = index.all
        self.versions = list(map(internals.version, tensors))
        self.flags = list(map(_flag, tensors))
        self.pointers = list(map(Tensor.data_ptr, index.dense))
        if index.pointers != self.pointers:
            index.pointers, index.storages = self.pointers, {}
            for at in index.movable:
                if (kept := copies.STORAGES.hold(tensors[at], copy=False)) is not None:
                    index.storages[at] = kept
        self.storages = index.storages
        self.copies: dict[int, Reservation] = {}
        self.compared = index.compared(depth, watchlist) if index.allowances else set()
        for at, allowance in index.allowances.items():
            if watchlist.needed and index.paths[at].pattern in watchlist.needed:
                allowance = copies.NEEDED
            if allowance and (copy := copies.shared_copy(tensors[at], allowance, at in self.compared)):
                self.copies[at] = copy
        self.compared &= self.copies.keys()

    def changes(self) -> list[Change]:
        index, tensors = self.index, self.index.all
        versions = list(map(internals.version, tensors))
        flags = list(map(_flag, tensors))
        pointers = list(map(Tensor.data_ptr, index.dense))
        if versions == self.versions and flags == self.flags and pointers == self.pointers:
            unseen = sorted(filter(self._differs, self.compared))
            return [self._content_change(at, True) for at in unseen] if unseen else []
        moved = set() if pointers == self.pointers else self._moved(pointers)
        written = {at for at, (a, b) in enumerate(zip(versions, self.versions, strict=True)) if a != b}
        unannounced = set(filter(self._differs, self.compared - written - moved))
        found = [
            self._content_change(at, at in unannounced)
            for at in sorted(moved | written | unannounced)
            if not copies.is_released(tensors[at])
        ]
        if flags == self.flags:
            return found
        for at, (now, then) in enumerate(zip(flags, self.flags, strict=True)):
            # A graph that the forward gave to a buffer must stay; one that a recomputation gave it must go.
            if now != then and (
                tensors[at].is_leaf or (self.is_present and internals.base(tensors[at]) is None)
            ):
                path = index.paths[at].attribute("requires_grad", Aspect.REQUIRES_GRAD)
                found.append(Change(path, then, now, partial(_set_flag, tensors[at], then)))
        return found

    def _moved(self, pointers: list[int]) -> set[int]:
        index = self.index
        moved = {at for at, a, b in zip(index.dense_at, pointers, self.pointers, strict=True) if a != b}
        # A storage that was freed and allocated again is still the tensor's own.
        return moved - {
            at
            for at in moved & self.storages.keys()
            if self.storages[at].tensor.data_ptr() == index.all[at].data_ptr() != 0
        }

    def again(self, wanted: Container[int] = ()) -> Tensors:
        """`wanted` has the ids of larger tensors that the coming pass is expected to write."""
        present = Tensors(self.index, self.depth, self.watchlist, is_present=True)
        for at in self.index.allowances:
            tensor = self.index.all[at]
            if at not in present.copies and (at in self.copies or id(tensor) in wanted):
                copy = copies.NEEDED.hold(tensor) if internals.local(tensor) is not None else None
                present.copies |= {} if copy is None else {at: copy}
        return present

    def distrust(self, tensors: Container[int]) -> None:
        """Restoring rewinds these version counters, so an equal version no longer proves equal contents."""
        rewound = [at for at in self.copies if id(self.index.all[at]) in tensors]
        self.compared.update(rewound)

    def _differs(self, at: int) -> bool:
        tensor = self.index.all[at]
        if tensor.is_cpu or self.depth is not Depth.QUICK:
            return not copies.holds(self.copies[at], tensor)
        # Assume a write: this place has had unversioned ones, and comparing would stall the device.
        return True

    def _content_change(self, at: int, unannounced: bool) -> Change:
        tensor, path, version = self.index.all[at], self.index.paths[at], self.versions[at]
        storage, copy = self.storages.get(at), self.copies.get(at)
        is_written = unannounced or internals.version(tensor) != version
        if path.aspect is Aspect.PARAMETER and copy is not None and is_written:
            path = path.seen_as(Aspect.BUFFER)
        if storage is not None and storage.size and not storage.tensor.untyped_storage().nbytes():
            storage = None  # Its owner has freed it.
        is_moved = tensor.data_ptr() != self.pointers[self.index.dense_at.index(at)] if copy else True
        source = copy if storage is not None or not is_moved or _fits(copy, tensor) else None
        kept = source or (None if is_written else storage)
        restore = None if kept is None else partial(_rewrite, tensor, storage, source, version)
        then = Unkept(tensor) if kept is None else kept.tensor
        peek = partial(internals.version, tensor)
        return Change(path, then, tensor, restore, id(tensor), peek, in_tensor=True, unannounced=unannounced)


def _fits(copy: Reservation | None, tensor: Tensor) -> bool:
    return copy is not None and (copy.tensor.shape, copy.tensor.dtype) == (tensor.shape, tensor.dtype)


class Inputs(Scoped):
    """Positional tensors that are activations or large. torch holds them, and rematch must not."""

    def __init__(self, found: list[tuple[Tensor, Path]]) -> None:
        self.watched = []
        for tensor, path in found:
            self.watched.append((weakref.ref(tensor), internals.version(tensor), path))

    def changes(self) -> list[Change]:
        found = []
        for reference, version, path in self.watched:
            if (tensor := internals.follow(reference)) is not None and internals.version(tensor) != version:
                found.append(Change(path, Unkept(tensor), tensor, None, id(tensor), in_tensor=True))
        return found


def is_input(tensor: Tensor, path: Path, holds_little: bool) -> bool:
    """Whether a positional tensor belongs to `Inputs`."""
    if path.root is not Root.ARGUMENT or internals.is_weight(tensor) or tensor.is_inference():
        return False
    return (
        tensor.requires_grad
        or not internals.is_dense(tensor)
        or without_repeats(tensor).nbytes > (SMALL if holds_little else LARGEST_GUESS)
    )


def _rewrite(
    tensor: Tensor, storage: Reservation | None, copy: Reservation | None, version: int, _: object
) -> None:
    copies.forget(tensor)
    if storage is not None and (storage.tensor.data_ptr(), storage.tensor.shape) != (
        tensor.data_ptr(),
        tensor.shape,
    ):
        tensor.data = storage.tensor
    if copy is not None:
        without_repeats(tensor.data).copy_(copy.tensor)
    internals.set_version(tensor, version)


def _set_flag(tensor: Tensor, flag: bool, _: object) -> None:
    if tensor.is_leaf:
        tensor.requires_grad_(flag)
    else:
        tensor.detach_()

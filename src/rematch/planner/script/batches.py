"""Batches of any size and length, made from those that a script loads."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from rematch._torch.following import Loaded, outside_dispatch_modes
from rematch._torch.planning_fakes import is_fake
from rematch.planner.script.structures import Slot, places, rebuilt

_MOST_SCANNED, _SCAN_SECONDS = 20_000, 3.0
_ALIKE = 256  # after this many samples of one size, all are taken to have it
_CANDIDATES = 8
_ABOUT_LENGTHS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")  # of a packed batch


class Form:
    """A batch without its tensors. The planner rebuilds containers as plain ones, but leaves this alone."""

    def __init__(self, batch: Any, tensors: list[torch.Tensor]) -> None:
        def take(tensor: torch.Tensor) -> Slot:
            tensors.append(tensor)
            return Slot(len(tensors) - 1)

        self._shell = rebuilt(batch, take)

    def filled(self, tensors: list[torch.Tensor]) -> Any:
        return rebuilt(self._shell, lambda slot: tensors[slot.number], Slot)

    def __repr__(self) -> str:
        return "..."


def packed(batch: Any) -> dict[str, Any]:
    tensors: list[torch.Tensor] = []
    return {"form": Form(batch, tensors), "tensors": tensors}


def unpacked(batch: dict[str, Any]) -> Any:
    return batch["form"].filled(batch["tensors"])


def tokens_of(batch: Any) -> torch.Tensor | None:
    """The tensor of token ids, if the batch has one."""
    found = [
        (place[-1:] != ("input_ids",), tensor)
        for place, tensor in places(batch)
        if tensor.dim() == 2 and tensor.dtype in (torch.int64, torch.int32)
    ]
    return min(found, key=lambda item: item[0])[1] if found else None


@dataclass(frozen=True)
class Extent:
    """How many samples and tokens a batch has, and where its tensors show that."""

    samples: int
    length: int | None
    axis: int = 0  # of the samples; 1 where the tokens come first
    rows: frozenset[int] = frozenset()  # other sizes along that axis, as with two views of each sample
    is_of_all: bool = False  # `length` is the longest in the whole dataset

    @classmethod
    def of(cls, batch: Any, loader_size: int | None) -> "Extent":
        tokens = tokens_of(batch)
        shaped = [tensor for _, tensor in places(batch) if tensor.dim()]
        if not shaped:
            raise ValueError("the model's input holds no tensor, so its batch cannot be read")
        first = max(shaped, key=torch.numel) if tokens is None else tokens
        samples, axis = len(first), 0
        if loader_size and samples % loader_size and first.shape[1:2] == (loader_size,):
            samples, axis = loader_size, 1
        elif loader_size and samples in (2 * loader_size, 3 * loader_size, 4 * loader_size):
            samples = loader_size
        length = tokens.shape[1 - axis] if tokens is not None and tokens.shape[1 - axis] > 1 else None
        return cls(samples, length, axis, frozenset({first.shape[axis]}))

    def resized(self, tensor: torch.Tensor, size: int, seq_len: int | None, name: Any = None) -> torch.Tensor:
        """Samples are repeated, and each is stretched, so that its prompt and its padding keep their shares."""
        axis = self.axis if tensor.dim() > 1 else 0
        longer = (seq_len - self.length) if seq_len and self.length else 0
        for dim, count in enumerate(tensor.shape[:3]):
            lengths = [self.length + step for step in (0, -1, 1)] if self.length else []
            if dim == axis and count in (self.samples, *self.rows):
                wanted = count // self.samples * size
                tensor = _picked(tensor, dim, wanted, lambda at, count=count: at % count)
            elif dim == 0 and count in [self.samples * length for length in lengths]:  # flattened tokens
                wanted = size * (count // self.samples + longer)
                tensor = _picked(tensor, dim, wanted, lambda at, count=count: at % count)
            elif count in lengths and longer:
                wanted = max(count + longer, 1)
                tensor = _picked(tensor, dim, wanted, lambda at, a=count, b=wanted: at * a // b)
                tensor = _counted(tensor) if name == "position_ids" else tensor
        return tensor

    def sizes(self, size: int, seq_len: int | None) -> dict[int, int]:
        """What becomes of the numbers that a script spells out in shapes."""
        longer = seq_len - self.length if seq_len and self.length else 0
        lengths = [self.length + step for step in (-1, 1, 0)] if self.length else []
        return {length: length + longer for length in lengths} | {self.samples: size}

    def batch(self, example: Any, size: int, seq_len: int | None) -> Any:
        names = {id(tensor): place[-1] for place, tensor in places(example) if place}
        if isinstance(example, dict) and seq_len not in (None, self.length):
            example = {key: value for key, value in example.items() if key not in _ABOUT_LENGTHS}
        return rebuilt(example, lambda item: self.resized(item, size, seq_len, names.get(id(item))))


def _picked(tensor: torch.Tensor, dim: int, count: int, source: Callable[..., torch.Tensor]) -> torch.Tensor:
    if count == tensor.shape[dim]:
        return tensor
    if tensor.is_floating_point() or is_fake(tensor):  # Their values decide nothing, and they may be large.
        shape = (*tensor.shape[:dim], count, *tensor.shape[dim + 1 :])
        return torch.empty(shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)
    return tensor.index_select(dim, source(torch.arange(count, device=tensor.device)))


def _counted(positions: torch.Tensor) -> torch.Tensor:
    """Stretched positions count up by one again, from each place where a packed document starts."""
    at = torch.arange(positions.shape[-1], device=positions.device).expand_as(positions)
    starts = positions.diff(prepend=positions[..., :1] + 1) < 0
    return at - (at * starts).cummax(-1).values


class Samples:
    """The samples of a loader's dataset that make its largest batch.

    A job runs out of memory on its longest batch, which is seldom its first.
    """

    def __init__(self, loaded: Loaded) -> None:
        self.collate, dataset = loaded.collate, loaded.dataset
        self.total = None if isinstance(dataset, IterableDataset) else len(dataset)
        most = _MOST_SCANNED if tokens_of(loaded.batch) is not None else _CANDIDATES
        samples: Iterator[Any]
        if self.total is None:
            samples = itertools.islice(dataset, most)
        else:  # Every pass covers the whole dataset, which may be sorted.
            stride = max(self.total // _ALIKE, 1)
            order = (at for start in range(stride) for at in range(start, self.total or 0, stride))
            samples = (dataset[at] for at in itertools.islice(order, most))
        deadline, sizes = time.process_time() + _SCAN_SECONDS, set()
        ranked: list[tuple[int, int, Any]] = []
        self.scanned = 0
        for sample in samples:
            entry = _elements(sample), -_unpadded(sample), sample
            if not self.scanned or (entry[0], -entry[1]) < (self.least[0], -self.least[1]):
                self.least: tuple[int, int, Any] = entry
            ranked = sorted([*ranked, entry], key=lambda item: item[:2], reverse=True)[:_CANDIDATES]
            self.scanned += 1
            sizes.add(entry[0])
            if time.process_time() > deadline or (self.scanned >= _ALIKE and len(sizes) == 1):
                break
        self.vary = len(sizes) > 1
        self.longest = sorted(
            (item[2] for item in ranked), key=lambda item: -width_of(self._collated([item]))
        )
        pair = tokens_of(self._collated(self.longest[:1] * 2))
        self.is_flat = pair is not None and len(pair) == 1  # samples are joined in one row, without padding
        self.length = width_of(self._collated(self.longest[:1])) or None

    def batch(self, size: int, seq_len: int | None) -> Any:
        """With the shortest sample too, since attention may cost more under a mask for padding."""
        chosen = list(itertools.islice(itertools.cycle(self.longest), size))
        if size > 1 and not self.is_flat:
            chosen[-1] = self.least[2]
        batch = self._collated(chosen)
        if seq_len in (None, self.length) or (tokens := tokens_of(batch)) is None:
            return batch
        extent = Extent(len(tokens), tokens.shape[1])
        return extent.batch(batch, len(tokens), (seq_len or 0) * (size if self.is_flat else 1))

    def describe(self) -> str:
        seen = "its" if self.scanned == self.total else f"{self.scanned:,} of its"
        return f"the longest of {seen} {f'{self.total:,} ' if self.total else ''}samples"

    def _collated(self, samples: list[Any]) -> Any:
        return self.collate(
            [dict(sample) if type(sample) is dict else sample for sample in samples]
        )  # some pop keys


_scanned: dict[int, tuple[Any, Samples | None]] = {}  # by the id of the dataset, which is held


def samples_of(loaded: Loaded) -> Samples | None:
    """None where the dataset or its collator works only with the loader's own sampler or workers."""
    if id(loaded.dataset) not in _scanned:
        _scanned[id(loaded.dataset)] = loaded.dataset, None
        with contextlib.suppress(Exception):
            _scanned[id(loaded.dataset)] = loaded.dataset, Samples(loaded) if loaded.size else None
    return _scanned[id(loaded.dataset)][1]


def are_alike(batch: Any, other: Any) -> bool:
    """Whether they have tensors of the same dimensions in the same places."""
    layouts = ([(place, tensor.dim()) for place, tensor in places(each)] for each in (batch, other))
    return next(layouts) == next(layouts)


def batch_function(
    loaded: Loaded | None, batch: Any, size: int | None
) -> tuple[Callable[..., Any], Extent, str]:
    """For a framework whose step gets `batch`: its batches, the extent of the planned one, and whence that is."""
    make: Callable[[int, int | None], Any]
    if loaded and loaded.size and are_alike(loaded.batch, batch) and (samples := samples_of(loaded)):
        make, extent = (
            samples.batch,
            Extent(size or loaded.size, samples.length, is_of_all=samples.scanned == samples.total),
        )
        whence = samples.describe() if samples.vary and samples.length else ""
    else:
        extent, whence = Extent.of(batch, size), ""

        def make(size: int, seq_len: int | None) -> Any:
            return extent.batch(batch, size, seq_len)

    return planner_batches(make), extent, whence


def planner_batches(make: Callable[[int, int | None], Any]) -> Callable[..., Any]:
    def batch(size: int, seq_len: int | None = None) -> dict[str, Any]:
        with outside_dispatch_modes():  # Loading is no part of the step.
            return packed(make(size, seq_len))

    return batch


def width_of(batch: Any) -> int:
    tokens = tokens_of(batch)
    return 0 if tokens is None else tokens.shape[1]


def _elements(sample: Any) -> int:
    if isinstance(sample, Mapping):
        return sum(map(_elements, sample.values()))
    if isinstance(sample, str) or (
        isinstance(sample, list) and sample and isinstance(sample[0], int | float)
    ):
        return len(sample)
    if isinstance(sample, list | tuple):
        return sum(map(_elements, sample))
    return int(torch.Size(getattr(sample, "shape", ())).numel())


def _unpadded(sample: Any) -> int:
    mask = sample.get("attention_mask", ()) if isinstance(sample, Mapping) else ()
    return int(mask.sum()) if hasattr(mask, "sum") else list(mask).count(1)

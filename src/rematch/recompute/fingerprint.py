"""Two short vectors that stand for a tensor: they tell whether two tensors are equal, and if not, how far apart.

- *Sums* decide equality. The elements' bit patterns are added as integers, down the columns of a matrix of prime
  width. One changed bit shows, and no infinity, NaN or huge constant hides its neighbours.
- A *sample* of the elements themselves gives the distance. Where it meets no difference, few elements differ, so a
  column's sum is off by about one element's change, in units of its last place.

A small tensor is its own sample, and needs no sums. Each vector takes one kernel whatever the tensor's size, and
stays on its device until `fetch` reads many at once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rematch._torch.tensors import bits, local
from rematch._torch.threadstate import Unobserved, without_autocast

_WHOLE = 1024  # elements
_SAMPLE = 512
# The most words, and the row width for them. Widths are prime, so that no dimension lines up with a row.
_WIDTHS = (
    (1 << 14, 61),
    (1 << 18, 127),
    (1 << 21, 1021),
    (math.inf, 4093),
)
_HUGE = 4096.0  # Masks are filled with -1e4 or less.
_OUTLIER = 100  # Milder masks are at least this large, and this many times the median.
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NEAR_ZERO = 64  # times float32's or float64's epsilon


class Reading(NamedTuple):
    """The order in which a tensor's elements were read. Only fingerprints with one reading compare."""

    order: tuple[int, ...] = ()  # its dimensions as they lie in memory; empty if that is their own order
    repeated: tuple[int, ...] = ()  # dimensions that `expand` made, of which one index is read
    is_partial: bool = False  # only the sample was taken


IN_ORDER = Reading()


class Fingerprint(NamedTuple):
    sample: Tensor
    sums: Tensor | None = None
    reading: Reading = IN_ORDER
    size: int = 0  # of the tensor


class Gap(NamedTuple):
    """How two tensors differ. An element's change is relative to its own magnitude, or the typical one if larger."""

    size: float = 0.0  # the root mean square of the changes
    depth: float = 0.0  # the same, over only the elements that differ
    share: float = 0.0  # of the elements that differ
    bias: float = 0.0  # near 1 if the values have all grown or all shrunk, and near 0 for noise

    def __bool__(self) -> bool:
        return self.share > 0


NO_GAP, UNLIKE = Gap(), Gap(1.0, 1.0, 1.0)


def take(tensor: Tensor, like: Fingerprint | None = None, partial: bool = False) -> Fingerprint | None:
    """Call it inside `Unobserved` and `without_autocast`. None if the tensor is freed, empty, nested or fake.

    `like` is the fingerprint that this one will be compared with. On a CPU it is returned itself if they are equal.
    """
    return take_all([(tensor, like, partial)])[0]


def take_all(wanted: Iterable[tuple[Tensor, Fingerprint | None, bool]]) -> list[Fingerprint | None]:
    """`take` for several tensors. On an accelerator, the samples of one dtype are copied by one kernel."""
    prints: list[Fingerprint | None] = []
    uncopied: dict[tuple[torch.device, torch.dtype], list[tuple[int, Fingerprint]]] = {}
    for tensor, like, partial in wanted:
        found = _view(tensor, like, partial)
        if found is not None and found is not like:
            if found.sample.is_cpu:
                found = found._replace(sample=found.sample.clone(memory_format=torch.contiguous_format))
            else:
                uncopied.setdefault((found.sample.device, found.sample.dtype), []).append(
                    (len(prints), found)
                )
        prints.append(found)
    for (_, dtype), group in uncopied.items():
        copied = torch.cat([bits(found.sample) for _, found in group]).view(dtype)
        for (at, found), sample in zip(group, copied.split([len(f.sample) for _, f in group]), strict=True):
            prints[at] = found._replace(sample=sample)
    return prints


def _view(tensor: Tensor, like: Fingerprint | None, partial: bool) -> Fingerprint | None:
    """A fingerprint whose sample is still a view of the tensor."""
    dense = local(tensor)
    if dense is None or not dense.numel():
        return None
    if like is not None:
        reading = like.reading
    elif dense.is_contiguous() and not partial:
        reading = IN_ORDER
    else:
        reading = _reading(dense.stride(), partial)
    if reading.order:
        if len(reading.order) != dense.dim():
            return None
        for dim in reading.repeated:
            dense = dense.narrow(dim, 0, 1)
        dense = dense.permute(reading.order)
    if dense.is_complex() or dense.is_neg():
        dense = dense.resolve_conj().resolve_neg()
        dense = torch.view_as_real(dense) if dense.is_complex() else dense
    flat, sums = dense.reshape(-1), None
    size = len(flat)
    if size > _WHOLE and not reading.is_partial:
        words = _words(flat)
        sums = words.unfold(0, *_row(len(words))).sum(0, dtype=words.dtype)
        if like is not None and _are_equal_on_cpu(sums, like.sums):
            return like
    sample = flat if size <= _WHOLE else flat[:: _step(size)]
    if like is not None and sums is None and _are_equal_on_cpu(sample, like.sample):
        return like
    return Fingerprint(sample, sums, reading, size)


def _words(flat: Tensor) -> Tensor:
    """Its bits as 64-bit integers where its length allows, since those are added fastest."""
    if flat.nbytes % 8:
        return bits(flat)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.element_size() % 8:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.int64)


@functools.lru_cache(maxsize=1024)
def _reading(strides: tuple[int, ...], partial: bool) -> Reading:
    order = tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim] or -math.inf))
    return Reading(order, tuple(dim for dim, stride in enumerate(strides) if not stride), partial)


@functools.lru_cache(maxsize=1024)
def _row(size: int) -> tuple[int, int]:
    """The length of a row and the step to the next. Rows overlap so that they cover the tensor.

    Their number is odd, since an even number of flipped sign bits would add up to nothing.
    """
    width = next(width for most, width in _WIDTHS if size <= most)
    rows = size // width - 1 | 1
    return size - (rows - 1) * width, width


@functools.lru_cache(maxsize=1024)
def _step(size: int) -> int:
    """The sample's stride. It shares no factor with any dimension, so the sample meets every column."""
    return next(step for step in range(size // _SAMPLE, size) if math.gcd(step, size) == 1)


def _are_equal_on_cpu(a: Tensor, b: Tensor | None) -> bool:
    if b is None or not (a.is_cpu and b.is_cpu and a.dtype is b.dtype):
        return False
    return torch.equal(a, b) if a.element_size() > 1 else torch.equal(bits(a), bits(b))


def fingerprints(tensors: Iterable[Tensor]) -> list[Fingerprint | None]:
    with Unobserved(), without_autocast():
        return take_all((tensor, None, False) for tensor in tensors)


def fetch(prints: Sequence[Fingerprint | None]) -> list[Fingerprint | None]:
    """The same fingerprints in main memory, for one wait on each device."""
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    for found in prints:
        if found is not None and not found.sample.is_cpu:
            vectors = by_device.setdefault(found.sample.device, {})
            vectors.update({id(vector): vector for vector in found[:2] if isinstance(vector, Tensor)})
    if not by_device:
        return list(prints)
    copies: dict[int, Tensor] = {}
    with Unobserved():
        for vectors in by_device.values():
            # Widest dtype first, so that each vector starts aligned in the joined bytes.
            ordered = sorted(vectors.values(), key=Tensor.element_size, reverse=True)
            pieces = [vector.view(torch.uint8) for vector in ordered]
            for vector, piece in zip(
                ordered, torch.cat(pieces).cpu().split(list(map(len, pieces))), strict=True
            ):
                copies[id(vector)] = piece.view(vector.dtype)
    return [
        found
        if found is None or found.sample.is_cpu
        else found._replace(sample=copies[id(found.sample)], sums=copies.get(id(found.sums)))
        for found in prints
    ]


def are_identical(first: Mapping[int, Fingerprint], second: Mapping[int, Fingerprint]) -> bool:
    """Whether `take` has already found every pair equal on a CPU. After False, they may still be equal."""
    return all(second.get(at) is found for at, found in first.items())


def of_zeros(prints: Mapping[int, Fingerprint]) -> list[int]:
    """The keys of the float tensors whose sample is all zero. On an accelerator this waits for the device."""
    fetched = zip(prints, fetch(list(prints.values())), strict=True)
    return [
        at
        for at, found in fetched
        if found is not None and _is_float(found.sample.dtype) and not found.sample.float().any()
    ]


def gap(a: Fingerprint | None, b: Fingerprint | None) -> Gap:
    """How two fetched fingerprints differ. `NO_GAP` if one is missing, or they were read in different ways."""
    if a is None or b is None or a is b or a.reading != b.reading:
        return NO_GAP
    x, y, is_float = a.sample, b.sample, _is_float(a.sample.dtype)
    if a.size != b.size or is_float != _is_float(y.dtype):
        return UNLIKE
    with Unobserved():
        if x.dtype is y.dtype and torch.equal(bits(x), bits(y)):
            found = NO_GAP
        elif is_float:
            found = _of_floats(x, y)
        elif x.dtype is y.dtype:
            share = int((bits(x) != bits(y)).sum()) / len(x)
            found = Gap(math.sqrt(share), 1.0, share)
        else:
            return UNLIKE
        if found or a.sums is None or b.sums is None or x.dtype is not y.dtype or torch.equal(a.sums, b.sums):
            return found
        lanes = (a.sums - b.sums).view(_SIGNED[x.element_size()]).view(len(a.sums), -1)
        steps = lanes.double().abs().amax(1)
        steps = steps[steps > 0]
        depth = min(1.0, float(steps.median()) * torch.finfo(x.dtype).eps) if is_float else 1.0
    share = len(steps) / a.size
    return Gap(depth * math.sqrt(share), depth, share)


def _of_floats(first: Tensor, second: Tensor) -> Gap:
    largest = torch.finfo(first.dtype).max
    x, y = (tensor.double().clamp(-largest, largest) for tensor in (first, second))
    differs = (x != y) & ~(x.isnan() & y.isnan())
    if not (count := int(differs.sum())):
        return NO_GAP
    magnitudes = torch.maximum(x.abs(), y.abs()).nan_to_num(0.0)
    tame = magnitudes[magnitudes < _HUGE]
    tame = (
        tame[tame <= _OUTLIER * max(1.0, float(tame.unique().median()))]
        if tame.any()
        else magnitudes[differs]
    )
    typical = float(tame.square().mean().sqrt().nan_to_num(0.0, 0.0))
    # A difference of equal numbers is zero to rounding, however unlike its two roundings are.
    if magnitudes.max() <= _NEAR_ZERO * min(torch.finfo(first.dtype).eps, torch.finfo(torch.float32).eps):
        typical = 1.0
    scales = magnitudes[differs].clamp(min=typical)
    changes, values = (
        ((y - x)[differs] / scales).nan_to_num(1.0, 1.0, -1.0),
        (x[differs] / scales).nan_to_num(),
    )
    length = float(changes.norm())
    bias = abs(float(changes @ values)) / (length * float(values.norm()) or 1.0) if count >= 32 else 0.0
    return Gap(length / math.sqrt(max(len(tame), count)), length / math.sqrt(count), count / len(x), bias)


def _is_float(dtype: torch.dtype) -> bool:
    """Types that pack two floats into a byte cannot be cast, and are compared as bytes."""
    return dtype.is_floating_point and "_x2" not in str(dtype)

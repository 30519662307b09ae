"""A short vector that stands for a tensor, from which the distance between two tensors can be estimated.

A float tensor is read as a matrix and multiplied by a fixed random vector. Permutations and sign flips then
show, and a difference of rounding gives a difference of rounding. That is one kernel whatever the size, and
at most the square root of the tensor's memory. Integers and masks are summed along both axes, exactly.
Fingerprints stay on their device until `fetch` reads many at once.
"""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rematch._torch.tensors import local
from rematch._torch.threadstate import Unobserved, without_autocast

_SAMPLE = 256  # elements that are read of a weight
_WHOLE = 1024  # elements; a float tensor up to this size is its own fingerprint,
_WHOLE_EXACT = 1 << 14  # and any other up to this many bytes
_LEAST_SIDE = 16
_ROW = 1021  # a prime, so that rows of summed words line up with no dimension of the tensor
_BLOCK = 1 << 12
_HUGE = 1e4  # what infinities and NaN are read as
_MULTIPLIED = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_weights: dict[tuple[torch.device, torch.dtype], Tensor] = {}

# The relative distance that still counts as rounding, by the coarsest float in a region.
_ROUNDING = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 4e-3}
_COARSEST = 2e-2


class Reading(NamedTuple):
    """The order in which a tensor's elements were read. Only fingerprints with one reading compare."""

    order: tuple[int, ...] = ()  # its dimensions as they lie in memory; empty if that is their own order
    repeated: tuple[int, ...] = ()  # dimensions that `expand` made, of which one index is read
    strides: tuple[int, ...] = ()  # set if only a sample was read, straight from memory with these strides


class Fingerprint(NamedTuple):
    values: Tensor
    reading: Reading


IN_ORDER = Reading()


def take(tensor: Tensor, like: Fingerprint | None = None, sample: bool = False) -> Fingerprint | None:
    """Call it inside `Unobserved` and `without_autocast`. None if the tensor is freed, empty, nested or fake.

    With `sample` only a few elements are read, which is enough for a weight.
    """
    dense = local(tensor)
    if dense is None or not (size := dense.numel()):
        return None
    reading = _reading(dense, sample) if like is None else like.reading
    if reading.strides and dense.stride() == reading.strides:
        step = size // _SAMPLE + 1 | 1
        dense = dense.as_strided(((size - 1) // step + 1,), (step,))
    elif reading.order:
        if len(reading.order) != dense.dim():
            return None
        for dim in reading.repeated:
            dense = dense.narrow(dim, 0, 1)
        dense = dense.permute(reading.order)
        dense = dense.reshape(-1)[:: size // _SAMPLE + 1 | 1] if reading.strides else dense
    if dense.is_complex():
        dense = torch.view_as_real(dense.resolve_conj())
    values = _project(dense, like and like.values) if _is_castable(dense.dtype) else _sum_exactly(dense)
    return Fingerprint(values, reading)


def fingerprints(tensors: Iterable[Tensor]) -> list[Fingerprint | None]:
    with Unobserved(), without_autocast():
        return list(map(take, tensors))


def fetch(prints: Sequence[Fingerprint | None]) -> list[Fingerprint | None]:
    """The same fingerprints in main memory, for one wait on each device."""
    fetched = list(prints)
    places: dict[torch.device, list[tuple[int, Fingerprint]]] = {}
    for at, one in enumerate(prints):
        if one is not None and not one.values.is_cpu:
            places.setdefault(one.values.device, []).append((at, one))
    for found in places.values():
        found.sort(key=lambda pair: -pair[1].values.element_size())  # Each piece then starts aligned.
        with Unobserved():
            pieces = [one.values.reshape(-1).view(torch.uint8) for _, one in found]
            copied = torch.cat(pieces).cpu().split(list(map(len, pieces)))
            for (at, one), piece in zip(found, copied, strict=True):
                fetched[at] = Fingerprint(piece.view(one.values.dtype).view(one.values.shape), one.reading)
    return fetched


def are_identical(first: Mapping[int, Fingerprint], second: Mapping[int, Fingerprint]) -> bool:
    """The usual answer, quickly. False may also mean that they are on an accelerator."""
    with Unobserved():
        for at, (values, _) in first.items():
            other = second[at].values if at in second else None
            if other is not values and (other is None or not _are_equal_on_cpu(values, other)):
                return False
    return True


def of_zeros(prints: Mapping[int, Fingerprint]) -> list[int]:
    """Those that stand for floats that are all zero. On an accelerator this waits for the device."""
    fetched = zip(prints, fetch(list(prints.values())), strict=True)
    return [
        at
        for at, one in fetched
        if one is not None and one.values.is_floating_point() and not one.values.any()
    ]


def distance(a: Fingerprint | None, b: Fingerprint | None) -> float:
    """For fetched floats an estimate of |x - y| / |x|. It is zero where the two cannot be compared."""
    if a is None or b is None or a.reading != b.reading:
        return 0.0
    x, y = a.values, b.values
    with Unobserved():
        if x.shape != y.shape or x.is_floating_point() != y.is_floating_point():
            return 1.0
        if x.dtype is y.dtype and torch.equal(x, y):
            return 0.0
        if not x.is_floating_point():
            return math.sqrt((x != y).sum().item() / x.numel())
        x, y = x.double(), y.double()
        is_alike = (x == y) | (x.isnan() & y.isnan())
        gap = torch.where(is_alike, 0.0, x - y).nan_to_num(math.inf, math.inf, math.inf).norm().item()
        scale = max(one.nan_to_num(0, 0, 0).norm().item() for one in (x, y))
    return gap / scale if 0 < scale < math.inf and gap < math.inf else float(gap > 0)


def rounding(dtypes: Iterable[torch.dtype]) -> float:
    """How far apart rounding alone can take two passes that work in these types."""
    return max((_ROUNDING.get(dtype, _COARSEST) for dtype in dtypes if dtype.is_floating_point), default=1e-4)


def _reading(tensor: Tensor, sample: bool) -> Reading:
    if not sample and tensor.is_contiguous():
        return IN_ORDER
    return _reading_of(tensor.shape, tensor.stride(), sample)


@functools.lru_cache(maxsize=1024)
def _reading_of(shape: tuple[int, ...], strides: tuple[int, ...], sample: bool) -> Reading:
    order = tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim] or -math.inf))
    repeated = tuple(dim for dim, stride in enumerate(strides) if not stride)
    span = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1
    return Reading(order, repeated, strides if sample and not repeated and span == math.prod(shape) else ())


def _is_castable(dtype: torch.dtype) -> bool:
    """Types that pack two floats into a byte cannot be cast, and are compared as bytes."""
    return dtype in _MULTIPLIED or (dtype.is_floating_point and "_x2" not in str(dtype))


def _are_equal_on_cpu(a: Tensor, b: Tensor) -> bool:
    return a.is_cpu and b.is_cpu and a.dtype is b.dtype and torch.equal(a, b)


def _project(tensor: Tensor, expected: Tensor | None) -> Tensor:
    """The result is `expected` itself where that is known to have the same values."""
    size = tensor.numel()
    if size <= _WHOLE:
        if expected is not None and _are_equal_on_cpu(tensor, expected):
            return expected
        return (
            tensor.clone(memory_format=torch.contiguous_format)
            if tensor.dtype in _MULTIPLIED
            else tensor.float()
        )
    columns = tensor.size(-1)
    if _LEAST_SIDE <= columns <= size // _LEAST_SIDE:
        matrix = tensor if tensor.dim() == 2 else tensor.reshape(-1, columns)
        matrix = matrix.t() if size > columns * columns else matrix
    else:  # The rows overlap a little if the size is odd.
        rows = max(math.gcd(size, 1 << size.bit_length() // 3), _LEAST_SIDE)
        matrix = tensor.reshape(-1).unfold(0, size // rows + size % rows, size // rows)
    result = _times_weights(matrix)
    if expected is not None and _are_equal_on_cpu(result, expected):
        return expected
    # One infinity would hide its whole row. Only on a CPU can the result be looked at without a wait.
    if result.is_cpu and not math.isfinite(result.sum().item()):
        return _times_weights(matrix.float().nan_to_num(_HUGE / 3).clamp_(-_HUGE, _HUGE)).to(result.dtype)
    return result


def _times_weights(matrix: Tensor) -> Tensor:
    # Unlike a matrix product, a matrix-vector product ignores the float32 precision settings.
    if matrix.dtype in _MULTIPLIED and not (matrix.is_cpu and matrix.element_size() < 4):
        return matrix.mv(_random(matrix.size(1), matrix.device, matrix.dtype))
    weights = _random(matrix.size(1), matrix.device, torch.float32)
    return torch.cat([part.float().mv(weights) for part in matrix.chunk(4)])


def _sum_exactly(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point():
        tensor = tensor.view(torch.uint8)
    if tensor.nbytes <= _WHOLE_EXACT:
        return tensor.clone(memory_format=torch.contiguous_format)
    flat = tensor.reshape(-1)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.element_size() % 8:
        flat = flat.clone(memory_format=torch.contiguous_format)
    raw = flat.view(torch.uint8)
    whole = len(raw) - len(raw) % (8 * _ROW)
    words = raw[:whole].view(torch.int64).view(-1, _ROW)
    return torch.cat([words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), raw[whole:]])


@functools.lru_cache(maxsize=64)
def _random(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Always the same `size` numbers, drawn from no stream of the user's."""
    known = _weights.get((device, dtype))
    if known is None or len(known) < size:
        drawn = list(itertools.islice(_walk(), max(_BLOCK, 1 << (size - 1).bit_length())))
        with torch.inference_mode(False):
            known = torch.tensor(drawn, dtype=torch.float32, device="cpu").to(device, dtype)
        _weights[device, dtype] = known
    return known[:size]


def _walk() -> Iterator[float]:
    """Random steps, none near zero, and small enough for a long sum to stay within float16's range.

    Their sum stays near its typical size. Were it near zero, a tensor that is almost constant would cancel, and
    its rounding would look like a large difference.
    """
    draw, total = random.Random(0).random, 0.0
    for count in itertools.count(1):
        step, typical = (0.25 + draw() / 2) / 8, math.sqrt(count) / 16
        is_up = total < typical / 2 or (total < 2 * typical and draw() < 0.5)
        total += step if is_up else -step
        yield step if is_up else -step

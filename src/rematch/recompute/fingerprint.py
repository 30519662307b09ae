"""Five numbers that stand for a tensor, from which the distance between two tensors can be estimated.

Four are random linear projections, so permutations and sign flips show, and a difference of rounding
gives a difference of rounding. The fifth is the squared norm. They stay on the tensor's device until
`fetch` reads them all at once.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from rematch._torch.tensors import local
from rematch._torch.threadstate import Unobserved, without_autocast

Numbers = Sequence[float]

_PROJECTIONS = 4
_CHUNK = 1 << 19  # elements; bounds the temporary memory
_BLOCK = 1 << 12
_HUGE = 1e12  # infinities and NaN become values that cannot overflow a sum of squares
_weights: dict[torch.device, Tensor] = {}

# The relative distance that still counts as rounding, by the coarsest float in a region.
_ROUNDING = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 4e-3}
_COARSEST = 2e-2


def fingerprints(tensors: Iterable[Tensor | None]) -> list[Tensor | None]:
    """None stands for a tensor that cannot be read: one that is freed, empty, nested or fake."""
    with Unobserved(), without_autocast():
        dense = [None if tensor is None else local(tensor) for tensor in tensors]
        return [None if tensor is None or not tensor.numel() else _fingerprint(tensor) for tensor in dense]


def fetch(prints: Sequence[Tensor | None]) -> list[Numbers | None]:
    """Read fingerprints with one synchronisation per device."""
    numbers: list[Numbers | None] = [None] * len(prints)
    places: dict[torch.device, list[int]] = {}
    with Unobserved():
        for at, one in enumerate(prints):
            if one is not None:
                places.setdefault(one.device, []).append(at)
        for indices in places.values():
            rows = torch.stack([prints[at] for at in indices]).tolist()  # type: ignore[misc]
            for at, row in zip(indices, rows, strict=True):
                numbers[at] = row
    return numbers


def distance(a: Numbers | None, b: Numbers | None) -> float:
    """An estimate of |x - y| / |x|. It is zero where either could not be read."""
    if a is None or b is None or a == b:
        return 0.0
    gap = math.dist(a[:_PROJECTIONS], b[:_PROJECTIONS]) / math.sqrt(_PROJECTIONS)
    return gap / (math.sqrt(max(a[-1], b[-1])) or 1e-30)


def rounding(dtypes: Iterable[torch.dtype]) -> float:
    """How far apart rounding alone can take two passes that work in these types."""
    return max((_ROUNDING.get(dtype, _COARSEST) for dtype in dtypes if dtype.is_floating_point), default=1e-4)


def _fingerprint(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.numel() > _CHUNK:
        dim = next(dim for dim, size in enumerate(tensor.shape) if size > 1)
        first, second = map(_fingerprint, tensor.tensor_split(2, dim))
        # Turning the second half's projections keeps a swap of the halves visible.
        return first + torch.cat([second[1:_PROJECTIONS], -second[:1], second[_PROJECTIONS:]])
    matrix = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() and tensor.numel() > _BLOCK else 1).float()
    if tensor.is_cpu:  # Checking the result costs nothing here, and saves a pass over the tensor.
        result = _project(matrix)
        if result[-1].item() < _HUGE**2:
            return result
    return _project(matrix.nan_to_num(_HUGE / 3, _HUGE, -_HUGE).clamp_(-_HUGE, _HUGE))


def _project(matrix: Tensor) -> Tensor:
    # Matrix-vector products only: unlike a matrix product, they ignore the float32 precision settings.
    rows, columns = matrix.shape
    weights = _random(max(rows, columns) + _PROJECTIONS, matrix.device)
    column = matrix.view(-1) if columns == 1 and matrix.is_contiguous() else matrix.mv(weights[:columns])
    windows = weights.as_strided((_PROJECTIONS, rows), (1, 1), 1)
    return torch.cat([(windows * column).sum(1), column.dot(column).view(1)])


def _random(size: int, device: torch.device) -> Tensor:
    """At least `size` normal numbers, always the same ones, drawn from no stream of the user's."""
    known = _weights.get(device)
    if known is None or len(known) < size:
        seeded = (torch.Generator().manual_seed(block) for block in range(size // _BLOCK + 1))
        blocks = [torch.randn(_BLOCK, generator=one, dtype=torch.float32, device="cpu") for one in seeded]
        known = _weights[device] = torch.cat(blocks).to(device)
    return known

"""How far a site's passes may differ by rounding. A site starts with no tolerance: bits must be equal."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from rematch._torch import devices
from rematch.recompute.fingerprint import Gap

# The relative distance that another algorithm for the same product or sum can give, by the coarsest float in use.
# A difference this small is accepted only if `diagnosis/sources.py` also finds an op that could cause it.
_OF_A_KERNEL = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 4e-3}
_OF_THE_COARSEST = 2e-2
MARGIN = 8  # a site's tolerance is this many times the distance that was measured
_LEAST_SHARE = 0.01


def of_a_kernel(dtypes: Iterable[torch.dtype], convolves: bool) -> float:
    floats = (dtype.to_real() if dtype.is_complex else dtype for dtype in dtypes if is_float(dtype))
    by_dtype = max((_OF_A_KERNEL.get(dtype, _OF_THE_COARSEST) for dtype in floats), default=1e-4)
    return max(by_dtype, devices.float32_rounding(convolves))


def is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


@dataclass(frozen=True)
class Rounding:
    """A site's tolerance, granted once a source of rounding has been found and its effect measured."""

    source: str  # the op, or whatever else rounds differently
    first: int = 0  # the saved tensors before this one lie upstream of the source, and must be equal
    size: float = 0.0  # the largest `Gap.size` allowed; `depth` limits `Gap.depth`
    depth: float = 0.0
    share: float = _LEAST_SHARE  # the fraction of a mask or of indices that rounding may flip

    def allows(self, at: int, dtype: torch.dtype, gap: Gap) -> bool:
        if at < self.first:
            return False
        if not is_float(dtype):
            return gap.share <= self.share
        last_place = torch.finfo(dtype).eps
        return gap.size <= max(self.size, last_place) and gap.depth <= max(self.depth, 2 * last_place)

    def widened(self, other: Rounding | None) -> Rounding:
        if other is None:
            return self
        sizes = (max(self.size, other.size), max(self.depth, other.depth), max(self.share, other.share))
        return Rounding(self.source, min(self.first, other.first), *sizes)

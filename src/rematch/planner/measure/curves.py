"""Bytes held at each tick of a step."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rematch.planner.measure.tape import Span

Curve = NDArray[np.int64]


def curve(spans: Sequence[Span], ticks: int) -> Curve:
    steps = np.zeros(ticks + 1, dtype=np.int64)
    if spans:
        start, end, size = np.array(spans, dtype=np.int64).T
        np.add.at(steps, np.minimum(start, ticks), size)
        np.add.at(steps, np.clip(end, start, None).clip(None, ticks), -size)
    return np.cumsum(steps[:-1])

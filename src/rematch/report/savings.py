"""What checkpointing buys at each site, and what it costs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rematch.report.text import duration, size


@dataclass
class SiteSavings:
    """One site's calls in one backward pass: the one in which checkpointing dropped the most."""

    name: str
    file: str
    line: int
    calls: int = 0
    dropped_bytes: int = 0  # saved for backward, and not held until then
    kept_bytes: int = 0  # held all the same: inputs, kept results, and what something else holds
    peak_bytes: int = 0  # the most activations that one recomputation holds
    seconds: float = 0.0  # of recomputing


def totals(sites: Sequence[SiteSavings]) -> str:
    dropped, kept = sum(one.dropped_bytes for one in sites), sum(one.kept_bytes for one in sites)
    peak, seconds = max(one.peak_bytes for one in sites), sum(one.seconds for one in sites)
    return (
        f"in one backward pass, checkpointing dropped {size(dropped)} and kept {size(kept)}; "
        f"recomputing held up to {size(peak)} and took {duration(seconds)}"
    )

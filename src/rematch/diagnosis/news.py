"""The findings for what engines tell of that belongs to no region."""

from __future__ import annotations

from functools import partial

from rematch.diagnosis.causes import compile, uncovered
from rematch.diagnosis.lead import Lead
from rematch.engines.base import Redrawn, Reread, Unchecked


def lead_for(news: Unchecked | Redrawn | Reread) -> Lead:
    if isinstance(news, Unchecked):
        return Lead.of(uncovered.unchecked(news))
    if isinstance(news, Redrawn):
        return Lead.of(compile.redrawn(news))
    return Lead(compile.reread_key(news), partial(compile.reread, news))

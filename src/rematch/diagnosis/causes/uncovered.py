"""`uncovered`: something recomputes that rematch could not check."""

from __future__ import annotations

import os
import traceback
from contextlib import suppress

from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import first_line, place_of, region_name
from rematch.diagnosis.describe.naming import path_text
from rematch.engines.base import Unchecked
from rematch.recompute import frames
from rematch.recompute.region import Region
from rematch.report.finding import Cause, Finding
from rematch.state.change import Change


def own_fault(region: Region | None, error: Exception) -> Finding:
    where = locate.CallPlace(frames.stack(within_region=False), None) if region is None else place_of(region)
    name, places = "", []
    with suppress(Exception):  # Naming may be the very thing that fails.
        name, places = where.name, locate.locations([], where)
    block = name or "a checkpointed function"
    last = traceback.extract_tb(error.__traceback__)[-1:]
    raised = "".join(f" at {os.path.basename(step.filename)}:{step.lineno}" for step in last)
    return Finding(
        Cause.UNCOVERED,
        block,
        f"`{block}` is left to stock PyTorch and not checked, because of a fault inside rematch",
        "please report this to rematch's maintainers; the script itself needs no change",
        severity="note",
        module=name,
        locations=places,
        notes=[f"rematch raised {first_line(error)}{raised}"],
        _key=f"uncovered {type(error).__name__}{raised}",
    )


def uncopied(region: Region, change: Change) -> str:
    return (
        f"not covered: `{path_text(change.path)}` changed before one recomputation of `{region_name(region)}`, whose "
        "witnesses matched; rematch had no copy to compare the rest with, and checks the next calls in full"
    )


def unchecked(event: Unchecked) -> Finding:
    return Finding(
        Cause.UNCOVERED,
        event.what.replace("`", ""),
        f"{event.what} recomputes, and rematch could not check it",
        "compare one step's gradients with those of a run that does not recompute",
        severity="note",
        locations=list(event.places),
        notes=[event.why],
        _key=f"uncovered {event.what} {event.why}",
    )

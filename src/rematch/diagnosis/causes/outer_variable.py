"""`outer-variable`: a closure cell, a global or a class attribute changes between the passes."""

from __future__ import annotations

from rematch.diagnosis.describe.blame import (
    Advice,
    Suspect,
    other_value,
)
from rematch.recompute.region import Region


def advise(suspect: Suspect, _: Region) -> Advice:
    return other_value(suspect)

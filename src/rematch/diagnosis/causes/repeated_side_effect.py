"""`repeated-side-effect`: the recomputation counts, appends or averages a second time.

`diagnosis/side_effects.py` decides which of a pass's writes are repeats.
"""

from __future__ import annotations

from rematch.diagnosis.causes import randomness
from rematch.diagnosis.compensation import leave_name
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.blame import calls_torchs, key_of, once, suspect_at, two_values
from rematch.diagnosis.describe.evidence import place_of, region_name, with_engines_line
from rematch.diagnosis.describe.naming import module_path, path_text
from rematch.recompute.frames import Line
from rematch.recompute.region import Region
from rematch.report.finding import Cause, Finding
from rematch.state.change import Aspect, Change, Path, Root
from rematch.state.kinds.tensors import NOT_COPIED


def repeated(region: Region, change: Change, line: Line | None) -> Finding:
    path, block = change.path, region_name(region)
    finding = _finding(
        region, change, line, f"the recomputation of `{block}` changes `{path_text(path)}` a second time"
    )
    finding.repaired_by_run, finding._leave_name = change.restore is not None, leave_name(path)
    if path.aspect is Aspect.STREAM:
        advice = randomness.advise(
            suspect_at(region, path)._replace(name=finding.subject, block=block), region
        )
        finding.cause, finding.headline, finding.fix = Cause.RANDOMNESS.value, advice.headline, advice.fix
        finding.forward_value = finding.recomputed_value = None
        finding.notes.append(
            "the recomputation draws again, so every later number differs from a run without checkpointing"
        )
    else:
        finding.notes.append(
            "the recomputation itself matches the forward, but whatever reads this later gets another value"
        )
    if change.restore is None:
        finding.notes.append(NOT_COPIED)
    return finding


def allowed_for(path: Path, reason: str) -> str:
    return f"let the recomputation change `{path_text(path)}` a second time, since {reason} [repeated-side-effect]"


def overwritten(region: Region, change: Change, line: Line | None, is_put_back: bool) -> Finding:
    """The recomputation writes the forward's own value again, over a later one."""
    path = change.path
    finding = _finding(
        region, change, line, f"the recomputation of `{region_name(region)}` overwrites `{path_text(path)}`"
    )
    finding.severity = "error" if path.aspect is Aspect.BUFFER else "note"
    finding.repaired_by_run, finding._key = is_put_back, overwritten_key(region, path)
    finding.notes.append("this matters only if something reads it after backward")
    return finding


def overwritten_key(region: Region, path: Path) -> str:
    return f"{key_of(region, path)} overwritten"


def _finding(region: Region, change: Change, line: Line | None, headline: str) -> Finding:
    path, where, (before, after) = change.path, place_of(region), two_values(change)
    return Finding(
        Cause.REPEATED_SIDE_EFFECT,
        path_text(path),
        headline,
        once(path, path_text(path, with_module=False), calls_torchs(region)),
        module=module_path(path.module) if path.root is Root.MODULE else region_name(region),
        locations=with_engines_line(
            region, locate.locations([(line, "changed here, in both passes")], where)
        ),
        confirmed=True,
        # A buffer is the region's own, and its pass matched with either value. Anything else may have other readers.
        gradients="unaffected" if path.aspect is Aspect.BUFFER else "unknown",
        forward_value=before,
        recomputed_value=after,
        notes=["confirmed: the change was observed during the recomputation"],
        _key=key_of(region, path),
        _is_side_effect=True,
    )

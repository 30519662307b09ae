"""Findings as terminal text, in the manner of rustc."""

from __future__ import annotations

import linecache
import os
import re
from itertools import groupby
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from rematch.report.finding import Finding, Location, Report

_COLOURS = {"error": "1;31", "note": "1;33", "frame": "1;34", "strong": "1", "help": "1;32"}
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_EARLIER_RUNS = {
    "wrong": "without rematch the gradients are wrong, with no error",
    "missing": "without rematch gradients are lost, with no error",
    "raises": "without rematch backward raises",
    "unaffected": "without rematch it ends up with a wrong value, with no error",
}


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _plain(text: str) -> str:
    """Users' names and source must not be able to move the cursor or start a line."""
    return _CONTROL.sub(lambda found: " " if found[0] == "\t" else repr(found[0])[1:-1], text)


def _paint(text: str, style: str, colour: bool) -> str:
    return f"\033[{_COLOURS[style]}m{text}\033[0m" if colour else text


def file_name(place: Location) -> str:
    installed = re.split(r"[/\\](?:site|dist)-packages[/\\]", place.file)[-1]
    try:
        nearby = os.path.relpath(place.file)
    except (OSError, ValueError):
        nearby = place.file
    return installed if installed != place.file else place.file if nearby.startswith("..") else nearby


def ranks(numbers: list[int]) -> str:
    runs = [
        [number for _, number in run]
        for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    return f"rank{'s' * (len(numbers) != 1)} " + ", ".join(
        f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def remarks(finding: Finding) -> list[tuple[str, str]]:
    """The `note` and `help` lines under a finding's source excerpts."""
    notes = []
    if finding.forward_value is not None:
        is_effect = finding.gradients == "unaffected"
        words = (
            ("before the recomputation", "after it")
            if is_effect
            else ("in the forward", "in the recomputation")
        )
        values = f"{finding.forward_value} {words[0]}, and {finding.recomputed_value} {words[1]}"
        notes.append(f"`{finding.subject}` is {values}")
    if finding.first_op:
        notes.append(f"first op that differs: {finding.first_op}")
    notes += finding.notes
    if finding.occurrences > 1 or finding.ranks not in ([], [0]):
        where = f", on {ranks(finding.ranks)}" if finding.ranks not in ([], [0]) else ""
        notes.append(f"seen {_count(finding.occurrences, 'time')}{where}")
    helps = [finding.fix]
    if finding.severity == "error" and finding.repaired_by_run:
        helps.append("or leave the script as it is and start it with `rematch run`, which repairs this")
    elif finding.severity == "error":
        notes.append("`rematch run` cannot repair this")
    return [("note", note) for note in notes] + [("help", advice) for advice in helps]


def render_finding(finding: Finding, colour: bool = False) -> str:
    title = _paint(f"{finding.severity}[{finding.cause}]", finding.severity, colour)
    lines = [title + _paint(f": {_plain(finding.headline)}", "strong", colour)]
    for place in finding.locations:
        function = f" in {place.function}" if place.function else ""
        lines.append(
            _paint("  --> ", "frame", colour)
            + _plain(f"{file_name(place)}:{place.line}{function}: {place.label}")
        )
        if source := linecache.getline(place.file, place.line).strip():
            lines.append(_paint("   |    ", "frame", colour) + _plain(source[:160]))
    for kind, remark in remarks(finding):
        word = _paint(kind, "help" if kind == "help" else "strong", colour)
        lines.append(f"{_paint('   =', 'frame', colour)} {word}: {_plain(remark)}")
    return "\n".join(lines)


def coverage(report: Report) -> str:
    steps = f" in {_count(report.steps, 'optimizer step')}" if report.steps else ""
    skipped = f"{_count(report.regions_skipped, 'region')} that ran inside a compiled graph or were traced"
    if not report.regions_checked and not report.errors:
        return (
            f"nothing was checked: rematch skipped {skipped}"
            if report.regions_skipped
            else f"no checkpointed region ran{steps}"
        )
    found = _count(len(report.errors), "error") if report.errors else "no error"
    return f"{found}; checked {_count(report.regions_checked, 'checkpointed call')}{steps}" + (
        f", and skipped {skipped}" if report.regions_skipped else ""
    )


def render_report(report: Report, colour: bool = False) -> str:
    return "\n\n".join(
        [*(render_finding(finding, colour) for finding in report.findings), f"rematch: {coverage(report)}"]
    )


def render_repair(finding: Finding) -> str:
    """The line that `rematch run` prints at exit for one cause."""
    where = "".join(f" at {file_name(place)}:{place.line}" for place in finding.locations[:1])
    earlier = _EARLIER_RUNS.get(finding.gradients, "runs without rematch may be affected")
    return _plain(f"rematch: repaired [{finding.cause}] `{finding.subject}`{where}; {earlier}")

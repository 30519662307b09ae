"""The report of one diagnosis: its findings, how much it covered, and its text and JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rematch.report.account import Holder, MemoryAccount
from rematch.report.finding import Cause, Finding, Location, Row, at, render_finding
from rematch.report.text import count, duration, plain, size

SCHEMA = 1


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
    dropped, kept = sum(site.dropped_bytes for site in sites), sum(site.kept_bytes for site in sites)
    peak, seconds = max(site.peak_bytes for site in sites), sum(site.seconds for site in sites)
    return (
        f"in one backward pass, checkpointing dropped {size(dropped)} and kept {size(kept)}; "
        f"recomputing held up to {size(peak)} and took {duration(seconds)}"
    )


@dataclass
class Report:
    """The findings of one diagnosis, errors first, and how much it covered."""

    findings: list[Finding] = field(default_factory=list)
    regions_checked: int = 0
    regions_skipped: int = 0
    steps: int = 0
    graphs_checked: int = 0
    sites: list[SiteSavings] = field(default_factory=list)
    memory: MemoryAccount | None = None  # when memory ran out, or else at the start of a backward pass

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def to_json(self) -> dict[str, Any]:
        """The report as `rematch explain --json` writes it."""
        data = asdict(self)
        data["findings"] = [{k: v for k, v in found.items() if k[0] != "_"} for found in data["findings"]]
        return {"schema": SCHEMA, **data}

    def __str__(self) -> str:
        return render_report(self)


def coverage(report: Report) -> str:
    """What was found, and in what. "No error" never stands without what it leaves out."""
    steps = f" in {count(report.steps, 'optimizer step')}" if report.steps else ""
    uncovered = [finding for finding in report.findings if finding.cause == Cause.UNCOVERED]
    if uncovered:
        gaps = "could not check " + ", ".join(f"`{note.subject}`{at(note)}" for note in uncovered[:3])
        gaps += f" and {len(uncovered) - 3} more" * (len(uncovered) > 3)
    else:
        gaps = f"skipped {count(report.regions_skipped, 'region')} that a compiler or a tracer took"
    has_gaps = bool(uncovered or report.regions_skipped)
    if not report.regions_checked and not report.errors:
        return f"nothing was checked: rematch {gaps}" if has_gaps else f"no checkpointed region ran{steps}"
    found = count(len(report.errors), "error") if report.errors else "no error"
    checked = f"checked {count(report.regions_checked, 'checkpointed call')}{steps}"
    if report.graphs_checked:
        checked += f", those in {count(report.graphs_checked, 'compiled graph')} by reading their ops"
    return f"{found}; {checked}" + f"; {gaps}" * has_gaps


def summary_lines(report: Report) -> list[str]:
    if not report.sites:
        return [coverage(report)]
    seconds, dropped = (
        sum(site.seconds for site in report.sites),
        sum(site.dropped_bytes for site in report.sites),
    )
    spared = f"with {size(dropped)} to spare, `rematch run --memory auto` would save that {duration(seconds)}"
    if report.memory is not None and report.memory.checkpointed_share:
        spared = f"{report.memory.checkpointed_share:.0%} of the activations are checkpointed; {spared}"
    return [coverage(report), totals(report.sites), spared]


def render_report(report: Report, colour: bool = False) -> str:
    summary = "\n".join(f"rematch: {plain(line)}" for line in summary_lines(report))
    return "\n\n".join([*(render_finding(finding, colour) for finding in report.findings), summary])


def load_finding(data: dict[str, Any]) -> Finding:
    places, rows = [Location(**place) for place in data["locations"]], [Row(**row) for row in data["_rows"]]
    return Finding(**{**data, "locations": places, "_rows": rows})


def load_report(data: dict[str, Any]) -> Report:
    """The inverse of `dataclasses.asdict`, for passing a report from a rank to the command."""
    findings, sites = (
        list(map(load_finding, data["findings"])),
        [SiteSavings(**site) for site in data["sites"]],
    )
    if memory := data["memory"] and MemoryAccount(**data["memory"]):
        memory.holders = [
            Holder(**{**holder, "locations": [Location(**place) for place in holder["locations"]]})
            for holder in data["memory"]["holders"]
        ]
    return Report(**{**data, "findings": findings, "sites": sites, "memory": memory})

"""The report of one diagnosis: its findings, how much it covered, and its text and JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from rematch.report.finding import Cause, Finding, Location, Row, at, render_finding
from rematch.report.savings import SiteSavings, totals
from rematch.report.text import count, plain

SCHEMA = 1


@dataclass
class Report:
    """The findings of one diagnosis, errors first, and how much it covered."""

    findings: list[Finding] = field(default_factory=list)
    regions_checked: int = 0
    regions_skipped: int = 0
    steps: int = 0
    graphs_checked: int = 0
    sites: list[SiteSavings] = field(default_factory=list)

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
        gaps = "could not check " + ", ".join(f"`{one.subject}`{at(one)}" for one in uncovered[:3])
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
    return [coverage(report), *([totals(report.sites)] if report.sites else [])]


def render_report(report: Report, colour: bool = False) -> str:
    summary = "\n".join(f"rematch: {plain(line)}" for line in summary_lines(report))
    return "\n\n".join([*(render_finding(finding, colour) for finding in report.findings), summary])


def load_report(data: dict[str, Any]) -> Report:
    """The inverse of `dataclasses.asdict`, for passing a report from a rank to the command."""
    findings = [Finding(**found) for found in data["findings"]]
    for finding, found in zip(findings, data["findings"], strict=True):
        finding.locations = [Location(**place) for place in found["locations"]]
        finding._rows = [Row(**row) for row in found["_rows"]]
    sites = [SiteSavings(**site) for site in data.get("sites", ())]
    return Report(**{**data, "findings": findings, "sites": sites})

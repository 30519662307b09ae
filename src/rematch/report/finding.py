"""What rematch tells its user: findings, and the report that holds them. Nothing here needs torch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from rematch.report.text import render_finding, render_report

SCHEMA = 1
LONGEST_SUBJECT = 100

Severity = Literal["error", "note"]
Gradients = Literal["wrong", "missing", "raises", "unaffected", "unknown"]

# These describe a symptom that another finding may explain, so they are listed after the rest.
_EFFECTS = ("repeated-side-effect", "nondeterministic-op", "unknown")


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    label: str
    function: str = ""


@dataclass(frozen=True)
class Row:
    """One op of the forward beside its counterpart in the recomputation. A missing side is empty."""

    forward: str
    recomputed: str
    where: str
    differs: bool


@dataclass
class Finding:
    """One cause of a mismatch, however many blocks, steps and ranks show it."""

    cause: str
    subject: str
    headline: str
    fix: str
    severity: Severity = "error"
    module: str = ""
    locations: list[Location] = field(default_factory=list)
    confirmed: bool = False
    gradients: Gradients = "unknown"
    repaired_by_run: bool = False
    forward_value: str | None = None
    recomputed_value: str | None = None
    first_op: str | None = None
    notes: list[str] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    occurrences: int = 1
    _key: str = field(default="", repr=False)  # equal for findings with one cause
    _rows: list[Row] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        if len(self.subject) > LONGEST_SUBJECT:
            self.subject = "…" + self.subject[1 - LONGEST_SUBJECT :]
        self._key = self._key or f"{self.cause} {self.subject}"

    def __str__(self) -> str:
        return render_finding(self)


@dataclass
class Report:
    """The findings of one diagnosis, errors first, and how much it covered."""

    findings: list[Finding] = field(default_factory=list)
    regions_checked: int = 0
    regions_skipped: int = 0
    steps: int = 0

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


class RecomputationError(RuntimeError):
    """A recomputation could not be made to match its forward. `finding` says why."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return f"rematch stopped this backward pass\n{self.finding}"


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding per cause: errors first, causes before their effects, otherwise in the order given."""
    kept: dict[str, Finding] = {}
    for new in findings:
        old = kept.get(new._key)
        if old is None:
            kept[new._key] = new
        else:
            best = max(
                old,
                new,
                key=lambda found: (found.severity == "error", found.confirmed, found.gradients == "wrong"),
            )
            ranks = sorted({*old.ranks, *new.ranks})
            kept[new._key] = replace(best, ranks=ranks, occurrences=old.occurrences + new.occurrences)
    return sorted(kept.values(), key=lambda found: (found.severity != "error", found.cause in _EFFECTS))


def load_report(data: dict[str, Any]) -> Report:
    """The inverse of `dataclasses.asdict`, for passing a report from a rank to the command."""
    findings = [Finding(**found) for found in data["findings"]]
    for finding, found in zip(findings, data["findings"], strict=True):
        finding.locations = [Location(**place) for place in found["locations"]]
        finding._rows = [Row(**row) for row in found["_rows"]]
    return Report(**{**data, "findings": findings})

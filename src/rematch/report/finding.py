"""What rematch tells its user: findings, and their text in the manner of rustc."""

from __future__ import annotations

import enum
import linecache
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from rematch.report.text import count, file_name, paint, plain, ranks

LONGEST_SUBJECT = 100

E = TypeVar("E", bound=BaseException)
Severity = Literal["error", "note"]
Gradients = Literal["wrong", "missing", "raises", "unaffected", "unknown"]


class Cause(str, enum.Enum):
    """The released ids of findings. Each has a file in `diagnosis/causes/` and a section in the manual."""

    AMBIENT_MODE = "ambient-mode"
    CHANGED_MODEL = "changed-model"
    COLLECTIVE_ORDER = "collective-order"
    COMPILE = "compile"
    DISPATCH_STATE = "dispatch-state"
    DOUBLE_UNPACK = "double-unpack"
    EARLY_STOP = "early-stop"
    INCOMPATIBLE_OP = "incompatible-op"
    INEFFECTIVE = "ineffective"
    MODULE_STATE = "module-state"
    MUTATED_ARGUMENT = "mutated-argument"
    MUTATED_SAVED_RESULT = "mutated-saved-result"
    NONDETERMINISTIC_OP = "nondeterministic-op"
    OTHER_BRANCH = "other-branch"
    OUT_OF_MEMORY = "out-of-memory"
    OUTER_VARIABLE = "outer-variable"
    PARAMETER_SWAP = "parameter-swap"
    RANDOMNESS = "randomness"
    REENTRANT = "reentrant"
    REPEATED_SIDE_EFFECT = "repeated-side-effect"
    UNCOVERED = "uncovered"
    UNKNOWN = "unknown"

    def __str__(self) -> str:
        return str(self.value)


# These describe a symptom that another finding may explain, so they are listed after the rest.
_SYMPTOMS = (Cause.REPEATED_SIDE_EFFECT, Cause.NONDETERMINISTIC_OP, Cause.UNKNOWN)
_EARLIER_RUNS = {
    "wrong": "without rematch the gradients are wrong, with no error",
    "missing": "without rematch gradients are lost, with no error",
    "raises": "without rematch backward raises",
    "unaffected": "without rematch it ends up with a wrong value, with no error",
}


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
    _is_side_effect: bool = field(default=False, repr=False)  # the two values are of one pass, not of both
    _ended_script: bool = field(default=False, repr=False)  # it explains the error that the script died of
    _leave_name: str = field(default="", repr=False)  # for a repeat that `run` undoes: what `--leave` takes

    def __post_init__(self) -> None:
        self.cause = str(self.cause)
        if len(self.subject) > LONGEST_SUBJECT:
            self.subject = "…" + self.subject[1 - LONGEST_SUBJECT :]
        self._key = self._key or f"{self.cause} {self.subject}"

    def __str__(self) -> str:
        return render_finding(self)


class RecomputationError(RuntimeError):
    """A recomputation could not be made to match its forward. `finding` says why."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return f"rematch stopped this backward pass\n{self.finding}"


def attach(error: E, finding: Finding) -> E:
    """For an error that the script may know how to handle: the finding shows only if its traceback does."""
    if not hasattr(error, "rematch_finding"):
        error.rematch_finding = finding  # type: ignore[attr-defined]
        if hasattr(error, "add_note"):
            error.add_note(f"\n{finding}")
        else:  # Python 3.10
            error.args = (f"{error}\n\n{finding}",)
    return error


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding per cause: a crash's first, then errors, causes before their effects, else in the order given."""
    kept: dict[str, Finding] = {}
    for new in findings:
        old = kept.get(new._key)
        if old is None:
            kept[new._key] = new
        else:
            best = max(
                old,
                new,
                key=lambda found: (
                    found._ended_script,
                    found.severity == "error",
                    not found._is_side_effect,
                    found.confirmed,
                    found.gradients == "wrong",
                ),
            )
            ranks = sorted({*old.ranks, *new.ranks})
            kept[new._key] = replace(best, ranks=ranks, occurrences=old.occurrences + new.occurrences)
    return sorted(
        kept.values(),
        key=lambda found: (not found._ended_script, found.severity != "error", found.cause in _SYMPTOMS),
    )


def remarks(finding: Finding) -> list[tuple[str, str]]:
    """The `note` and `help` lines under a finding's source excerpts."""
    notes = []
    if finding.forward_value is not None:
        words = (
            ("before the recomputation", "after it")
            if finding._is_side_effect
            else ("in the forward", "in the recomputation")
        )
        values = f"{finding.forward_value} {words[0]}, and {finding.recomputed_value} {words[1]}"
        notes.append(f"`{finding.subject}` is {values}")
    if finding.first_op:
        notes.append(f"first op that differs: {finding.first_op}")
    notes += finding.notes
    if finding.occurrences > 1 or finding.ranks not in ([], [0]):
        where = f", on {ranks(finding.ranks)}" if finding.ranks not in ([], [0]) else ""
        notes.append(f"seen {count(finding.occurrences, 'time')}{where}")
    helps = [finding.fix]
    if finding.severity == "error" and finding.repaired_by_run:
        helps.append("or leave the script as it is and start it with `rematch run`, which repairs this")
    elif finding.severity == "error" and finding.cause != Cause.OUT_OF_MEMORY:
        notes.append("`rematch run` cannot repair this")
    return [("note", note) for note in notes] + [("help", advice) for advice in helps]


def render_finding(finding: Finding, colour: bool = False) -> str:
    title = paint(f"{finding.severity}[{finding.cause}]", finding.severity, colour)
    lines = [title + paint(f": {plain(finding.headline)}", "strong", colour)]
    for place in finding.locations:
        function = f" in {place.function}" if place.function else ""
        lines.append(
            paint("  --> ", "frame", colour)
            + plain(f"{file_name(place.file)}:{place.line}{function}: {place.label}")
        )
        if source := linecache.getline(place.file, place.line).strip():
            lines.append(paint("   |    ", "frame", colour) + plain(source[:160]))
    for kind, remark in remarks(finding):
        word = paint(kind, "help" if kind == "help" else "strong", colour)
        lines.append(f"{paint('   =', 'frame', colour)} {word}: {plain(remark)}")
    return "\n".join(lines)


def at(finding: Finding) -> str:
    return "".join(f" at {file_name(place.file)}:{place.line}" for place in finding.locations[:1])


def render_repair(finding: Finding) -> str:
    """The line that `rematch run` prints for one cause."""
    if finding._leave_name:
        return plain(
            f"rematch: repaired [{finding.cause}] `{finding.subject}`{at(finding)}; its second update is undone from "
            f"now on. If the script allows for that update, use `rematch run --leave {finding._leave_name}`"
        )
    gradients = "unaffected" if finding._is_side_effect else finding.gradients
    earlier = _EARLIER_RUNS.get(gradients, "runs without rematch may be affected")
    return plain(f"rematch: repaired [{finding.cause}] `{finding.subject}`{at(finding)}; {earlier}")

"""The parts that every finding about a mismatch shares: its consequence and its first differing op."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from rematch._support.origin import Origin
from rematch._torch import autograd
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.naming import function_name, module_path, path_text
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.op_trace import Op, OpTrace, align
from rematch.recompute import frames
from rematch.recompute.attempt import Attempt
from rematch.recompute.difference import Level
from rematch.recompute.frames import Stack
from rematch.recompute.region import Region
from rematch.recompute.saved import SavedInfo
from rematch.report.finding import Cause, Finding, Gradients, Location, Row

_MOST_ROWS = 400


def place_of(region: Region) -> locate.CallPlace:
    return locate.CallPlace.of(region.stack, region.module)


def region_name(region: Region) -> str:
    return module_path(region.module) or function_name(region.call.fn)


def with_engines_line(region: Region, places: list[Location]) -> list[Location]:
    """A home-made engine is the user's own code, and may be the place for the fix."""
    lines = (
        frames.inside_backward().lines if region.call.traits.dialect and autograd.backward_id() >= 0 else ()
    )
    own = [frames.location(line, "recomputed here") for line in lines[:1] if line.origin is Origin.USER]
    return (places + [place for place in own if all(place.line != other.line for other in places)])[
        : locate.MOST_LOCATIONS
    ]


def first_line(error: BaseException) -> str:
    text = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {text if len(text) <= 110 else text[:109] + '…'}"


@dataclass
class Evidence:
    lab: Lab
    failed: Attempt
    forward: OpTrace = field(default_factory=OpTrace)  # a pass that is known to equal the forward
    again: OpTrace = field(default_factory=OpTrace)

    def __post_init__(self) -> None:
        # Rounding upstream must not hide where a large difference starts.
        for limit in self.lab.region.kernel_rounding()(), 0.0:
            self.limit, self.pairs = limit, align(self.forward.ops, self.again.ops, limit)
            if any(differs for _, _, differs in self.pairs):
                break
        differing = [(a, b) for a, b, differs in self.pairs if differs]
        # A transposed weight differs before the product that uses it, but the user wrote only the product.
        computing = (
            pair
            for pair in differing
            if not (pair[0] and pair[1] and pair[0].is_view and pair[0].shapes == pair[1].shapes)
        )
        self.first = next(computing, next(iter(differing), None))

    @property
    def op(self) -> Op | None:
        return None if self.first is None else self.first[0] or self.first[1]

    @property
    def saved(self) -> SavedInfo | None:
        """The first saved tensor that differs, or that only one pass saved."""
        at = next(iter(self.failed.difference.indices), 0)
        found = [saves[at] for saves in (self.lab.expected, self.failed.saves) if at < len(saves)]
        return max(found, key=lambda saved: bool(saved.stack.lines), default=None)

    @property
    def stack(self) -> Stack | None:
        found = self.op or (self.saved if self.lab.region.call.traits.forward_has_grad else None)
        return None if found is None else found.stack

    def op_name(self) -> str | None:
        if self.op is not None:
            return self.op.name
        return (
            None
            if self.saved is None
            else self.saved.made_by.partition("Backward")[0].removesuffix(" backward") or None
        )

    def consequence(self) -> tuple[Gradients, str]:
        level, count = self.failed.difference.level, len(self.lab.expected)
        if self.failed.error is not None:
            return "raises", f"the recomputation raises {first_line(self.failed.error)}"
        if level <= Level.ROUNDING:
            return (
                "wrong",
                "the results agree, but backward runs through other values, and PyTorch compares none",
            )
        if (kept := self.failed.difference.on_ctx) is not None:
            return (
                "wrong",
                f"a Function keeps `{path_text(kept)}` on `ctx`, where backward finds other values",
            )
        if (dialect := self.lab.region.call.traits.dialect) is not None and level > Level.ROUNDING:
            return (
                "wrong",
                f"{dialect.name} does not compare the passes, so the gradients are wrong in silence",
            )
        if not self.lab.region.call.traits.forward_has_grad and level > Level.ROUNDING:
            return "wrong", "reentrant checkpointing compares nothing, so the gradients are wrong in silence"
        if level is Level.COUNT:
            saved = (
                f"{count} tensors are saved in the forward and {len(self.failed.saves)} in the recomputation"
            )
            return "raises", f"{saved}, so PyTorch raises CheckpointError"
        if level is Level.FORM:
            at = self.failed.difference.indices[0]
            forms = f"{self.lab.expected[at]} in the forward and {self.failed.saves[at]} in the recomputation"
            return "raises", f"saved tensor {at} is {forms}, so PyTorch raises CheckpointError"
        return "wrong", "shapes agree, so PyTorch raises nothing and the gradients are wrong"

    def finding(
        self, cause: Cause, subject: str, headline: str, fix: str, lines: list[locate.Labelled], **fields: Any
    ) -> Finding:
        region, (gradients, consequence) = self.lab.region, self.consequence()
        where = locate.innermost(self.stack)
        if "first_op" not in fields and not any(line and line.origin is Origin.USER for line, _ in lines[:1]):
            lines = [*lines, (where, "the passes first differ here")]
        name = self.op_name()
        fields = {
            "module": module_path(self.stack and self.stack.module) or region_name(region),
            "gradients": gradients,
            "first_op": name and " at ".join(filter(None, [name, locate.brief(where)])),
            **fields,
            "notes": [*fields.get("notes", []), consequence],
        }
        places = with_engines_line(region, locate.locations(lines, place_of(region)))
        return Finding(cause, subject, headline, fix, locations=places, _rows=self.rows(), **fields)

    def rows(self) -> list[Row]:
        if self.first is not None:
            start = next(
                at
                for at, pair in enumerate(self.pairs)
                if pair[0] is self.first[0] and pair[1] is self.first[1]
            )
            rows = [
                Row(_text(a), _text(b), _where(a or b), differs and at >= start)
                for at, (a, b, differs) in enumerate(self.pairs)
            ]
        else:  # No pass could stand in for the forward op by op: show what each pass saved.
            differing, pairs = (
                self.failed.difference.indices,
                zip_longest(self.lab.expected.each(), self.failed.saves.each()),
            )
            rows = [
                Row(_saved(a), _saved(b), _where(a or b), at in differing or not (a and b))
                for at, (a, b) in enumerate(pairs)
            ]
        start = max(0, next((at for at, row in enumerate(rows) if row.differs), 0) - _MOST_ROWS // 2)
        return rows[start : start + _MOST_ROWS]


def _text(op: Op | None) -> str:
    return "" if op is None else str(op)


def _saved(saved: SavedInfo | None) -> str:
    return "" if saved is None else f"saves {saved}" + (f" from {saved.made_by}" if saved.made_by else "")


def _where(found: Op | SavedInfo | None) -> str:
    return (
        ""
        if found is None
        else locate.brief(locate.innermost(found.stack)) or module_path(found.stack.module)
    )

"""The Plan: what was chosen and predicted, and what can be done with it."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from rematch.planner.checkpointing import make_part, put_into
from rematch.planner.display import text as plan_text
from rematch.planner.display.file import read_plan, write_plan
from rematch.planner.model import identity
from rematch.planner.records import PlanRecord
from rematch.report.files import write_text

_M = TypeVar("_M", bound=nn.Module)


@dataclass(frozen=True, repr=False)
class Plan(PlanRecord):
    """A micro-batch size and, for each block, what to recompute. Every figure in it is a prediction."""

    def apply(self, model: _M) -> _M:
        """Checkpoint `model` in place, before or after it is wrapped, in place of any earlier plan.

        From then on it warns of an attention kind, a precision, a batch or other checkpointing that was not planned.
        """
        if not self.chosen.fits:
            raise ValueError(f"this plan cannot be applied. {plan_text.verdict(self)}")
        identity.refuse_other_checkpointing(model)
        if reason := identity.mismatch(model, self):
            raise ValueError(reason)
        put_into(model, self)
        return model

    def to_json(self) -> str:
        return write_plan(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Plan":
        return read_plan(cls, text)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_text(Path(path), self.to_json())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        try:
            return cls.from_json(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def __reduce__(self) -> Any:
        return unpickle_plan, (self.to_json(),)

    def __str__(self) -> str:
        return plan_text.render(self)

    def __repr__(self) -> str:
        return f"<Plan for {self.model.name}: micro-batch {self.micro_batch}, peak {self.peak_bytes:,} bytes>"


_parsed = functools.lru_cache(maxsize=1)(Plan.from_json)


def unpickle_plan(json: str, *part: Any) -> Any:
    """What pickles of a `Plan` or of a planned model call. It returns the plan, or one `part` of the model."""
    return make_part(_parsed(json), json, *part) if part else _parsed(json)


unpickle_plan.__module__ = "rematch"  # Pickles then name no module that could move.


class NothingFits(ValueError):
    """No setting fits the memory. `plan` holds the one that came nearest, and cannot be applied."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.plan = plan

    def __str__(self) -> str:
        return "\n".join([plan_text.verdict(self.plan), *self.plan.notes])

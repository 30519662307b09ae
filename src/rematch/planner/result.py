"""The Plan: what was chosen and predicted, and its JSON."""

import dataclasses
import json
import os
import re
import types
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from rematch._torch.planning_ops import FAMILIES
from rematch.planner import checkpointing, identity
from rematch.planner.records import Block, Candidate, Model, Point, Setup
from rematch.report import plan_text
from rematch.report.files import write_text

_SCHEMA = 1
_M = TypeVar("_M", bound=nn.Module)


@dataclass(frozen=True, repr=False)
class Plan:
    """A micro-batch size and, for each block, what to recompute. Every figure in it is a prediction."""

    micro_batch: int
    model: Model
    setup: Setup
    blocks: tuple[Block, ...]
    candidates: tuple[Candidate, ...]
    stock: tuple[Point, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def chosen(self) -> Candidate:
        return next(each for each in self.candidates if each.micro_batch == self.micro_batch)

    @property
    def accumulation(self) -> int:
        """Micro-batches in one optimizer step."""
        return self.chosen.accumulation

    @property
    def peak_bytes(self) -> int:
        """The most that one device's tensors hold at once."""
        return self.chosen.peak_bytes

    @property
    def step_seconds(self) -> float:
        """The time of one optimizer step."""
        return self.chosen.step_seconds

    def apply(self, model: _M) -> _M:
        """Checkpoint `model` in place, before or after it is wrapped, in place of any earlier plan."""
        if not self.chosen.fits:
            raise ValueError(f"this plan cannot be applied. {plan_text.verdict(self)}")
        identity.refuse_other_checkpointing(model)
        expected = {block.name: block.fingerprint for block in self.blocks} | {"": self.model.fingerprint}
        found = identity.fingerprints(model, [block.name for block in self.blocks])
        for name, fingerprint in expected.items():
            if found[name] != fingerprint:
                raise ValueError(
                    f"this plan was made for {self.model.name} ({self.model.parameters:,} parameters, "
                    f"{self.model.trainable:,} trainable), not for this model: "
                    f"{identity.describe_difference(model, name)}. Make a plan for this one"
                )
        checkpointing.install(model, self.blocks)
        return model

    def to_json(self) -> str:
        return json.dumps({"schema": _SCHEMA, **dataclasses.asdict(self)}, indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> "Plan":
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"not a plan, or a damaged one: it is not whole JSON ({error})") from None
        if not isinstance(document, dict) or "schema" not in document or "findings" in document:
            raise ValueError("not a plan: `rematch plan --json` and `Plan.save` write one")
        if type(document["schema"]) is not int:
            raise ValueError("the plan is damaged: `schema` is not a whole number")
        if document["schema"] != _SCHEMA:
            raise ValueError(
                f"the plan has format version {document['schema']!r} and this rematch reads {_SCHEMA}: "
                "upgrade rematch, or plan again"
            )
        try:
            plan: Plan = _read(cls, document, "")
            _check(plan)
        except ValueError as error:
            raise ValueError(f"the plan is damaged: {error}") from None
        return plan

    def save(self, path: str | os.PathLike[str]) -> None:
        write_text(Path(path), self.to_json())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        try:
            return cls.from_json(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def __str__(self) -> str:
        return plan_text.render(self)

    def __repr__(self) -> str:
        return f"<Plan for {self.model.name}: micro-batch {self.micro_batch}, peak {self.peak_bytes:,} bytes>"


class NothingFits(ValueError):
    """No setting fits the memory. `plan` holds the one that came nearest, and cannot be applied."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.plan = plan

    def __str__(self) -> str:
        return "\n".join([plan_text.verdict(self.plan), *self.plan.notes])


def _read(kind: Any, value: Any, where: str) -> Any:
    """Build a record from JSON, checking it against the record's annotations.

    Unknown fields are ignored, and a field with a default may be absent.
    """
    if isinstance(kind, types.UnionType):
        return None if value is None else _read(typing.get_args(kind)[0], value, where)
    if typing.get_origin(kind) is tuple and isinstance(value, list):
        return tuple(_read(typing.get_args(kind)[0], each, f"{where}[{at}]") for at, each in enumerate(value))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        fields = {}
        for field in dataclasses.fields(kind):
            path = f"{where}.{field.name}".lstrip(".")
            if field.name in value:
                fields[field.name] = _read(field.type, value[field.name], path)
            elif field.default is field.default_factory is dataclasses.MISSING:
                raise ValueError(f"`{path}` is missing")
        return kind(**fields)
    right_type = type(value) is kind or (kind is float and type(value) is int)
    if not right_type or (kind in (int, float) and not 0 <= value < 1e30):
        raise ValueError(f"`{where}` cannot be {json.dumps(value)[:40]}")
    return value


def _check(plan: Plan) -> None:
    if all(each.micro_batch != plan.micro_batch for each in plan.candidates):
        raise ValueError(f"`micro_batch` is {plan.micro_batch}, which is not among the candidates")
    timed: tuple[Candidate | Point, ...] = (*plan.candidates, *plan.stock)
    if not all(each.micro_batch and each.step_seconds for each in timed):
        raise ValueError("a `micro_batch` or a `step_seconds` is 0")
    for block in plan.blocks:
        for name in (name for region in block.recompute for name in region.keep):
            match = re.fullmatch(r"(\w+)\.\d+", name)
            if match is None or match[1] not in FAMILIES:
                raise ValueError(f"block `{block.name}` keeps {name!r}, which names no op")

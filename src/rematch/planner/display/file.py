"""A plan's JSON."""

import dataclasses
import json
import re
import types
import typing
from typing import Any, TypeVar

from rematch.planner.measure.ops import FAMILIES
from rematch.planner.records import Candidate, PlanRecord, Point

_SCHEMA = 1
_P = TypeVar("_P", bound=PlanRecord)


def write_plan(plan: PlanRecord) -> str:
    return json.dumps({"schema": _SCHEMA, **dataclasses.asdict(plan)}, indent=1) + "\n"


def read_plan(kind: type[_P], text: str | bytes) -> _P:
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
        plan: _P = _read(kind, document, "")
        _check(plan)
    except ValueError as error:
        raise ValueError(f"the plan is damaged: {error}") from None
    return plan


def _read(kind: Any, value: Any, where: str) -> Any:
    """Build a record from JSON, checking it against the record's annotations.

    Unknown fields are ignored, and a field with a default may be absent.
    """
    if isinstance(kind, types.UnionType):
        return None if value is None else _read(typing.get_args(kind)[0], value, where)
    if typing.get_origin(kind) is tuple and isinstance(value, list):
        return tuple(_read(typing.get_args(kind)[0], item, f"{where}[{at}]") for at, item in enumerate(value))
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


def _check(plan: PlanRecord) -> None:
    if all(candidate.micro_batch != plan.micro_batch for candidate in plan.candidates):
        raise ValueError(f"`micro_batch` is {plan.micro_batch}, which is not among the candidates")
    timed: tuple[Candidate | Point, ...] = (*plan.candidates, *plan.stock)
    if not all(item.micro_batch and item.step_seconds for item in timed):
        raise ValueError("a `micro_batch` or a `step_seconds` is 0")
    if not all(candidate.accumulation for candidate in plan.candidates):
        raise ValueError("an `accumulation` is 0")
    for block in plan.blocks:
        for name in (name for region in block.recompute for name in region.keep):
            match = re.fullmatch(r"(\w+)\.\d+", name)
            if match is None or match[1] not in FAMILIES:
                raise ValueError(f"block `{block.name}` keeps {name!r}, which names no op")

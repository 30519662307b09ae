"""Activation checkpointing for PyTorch that you can trust.

Importing this package patches nothing and does not import torch: each name loads on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rematch.api import (
        assert_consistent,
        checkpoint,
        disable,
        enable,
        enabled,
        exclude,
        explain,
        register_state,
    )
    from rematch.planner.answer.entry import plan
    from rematch.planner.result import Plan, unpickle_plan
    from rematch.recompute.region import is_recomputing
    from rematch.report.finding import Finding, RecomputationError
    from rematch.report.summary import Report

__version__ = "0.2.0"

__all__ = [
    "Finding",
    "Plan",
    "RecomputationError",
    "Report",
    "assert_consistent",
    "checkpoint",
    "disable",
    "enable",
    "enabled",
    "exclude",
    "explain",
    "is_recomputing",
    "plan",
    "register_state",
    "unpickle_plan",
]

_HOMES = {
    "Finding": "report.finding",
    "Plan": "planner.result",
    "RecomputationError": "report.finding",
    "Report": "report.summary",
    "is_recomputing": "recompute.region",
    "plan": "planner.answer.entry",
    "unpickle_plan": "planner.result",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'rematch' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"rematch.{_HOMES.get(name, 'api')}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

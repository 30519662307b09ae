"""Choosing the fastest micro-batch and checkpointing that fit in memory, from a run on fake tensors.

Each name loads on first use, so that the command can check its options without importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rematch.planner.entry import plan
    from rematch.planner.result import NothingFits, Plan

__all__ = ["NothingFits", "Plan", "plan"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{'entry' if name == 'plan' else 'result'}"), name)

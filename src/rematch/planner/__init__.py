"""Choosing the fastest micro-batch and checkpointing that fit in memory, from a run on fake tensors."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rematch.planner.result import NothingFits

__all__ = ["NothingFits"]


def __getattr__(name: str) -> Any:
    """It loads on first use, so that the command can check its options without importing torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.result").NothingFits

"""How the diagnosis hands its findings to a command."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from rematch.recompute.site import Conditions
from rematch.report.finding import Finding


class LazyFinding(NamedTuple):
    """A finding that is worded only if it is wanted, since wording it takes more recomputations."""

    key: str  # the key that the finding will have
    make: Callable[[], Finding | None]  # None if a closer look clears the suspect
    is_side_effect: bool = False

    @classmethod
    def of(cls, finding: Finding) -> LazyFinding:
        return cls(finding._key, lambda: finding)


class Explanation(NamedTuple):
    finding: Finding
    cure: Conditions | None = None  # under which the recomputation was seen to match


class Reporter:
    """Is told what a policy finds and does. This base class ignores all of it."""

    def wants(self, lazy: LazyFinding) -> bool:
        """Asked once each time that a fault is seen: whether its finding is worth making."""
        return False

    def report(self, finding: Finding) -> None:
        """A fault in the script, or a note about it."""

    def offer(self, lazy: LazyFinding) -> None:
        if self.wants(lazy) and (finding := lazy.make()) is not None:
            self.report(finding)

    def remark(self, key: str, words: Callable[[], str]) -> None:
        """Something was changed for a recomputation, and no experiment could show whether that mattered."""

    def fault(self, finding: Finding, error: Exception) -> None:
        """rematch's own code raised `error`, so something went unchecked."""

    def compared(self) -> None:
        """`Repair` has compared one recomputation with its forward."""

    def stopped(self, finding: Finding, is_raised: bool) -> None:
        """`Repair` stops this backward pass. With `is_raised`, the error that it raises shows the finding."""

    def resumed(self, is_uninstalled: bool) -> None:
        """After a stop, a new forward has begun or `Repair` is being uninstalled."""

"""How a diagnosis hands its results to a policy."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from rematch.recompute.remedy import Conditions
from rematch.report.finding import Finding


class Lead(NamedTuple):
    """A finding that has not been worded yet, since that takes more recomputations."""

    key: str  # the finding's
    make: Callable[[], Finding | None]  # None if a closer look clears it
    is_side_effect: bool = False

    @classmethod
    def of(cls, finding: Finding) -> Lead:
        return cls(finding._key, lambda: finding)


class Explanation(NamedTuple):
    finding: Finding
    cure: Conditions | None = None  # under which the recomputation was seen to match


class Audience(Protocol):
    def wants(self, lead: Lead) -> bool:
        """Asked once each time that a fault is seen: whether its finding is worth making."""

    def hear(self, finding: Finding) -> None: ...

    def remark(self, key: str, words: Callable[[], str]) -> None:
        """Something was changed for a recomputation, and no experiment could show whether that mattered."""

    def fault(self, finding: Finding, error: Exception) -> None:
        """rematch's own code raised `error`, so something went unchecked."""


def follow(lead: Lead, audience: Audience) -> None:
    if audience.wants(lead) and (finding := lead.make()) is not None:
        audience.hear(finding)

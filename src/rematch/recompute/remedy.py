"""How to run a recomputation: for one pass, and as a rule for a site."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rematch.recompute.call import Context
from rematch.state.change import Change, Label


@dataclass(frozen=True)
class Conditions:
    """How to run one pass. The default is stock PyTorch's way."""

    restore: Sequence[Change] = ()
    to_end: bool = False
    context: Context | None = None  # in place of that from `context_fn`
    replays: bool = False  # the pass is given the forward's decisions
    cold: Sequence[object] = ()  # TorchScript functions that run as if for the first time


STOCK = Conditions()


@dataclass(frozen=True)
class Remedy:
    """The least that has been seen to make a site's recomputation match. A new one replaces it whole."""

    patterns: frozenset[Label] = frozenset()  # of the places to restore
    to_end: bool = False
    context: Context | None = None
    replays: bool = False

    @classmethod
    def of(cls, conditions: Conditions) -> Remedy:
        patterns = frozenset(change.path.pattern for change in conditions.restore)
        return cls(patterns, conditions.to_end, conditions.context, conditions.replays)

    def conditions(self, changes: Sequence[Change]) -> Conditions:
        if self is NO_REMEDY:
            return STOCK
        restore = [one for one in changes if one.restore is not None and one.path.pattern in self.patterns]
        return Conditions(restore, self.to_end, self.context, self.replays)


NO_REMEDY = Remedy()

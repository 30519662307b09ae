"""A site, and the one record of all that its calls have shown. `REMATCH_DEBUG=1` prints each record at exit."""

from __future__ import annotations

import enum
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rematch.recompute.call import Context
from rematch.recompute.frames import Stack
from rematch.recompute.rounding import Rounding
from rematch.recompute.witness import Witnesses
from rematch.state.change import Change, Label
from rematch.state.watchlist import Watchlist

FIRST_BACKWARDS = 2  # A site's calls are all checked until it has taken part in this many backward passes,
MOST_FIRST_CALLS = 4096  # or has been called this often without one.
_SURE_SURPRISES = 8
_EXTRA_CHECKS = 64
_MOST_REASONS = 64


@dataclass(frozen=True)
class Conditions:
    """How to run one pass. The default is stock PyTorch's way."""

    restore: Sequence[Change] = ()
    to_end: bool = False  # without early stop
    context: Context | None = None  # in place of that from `context_fn`
    replays: bool = False  # the pass is given the forward's decisions
    cold: Sequence[object] = ()  # TorchScript functions that run as if for the first time


STOCK = Conditions()


@dataclass(frozen=True)
class Remedy:
    """`Conditions` as a rule for a site's later calls: the least that has made its recomputation match."""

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
        restore = [
            change
            for change in changes
            if change.restore is not None and change.path.pattern in self.patterns
        ]
        return Conditions(restore, self.to_end, self.context, self.replays)


NO_REMEDY = Remedy()


class Fact(enum.Enum):
    """Something that one of a site's calls has done, and that is expected of all its calls from then on."""

    __hash__ = object.__hash__  # Enum hashes in Python, and these are looked up at every call.

    FORWARD_COMMUNICATES = "its forward issued a collective"
    RECOMPUTATION_COMMUNICATES = "its recomputation issued a collective"
    EXCHANGES_UNSEEN = "it reached a socket or a native kernel that may communicate without c10d"
    RECOMPUTES_ALONE = "its recomputation issued no collective, although its forward did"
    RECOMPUTES_IN_FORWARD = "its forward ran a backward pass through its own saved tensors"
    UNPACKS_TWICE = "a backward node asked for one saved tensor twice"
    REFILLS_CTX = "it wrote to a tensor that a Function keeps on `ctx`"
    DECIDES_UNEVENLY = "its passes matched without making the same decisions in the same order"
    STOPS_HALF_DONE = "early stop skipped the line that resets something"
    READS_IDLE_MODULES = "its result depended on a module that it does not run"
    GETS_OTHER_INPUTS = "its engine's backward called it with inputs that its forward never had"
    NEEDS_RECOMPUTATION = "the script relies on that to refill a saved tensor, or on a write that it repeats"
    UNCOVERED = "rematch's own code raised, so its calls are left to the engine"


class SideOutputs(NamedTuple):
    """For a forward without grad: which of the tensors that leave it would have had a gradient."""

    asked: tuple[frozenset[Label], bool]  # those tensors' patterns, and whether no input required grad
    patterns: set[Label]
    is_connected: Callable[[int], bool]  # for the top-level output at an index


@dataclass(eq=False)
class Site:
    """One function and module that a program checkpoints. It lives as long as they do, and holds neither.

    What is learned only grows, and goes through a method that notes the reason. Checked calls are picked by
    counting and never by chance, so that ranks agree and no random stream moves.
    """

    credit: float = 0.0  # grows by the check rate at each call; a whole one buys a check
    calls: int = 0
    short_calls: int = 0
    checks: int = 0
    checks_due: int = 0  # so many of its next calls are checked, since witnesses could miss what it does
    surprises: int = 0
    backwards: int = 0
    last_backward: int = -2
    is_settled: bool = False  # its next call may take `policies/short_path.py`
    name: str = ""  # only for `REMATCH_DEBUG`
    stack: Stack = field(default_factory=Stack)  # of a recent call
    reasons: dict[str, str] = field(default_factory=dict)  # each decision below, and why it was made

    facts: set[Fact] = field(default_factory=set)
    remedy: Remedy = NO_REMEDY
    rounding: Rounding | None = None
    input_noise: float = 0.0  # by how much a hook that stores its inputs has been seen to round them
    as_written_from: float | None = (
        None  # on the regions' clock, when its reentrant calls stop being converted
    )
    watchlist: Watchlist = field(default_factory=Watchlist)
    witnesses: Witnesses = field(default_factory=Witnesses)
    repeats: frozenset[Any] = frozenset()  # the buffers whose second update the short path undoes
    tried: set[Label] = field(default_factory=set)  # suspects with which a pass has been compared
    told: set[Label] = field(default_factory=set)  # repeated writes that have had their finding
    written: set[Label] = field(default_factory=set)  # by forwards that were recomputed under a budget
    engine_owned: set[Label] = field(default_factory=set)  # places that its engine sets around a pass
    steering: Counter[Label] = field(default_factory=Counter)  # how often each flag has steered its passes
    unused: set[int] = field(default_factory=set)  # saved tensors that differed, and that backward left
    modules_run: set[int] | None = None  # in its latest observed forward
    side_outputs: SideOutputs | None = None

    @property
    def is_new(self) -> bool:
        return self.backwards < FIRST_BACKWARDS and self.calls <= MOST_FIRST_CALLS

    def takes_check(self, rate: float) -> bool:
        """Count a call, and return whether it is checked."""
        self.calls += 1
        sampled, self.credit = divmod(self.credit + rate, 1.0)
        is_checked = bool(sampled or self.checks_due) or self.is_new
        self.checks, self.checks_due = self.checks + is_checked, max(self.checks_due - 1, 0)
        return is_checked

    def takes_surprise(self) -> bool:
        """Count a sign that the region has taken a new path. It earns a check, ever more rarely."""
        self.surprises += 1
        return self.surprises <= _SURE_SURPRISES or self.surprises.bit_count() == 1

    def note(self, decision: str, reason: str) -> None:
        if len(self.reasons) < _MOST_REASONS and decision not in self.reasons:
            self.reasons[decision] = f"{reason} (call {self.calls})"

    def learn(self, fact: Fact) -> None:
        if fact not in self.facts:
            self.facts.add(fact)
            self.is_settled = False
            self.note(fact.name.lower().replace("_", " "), fact.value)

    def check_next_calls(self, reason: str, count: int = _EXTRA_CHECKS) -> None:
        self.checks_due = max(self.checks_due, count)
        self.note("checks its next calls in full", reason)

    def adopt(self, remedy: Remedy, reason: str) -> None:
        for pattern in remedy.patterns - self.remedy.patterns:
            self.note(f"restores {label_text(pattern)}", reason)
        if remedy.to_end or remedy.replays or remedy.context:
            self.note("changes how it recomputes: early stop, decisions or context", reason)
        self.remedy, self.watchlist.needed = remedy, remedy.patterns

    def also_restore(self, patterns: set[Label], reason: str) -> None:
        if not patterns <= self.remedy.patterns:
            self.adopt(replace(self.remedy, patterns=self.remedy.patterns | patterns), reason)

    def tolerate(self, earned: Rounding) -> None:
        self.rounding = earned.widened(self.rounding)
        self.note(f"tolerates {self.rounding.size:.0e} from saved tensor {earned.first} on", earned.source)

    def __str__(self) -> str:
        calls = f"{self.calls} calls, {self.checks} checked, {self.short_calls} on the short path"
        routine = self.witnesses.routine
        saved = f"; witnesses {sorted(routine.witnesses)} of {len(routine.offsets)} saved" if routine else ""
        lines = (f"\n    {decision}: {reason}" for decision, reason in self.reasons.items())
        return f"site `{self.name}`: {calls}{saved}{''.join(lines)}"


def label_text(pattern: Label) -> str:
    return "`" + ".".join("*" if step is ... else str(step) for step in pattern[1:]) + "`"


class Sites:
    """Finds a call's site by its anchors, the objects that outlive the call."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], tuple[Site, list[weakref.ref[Any]]]] = {}
        self.count = 0

    def of(self, anchors: list[Any]) -> Site:
        key = tuple(map(id, anchors))
        if key not in self._known:
            evict = functools.partial(self._known.pop, key)
            # Starting each site at another credit spreads the sampled checks over the steps.
            site, self.count = Site(credit=self.count * 0.618034 % 1.0), self.count + 1
            self._known[key] = (site, [weakref.ref(anchor, evict) for anchor in anchors])
        return self._known[key][0]

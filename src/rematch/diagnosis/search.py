"""Finding the smallest set of suspects whose restoring makes a recomputation match its forward."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from rematch.diagnosis.causes import compile, early_stop, table, unknown
from rematch.diagnosis.describe.evidence import Evidence
from rematch.diagnosis.describe.naming import path_text
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.lead import Lead
from rematch.recompute.attempt import Attempt
from rematch.recompute.difference import Level
from rematch.recompute.remedy import STOCK, Conditions, Remedy
from rematch.report.finding import Cause, Finding
from rematch.state.change import Aspect, Change, Label, Path, Root

_MOST_SINGLED_OUT = 12  # suspects that are each tried alone, and each left out
_TRIALS = 3  # A difference as small as rounding must come and go with its suspect this often.


@dataclass
class Verdict:
    leads: list[Lead] = field(default_factory=list)
    cure: Conditions | None = STOCK  # under which the recomputation was seen to match, if any


class Searcher:
    """Remembers its results, so that the other sites with one fault cost one more pass each."""

    def __init__(self) -> None:
        self._solved: dict[frozenset[Label], Remedy] = {}

    def search(self, lab: Lab, stock: Attempt) -> Verdict:
        """`stock` is PyTorch's own recomputation, discarded, and differs beyond rounding."""
        if (explanation := compile.other_graph(lab, stock)) is not None and not lab.from_outside():
            return Verdict([Lead.of(explanation.finding)], None)
        suspects = frozenset(change.path.pattern for change in lab.changes)
        if suspects in self._solved and lab.matches(known := self._solved[suspects].conditions(lab.changes)):
            return _verdict(lab, known, stock)
        failures: list[Attempt] = []
        for conditions in _candidates(lab):
            if not lab.scout(conditions):
                continue
            attempt = stock if conditions is STOCK else lab.run(conditions)
            if (
                attempt.difference.level is Level.VALUES
                and len(failures) < 4
                and lab.learn_uninitialised(conditions)
            ):
                lab.compare(stock)
                return self.search(lab, stock) if stock.difference.level > Level.ROUNDING else Verdict()
            if (
                attempt.difference.filled_late
                and attempt.difference.level > Level.ROUNDING
                and lab.scout(whole := replace(conditions, to_end=True))
            ):
                attempt = lab.run(whole)
            if attempt.difference.level <= Level.ROUNDING:
                # Where restoring gives the very same values, a suspect with a small effect can be told too.
                lab.tolerated = attempt.difference.level
                cure = lab.smallest(attempt.conditions)
                if not (cure.restore or cure.to_end or cure.cold):  # It differed once, and now it does not.
                    return Verdict([Lead.of(table.without_state(lab, stock).finding)], None)
                if not cure.cold:
                    self._solved[suspects] = Remedy.of(cure)
                return _verdict(lab, cure, stock)
            failures.append(attempt)
        return self._without_state(lab, stock, failures)

    def _without_state(self, lab: Lab, stock: Attempt, failures: list[Attempt]) -> Verdict:
        isolated = [one for one in failures if _is_isolated(lab, one)]
        if helper := min(isolated, key=lambda one: len(one.difference.indices), default=None):
            note = unknown.helper_differs(lab, helper)
            lab.region.site.witnesses.learn_scratch(len(lab.expected), set(helper.difference.indices))
            if stock.error is None:
                lab.compare(stock)
            verdict = self.search(lab, stock) if stock.difference.level > Level.ROUNDING else Verdict()
            return Verdict([*verdict.leads, Lead.of(note)], verdict.cure)
        fullest = max(
            failures, key=lambda one: (len(one.conditions.restore), not one.conditions.to_end), default=stock
        )
        finding, cure = table.without_state(lab, fullest)
        if cure is None:
            return Verdict([Lead.of(finding)], None)
        cure = lab.smallest(cure)
        return Verdict([Lead.of(finding), *_verdict(lab, cure, stock).leads], cure)


def _candidates(lab: Lab) -> Iterator[Conditions]:
    """The least daring first: to run an initialisation again may change weights for good."""
    yield STOCK
    sets = [lab.from_outside(), lab.recurring(), lab.changes]
    patterns = list(dict.fromkeys(change.path.pattern for change in lab.changes))[:_MOST_SINGLED_OUT]
    sets += [[one for one in lab.changes if one.path.pattern != pattern] for pattern in patterns]
    sets += [[one for one in lab.changes if one.path.pattern == pattern] for pattern in patterns]
    scripts, tried = lab.region.state.scripts, {frozenset[int]()}
    colds = [scripts, *([one] for one in scripts[:_MOST_SINGLED_OUT] if scripts[1:])] if scripts else []
    yield from (Conditions(cold=cold) for cold in colds)
    for at, changes in enumerate(sets):
        if (key := frozenset(map(id, changes))) not in tried:
            tried.add(key)
            yield Conditions(changes)
            if scripts and at < 3:
                yield Conditions(changes, cold=scripts)
    if not lab.region.checked and lab.region.call.stops_after is not None:
        yield Conditions(
            lab.recurring(), to_end=True
        )  # Witnesses alone do not show that a tensor is filled late.


def _is_isolated(lab: Lab, failed: Attempt) -> bool:
    """Whether only tensors without grad differ, and something computed with or after them agrees."""
    indices, expected = failed.difference.indices, lab.expected
    if (
        failed.difference.level is not Level.VALUES
        or not indices
        or not lab.region.call.traits.forward_has_grad
    ):
        return False
    last = expected.nodes[max(indices)]
    later = (
        expected[at].made_by and expected.nodes[at] + expected[at].is_result > last
        for at in expected.prints
        if at not in indices
    )
    return any(later) and not any(expected[at].requires_grad or expected[at].path for at in indices)


def slight(lab: Lab, stock: Attempt) -> Verdict:
    """A difference as small as rounding is a fault if some state makes it, every time."""
    lab.tolerated, everything = Level.EQUAL, Conditions(lab.recurring())
    # Another backend or precision is entitled to round differently.
    backends = Conditions([change for change in everything.restore if change.path.aspect is Aspect.SETTING])
    if all(lab.matches(everything) and not lab.matches(backends) for _ in range(_TRIALS)):
        return _verdict(lab, lab.smallest(everything), stock)
    lab.tolerated = Level.ROUNDING
    return Verdict()


def guess(lab: Lab) -> Conditions:
    """For a region that cannot be repeated: restore what it reads, unless the script may be managing that itself."""
    region = lab.region
    read = [one for one in lab.everything if not (lab.is_idle(one.path) or region.state.is_output(one.path))]
    if any(one.restore is None for one in read):
        return STOCK  # The forward's state cannot be had whole, and a part of it may do harm.
    initialised = {id(one.path.module) for one in region.writes.values() if one.is_first_use}

    def is_restored(change: Change) -> bool:
        path = change.path
        is_statistic = path.aspect is Aspect.BUFFER and id(path.module) not in initialised
        is_replayed = is_statistic or path.aspect is Aspect.STREAM or path.root is Root.ARGUMENT
        return path.pattern not in lab.writers.foreign and (is_replayed or region.counterpart(change) is None)

    return Conditions(list(filter(is_restored, read)))


def without_experiment(lab: Lab, failed: Attempt) -> Finding:
    """The likeliest cause of a mismatch in a region that cannot be repeated."""
    left = [one for one in lab.changes if one not in failed.conditions.restore and not lab.is_idle(one.path)]
    if not left or compile.other_graph(lab, failed):
        return table.without_state(lab, failed).finding
    first, *others = (changes[0] for changes in lab.groups(sorted(left, key=_unlikelihood)).values())
    doubts = [unknown.NO_EXPERIMENT]
    if others:
        doubts.append("this also differs: " + ", ".join(f"`{path_text(one.path)}`" for one in others[:3]))
    finding = table.of_change(Evidence(lab, failed), first, doubts)
    finding.repaired_by_run = first in guess(lab).restore
    return finding


def _unlikelihood(change: Change) -> int:
    order = [Root.DISPATCH, Root.ARGUMENT, Root.MODULE, Root.OUTER, Root.AMBIENT]
    return order.index(change.path.root) - 3 * (change.path.aspect in (Aspect.MODE, Aspect.SETTING))


def _verdict(lab: Lab, cure: Conditions, stock: Attempt) -> Verdict:
    faults: dict[Hashable, list[Change]] = {}
    for changes in lab.groups(cure.restore).values():
        faults.setdefault(_owner(changes[0].path), changes)
    leads = [
        Lead(table.key_for(changes[0].path), partial(_blamed, lab, cure, changes))
        for changes in faults.values()
    ]
    if cure.to_end:
        leads.append(Lead(Cause.EARLY_STOP.value, partial(early_stop.unfilled, lab, cure)))
    if cure.cold:
        leads.append(Lead.of(compile.optimised_script(lab, stock)))
    return Verdict(leads, cure)


def _owner(path: Path) -> Hashable:
    """One module's buffers move together, and so do the parts of one ambient setting: each is one fault."""
    if path.aspect is Aspect.BUFFER:
        return id(path.module)
    return path.group[:2] if path.root is Root.AMBIENT else path.group


def _blamed(lab: Lab, conditions: Conditions, suspects: list[Change]) -> Finding:
    without = replace(conditions, restore=[change for change in conditions.restore if change not in suspects])
    evidence = Evidence(lab, lab.run(without), lab.trace(conditions), lab.trace(without))
    needed = lab.needed(conditions, suspects)
    if needed.path.root is Root.ARGUMENT and isinstance(needed.now, bool):
        # A cache's flag says less than the tensor that came with it.
        beside = (
            c for c in suspects if c.path.key[:-1] == needed.path.key[:-1] and isinstance(c.now, Tensor)
        )
        needed = next(beside, needed)
    return table.of_change(evidence, needed)

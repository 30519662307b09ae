"""Finding the smallest set of suspects whose restoring makes a recomputation match its forward."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from rematch.diagnosis import sources
from rematch.diagnosis.causes import compile, early_stop, nondeterministic_op, table, unknown
from rematch.diagnosis.changed_state import restoring
from rematch.diagnosis.describe.evidence import Evidence
from rematch.diagnosis.describe.naming import path_text
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.reporter import LazyFinding
from rematch.diagnosis.scratch import Scratch
from rematch.recompute.attempt import Attempt
from rematch.recompute.difference import Level
from rematch.recompute.site import NO_REMEDY, STOCK, Conditions, Remedy
from rematch.report.finding import Cause, Finding
from rematch.state.change import Aspect, Change, Label, Path, Root

_USUAL_SETS = 3  # what changed from outside, that and what recurs, and everything
_MOST_SINGLED_OUT = 12  # suspects that are each tried alone, and each left out


@dataclass
class Verdict:
    lazy_findings: list[LazyFinding] = field(default_factory=list)
    cure: Conditions | None = STOCK  # under which the recomputation was seen to match, if any


class Searcher:
    """Remembers its results, so that the other sites with one fault cost one more pass each."""

    def __init__(self) -> None:
        self.scratch = Scratch()
        self._solved: dict[frozenset[Label], Remedy] = {}

    def search(self, lab: Lab, stock: Attempt) -> Verdict:
        """`stock` is PyTorch's own recomputation, discarded, and differs beyond rounding."""
        if (explanation := compile.other_graph(lab, stock)) is not None and not lab.from_outside():
            return Verdict([LazyFinding.of(explanation.finding)], None)
        suspects = frozenset(change.path.pattern for change in lab.changes)
        known = self._solved.get(suspects, NO_REMEDY).conditions(lab.changes)
        if _explains(known, stock) and lab.matches(known):
            return _verdict(lab, known, stock)
        failures: list[Attempt] = []
        for conditions in filter(lab.scout, _candidates(lab)):
            attempt = stock if conditions is STOCK else lab.run(conditions)
            if (
                attempt.difference.level is Level.VALUES
                and (notes := self._found_scratch(lab, attempt, len(failures))) is not None
            ):
                if stock.error is None:
                    lab.compare(stock)
                verdict = self.search(lab, stock) if stock.difference.level > Level.ROUNDING else Verdict()
                return Verdict(verdict.lazy_findings + notes, verdict.cure)
            if (
                attempt.difference.filled_late
                and attempt.difference.level > Level.ROUNDING
                and lab.scout(whole := replace(conditions, to_end=True))
            ):
                attempt = lab.run(whole)
            if len(failures) <= _USUAL_SETS and sources.earn(lab, attempt) and attempt is stock:
                return Verdict()
            if attempt.difference.level <= Level.ROUNDING:
                cure = lab.smallest(attempt.conditions)
                if attempt.difference.level is Level.ROUNDING and not _explains(cure, stock):
                    if stock.error is None:
                        lab.compare(stock)
                    if stock.difference.level <= Level.ROUNDING or lab.matches(STOCK):
                        return Verdict()  # It rounds differently, and what had changed is harmless.
                # A region that varies by itself can match by luck, and even every other time.
                if not (_explains(cure, stock) and lab.matches(cure) and lab.matches(cure)):
                    return Verdict([LazyFinding.of(table.without_state(lab, stock).finding)], None)
                if not cure.cold:
                    self._solved[suspects] = Remedy.of(cure)
                return _verdict(lab, cure, stock)
            failures.append(attempt)
        fullest = max(
            failures,
            key=lambda attempt: (
                len(attempt.conditions.restore),
                not attempt.conditions.to_end,
                attempt.conditions.replays,
            ),
            default=stock,
        )
        finding, other = table.without_state(lab, fullest)
        if other is None:
            return Verdict([LazyFinding.of(finding)], None)
        other = lab.smallest(other)
        return Verdict([LazyFinding.of(finding), *_verdict(lab, other, stock).lazy_findings], other)

    def _found_scratch(self, lab: Lab, failed: Attempt, failures: int) -> list[LazyFinding] | None:
        """If more of the saved tensors turn out to be scratch, the notes about that."""
        if (
            failures <= _USUAL_SETS
            and not failed.difference.flips
            and lab.learn_uninitialised(failed.conditions)
        ):
            return []
        if not (self.scratch.is_known(lab, failed) or self.scratch.shows(lab, failed)):
            return None
        # A float that no op reads may still be one that a hand-written backward uses.
        is_float = any(lab.expected.forms[at][1].is_floating_point for at in failed.difference.indices)
        return [LazyFinding.of(unknown.helper_differs(lab, failed))] * (
            is_float and lab.region.call.traits.forward_has_grad
        )


def _explains(cure: Conditions, stock: Attempt) -> bool:
    return bool(
        cure.restore or cure.to_end or cure.cold or cure.context or (cure.replays and stock.difference.flips)
    )


def _candidates(lab: Lab) -> Iterator[Conditions]:
    """The conditions to try, safest first: restoring too much may rerun an initialisation and change weights."""
    yield STOCK
    # Noise may flip a decision in any pass, and would then hide what else is right about that pass.
    base = Conditions(replays=bool(lab.region.tape.decisions))
    scripts, tried = lab.region.state.scripts, {frozenset[int]()}
    if base.replays:
        yield base
    colds = [scripts, *([script] for script in scripts[:_MOST_SINGLED_OUT] if scripts[1:])] if scripts else []
    yield from (replace(base, cold=cold) for cold in colds)
    sets = [lab.from_outside(), lab.recurring(), lab.changes]
    patterns = list(dict.fromkeys(change.path.pattern for change in lab.changes))[:_MOST_SINGLED_OUT]
    sets += [[change for change in lab.changes if change.path.pattern != pattern] for pattern in patterns]
    sets += [[change for change in lab.changes if change.path.pattern == pattern] for pattern in patterns]
    for at, changes in enumerate(sets):
        if (key := frozenset(map(id, changes))) not in tried:
            tried.add(key)
            yield replace(base, restore=changes)
            if scripts and at < _USUAL_SETS:
                yield replace(base, restore=changes, cold=scripts)
    if not lab.region.checked and lab.region.call.stops_after is not None:
        # Try without early stop: witnesses alone do not show a tensor that is filled after it is saved.
        yield replace(base, restore=lab.recurring(), to_end=True)


def unnoticed(lab: Lab, matching: Attempt, changes: list[Change]) -> LazyFinding:
    """For one suspect that alters the gradients, though `matching` shows no sign of it."""

    def make() -> Finding:
        without, cure = matching.conditions, restoring(matching.conditions, changes)
        finding = table.of_change(Evidence(lab, matching, lab.trace(cure), lab.trace(without)), changes[0])
        finding.notes[0] = "confirmed: with it restored, the recomputation gives backward other values"
        return finding

    return LazyFinding(table.key_for(lab.region, changes[0].path), make)


def guess(lab: Lab) -> Conditions:
    """For a region that cannot be repeated: restore what it reads, unless the script may be managing that itself."""
    region = lab.region
    read = [
        change
        for change in lab.everything
        if not (lab.is_idle(change.path) or region.state.is_output(change.path) or lab.is_managed(change))
    ]
    if any(change.restore is None for change in read):
        return STOCK  # The forward's state cannot be had whole, and a part of it may do harm.
    initialised = {id(write.path.module) for write in region.writes.values() if write.is_first_use}

    def is_restored(change: Change) -> bool:
        path = change.path
        is_statistic = path.aspect is Aspect.BUFFER and id(path.module) not in initialised
        is_replayed = is_statistic or path.aspect is Aspect.STREAM or path.root is Root.ARGUMENT
        return path.pattern not in lab.threads.foreign and (is_replayed or region.counterpart(change) is None)

    return Conditions(list(filter(is_restored, read)))


def without_experiment(lab: Lab, failed: Attempt) -> Finding:
    """The likeliest cause of a mismatch in a region that cannot be repeated."""
    left = [
        change
        for change in lab.changes
        if change not in failed.conditions.restore and not lab.is_idle(change.path)
    ]
    if failed.difference.flips and not failed.conditions.replays:
        return nondeterministic_op.flipped(lab, failed, unknown.NO_EXPERIMENT)
    if not left or compile.other_graph(lab, failed):
        return table.without_state(lab, failed).finding
    first, *others = (changes[0] for changes in lab.groups(sorted(left, key=_unlikelihood)).values())
    doubts = [unknown.NO_EXPERIMENT]
    # Context variables differ in every GPU run, merely because backward has its own thread.
    others = [
        change
        for change in others
        if change.path.root is not Root.AMBIENT or change.path.aspect is not Aspect.VALUE
    ]
    if others:
        doubts.append("this also differs: " + ", ".join(f"`{path_text(other.path)}`" for other in others[:3]))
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
    lazy_findings = [
        LazyFinding(table.key_for(lab.region, changes[0].path), partial(_blamed, lab, cure, changes))
        for changes in faults.values()
    ]
    if cure.to_end:
        lazy_findings.append(LazyFinding(Cause.EARLY_STOP.value, partial(early_stop.unfilled, lab, cure)))
    if cure.replays and stock.difference.flips:
        flip = stock.difference.flips[0]
        lazy_findings.append(
            LazyFinding(nondeterministic_op.flip_key(flip), partial(nondeterministic_op.flipped, lab, stock))
        )
    if cure.cold:
        lazy_findings.append(LazyFinding.of(compile.optimised_script(lab, stock)))
    return Verdict(lazy_findings, cure)


def _owner(path: Path) -> Hashable:
    """One module's buffers move together, and so do the parts of one ambient setting: each is one fault."""
    if path.aspect is Aspect.BUFFER:
        return id(path.module)
    return path.group[:2] if path.root is Root.AMBIENT else path.group


def _blamed(lab: Lab, conditions: Conditions, suspects: list[Change]) -> Finding | None:
    without = replace(conditions, restore=[change for change in conditions.restore if change not in suspects])
    failed = lab.run(without)
    if failed.difference.level <= Level.ROUNDING:
        return None  # Another site needed these suspects restored, but this one matches without.
    evidence = Evidence(lab, failed, lab.trace(conditions), lab.trace(without))
    needed = lab.needed(conditions, suspects)
    if needed.path.root is Root.ARGUMENT and isinstance(needed.now, bool):
        # A cache's flag says less than the tensor that came with it.
        beside = (
            c for c in suspects if c.path.key[:-1] == needed.path.key[:-1] and isinstance(c.now, Tensor)
        )
        needed = next(beside, needed)
    return table.of_change(evidence, needed)

"""The one diagnosis behind `run` and `explain`: recompute a region, compare, and find out why it differs."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from rematch._torch import devices
from rematch.diagnosis import changed_state, inverses, memory, search, sources
from rematch.diagnosis.causes import (
    collective_order,
    double_unpack,
    ineffective,
    mutated_argument,
    mutated_saved_result,
    randomness,
    reentrant,
    uncovered,
    unknown,
)
from rematch.diagnosis.changed_state import Effect, restoring
from rematch.diagnosis.describe.blame import key_of
from rematch.diagnosis.describe.evidence import place_of, region_name
from rematch.diagnosis.describe.naming import path_text
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.reporter import LazyFinding, Reporter
from rematch.diagnosis.side_effects import WriteJudge
from rematch.diagnosis.threads import OtherThreads
from rematch.engines.base import RegionEvent, ResultsSpent, Unpacked, UnpackedTwice
from rematch.recompute.attempt import Attempt
from rematch.recompute.difference import Difference, Level
from rematch.recompute.region import Region
from rematch.recompute.site import STOCK, Conditions, Fact, Remedy, label_text
from rematch.report.finding import Finding, RecomputationError
from rematch.state.change import Aspect, Change, Root, Snapshot
from rematch.state.search.walk import Feature

_NOISY_TRIES = 3
_UNSTEADY = "a pass matched, and then did not"


class Examination(NamedTuple):
    attempt: Attempt | None  # what backward is to use, if it goes on
    fault: Finding | None = None  # why the gradients or the state cannot be made right
    error: Exception | None = None  # what stock PyTorch's recomputation raised


class Examiner(abc.ABC):
    """Gives each region a pass that was compared with its forward, and restores no more than that needs.

    - Whatever it tries, it leaves the script's state as it found it, apart from the accepted pass's writes.
    - It never repeats a pass that has communicated with other ranks.
    - `examiners.py` has what differs between `run` and `explain`.
    """

    restored_effects: tuple[Effect, ...]  # a change with one of these gets the forward's value

    def __init__(self, reporter: Reporter, left: Sequence[str] = ()) -> None:
        self.reporter = reporter
        self.judge, self.threads, self._searcher = WriteJudge(left), OtherThreads(), search.Searcher()

    @abc.abstractmethod
    def first_attempt(self, lab: Lab, is_new: bool) -> Attempt:
        """`is_new` says that some state has changed which no earlier call of the site saw change."""

    @abc.abstractmethod
    def give_up(self, lab: Lab, stock: Attempt, fault: Finding | None) -> Examination:
        """No pass matches. `stock` is PyTorch's own, discarded."""

    @abc.abstractmethod
    def tell_of_noise(self, lab: Lab, attempt: Attempt) -> None:
        """For an accepted pass, which may have rounded or decided otherwise than the forward."""

    def lab(self, region: Region, args: Sequence[Any]) -> Lab:
        return Lab(region, args, self.threads, self.judge.worth_a_copy(region) if region.writes else ())

    def take_stock(self, region: Region, output: Any) -> None:
        region.take_stock(output, partial(self.judge.needs_digest, region))

    def examine(self, region: Region, args: Sequence[Any]) -> Examination:
        if region.in_forward:
            region.site.learn(Fact.RECOMPUTES_IN_FORWARD)
            self.take_stock(region, None)
        lab = self.lab(region, args)
        try:
            examination = self._examine(lab)
        finally:
            lab.abandon()
        lab.forget_errors(examination.error)
        return examination

    def examine_pass(
        self, region: Region, args: Sequence[Any], attempt: Attempt, present: list[Snapshot]
    ) -> Examination:
        """Take over a pass that the short path has run as stock PyTorch would, from the state in `present`."""
        lab, region.is_short = Lab(region, args, self.threads, present=present), False
        try:
            return self._judge(lab, lab.finish(attempt), [])
        finally:
            lab.abandon()

    def examine_slice(self, region: Region, args: Sequence[Any], own: Sequence[Any] | None) -> Examination:
        """For a piece of the input that no forward had. The remedy comes from the forward's `own` piece."""
        lab = self.lab(region, args)
        if region.call.inverse is not None:
            try:
                attempt, fault = inverses.run(lab, lab.is_unrepeatable)
                if fault is not None or attempt.error is not None:
                    return Examination(None, fault, lab.discard(attempt).error)
                return self._accept(lab, attempt, [])
            finally:
                lab.abandon()
        if drawn := next((change for change in lab.changes if change.path.aspect is Aspect.STREAM), None):
            return Examination(None, randomness.other_pieces(region, drawn.path))
        is_guess = lab.is_unrepeatable or bool(region.state.consumables)
        is_new = not {change.path.pattern for change in lab.changes} <= region.site.tried
        if own is not None and not is_guess and (region.checked or is_new):
            tried = self.examine(region, own)
            if tried.attempt is None or tried.fault is not None:
                return tried._replace(attempt=None)
            tried.attempt.release()
            lab = self.lab(region, args)
        try:
            lab.compares = False
            conditions = search.guess(lab) if is_guess else region.site.remedy.conditions(lab.changes)
            attempt = lab.attempt(conditions, None, for_backward=True)
            if attempt.error is not None:
                return Examination(None, error=attempt.error)
            self._tell_of_guess(region, conditions.restore if is_guess else ())
            return self._accept(lab, attempt, [])
        finally:
            lab.abandon()

    def _examine(self, lab: Lab) -> Examination:
        region, site = lab.region, lab.region.site
        findings = self._made(
            [
                LazyFinding(key_of(region, change.path), partial(mutated_argument.refused_input, lab, change))
                for change in region.refused_inputs
            ]
        )
        patterns = {change.path.pattern for change in lab.everything}
        is_new = not patterns <= site.tried
        site.tried |= patterns
        may_exchange = Feature.PROCESS_GROUP in region.state.features or region.state.consumables
        if is_new and may_exchange and not lab.is_unrepeatable and lab.seen(STOCK):
            lab.scout_for_unseen()
        return self._judge(lab, self.first_attempt(lab, is_new), findings)

    def _judge(self, lab: Lab, attempt: Attempt, findings: list[Finding]) -> Examination:
        """Accept the first pass if it matches, and otherwise look for the cause."""
        region, site, is_guess = lab.region, lab.region.site, lab.is_guess
        if attempt.difference.level > Level.ROUNDING and not (
            lab.has_communicated or _is_passed_on(attempt.error)
        ):
            lab.scout_for_unseen()
        if Fact.FORWARD_COMMUNICATES in site.facts and not lab.has_communicated and attempt.error is None:
            site.learn(Fact.RECOMPUTES_ALONE)
        is_off = attempt.difference.level > Level.ROUNDING
        if (
            (is_guess or is_off)
            and _is_altered(attempt.conditions)
            and not lab.has_communicated
            and not _is_passed_on(attempt.error)
        ):
            lab.discard(attempt)
            attempt = lab.attempt_for_backward(STOCK)
        scratch = self._searcher.scratch
        if scratch.is_known(lab, attempt) or (lab.has_communicated and scratch.seems(lab, attempt)):
            lab.compare(attempt)
        if _is_passed_on(attempt.error):
            held = memory.held_by(region, lab.args, [box[0] for box in attempt.boxes])
            error = lab.discard(attempt).error
            if error is None or isinstance(error, RecomputationError):
                return Examination(None, error=error)
            return Examination(
                None, ineffective.out_of_memory(region_name(region), place_of(region), held, error), error
            )
        if (
            attempt.difference.level > Level.ROUNDING
            and lab.has_communicated
            and not sources.assume(lab, attempt)
        ):
            return self._unrepeatable(lab, attempt, findings)
        if attempt.difference.level > Level.ROUNDING:
            if _may_go_unused(lab, attempt) and site.unused.issuperset(attempt.difference.indices):
                fault = unknown.not_investigated(place_of(region), "backward did not use this tensor before")
                return self._unless_used(lab, attempt, fault, findings)
            return self._investigate(lab, lab.discard(attempt), findings)
        if is_guess and lab.has_communicated:
            self._tell_of_guess(region, attempt.conditions.restore)
        return self._check_changes(lab, attempt, findings)

    def _check_changes(self, lab: Lab, attempt: Attempt, findings: list[Finding]) -> Examination:
        """`attempt` matches in what was compared. If its state has changed, that is not enough."""
        region, site, conditions = lab.region, lab.region.site, attempt.conditions
        seen = lab.seen(conditions) if lab.everything else []
        if not (seen and (seen := changed_state.really_changed(lab, seen))):
            return self._accept(lab, attempt, findings)
        if region.call.traits.forward_has_grad:
            # Backward uses only saved tensors, and a checked call compares them all.
            site.check_next_calls(f"{label_text(seen[0].path.pattern)} changed between the passes")
            if region.checked and attempt.difference.level is Level.EQUAL:
                return self._accept(lab, attempt, findings)
            for change in () if region.checked else (change for change in seen if change.restore is None):
                if region.state.reads(change.path.name):
                    self.reporter.remark(
                        key_of(region, change.path), partial(uncovered.uncopied, region, change)
                    )
        if attempt.difference.level is Level.ROUNDING:  # Another backend or precision may round differently.
            seen = [change for change in seen if change.path.aspect is not Aspect.SETTING]
        is_free = not (lab.has_communicated or region.state.consumables or region.in_forward)
        groups = changed_state.due(lab, seen) if is_free else []
        if not (groups and lab.here().scout()):
            return self._accept(lab, attempt, findings)
        matching, given, lazy_findings = lab.discard(attempt), [], []
        for group, effect in zip(groups, changed_state.effects(lab, conditions, groups), strict=True):
            if effect is Effect.GRADIENTS:
                lazy_findings.append(search.unnoticed(lab, matching, group))
            if effect in self.restored_effects:
                given += group
        findings += self._made(lazy_findings)
        attempt = lab.attempt_for_backward(restoring(conditions, given))
        if attempt.difference.level > Level.ROUNDING and given:
            lab.discard(attempt)
            attempt, given = lab.attempt_for_backward(conditions), []
        if attempt.difference.level > Level.ROUNDING and not sources.assume(
            lab, attempt, despite_changes=True
        ):
            lab.abandon()
            return self.give_up(lab, attempt, unknown.not_investigated(place_of(region), _UNSTEADY))
        site.also_restore(
            {change.path.pattern for change in given}, "it changed, and two replays were compared"
        )
        return self._accept(lab, attempt, findings)

    def _unless_used(
        self, lab: Lab, attempt: Attempt, fault: Finding, findings: list[Finding]
    ) -> Examination:
        """A tensor that differs is a fault only if backward takes it: it may serve a statistic that is just logged."""
        region, differing = lab.region, attempt.difference.indices
        region.on_unpack = dict.fromkeys(differing, lambda: LazyFinding.of(fault))
        region.site.unused.update(differing)
        attempt.difference = Difference(has_unused=True)
        return self._accept(lab, attempt, findings)

    def _investigate(self, lab: Lab, stock: Attempt, findings: list[Finding]) -> Examination:
        region, site = lab.region, lab.region.site
        try:
            if stepped := reentrant.stepped_by_hook(lab):
                return self.give_up(lab, stock, stepped)
            if not lab.scout():
                return Examination(None, search.without_experiment(lab, stock), stock.error)
            verdict = self._searcher.search(lab, stock)
            if verdict.cure is None:
                fault = verdict.lazy_findings[0].make()
            elif _may_go_unused(lab, stock) and not any(map(region.counterpart, verdict.cure.restore)):
                region.on_unpack = dict.fromkeys(
                    stock.difference.indices, self._telling(self._made(verdict.lazy_findings))
                )
            else:
                findings += self._made(verdict.lazy_findings)
        except Exception as error:  # The mismatch is real, so do not fall back to stock PyTorch's pass.
            lab.abandon()
            self.reporter.fault(uncovered.own_fault(region, error), error)
            verdict, fault = (
                search.Verdict(cure=None),
                unknown.not_investigated(place_of(region), "rematch failed"),
            )
        if verdict.cure is None and fault is not None and not findings and _may_go_unused(lab, stock):
            if _may_go_unused(lab, attempt := lab.attempt_for_backward(STOCK)):
                return self._unless_used(lab, attempt, fault, findings)
            lab.discard(attempt)
        if verdict.cure is None:
            return self.give_up(
                lab, stock, next((finding for finding in findings if not finding.repaired_by_run), fault)
            )
        attempt = lab.attempt_for_backward(verdict.cure)
        # Scratch memory can hold the forward's bytes by luck, and show as scratch only in a later pass.
        while attempt.difference.level is Level.VALUES and self._searcher.scratch.shows(
            lab, lab.discard(attempt)
        ):
            attempt = lab.attempt_for_backward(verdict.cure)
        for _ in range(_NOISY_TRIES):  # Rounding may go further in this pass than it did in the experiments.
            if (
                attempt.difference.level is Level.VALUES
                and site.rounding
                and sources.earn(lab, lab.discard(attempt))
            ):
                attempt = lab.attempt_for_backward(verdict.cure)
        if attempt.difference.level > Level.ROUNDING:
            lab.abandon()
            return self.give_up(
                lab,
                stock,
                unknown.not_investigated(place_of(region), _UNSTEADY),
            )
        cure, present = Remedy.of(verdict.cure), {change.path.pattern for change in lab.everything}
        site.adopt(
            replace(cure, patterns=cure.patterns | (site.remedy.patterns - present)),
            "the recomputation matched only so",
        )
        if any(lab.is_idle(change.path) for change in verdict.cure.restore):
            site.learn(Fact.READS_IDLE_MODULES)
        return self._check_changes(lab, attempt, findings)

    def _telling(self, findings: list[Finding]) -> Callable[[], None]:
        def tell() -> None:
            while findings:
                self.reporter.report(findings.pop(0))

        return tell

    def _unrepeatable(self, lab: Lab, attempt: Attempt, findings: list[Finding]) -> Examination:
        lab.accept(attempt)
        fault = collective_order.disputed(lab, attempt) or next(iter(findings), None)
        fault = fault or search.without_experiment(lab, attempt)
        return Examination(attempt if attempt.error is None else None, fault, attempt.error)

    def _accept(self, lab: Lab, attempt: Attempt, findings: list[Finding]) -> Examination:
        region = lab.region
        lab.accept(attempt)
        for finding in findings:
            self.reporter.report(finding)
        if attempt.difference.has_unused:  # A witness on an unused branch cannot vouch for the used tensors.
            region.site.check_next_calls("a saved tensor that backward does not use differs")
        self.tell_of_noise(lab, attempt)
        if not attempt.difference.scores_agree:
            region.site.learn(Fact.DECIDES_UNEVENLY)
        region.recomputed = attempt.saves if attempt.saves.overwritten else None
        is_needed = region.recomputed is not None and region.call.traits.forward_has_grad
        region.recomputed_from = lab.args if is_needed else ()
        if not (attempt.writes or region.writes):
            return Examination(attempt)
        try:
            return Examination(attempt, self.judge.settle(lab, attempt, self.reporter))
        except Exception as error:  # The pass has been made, and is as good as stock PyTorch's.
            region.site.learn(Fact.UNCOVERED)
            self.reporter.fault(uncovered.own_fault(region, error), error)
            return Examination(attempt)

    def _made(self, lazy_findings: Sequence[LazyFinding]) -> list[Finding]:
        made = (lazy.make() for lazy in lazy_findings if self.reporter.wants(lazy))
        return [finding for finding in made if finding is not None]

    def _tell_of_guess(self, region: Region, changes: Sequence[Change]) -> None:
        def words(change: Change) -> str:
            return (
                f"recomputed `{region_name(region)}` with its forward's `{path_text(change.path)}` "
                f"[{change.path.cause}]; whether that was needed is not known, as it communicates with other ranks"
            )

        for change in changes:
            # Context variables differ in every GPU run, merely because backward has its own thread.
            if change.path.root is not Root.AMBIENT or change.path.aspect is not Aspect.VALUE:
                self.reporter.remark(key_of(region, change.path), partial(words, change))

    def on_unpack(self, region: Region, event: RegionEvent) -> LazyFinding | None:
        """Report an unpacking fault that the engine has worked around. Return the finding for one that it could not."""
        if isinstance(event, Unpacked) and event.index in region.on_unpack:
            action, region.on_unpack = region.on_unpack[event.index], {}
            return cast(LazyFinding | None, action())
        if isinstance(event, Unpacked):
            lab = partial(self.lab, region, region.recomputed_from)
            return mutated_saved_result.overwritten_save(region, event.index, lab)
        if isinstance(event, ResultsSpent):
            self.reporter.offer(LazyFinding.of(double_unpack.second_backward(region)))
        elif isinstance(event, UnpackedTwice) and event.error is not None:
            return LazyFinding.of(double_unpack.read_twice(region, event.index, is_served=False))
        elif isinstance(event, UnpackedTwice) and not region.call.traits.is_converted:
            self.reporter.offer(
                LazyFinding(double_unpack.key(), partial(double_unpack.read_twice, region, event.index, True))
            )
        return None


def _is_passed_on(error: Exception | None) -> bool:
    return isinstance(error, RecomputationError) or devices.is_out_of_memory(error)


def _may_go_unused(lab: Lab, attempt: Attempt) -> bool:
    """Whether backward has not asked for any of the tensors that differ, and the engine will say if it does."""
    difference, region = attempt.difference, lab.region
    is_plain = difference.level is Level.VALUES and not (difference.filled_late or difference.flips)
    is_waiting = bool(difference.indices) and region.unpacking not in difference.indices
    return is_plain and is_waiting and region.call.traits.tells_of_unpacking and not region.in_forward


def _is_altered(conditions: Conditions) -> bool:
    return (
        bool(conditions.restore) or conditions.to_end or conditions.replays or conditions.context is not None
    )

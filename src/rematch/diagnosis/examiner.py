"""The one diagnosis behind `run` and `explain`: recompute a region, compare, and find out why it differs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from rematch._torch import compiler, devices
from rematch.diagnosis import changed_state, inverses, memory, search, sources
from rematch.diagnosis.causes import (
    collective_order,
    compile,
    double_unpack,
    ineffective,
    mutated_argument,
    mutated_saved_result,
    nondeterministic_op,
    randomness,
    reentrant,
    uncovered,
    unknown,
)
from rematch.diagnosis.changed_state import Effect, restoring
from rematch.diagnosis.describe.blame import key_of
from rematch.diagnosis.describe.evidence import region_name, whereabouts
from rematch.diagnosis.describe.locate import Whereabouts
from rematch.diagnosis.describe.naming import path_text
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.lead import Audience, Lead, follow
from rematch.diagnosis.side_effects import Judge
from rematch.diagnosis.writers import Writers
from rematch.engines.base import Event, ResultsSpent, Unpacked, UnpackedTwice
from rematch.recompute.attempt import Around, Attempt
from rematch.recompute.decisions import Flip
from rematch.recompute.difference import Difference, Level
from rematch.recompute.region import Region
from rematch.recompute.remedy import STOCK, Conditions, Remedy
from rematch.recompute.saved import Recorder
from rematch.recompute.site import Habit
from rematch.report.finding import Finding, RecomputationError
from rematch.state.change import Aspect, Change, Root
from rematch.state.search.walk import Sighting

_NOISY_TRIES = 3
_UNSTEADY = "a pass matched, and then did not"


class Examination(NamedTuple):
    attempt: Attempt | None  # what backward is to use, if it goes on
    fault: Finding | None = None  # why the gradients or the state cannot be made right
    error: Exception | None = None  # what stock PyTorch's recomputation raised


class Examiner:
    """Gives each region a pass that was compared with its forward, and restores no more than that needs.

    With `stock_first`, every call is first recomputed as PyTorch would, so that each fault is seen each time,
    and one without a cure still gets a pass. Otherwise a site's remedy is applied at once.
    """

    def __init__(self, audience: Audience, stock_first: bool, left: Sequence[str] = ()) -> None:
        self.audience, self.stock_first = audience, stock_first
        self.judge, self.writers, self._searcher = Judge(left), Writers(), search.Searcher()

    def lab(self, region: Region, args: Sequence[Any]) -> Lab:
        return Lab(region, args, self.writers, self.judge.worth_a_copy(region) if region.writes else ())

    def take_stock(self, region: Region, output: Any) -> None:
        region.take_stock(output, partial(self.judge.needs_digest, region))

    def examine(self, region: Region, args: Sequence[Any]) -> Examination:
        if region.in_forward:
            region.site.habits.add(Habit.RECOMPUTES_IN_FORWARD)
            self.take_stock(region, None)
        lab = self.lab(region, args)
        try:
            return self._examine(lab)
        finally:
            lab.abandon()

    def examine_piece(self, region: Region, args: Sequence[Any], own: Sequence[Any] | None) -> Examination:
        """For a piece of the input that no forward had. The remedy comes from the forward's `own` piece."""
        lab = self.lab(region, args)
        if region.call.inverse is not None:
            try:
                attempt, fault = inverses.run(lab, _is_unrepeatable(lab))
                if fault is not None or attempt.error is not None:
                    return Examination(None, fault, lab.discard(attempt).error)
                return self._accept(lab, attempt, [])
            finally:
                lab.abandon()
        if drawn := next((one for one in lab.changes if one.path.aspect is Aspect.STREAM), None):
            return Examination(None, randomness.other_pieces(region, drawn.path))
        is_guess = _is_unrepeatable(lab) or bool(region.state.consumables)
        is_new = not {one.path.pattern for one in lab.changes} <= region.site.tried
        if own is not None and not is_guess and (region.checked or is_new):
            tried = self.examine(region, own)
            if tried.attempt is None or tried.fault is not None:
                return tried._replace(attempt=None)
            tried.attempt.release()
            lab = self.lab(region, args)
        try:
            lab.compares = False
            conditions = search.guess(lab) if is_guess else region.site.remedy.conditions(lab.changes)
            attempt = lab.attempt(conditions, None, is_real=True)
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
                Lead(key_of(region, one.path), partial(mutated_argument.refused_input, lab, one))
                for one in region.refused_inputs
            ]
        )
        patterns = {change.path.pattern for change in lab.everything}
        is_new = not patterns <= site.tried
        site.tried |= patterns
        may_exchange = Sighting.PROCESS_GROUP in region.state.sighted or region.state.consumables
        if is_new and may_exchange and not _is_unrepeatable(lab) and lab.seen(STOCK):
            lab.scout_for_unseen()
        is_guess = bool(lab.changes) and not self.stock_first and _is_unrepeatable(lab)
        conditions = STOCK if self.stock_first else search.guess(lab) if is_guess else self._known_cure(lab)
        attempt = self._first_attempt(lab, conditions, is_new)
        if attempt.difference.level > Level.ROUNDING and not (
            lab.has_communicated or _is_passed_on(attempt.error)
        ):
            lab.scout_for_unseen()
        if Habit.FORWARD_COMMUNICATES in site.habits and not lab.has_communicated and attempt.error is None:
            site.habits.add(Habit.RECOMPUTES_ALONE)
        is_off = attempt.difference.level > Level.ROUNDING
        if (
            (is_guess or is_off)
            and _is_altered(attempt.conditions)
            and not lab.has_communicated
            and not _is_passed_on(attempt.error)
        ):
            lab.discard(attempt)
            attempt = self._attempt(lab, STOCK)
        scratch = self._searcher.scratch
        if scratch.is_known(lab, attempt) or (lab.has_communicated and scratch.seems(lab, attempt)):
            lab.compare(attempt)
        if _is_passed_on(attempt.error):
            held = memory.held_by(region, lab.args, [box[0] for box in attempt.boxes])
            error = lab.discard(attempt).error
            if error is None or isinstance(error, RecomputationError):
                return Examination(None, error=error)
            return Examination(
                None, ineffective.out_of_memory(region_name(region), whereabouts(region), held, error), error
            )
        if (
            attempt.difference.level > Level.ROUNDING
            and lab.has_communicated
            and not sources.assume(lab, attempt)
        ):
            return self._unrepeatable(lab, attempt, findings)
        if attempt.difference.level > Level.ROUNDING:
            if _may_go_unused(lab, attempt) and site.unused.issuperset(attempt.difference.indices):
                fault = unknown.not_investigated(
                    whereabouts(region), "backward did not use this tensor before"
                )
                return self._unless_used(lab, attempt, fault, findings)
            return self._investigate(lab, lab.discard(attempt), findings)
        if is_guess and lab.has_communicated:
            self._tell_of_guess(region, attempt.conditions.restore)
        return self._check_changes(lab, attempt, findings)

    def _known_cure(self, lab: Lab) -> Conditions:
        """An experiment would use up an iterator's items, so such a region gets the forward's values untried."""
        region = lab.region
        conditions = region.site.remedy.conditions(lab.changes)
        if not (region.state.consumables and lab.changes) or (
            region.checked and region.call.traits.forward_has_grad
        ):
            return conditions
        untried = list(filter(changed_state.cannot_steer, lab.seen(conditions)))
        return restoring(conditions, changed_state.really_changed(lab, untried)) if untried else conditions

    def _check_changes(self, lab: Lab, attempt: Attempt, findings: list[Finding]) -> Examination:
        """`attempt` matches in what was compared. If its state has changed, that is not enough."""
        region, site, conditions = lab.region, lab.region.site, attempt.conditions
        seen = lab.seen(conditions) if lab.everything else []
        if not (seen and (seen := changed_state.really_changed(lab, seen))):
            return self._accept(lab, attempt, findings)
        if region.call.traits.forward_has_grad:
            site.check_for_a_while()  # Backward uses only saved tensors, and a checked call compares them all.
            if region.checked and attempt.difference.level is Level.EQUAL:
                return self._accept(lab, attempt, findings)
            for change in () if region.checked else (change for change in seen if change.restore is None):
                if region.state.reads(change.path.name):
                    self.audience.remark(
                        key_of(region, change.path), partial(uncovered.uncopied, region, change)
                    )
        if attempt.difference.level is Level.ROUNDING:  # Another backend or precision may round differently.
            seen = [change for change in seen if change.path.aspect is not Aspect.SETTING]
        is_free = not (lab.has_communicated or region.state.consumables or region.in_forward)
        groups = changed_state.due(lab, seen) if is_free else []
        if not (groups and lab.here().scout()):
            return self._accept(lab, attempt, findings)
        matching, given, leads = lab.discard(attempt), [], []
        for group, effect in zip(groups, changed_state.effects(lab, conditions, groups), strict=True):
            if effect is Effect.GRADIENTS:
                leads.append(search.unnoticed(lab, matching, group))
            if effect is Effect.GRADIENTS or (effect is Effect.NONE and not self.stock_first):
                given += group
        findings += self._made(leads)
        attempt = self._attempt(lab, restoring(conditions, given))
        if attempt.difference.level > Level.ROUNDING and given:
            lab.discard(attempt)
            attempt, given = self._attempt(lab, conditions), []
        if attempt.difference.level > Level.ROUNDING and not sources.assume(
            lab, attempt, despite_changes=True
        ):
            lab.abandon()
            return self._give_up(lab, attempt, unknown.not_investigated(whereabouts(region), _UNSTEADY))
        site.also_restore({change.path.pattern for change in given})
        return self._accept(lab, attempt, findings)

    def _unless_used(
        self, lab: Lab, attempt: Attempt, fault: Finding, findings: list[Finding]
    ) -> Examination:
        """A tensor that differs is a fault only if backward takes it: it may serve a statistic that is just logged."""
        region, differing = lab.region, attempt.difference.indices
        region.on_unpack = dict.fromkeys(differing, lambda: Lead.of(fault))
        region.site.unused.update(differing)
        attempt.difference = Difference(has_unused=True)
        return self._accept(lab, attempt, findings)

    def _first_attempt(self, lab: Lab, conditions: Conditions, is_new: bool) -> Attempt:
        region = lab.region
        # A comparison may wait for the optimizer only if nothing about this call could need mending.
        is_routine = lab.expected.is_routine and not (region.checked or is_new or region.in_forward)
        wait = not is_routine or bool(lab.everything and lab.seen(conditions))
        wait |= bool(region.site.input_noise)  # It may have grown, which only this call can still learn.
        if region.tape.decisions and not self.stock_first:
            is_uneven = Habit.DECIDES_UNEVENLY in region.site.habits
            wait |= is_uneven and conditions.replays
            # A flip that shows too late to try again must not happen at all.
            if _is_unrepeatable(lab) or not (wait or is_uneven or lab.is_on_cpu):
                conditions = replace(conditions, replays=True)
        if self.stock_first or not region.graphs or region.graphs == compiler.graphs_made():
            return self._attempt(lab, conditions, wait)
        passed_over: set[str] = set()
        attempt = self._attempt(lab, conditions, wait, partial(compile.watching_graphs, passed_over))
        for name in passed_over:
            self.audience.remark(f"graph {name}", partial(compile.kept_on_graph, name))
        return attempt

    def _attempt(
        self, lab: Lab, conditions: Conditions, wait: bool = True, around: Around | None = None
    ) -> Attempt:
        """A pass that backward could use."""
        overwritten, region = lab.expected.overwritten, lab.region
        is_located = region.located and Sighting.COMPILED in region.state.sighted
        recorder = Recorder(
            located=is_located, is_early=(lambda at, _: at in overwritten) if overwritten else None
        )
        return lab.attempt(conditions, recorder, around, is_real=True, wait=wait)

    def _investigate(self, lab: Lab, stock: Attempt, findings: list[Finding]) -> Examination:
        region, site = lab.region, lab.region.site
        try:
            if stepped := reentrant.stepped_by_hook(lab):
                return self._give_up(lab, stock, stepped)
            if not lab.scout():
                return Examination(None, search.without_experiment(lab, stock), stock.error)
            verdict = self._searcher.search(lab, stock)
            if verdict.cure is None:
                fault = verdict.leads[0].make()
            elif _may_go_unused(lab, stock) and not any(map(region.counterpart, verdict.cure.restore)):
                region.on_unpack = dict.fromkeys(
                    stock.difference.indices, self._telling(self._made(verdict.leads))
                )
            else:
                findings += self._made(verdict.leads)
        except Exception as error:  # The mismatch is real, so stock PyTorch is no way out.
            lab.abandon()
            self.audience.fault(uncovered.own_fault(region, error), error)
            verdict, fault = (
                search.Verdict(cure=None),
                unknown.not_investigated(whereabouts(region), "rematch failed"),
            )
        if verdict.cure is None and fault is not None and not findings and _may_go_unused(lab, stock):
            if _may_go_unused(lab, attempt := self._attempt(lab, STOCK)):
                return self._unless_used(lab, attempt, fault, findings)
            lab.discard(attempt)
        if verdict.cure is None:
            return self._give_up(
                lab, stock, next((one for one in findings if not one.repaired_by_run), fault)
            )
        attempt = self._attempt(lab, verdict.cure)
        # Scratch memory can hold the forward's bytes by luck, and show as scratch only in a later pass.
        while attempt.difference.level is Level.VALUES and self._searcher.scratch.shows(
            lab, lab.discard(attempt)
        ):
            attempt = self._attempt(lab, verdict.cure)
        for _ in range(_NOISY_TRIES):  # Rounding may go further in this pass than it did in the experiments.
            if (
                attempt.difference.level is Level.VALUES
                and site.rounding
                and sources.earn(lab, lab.discard(attempt))
            ):
                attempt = self._attempt(lab, verdict.cure)
        if attempt.difference.level > Level.ROUNDING:
            lab.abandon()
            return self._give_up(
                lab,
                stock,
                unknown.not_investigated(whereabouts(region), _UNSTEADY),
            )
        cure, present = Remedy.of(verdict.cure), {change.path.pattern for change in lab.everything}
        site.adopt(replace(cure, patterns=cure.patterns | (site.remedy.patterns - present)))
        if any(lab.is_idle(change.path) for change in verdict.cure.restore):
            site.habits.add(Habit.READS_IDLE_MODULES)
        return self._check_changes(lab, attempt, findings)

    def _telling(self, findings: list[Finding]) -> Callable[[], None]:
        def tell() -> None:
            while findings:
                self.audience.hear(findings.pop(0))

        return tell

    def _give_up(self, lab: Lab, stock: Attempt, fault: Finding | None) -> Examination:
        if not self.stock_first or stock.error is not None:
            return Examination(None, fault, stock.error)
        attempt = self._attempt(lab, STOCK)
        lab.accept(attempt)
        return Examination(attempt if attempt.error is None else None, fault, attempt.error)

    def _unrepeatable(self, lab: Lab, attempt: Attempt, findings: list[Finding]) -> Examination:
        lab.accept(attempt)
        fault = collective_order.disputed(lab, attempt) or next(iter(findings), None)
        fault = fault or search.without_experiment(lab, attempt)
        return Examination(attempt if attempt.error is None else None, fault, attempt.error)

    def _accept(self, lab: Lab, attempt: Attempt, findings: list[Finding]) -> Examination:
        region = lab.region
        lab.accept(attempt)
        for finding in findings:
            self.audience.hear(finding)
        if attempt.difference.has_unused:  # A witness on that branch stands for nothing.
            region.site.check_for_a_while()
        # A forward without grad takes other kernels, which is not worth a note.
        if (
            attempt.difference.level is Level.ROUNDING
            and self.stock_first
            and region.call.traits.forward_has_grad
        ):
            note = partial(nondeterministic_op.rounding, lab, attempt)
            follow(Lead(nondeterministic_op.ROUNDING, note), self.audience)
        if not attempt.difference.scores_agree:
            region.site.habits.add(Habit.DECIDES_UNEVENLY)
        if attempt.conditions.replays and attempt.difference.flips and not self.stock_first:
            self.tell_of_flips(attempt.difference.flips, whereabouts(region))
        region.recomputed = attempt.saves if attempt.saves.overwritten else None
        is_needed = region.recomputed is not None and region.call.traits.forward_has_grad
        region.recomputed_from = lab.args if is_needed else ()
        if not (attempt.writes or region.writes):
            return Examination(attempt)
        try:
            return Examination(attempt, self.judge.settle(lab, attempt, self.audience))
        except Exception as error:  # The pass has been made, and is as good as stock PyTorch's.
            region.site.habits.add(Habit.UNCOVERED)
            self.audience.fault(uncovered.own_fault(region, error), error)
            return Examination(attempt)

    def _made(self, leads: Sequence[Lead]) -> list[Finding]:
        made = (lead.make() for lead in leads if self.audience.wants(lead))
        return [finding for finding in made if finding is not None]

    def tell_of_flips(self, flips: Sequence[Flip], where: Whereabouts) -> None:
        """For flips that were prevented, and that no experiment has shown to matter."""
        for flip in flips:
            key = nondeterministic_op.flip_key(flip)
            if self.audience.wants(Lead(key, lambda: None)):
                self.audience.remark(key, partial(nondeterministic_op.kept_decisions, flip, where))

    def _tell_of_guess(self, region: Region, changes: Sequence[Change]) -> None:
        def words(change: Change) -> str:
            return (
                f"recomputed `{region_name(region)}` with its forward's `{path_text(change.path)}` "
                f"[{change.path.cause}]; whether that was needed is not known, as it communicates with other ranks"
            )

        for change in changes:
            # Context variables differ in every GPU run, merely because backward has its own thread.
            if change.path.root is not Root.AMBIENT or change.path.aspect is not Aspect.VALUE:
                self.audience.remark(key_of(region, change.path), partial(words, change))

    def note(self, region: Region, event: Event) -> Lead | None:
        """Tell of a fault that the engine has served. Return one that it could not."""
        if isinstance(event, Unpacked) and event.index in region.on_unpack:
            action, region.on_unpack = region.on_unpack[event.index], {}
            return cast(Lead | None, action())
        if isinstance(event, Unpacked):
            lab = partial(self.lab, region, region.recomputed_from)
            return mutated_saved_result.overwritten_save(region, event.index, lab)
        if isinstance(event, ResultsSpent):
            follow(Lead.of(double_unpack.second_backward(region)), self.audience)
        elif isinstance(event, UnpackedTwice) and event.error is not None:
            return Lead.of(double_unpack.read_twice(region, event.index, is_served=False))
        elif isinstance(event, UnpackedTwice) and not region.call.traits.is_converted:
            follow(
                Lead(double_unpack.key(), partial(double_unpack.read_twice, region, event.index, True)),
                self.audience,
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


def _is_unrepeatable(lab: Lab) -> bool:
    habits = lab.region.site.habits
    is_untried = Habit.FORWARD_COMMUNICATES in habits and Habit.RECOMPUTES_ALONE not in habits
    return lab.has_communicated or is_untried or Habit.RECOMPUTATION_COMMUNICATES in habits


def _is_altered(conditions: Conditions) -> bool:
    return (
        bool(conditions.restore) or conditions.to_end or conditions.replays or conditions.context is not None
    )

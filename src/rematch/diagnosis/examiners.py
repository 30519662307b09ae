"""Where the diagnosis differs between the two commands: the first pass that it tries, and what it does with a fault."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import final

from rematch.diagnosis import changed_state, search
from rematch.diagnosis.causes import nondeterministic_op
from rematch.diagnosis.changed_state import Effect
from rematch.diagnosis.describe.evidence import place_of
from rematch.diagnosis.examiner import Examination, Examiner
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.reporter import LazyFinding
from rematch.recompute.attempt import Attempt
from rematch.recompute.difference import Level
from rematch.recompute.site import STOCK, Conditions, Fact
from rematch.report.finding import Finding


@final
class RepairingExaminer(Examiner):
    """For `run`: a site's remedy is applied at once, and a fault without a cure gets no pass."""

    restored_effects = (Effect.GRADIENTS, Effect.NONE)

    def first_attempt(self, lab: Lab, is_new: bool) -> Attempt:
        region, site = lab.region, lab.region.site
        lab.is_guess = bool(lab.changes) and lab.is_unrepeatable
        conditions = search.guess(lab) if lab.is_guess else _known_cure(lab)
        # Put the comparison off until the optimizer's step only if this call cannot need a repair.
        is_routine = lab.expected.is_routine and not (region.checked or is_new or region.in_forward)
        wait = not is_routine or bool(lab.everything and lab.seen(conditions))
        wait |= bool(site.input_noise)  # The noise may have grown, which only this call can still learn.
        if region.tape.decisions:
            is_uneven = Fact.DECIDES_UNEVENLY in site.facts
            wait |= is_uneven and conditions.replays
            # Replay the forward's decisions at once if a flip would be seen too late for another pass.
            if lab.is_unrepeatable or not (wait or is_uneven or lab.is_on_cpu):
                conditions = replace(conditions, replays=True)
        return lab.attempt_for_backward(conditions, wait)

    def give_up(self, lab: Lab, stock: Attempt, fault: Finding | None) -> Examination:
        return Examination(None, fault, stock.error)

    def tell_of_noise(self, lab: Lab, attempt: Attempt) -> None:
        if attempt.conditions.replays and attempt.difference.flips:
            nondeterministic_op.tell_of_flips(self.reporter, attempt.difference.flips, place_of(lab.region))


def _known_cure(lab: Lab) -> Conditions:
    """An experiment would use up an iterator's items, so such a region gets the forward's values untried."""
    region = lab.region
    conditions = region.site.remedy.conditions(lab.changes)
    if not (region.state.consumables and lab.changes) or (
        region.checked and region.call.traits.forward_has_grad
    ):
        return conditions
    untried = list(filter(changed_state.cannot_steer, lab.seen(conditions)))
    return (
        changed_state.restoring(conditions, changed_state.really_changed(lab, untried))
        if untried
        else conditions
    )


@final
class DiagnosingExaminer(Examiner):
    """For `explain`: each call is first recomputed as PyTorch would, so that each fault is seen each time."""

    restored_effects = (Effect.GRADIENTS,)

    def first_attempt(self, lab: Lab, is_new: bool) -> Attempt:
        return lab.attempt_for_backward(STOCK)

    def give_up(self, lab: Lab, stock: Attempt, fault: Finding | None) -> Examination:
        """Backward goes on with stock PyTorch's pass, so that later faults are found too."""
        if stock.error is not None:
            return Examination(None, fault, stock.error)
        lab.accept(attempt := lab.attempt_for_backward(STOCK))
        return Examination(attempt if attempt.error is None else None, fault, attempt.error)

    def tell_of_noise(self, lab: Lab, attempt: Attempt) -> None:
        # A forward without grad takes other kernels, which is not worth a note.
        if attempt.difference.level is Level.ROUNDING and lab.region.call.traits.forward_has_grad:
            note = partial(nondeterministic_op.rounding, lab, attempt)
            self.reporter.offer(LazyFinding(nondeterministic_op.ROUNDING, note))

"""`run`: recompute each region with its forward's state, check a sample, and stop on what still differs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import torch
import torch.utils.checkpoint

from rematch._torch import checkpointing, compiler, engine
from rematch._torch.checkpointing import Call, FrameCall
from rematch.diagnosis import effects, observed, reentrant
from rematch.diagnosis.blame import key_of
from rematch.diagnosis.describe.evidence import whereabouts
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.search import Investigator
from rematch.policies import guardian
from rematch.policies.notices import Notices
from rematch.recompute.region import Attempt, Recipe, Region
from rematch.recompute.saved import Level
from rematch.recompute.site import Site
from rematch.report.finding import Finding, RecomputationError
from rematch.state.capture import Handed, State
from rematch.state.change import Change


class _Converting(threading.local):
    regions: list[Region] | None = None  # set between a reentrant call and the frame that replaces it


def _needs_reentrance(handed: Handed, args: Sequence[Any]) -> bool:
    # ZeRO-3 frees frozen weights that non-reentrant mode would hold, and without pinning a compiled
    # function may pick another graph, which only reentrant mode tolerates.
    state = State(handed, False, [])
    if state.zero3 or (state.compiled and not compiler.CAN_PIN_GRAPHS):
        return True
    if not state.reads_grad_mode:
        return False
    # The user's code may know a reentrant forward by its lack of gradients, and do something only there.
    lab = Lab(Region(Handed(handed.call), Site(0.0), checked=True, located=False), args)
    if state.sharded or not lab.may_experiment():  # A trial forward would upset FSDP, or the other ranks.
        return True
    first, second = (
        {effect.path.group for effect in lab.run(Recipe(context=mode)).release().effects}
        for mode in (torch.no_grad, torch.enable_grad)
    )
    return not first <= second


class Repairer(guardian.Guardian):
    def __init__(self, check_rate: float, notices: Notices) -> None:
        super().__init__()
        self.check_rate, self.notices = check_rate, notices
        self._investigator, self._converting = Investigator(), _Converting()
        self._studied: set[Hashable] = set()  # suspects that were seen before
        self._blamed: set[Hashable] = set()  # and those among them that the user has been told of

    def install(self, undo: ExitStack) -> None:
        guardian.install(undo, self)
        compiler.pin_graphs(undo)
        undo.callback(self.notices.allow_steps)

    def wants_check(self, site: Site) -> bool:
        return site.wants_check(self.check_rate)

    def begin(self, handed: Handed) -> Region:
        region = super().begin(handed)
        if region.state.scripted:
            # TorchScript profiles a function's first calls, then runs another graph that saves other tensors.
            region.pinned = ExitStack()
            region.pinned.enter_context(torch.jit.optimized_execution(False))
        return region

    def forward_ended(self, region: Region) -> None:
        if region.pinned is not None:
            region.pinned.close()

    def on_frame(self, call: FrameCall) -> guardian.Hooks:
        self.notices.new_forward()
        converted, self._converting.regions = self._converting.regions, None
        hooks = super().on_frame(call)
        if converted is not None and hooks.region is not None:
            converted.append(hooks.region)
            hooks.is_converted = hooks.hands_out_twice = hooks.region.is_converted = True
        return hooks

    def on_reentrant(self, apply: Callable[..., Any], fn: Any, preserve_rng: bool, *args: Any) -> Any:
        """Run the call as non-reentrant, which loses no gradient and serves every kind of backward."""
        handed = Handed(Call(fn, args, {}, preserve_rng))
        site = self.sites.of(handed.anchors())
        if site.stays_reentrant is None:
            site.stays_reentrant = _needs_reentrance(handed, args)
        if site.stays_reentrant:
            region = self.begin(Handed(handed.call))
            output = self.run_reentrant(apply, region, args)
            if region.checked:
                reentrant.watch_reentrant(region, args, output, self._lost)
            return output
        regions = self._converting.regions = []
        try:
            output = torch.utils.checkpoint.checkpoint(
                fn, *args, use_reentrant=False, preserve_rng_state=preserve_rng
            )
        finally:
            self._converting.regions = None
        if regions and regions[0].checked and not self.notices.has("reentrant"):
            reentrant.watch_converted(regions[0], args, output, self.survived)
        return output

    def recompute(self, region: Region, args: Sequence[Any]) -> Attempt:
        site = region.site
        if region.is_converted and not checkpointing.reentrant_backward_works():
            self._follow([("reentrant", partial(reentrant.cannot_serve_grad, whereabouts(region)))])
        if region.expected is not None:
            return self._checked(Lab(region, args))
        changes, present = region.state.survey()
        if changes:
            changes = [change for change in changes if change.path.group not in site.left_alone]
            if lost := next((change for change in changes if change.restore is None), None):
                self.failed(observed.unrestorable(region, lost))
            if not region.in_forward and not self._studied.issuperset(
                change.path.group for change in changes
            ):
                site.check_next = True
                return self._checked(Lab(region, args))
        attempt = region.attempt(args, present, self.plain_recipe(region, changes))
        if site.left_alone:
            attempt.keep_effects(site.left_alone)
        return attempt

    def _checked(self, lab: Lab) -> Attempt:
        """Without fingerprints of the forward, the restored pass stands in for it, to learn what was repaired."""
        region, site = lab.region, lab.region.site
        lab.changes = [change for change in lab.changes if change.path.group not in site.left_alone]
        site.check_always |= any(change.restore is None for change in lab.everything)
        site.thorough |= any(change.unannounced for change in lab.everything)
        recipe = self.plain_recipe(region, lab.changes)
        attempt = lab.run(recipe)
        if isinstance(attempt.error, torch.cuda.OutOfMemoryError | MemoryError | RecomputationError):
            return attempt
        if region.expected is None:
            if attempt.error is not None:
                return attempt
            lab.expected = attempt.saved
        elif attempt.difference.level > Level.ROUNDING:
            attempt, recipe = self._rescue(lab, attempt, recipe)
        if region.expected is not None:
            site.runs_to_end |= attempt.difference.filled_late
            site.checked_counts.add(len(lab.expected))
        for change in region.overwritten_inputs:
            self._follow(
                [(key_of(change.path), partial(observed.overwritten_input, lab, change))]
                * lab.may_experiment()
            )
        suspects = set(lab.groups()) - self._blamed
        # A suspect that was harmless may matter later, so it is tried again, ever more rarely.
        if not (site.is_new or site.checks.bit_count() == 1):
            suspects -= self._studied
        self._studied.update(lab.groups())
        if suspects and lab.may_experiment(scout=False):
            attempt.release()
            recipe = self._study(lab, recipe)
            attempt = lab.run(recipe)
        elif suspects:
            self.notices.untested(region, lab.changes)
        attempt.overwritten = (
            observed.overwritten_saves(lab, recipe, attempt) if attempt.error is None else {}
        )
        if region.call.reentrant:  # What waits for gradients happens in the recomputation alone.
            site.left_alone |= effects.of_recomputation_alone(region, attempt)
        attempt.keep_effects(site.left_alone)
        return attempt

    def _study(self, lab: Lab, recipe: Recipe) -> Recipe:
        """Recompute as stock PyTorch would, so that only repairs that matter are reported."""
        if not lab.may_experiment():
            return recipe
        remedy: Recipe | None = Recipe()
        stock = lab.run(Recipe(to_end=recipe.to_end, context=recipe.context)).release()
        if stock.difference.level:
            verdict = self._investigator.investigate(lab, stock)
            self._follow(verdict.leads if verdict.remedy is not None else [])
            remedy = verdict.remedy
            stock = lab.run(remedy).release() if remedy is not None else stock
        if remedy is None or stock.error is not None:
            return recipe
        self._blamed.update(lab.groups(remedy.restore))
        if lab.region.expected is not None:
            leads = list(effects.leads(lab, stock, remedy))
            self._follow(leads)
            self._blamed.update(
                effect.path.group
                for effect in stock.effects
                if leads and self.notices.has(key_of(effect.path))
            )
            if not remedy.restore:
                lab.region.site.left_alone |= effects.rewound(lab.region, stock)
        return self.plain_recipe(
            lab.region, [c for c in lab.changes if c.path.group not in lab.region.site.left_alone]
        )

    def _rescue(self, lab: Lab, attempt: Attempt, recipe: Recipe) -> tuple[Attempt, Recipe]:
        """Restoring everything did not give the forward's values. Find what does, or stop."""
        region, site = lab.region, lab.region.site
        if lab.may_experiment(scout=False):
            attempt.release()
            if kept := self._self_managed(lab, recipe):
                site.left_alone |= kept
                lab.changes = [change for change in lab.changes if change.path.group not in kept]
                recipe = self.plain_recipe(region, lab.changes)
                return lab.run(recipe), recipe
        verdict = self._investigator.investigate(lab, attempt, is_restored=True)
        if verdict.remedy is None:
            self.failed(verdict.leads[0][1](), attempt.error)
        self._follow(verdict.leads)
        site.runs_to_end |= verdict.remedy.to_end
        site.ignores_selection |= verdict.remedy.context is not None
        recipe = self.plain_recipe(region, lab.changes)
        return (lab.run(recipe) if attempt.released else attempt), recipe

    def _self_managed(self, lab: Lab, recipe: Recipe) -> set[Hashable]:
        """The state that must stay as it is, where the forward leaves things for its recomputation to pick up."""

        def without(groups: set[Hashable]) -> Recipe:
            kept: list[Change] = [change for change in lab.changes if change.path.group not in groups]
            return Recipe(kept, recipe.to_end, recipe.context)

        groups = set(lab.groups())
        if not groups or not lab.may_experiment() or not lab.matches(without(groups)):
            return set()
        for group in lab.groups():
            groups -= {group} if lab.matches(without(groups - {group})) else set()
        return groups

    def _follow(self, leads: list[effects.Lead]) -> None:
        for key, make in leads:
            if key != "rounding" and not self.notices.has(key):
                self.survived(make)

    def survived(self, finding: Callable[[], Finding]) -> None:
        self.notices.repaired(finding())

    def _lost(self, finding: Callable[[], Finding]) -> None:
        found = finding()
        found.repaired_by_run = False
        self.failed(found)

    def failed(self, finding: Finding, error: Exception | None = None) -> NoReturn:
        finding.ranks, finding.repaired_by_run = [engine.rank()], False
        self.notices.stopped(finding)
        if (
            error is not None
            and finding.cause == "unknown"
            and not isinstance(error, checkpointing.CheckpointError)
        ):
            self.notices.show(finding)
            raise error  # The program's own exception, which it may know how to handle.
        raise RecomputationError(finding) from error

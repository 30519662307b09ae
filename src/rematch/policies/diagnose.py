"""`explain`: recompute each region as stock PyTorch does, and investigate whatever differs.

Once a fault is understood, the region is recomputed with its remedy. The program therefore goes on, and
a second fault is neither hidden by the first nor mistaken for one of its effects.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from rematch._torch import checkpointing, compiler, engine
from rematch._torch.checkpointing import Call
from rematch.diagnosis import effects, observed, reentrant
from rematch.diagnosis.blame import key_of
from rematch.diagnosis.describe.evidence import whereabouts
from rematch.diagnosis.describe.locate import Whereabouts
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.line_watch import LineWatch, watch_switches
from rematch.diagnosis.search import Investigator, Verdict
from rematch.policies import guardian
from rematch.policies.notices import Notices
from rematch.policies.repair import Repairer
from rematch.recompute.region import Attempt, Recipe, Region
from rematch.recompute.site import Site
from rematch.report.finding import Finding, RecomputationError, Report, merged
from rematch.state.capture import Handed


class _Repairs(Repairer):
    """Serves `rematch.checkpoint` during a diagnosis: what that call repairs is no fault of the script."""

    def __init__(self, explainer: Explainer) -> None:
        super().__init__(1.0, Notices())
        self.explainer = explainer

    def recompute(self, region: Region, args: Sequence[Any]) -> Attempt:
        self.explainer.report.regions_checked += 1
        return super().recompute(region, args)

    def survived(self, finding: Callable[[], Finding]) -> None:
        pass

    def failed(self, finding: Finding, error: Exception | None = None) -> NoReturn:
        self.explainer.failed(finding)
        raise RecomputationError(finding) from error


class Explainer(guardian.Guardian):
    outranks = True

    def __init__(self, report: Report, on_change: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.report, self.on_change = report, on_change
        self.backward_passes = 0
        self._investigator, self._watch = Investigator(), LineWatch()
        self._lock = threading.RLock()
        self._last_reentrant: Whereabouts | None = None
        self._entered: weakref.ref[Region] | None = None  # a reentrant region that is about to be recomputed
        self._shares_graph = False
        self._repairs = _Repairs(self)

    def install(self, undo: ExitStack) -> None:
        guardian.install(undo, self)
        engine.observe_backward(undo, self._around_backward)
        compiler.count_traced_regions(undo, self.skipped)
        watch_switches(undo)
        undo.callback(self._watch.forget, everything=True)

    def wants_check(self, site: Site) -> bool:
        return True

    def for_call_site(self) -> guardian.Guardian:
        return self._repairs

    def skipped(self) -> None:
        self.report.regions_skipped += 1

    def begin(self, handed: Handed) -> Region:
        self._watch.pause()
        try:
            return super().begin(handed)
        except BaseException:
            self._watch.resume()
            raise

    def forward_ended(self, region: Region) -> None:
        self._watch.resume(region if region.expected is not None else None)

    def on_reentrant(self, apply: Callable[..., Any], fn: Any, preserve_rng: bool, *args: Any) -> Any:
        region = self.begin(Handed(Call(fn, args, {}, preserve_rng)))
        output = self.run_reentrant(apply, region, args)
        if region.checked:
            self._watch.pause()
            try:
                self._last_reentrant = where = whereabouts(region)
                self._shares_graph |= region.state.reaches_graph()
                tensors = [
                    one
                    for one in (output if isinstance(output, tuple) else [output])
                    if isinstance(one, Tensor)
                ]
                if node := next((tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None), None):
                    node.register_prehook(partial(self._entering, where, weakref.ref(region)))
                reentrant.watch_reentrant(region, args, output, self.survived)
                self.report.regions_checked += 1
            finally:
                self._watch.resume()
        return output

    def _entering(self, where: Whereabouts, region: weakref.ref[Region], _: object) -> None:
        self._last_reentrant, self._entered = where, region

    def recompute(self, region: Region, args: Sequence[Any]) -> Attempt:
        self._entered = None
        if region.expected is None:  # Backward was called from inside the forward, which is still running.
            self.skipped()
            changes, present = region.state.survey()
            return region.attempt(args, present, Recipe(changes))
        self.report.regions_checked += not region.call.reentrant
        lab = Lab(region, args)
        for change in region.overwritten_inputs:
            self._follow([(key_of(change.path), partial(observed.overwritten_input, lab, change))])
        stock = attempt = lab.run(Recipe())
        if isinstance(stock.error, torch.cuda.OutOfMemoryError | MemoryError | RecomputationError):
            return stock
        verdict = Verdict()
        if stock.difference.level:
            # Without a remedy, or the freedom to run it, backward gets what stock PyTorch gave.
            if lab.may_experiment(scout=False):
                stock.release()
            verdict = self._investigator.investigate(lab, stock)
            self._follow(verdict.leads)
            if stock.released and (verdict.remedy is not None or stock.error is None):
                attempt = lab.run(verdict.remedy or Recipe())
        if verdict.remedy is not None and attempt.error is None:
            self._follow(list(effects.leads(lab, attempt, verdict.remedy)))
            attempt.overwritten = observed.overwritten_saves(lab, verdict.remedy, attempt)
            if not verdict.remedy.restore:
                attempt.keep_effects()
        return attempt

    def survived(self, finding: Callable[[], Finding]) -> None:
        self.failed(finding())

    def failed(self, finding: Finding, error: Exception | None = None) -> None:
        finding.ranks = [engine.rank()]
        with self._lock:
            self.report.findings[:] = merged([*self.report.findings, finding])
        self.on_change()

    def _follow(self, leads: list[effects.Lead]) -> None:
        for key, make in leads:
            known = next((found for found in self.report.findings if found._key == key), None)
            # A side effect that was harmless so far is worth another look once it changes a result.
            if known is None or (
                known.gradients == "unaffected" and not effects.is_lead(make) and key != "rounding"
            ):
                self.failed(make())
            else:
                known.occurrences += 1

    def _reentrant_error(self, error: RuntimeError) -> None:
        """These errors come from torch's own node, before or after the recomputation."""
        where, region = self._last_reentrant, self._entered and self._entered()
        if where and (finding := reentrant.refusal(where, error, self._shares_graph)):
            self.failed(finding)
        elif region and checkpointing.is_input_overwritten(error) and region.accept_overwritten_inputs(error):
            self.failed(
                observed.overwritten_input(Lab(region, region.call.args), region.overwritten_inputs[0])
            )

    @contextmanager
    def _around_backward(self, outputs: Sequence[Any], inputs: Sequence[Any] | None) -> Iterator[None]:
        self._watch.pause()
        try:
            if inputs and self._last_reentrant and (finding := reentrant.bypassed(outputs, inputs)):
                self.failed(finding)
            yield
        except RuntimeError as error:
            if not hasattr(error, "rematch_seen"):
                error.rematch_seen = True  # type: ignore[attr-defined]
                self._reentrant_error(error)
            raise
        finally:
            if engine.backward_id() < 0:
                self.backward_passes += 1
                self._watch.forget()
                self.on_change()
            self._watch.resume()

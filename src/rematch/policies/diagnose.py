"""`explain`: recompute each region as stock PyTorch does, and report whatever differs.

Once a fault is understood, the region is recomputed with its remedy. The program therefore goes on, and
a second fault is neither hidden by the first nor mistaken for one of its effects.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, final

from rematch._torch import autograd, checkpointing, compiler, distributed
from rematch.diagnosis.causes import mutated_argument, reentrant, uncovered
from rematch.diagnosis.examiner import Examiner
from rematch.diagnosis.lead import Lead, follow
from rematch.diagnosis.line_watch import LineWatch, watch_switches
from rematch.diagnosis.news import lead_for
from rematch.engines.base import Event, Inspected, News, Recomputed, Returned, Stop, Unchecked
from rematch.policies import active
from rematch.policies.notices import remember
from rematch.policies.regions import Regions
from rematch.policies.repair import Repair
from rematch.policies.sampling import Sampler
from rematch.recompute.attempt import Attempt
from rematch.recompute.call import Call, top_level
from rematch.recompute.region import Region, running
from rematch.recompute.site import Habit
from rematch.report.finding import Finding, RecomputationError, merged
from rematch.report.summary import Report


@final
class _Findings:
    """Fills a report."""

    def __init__(self, report: Report, on_change: Callable[[], None]) -> None:
        self.report, self.on_change, self._lock = report, on_change, threading.RLock()

    def wants(self, lead: Lead) -> bool:
        known = next((found for found in self.report.findings if found._key == lead.key), None)
        # A side effect that was harmless so far is worth another look once it changes a result.
        if known is None or (known._is_side_effect and not lead.is_side_effect):
            return True
        known.occurrences += 1
        return False

    def hear(self, finding: Finding) -> None:
        finding.ranks = [distributed.rank()]
        with self._lock:
            self.report.findings[:] = merged([*self.report.findings, finding])
        self.on_change()

    def remark(self, key: str, words: Callable[[], str]) -> None:
        pass

    def fault(self, finding: Finding, error: Exception) -> None:
        remember(error)
        self.hear(finding)


@final
class _StopsOnly:
    """Hears of `rematch.checkpoint` during a diagnosis: what that call repairs is no fault of the script."""

    def __init__(self, findings: _Findings) -> None:
        self.findings, self.fault, self.remark = findings, findings.fault, findings.remark

    def wants(self, lead: Lead) -> bool:
        return False

    def hear(self, finding: Finding) -> None:
        pass

    def new_forward(self) -> None:
        pass

    def allow_steps(self) -> None:
        pass

    def compared(self) -> None:
        self.findings.report.regions_checked += 1

    def stopped(self, finding: Finding, is_raised: bool) -> None:
        self.findings.hear(finding)


@final
class Diagnose:
    """Checks every call in full, converts none, and stops nothing that stock PyTorch would not."""

    def __init__(self, report: Report, on_change: Callable[[], None] = lambda: None) -> None:
        self.report, self.backward_passes = report, 0
        self._findings, self._watch = _Findings(report, on_change), LineWatch()
        self._examiner = Examiner(self._findings, stock_first=True)
        self._regions = Regions(Sampler(1.0), self._examiner)
        self._guarded = active.Guarded(self, True, Repair(1.0, _StopsOnly(self._findings)).guarded)
        # Of calls whose forward has no grad, for the errors that their engine raises by itself:
        self._latest: reentrant.Scene | None = None
        self._entered: weakref.ref[Region] | None = None  # one that is about to be recomputed
        self._shares_graph = False

    def install(self, undo: ExitStack) -> None:
        active.install(undo, self._guarded)
        autograd.observe_backward(undo, self._around_backward)
        compiler.count_traced_regions(undo, self.skipped)
        watch_switches(undo)
        undo.callback(self._watch.forget, everything=True)

    def begin(self, call: Call) -> Region | None:
        self._watch.pause()
        region = site = None
        try:
            site, handed = self._regions.find(call)
            self.report.regions_skipped += Habit.UNCOVERED in site.habits
            region = self._regions.begin(call, site, handed)
            return region
        except Exception:
            if site is not None:
                site.habits.add(Habit.UNCOVERED)
            raise
        finally:
            if region is None:
                self._watch.resume()

    def end_forward(self, region: Region, completed: bool, output: Any) -> None:
        try:
            self._regions.end_forward(region, completed, output)
        finally:
            self._watch.resume(region if region.expected is not None and region.checked else None)

    def converts(self, call: Call) -> bool:
        return False

    def revokes(self, region: Region, output: Any, error: Exception | None) -> bool:
        return False

    def recompute(self, region: Region, args: Sequence[Any]) -> Attempt | Stop | None:
        self._entered = None
        self._regions.note_recomputation(region)
        attempt, fault, error = self._examiner.examine(region, args)
        self.report.regions_checked += region.call.traits.forward_has_grad or bool(region.call.traits.dialect)
        if fault is not None:
            self._findings.hear(fault)
        if attempt is None and error is None and fault is not None:
            error = RecomputationError(fault)
        return attempt or (Stop(error) if error is not None else None)

    def recut(self, region: Region, args: Sequence[Any], own: Sequence[Any] | None) -> Attempt | Stop | None:
        self._regions.note_recomputation(region)
        attempt, fault, error = self._examiner.examine_piece(region, args, own)
        if fault is not None:
            self._findings.hear(fault)
        return attempt or (Stop(error) if error is not None else None)

    def tell(self, news: News) -> None:
        report = self.report
        if isinstance(
            news, Inspected
        ):  # Dynamo has counted its regions as skipped, in case it never came to this.
            report.graphs_checked += 1
            report.regions_checked += news.regions or 1
            report.regions_skipped -= min(news.regions, report.regions_skipped)
        else:
            report.regions_skipped += isinstance(news, Unchecked) and not report.regions_skipped
            follow(lead_for(news), self._findings)

    def note(self, region: Region, event: Event) -> Stop | None:
        if isinstance(event, Returned):
            self._watch.pause()
            try:
                self._returned(region, event)
            finally:
                self._watch.resume()
        elif isinstance(event, Recomputed):
            if finding := reentrant.endless(region, event.output):
                self._findings.hear(finding)
                return Stop(RecomputationError(finding))
        elif lead := self._examiner.note(region, event):
            follow(lead, self._findings)
        return None

    def skipped(self) -> None:
        self.report.regions_skipped += 1

    def failed(self, region: Region | None, error: Exception) -> None:
        self.skipped()
        self._findings.fault(uncovered.own_fault(region, error), error)

    def _returned(self, region: Region, event: Returned) -> None:
        if not region.checked or region.expected is None:
            return
        self._latest = scene = reentrant.Scene.of(region)
        self._shares_graph |= bool(region.state.activations())
        if node := next((one.grad_fn for one in top_level(event.output) if one.grad_fn is not None), None):
            node.register_prehook(partial(self._entering, scene, weakref.ref(region)))
        alarm = partial(follow, audience=self._findings)
        reentrant.watch_as_written(region, event, self._examiner.writers, alarm)
        self.report.regions_checked += not region.call.traits.dialect

    def _entering(self, scene: reentrant.Scene, region: weakref.ref[Region], _: object) -> None:
        self._latest, self._entered = scene, region

    def _backward_raised(self, error: RuntimeError) -> None:
        """These errors come from the engine's own node, before or after the recomputation."""
        region = self._entered and self._entered()
        if self._latest and (finding := reentrant.refusal(self._latest, error, self._shares_graph)):
            self._findings.hear(finding)
        elif region and checkpointing.is_input_overwritten(error) and region.note_refusal(error):
            lab = self._examiner.lab(region, region.call.args)
            self._findings.hear(mutated_argument.refused_input(lab, region.refused_inputs[0]))

    @contextmanager
    def _around_backward(self, outputs: Sequence[Any], inputs: Sequence[Any] | None) -> Iterator[None]:
        self._watch.pause()
        try:
            if inputs and self._latest and (finding := reentrant.bypassed(outputs, inputs)):
                self._findings.hear(finding)
            yield
        except RuntimeError as error:
            if not hasattr(error, "rematch_seen"):
                error.rematch_seen = True  # type: ignore[attr-defined]
                self._backward_raised(error)
            raise
        finally:
            if autograd.backward_id() < 0:
                self.backward_passes += running.forward is None  # One inside a region's forward is no step's.
                self._watch.forget()
                self._findings.on_change()
            self._watch.resume()

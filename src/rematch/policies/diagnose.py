"""`explain`: recompute each region as stock PyTorch does, and report whatever differs.

Once a fault is understood, the region is recomputed with its remedy. The program therefore goes on, and
a second fault is neither hidden by the first nor mistaken for one of its effects.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, final

from torch import nn

from rematch._torch import autograd, checkpointing, compiler, devices, distributed, threadstate
from rematch.diagnosis import switches
from rematch.diagnosis.accounts import Accounts
from rematch.diagnosis.causes import compile, ineffective, mutated_argument, reentrant, uncovered
from rematch.diagnosis.describe.evidence import region_name, whereabouts
from rematch.diagnosis.describe.locate import Whereabouts
from rematch.diagnosis.examiner import Examiner
from rematch.diagnosis.lead import Lead, follow
from rematch.diagnosis.line_watch import LineWatch
from rematch.diagnosis.news import lead_for
from rematch.engines.base import Event, Inspected, News, Recomputed, Returned, Stop, Unchecked, Uncopied
from rematch.policies import active
from rematch.policies.notices import remember
from rematch.policies.regions import Regions
from rematch.policies.repair import Repair
from rematch.policies.sampling import Sampler
from rematch.recompute import fingerprint
from rematch.recompute.attempt import Attempt
from rematch.recompute.call import Call, top_level
from rematch.recompute.frames import Stack
from rematch.recompute.region import Region, running
from rematch.recompute.site import Habit
from rematch.report.finding import Finding, RecomputationError, merged
from rematch.report.summary import Report


@final
class _Findings:
    """Fills a report."""

    def __init__(self, report: Report, on_change: Callable[[], None]) -> None:
        self.report, self.on_change, self._lock = report, on_change, threading.RLock()
        self._waiting: set[str] = set()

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

    def hear_unless_handled(self, finding: Finding) -> None:
        """For an error that the script may catch, as one that looks for the largest batch does."""
        self._waiting.add(finding._key)
        self.hear(finding)

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def handled(self) -> None:
        """A backward pass has ended well, so the script has got past those errors."""
        with self._lock:
            self.report.findings[:] = [one for one in self.report.findings if one._key not in self._waiting]
            self._waiting.clear()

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
        self._accounts = Accounts()
        self._recomputed: tuple[Whereabouts, str] | None = None  # the latest in the running backward pass
        self._traced = 0  # regions that dynamo has taken since the last graph was read

    def install(self, undo: ExitStack) -> None:
        active.install(undo, self._guarded)
        autograd.observe_backward(undo, self._around_backward)
        compiler.count_traced_regions(undo, self._on_traced)
        switches.watch(undo, self._no_match)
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

    def end_forward(self, region: Region, output: Any, error: BaseException | None) -> None:
        saved = region.recorder.tensors[:] if error is None and region.call.traits.forward_has_grad else []
        try:
            if finding := self._regions.end_forward(region, output, error):
                self._findings.hear_unless_handled(finding)
            elif error is None and region.checked:
                self._guarded.shield(self._accounts.end_forward, region, saved)
        finally:
            self._watch.resume(region if region.expected is not None and region.checked else None)

    def converts(self, call: Call) -> bool:
        return False

    def revokes(self, region: Region, output: Any, error: Exception | None) -> bool:
        return False

    def recompute(self, region: Region, args: Sequence[Any]) -> Attempt | Stop | None:
        self._entered = None
        self._regions.note_recomputation(region)
        before = self._accounts.before_recomputation(region)
        attempt, fault, error = self._examiner.examine(region, args)
        self.report.regions_checked += region.call.traits.forward_has_grad or bool(region.call.traits.dialect)
        if fault is not None:
            (self._findings.hear_unless_handled if devices.is_out_of_memory(error) else self._findings.hear)(
                fault
            )
        if attempt is not None and not region.in_forward:
            self._recomputed = whereabouts(region), region_name(region)
            lab = partial(self._examiner.lab, region, args)
            self._guarded.shield(self._follow, self._accounts.recomputed(region, attempt, args, before, lab))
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
            report.regions_skipped, self._traced = report.regions_skipped - self._traced, 0
        elif isinstance(news, Uncopied):
            if finding := compile.overwritten(news, iter(fingerprint.fetch(news.prints))):
                self._findings.hear(finding)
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

    def _on_traced(self) -> None:
        self._traced += 1
        self.skipped()

    def failed(self, region: Region | None, error: Exception) -> None:
        self.skipped()
        self._findings.fault(uncovered.own_fault(region, error), error)

    def _follow(self, leads: Iterable[Lead]) -> None:
        for lead in leads:
            follow(lead, self._findings)

    def _no_match(self, model: nn.Module, policy: str, stack: Stack) -> None:
        self._guarded.shield(lambda: self._findings.hear(ineffective.no_match(model, policy, stack)))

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
        if devices.is_out_of_memory(error):
            if self._recomputed is not None and not self._findings.is_waiting:
                where, name = self._recomputed
                self._findings.hear_unless_handled(ineffective.out_of_memory(name, where, None, error))
        elif self._latest and (finding := reentrant.refusal(self._latest, error, self._shares_graph)):
            self._findings.hear(finding)
        elif region and checkpointing.is_input_overwritten(error) and region.note_refusal(error):
            lab = self._examiner.lab(region, region.call.args)
            self._findings.hear(mutated_argument.refused_input(lab, region.refused_inputs[0]))

    @contextmanager
    def _around_backward(self, outputs: Sequence[Any], inputs: Sequence[Any] | None) -> Iterator[None]:
        self._watch.pause()
        is_inner = running.forward is not None or running.recomputing is not None or threadstate.is_tracing()
        is_outermost = autograd.backward_id() < 0 and not is_inner
        try:
            if is_outermost:
                self._recomputed, self._watch.follows_libraries = None, False
                self._guarded.shield(self._accounts.begin_backward, outputs)
            if inputs and self._latest and (finding := reentrant.bypassed(outputs, inputs)):
                self._findings.hear(finding)
            yield
            if is_outermost:
                self._findings.handled()
                self._guarded.shield(self._follow, self._accounts.end_backward())
                self.report.sites = self._accounts.best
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

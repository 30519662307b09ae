"""`explain`: recompute each region as stock PyTorch does, and report whatever differs.

Once a fault is understood, the region is recomputed with its remedy. The program therefore goes on, and
a second fault is neither hidden by the first nor mistaken for one of its effects.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, final

from torch import nn

from rematch._support.origin import error_key
from rematch._support.session import Crash
from rematch._torch import autograd, checkpointing, compiler, devices, distributed, threadstate
from rematch.diagnosis import switches
from rematch.diagnosis.accounts import Accounts
from rematch.diagnosis.causes import (
    changed_model,
    compile,
    ineffective,
    mutated_argument,
    other_branch,
    out_of_memory,
    reentrant,
)
from rematch.diagnosis.examiners import DiagnosingExaminer
from rematch.diagnosis.line_watch import LineWatch
from rematch.diagnosis.reporter import LazyFinding, Reporter
from rematch.engines.base import (
    EngineEvent,
    Inspected,
    Recomputed,
    RegionEvent,
    Returned,
    Stop,
    Unchecked,
    Uncopied,
)
from rematch.policies import active
from rematch.policies.active import contained
from rematch.policies.notices import remember
from rematch.policies.regions import RegionPolicy
from rematch.policies.repair import Repair
from rematch.recompute import fingerprint
from rematch.recompute.attempt import Attempt
from rematch.recompute.call import Call, top_level
from rematch.recompute.frames import Stack
from rematch.recompute.region import Region, running
from rematch.recompute.site import NO_REMEDY, Site
from rematch.report.finding import Finding, RecomputationError, merged
from rematch.report.summary import Report
from rematch.state.search.cache import Search

_LOCATED_BACKWARDS = 8
_EXPLAINED_BY = "rematch_key"


@final
class _Findings(Reporter):
    """Fills a report."""

    def __init__(self, report: Report, on_change: Callable[[], None]) -> None:
        self.target, self.on_change, self._lock = report, on_change, threading.RLock()
        self._waiting: set[str] = set()

    def wants(self, lazy: LazyFinding) -> bool:
        known = next((found for found in self.target.findings if found._key == lazy.key), None)
        # A side effect that was harmless so far is worth another look once it changes a result.
        if known is None or (known._is_side_effect and not lazy.is_side_effect):
            return True
        known.occurrences += 1
        return False

    def report(
        self, finding: Finding, unless_handled: bool = False, error: BaseException | None = None
    ) -> None:
        """`unless_handled` is for an error that the script may catch, as one that seeks the largest batch does.

        `error` is on its way to the script, and `finding` explains it.
        """
        if error is not None:
            setattr(error, _EXPLAINED_BY, finding._key)
        if unless_handled:
            self._waiting.add(finding._key)
        finding.ranks = [distributed.rank()]
        with self._lock:
            self.target.findings[:] = merged([*self.target.findings, finding])
        self.on_change()

    def lead_with(self, key: str) -> bool:
        """Put the finding for the script's last error first. False if there is none with this key."""
        with self._lock:
            for finding in self.target.findings:
                finding._ended_script |= finding._key == key
            self.target.findings[:] = merged(self.target.findings)
        return any(finding._key == key for finding in self.target.findings)

    def handled(self) -> None:
        """A backward pass has ended well, so the script has got past those errors."""
        with self._lock:
            self.target.findings[:] = [
                finding for finding in self.target.findings if finding._key not in self._waiting
            ]
            self._waiting.clear()

    def fault(self, finding: Finding, error: Exception) -> None:
        remember(error)
        self.report(finding)


@final
class _StopsOnly(Reporter):
    """For `rematch.checkpoint` during a diagnosis: what that call repairs is no fault of the script."""

    def __init__(self, findings: _Findings) -> None:
        self.findings = findings

    def fault(self, finding: Finding, error: Exception) -> None:
        self.findings.fault(finding, error)

    def compared(self) -> None:
        self.findings.target.regions_checked += 1

    def stopped(self, finding: Finding, is_raised: bool) -> None:
        self.findings.report(finding)


@final
class Diagnose(RegionPolicy):
    """Checks every call in full, converts none, and stops nothing that stock PyTorch would not."""

    outranks = True

    def __init__(self, report: Report, on_change: Callable[[], None] = lambda: None) -> None:
        self.report, self.backward_passes = report, 0
        self._findings, self._watch = _Findings(report, on_change), LineWatch()
        super().__init__(1.0, DiagnosingExaminer(self._findings))
        self._repairer = Repair(1.0, _StopsOnly(self._findings))
        # Of calls whose forward has no grad, for the errors that their engine raises by itself:
        self._latest: reentrant.ReentrantCall | None = None
        self._entered: weakref.ref[Region] | None = None  # one that is about to be recomputed
        self._shares_graph = False
        self._accounts = Accounts()
        self._branches: set[object] = set()  # the places whose plain branch has been compared
        self._is_comparing = self._has_own_engine = False
        self._traced = 0  # regions that dynamo has taken since the last graph was read

    def install(self, undo: ExitStack) -> None:
        active.install(undo, self)
        autograd.observe_backward(undo, self._around_backward)
        compiler.count_traced_regions(undo, self._on_traced)
        switches.watch(undo, self._no_match)
        undo.callback(self._watch.forget, everything=True)

    @property
    def repairer(self) -> Repair:
        return self._repairer

    @contained
    def begin(self, call: Call) -> Region | None:
        self._watch.pause()
        region = None
        try:
            if self._is_comparing:
                return None
            self._has_own_engine |= call.traits.dialect is not None
            if not (running.forward or running.recomputing or call.traits.dialect):
                self.shield(self._compare_branches, call)
            return (region := self.open_region(call))
        finally:
            if region is None:
                self._watch.resume()

    def _compare_branches(self, call: Call) -> None:
        if (
            autograd.backward_id() < 0
            and (caller := other_branch.Caller.find())
            and caller.key not in self._branches
        ):
            self._branches.add(caller.key)
            self._is_comparing = True
            try:
                finding = other_branch.compare(caller, call)
            finally:
                self._is_comparing = False
            if finding is not None:
                self._findings.report(finding)

    @contained
    def crashed(self, error: BaseException) -> Crash | None:
        """The script has died of `error`. Report what explains that, or return what a second run would need."""
        chain = [error]
        while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
            chain.append(earlier)
        keys = [getattr(link, _EXPLAINED_BY, "") for link in chain]
        keys += [link.finding._key for link in chain if isinstance(link, RecomputationError)]
        finding = None
        if full := next(filter(devices.is_out_of_memory, chain), None):
            self.report.memory = account = out_of_memory.account_of(full)
            account.growth_bytes = self._accounts.growth()
            finding = out_of_memory.finding(full, account)
        elif not any(keys):
            finding = next(filter(None, map(changed_model.in_engine, chain)), None)
        if finding is not None:
            self._findings.report(finding)
            keys.append(finding._key)
        if isinstance(error, checkpointing.CheckpointError):  # torch's own check has failed after ours did.
            keys += [finding._key for finding in self.report.errors if finding.gradients == "raises"]
        if any(map(self._findings.lead_with, keys)):
            return None
        suspect = changed_model.suspect(error, self._latest, self.sites.count > 0)
        return Crash(error_key(error), dataclasses.asdict(suspect) if suspect else None, self._has_own_engine)

    def locates(self, site: Site) -> bool:
        """Later, experiments find the lines of a fault. Noting them in every call would cost more than comparing."""
        return site.backwards < _LOCATED_BACKWARDS or site.remedy is not NO_REMEDY

    def observes(self, region: Region) -> bool:
        return region.located

    def prepare(self, region: Region, found: Search) -> None:
        region.site.witnesses.are_used = False

    @contained
    def end_forward(self, region: Region, output: Any, error: BaseException | None) -> None:
        saved = region.recorder.tensors[:] if error is None and region.call.traits.forward_has_grad else []
        try:
            if finding := self.close_region(region, output, error):
                self._findings.report(finding, unless_handled=True, error=error)
            elif error is None and region.checked:
                self.shield(self._accounts.end_forward, region, saved)
        finally:
            self._watch.resume(region if region.expected is not None and region.checked else None)

    @contained
    def recompute(self, region: Region, args: Sequence[Any]) -> Attempt | Stop | None:
        self._entered = None
        self.recomputations.count(region)
        before = self._accounts.before_recomputation(region)
        attempt, fault, error = self.examiner.examine(region, args)
        self.report.regions_checked += region.call.traits.forward_has_grad or bool(region.call.traits.dialect)
        if fault is not None:
            self._findings.report(fault, devices.is_out_of_memory(error), error)
        if attempt is not None and not region.in_forward:
            lab = partial(self.examiner.lab, region, args)
            self.shield(self._offer_all, self._accounts.recomputed(region, attempt, args, before, lab))
        if attempt is None and error is None and fault is not None:
            error = RecomputationError(fault)
        return attempt or (Stop(error) if error is not None else None)

    @contained
    def recompute_slice(
        self, region: Region, args: Sequence[Any], own: Sequence[Any] | None
    ) -> Attempt | Stop | None:
        self.recomputations.count(region)
        attempt, fault, error = self.examiner.examine_slice(region, args, own)
        if fault is not None:
            self._findings.report(fault, error=error)
        return attempt or (Stop(error) if error is not None else None)

    @contained
    def on_engine_event(self, event: EngineEvent) -> None:
        report = self.report
        if isinstance(event, Inspected):
            # While dynamo traced this graph, its regions were counted as skipped, in case it was never read.
            report.graphs_checked += 1
            report.regions_checked += event.regions or 1
            report.regions_skipped, self._traced = report.regions_skipped - self._traced, 0
        elif isinstance(event, Uncopied):
            if finding := compile.overwritten(event, iter(fingerprint.fetch(event.prints))):
                self._findings.report(finding)
        else:
            report.regions_skipped += isinstance(event, Unchecked) and not report.regions_skipped
            self._findings.offer(compile.finding_for(event))

    @contained
    def on_region_event(self, region: Region, event: RegionEvent) -> Stop | None:
        if isinstance(event, Returned):
            self._watch.pause()
            try:
                self._returned(region, event)
            finally:
                self._watch.resume()
        elif isinstance(event, Recomputed):
            if finding := reentrant.endless(region, event.output):
                self._findings.report(finding)
                return Stop(RecomputationError(finding))
        elif lazy := self.examiner.on_unpack(region, event):
            self._findings.offer(lazy)
        return None

    def skipped(self) -> None:
        self.report.regions_skipped += 1

    def _on_traced(self) -> None:
        self._traced += 1
        self.skipped()

    def failed(self, region: Region | None, error: Exception) -> None:
        self.skipped()
        super().failed(region, error)

    def _offer_all(self, lazy_findings: Iterable[LazyFinding]) -> None:
        for lazy in lazy_findings:
            self._findings.offer(lazy)

    def _no_match(self, model: nn.Module, policy: str, stack: Stack) -> None:
        self.shield(lambda: self._findings.report(ineffective.no_match(model, policy, stack)))

    def _returned(self, region: Region, event: Returned) -> None:
        if not region.checked or region.expected is None:
            return
        self._latest = scene = reentrant.ReentrantCall.of(region)
        self._shares_graph |= bool(region.state.activations())
        if node := next(
            (tensor.grad_fn for tensor in top_level(event.output) if tensor.grad_fn is not None), None
        ):
            node.register_prehook(partial(self._entering, scene, weakref.ref(region)))
        reentrant.watch_as_written(region, event, self.examiner.threads, self._findings.offer)
        self.report.regions_checked += not region.call.traits.dialect

    def _entering(self, scene: reentrant.ReentrantCall, region: weakref.ref[Region], _: object) -> None:
        self._latest, self._entered = scene, region

    @contained
    def _backward_raised(self, error: RuntimeError) -> None:
        """These errors come from the engine's own node, before or after the recomputation."""
        region = self._entered and self._entered()
        if self._latest and (finding := reentrant.refusal(self._latest, error, self._shares_graph)):
            self._findings.report(finding, error=error)
        elif region and checkpointing.is_input_overwritten(error) and region.note_refusal(error):
            lab = self.examiner.lab(region, region.call.args)
            self._findings.report(mutated_argument.refused_input(lab, region.refused_inputs[0]), error=error)

    @contextmanager
    def _around_backward(self, outputs: Sequence[Any], inputs: Sequence[Any] | None) -> Iterator[None]:
        self._watch.pause()
        is_inner = running.forward is not None or running.recomputing is not None or threadstate.is_tracing()
        is_outermost = autograd.backward_id() < 0 and not is_inner
        try:
            if is_outermost:
                self._watch.follows_libraries = False
                self.shield(self._accounts.begin_backward, outputs)
            if inputs and self._latest and (finding := reentrant.bypassed(outputs, inputs)):
                self._findings.report(finding)
            yield
            if is_outermost:
                self._findings.handled()
                self.shield(self._offer_all, self._accounts.end_backward())
                self.report.sites, self.report.memory = self._accounts.best, self._accounts.memory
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

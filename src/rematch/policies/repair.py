"""`run`: give backward a recomputation that matches its forward, or stop."""

from __future__ import annotations

import atexit
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Protocol, final

from torch.optim.optimizer import register_optimizer_step_pre_hook

from rematch._torch import autograd, checkpointing, compiler, devices, distributed
from rematch.diagnosis.causes import reentrant, uncovered, unknown
from rematch.diagnosis.describe.evidence import whereabouts
from rematch.diagnosis.examiner import Examiner
from rematch.diagnosis.lead import Audience, Lead, follow
from rematch.diagnosis.news import lead_for
from rematch.engines.base import Event, Inspected, News, Recomputed, Returned, Stop, UnpackedTwice, go_on
from rematch.policies import active
from rematch.policies.conversion import Converter
from rematch.policies.ledger import MOST_UNREAD, Ledger, Unread
from rematch.policies.regions import Regions
from rematch.policies.sampling import Sampler
from rematch.recompute.attempt import Attempt
from rematch.recompute.call import Call
from rematch.recompute.difference import Difference, Level
from rematch.recompute.region import Region
from rematch.recompute.site import Habit, Site
from rematch.report.finding import Cause, Finding, RecomputationError, attach


class Reporter(Audience, Protocol):
    """Who is told what `Repair` does."""

    def new_forward(self) -> None: ...
    def compared(self) -> None: ...
    def stopped(self, finding: Finding, is_raised: bool) -> None: ...
    def allow_steps(self) -> None: ...


@final
class Repair:
    """Every pass that it hands to backward is compared with its forward before an optimizer steps."""

    def __init__(self, check_rate: float, reporter: Reporter) -> None:
        self.reporter, self.sampler, self.guarded = reporter, Sampler(check_rate), active.Guarded(self)
        self._examiner = Examiner(reporter, stock_first=False)
        self._regions = Regions(self.sampler, self._examiner)
        self._converter, self._ledger = Converter(self._regions), Ledger()
        self._optimizer_reads = False  # whether an optimizer has been seen to step while this was installed
        self._reads_after = -1  # the backward pass at whose end the ledger is to be read

    def install(self, undo: ExitStack) -> None:
        active.install(undo, self.guarded)
        compiler.pin_graphs(undo)
        undo.callback(self.reporter.allow_steps)
        undo.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        atexit.register(self._read_last)
        undo.callback(atexit.unregister, self._read_last)
        undo.callback(self._read_last)

    def begin(self, call: Call) -> Region | None:
        self.reporter.new_forward()
        site, handed = self._regions.find(call)
        try:
            return self._regions.begin(call, site, handed)
        except Exception:
            site.habits.add(Habit.UNCOVERED)
            raise

    def end_forward(self, region: Region, output: Any, error: BaseException | None) -> None:
        if (finding := self._regions.end_forward(region, output, error)) is not None and error is not None:
            attach(error, finding)

    def converts(self, call: Call) -> bool:
        return self._converter.converts(call, *self._regions.find(call))

    def revokes(self, region: Region, output: Any, error: Exception | None) -> bool:
        return self._converter.revokes(region, output, error)

    def recompute(self, region: Region, args: Sequence[Any]) -> Attempt | Stop | None:
        self._regions.note_recomputation(region)
        if region.call.traits.is_converted and (lead := reentrant.served_grad(region)):
            follow(lead, self.reporter)
        suspects = len(region.site.tried)
        attempt, fault, error = self._examiner.examine(region, args)
        self.reporter.compared()
        if fault is not None:
            return self._stop(fault, error)
        if attempt is None:
            return Stop(error) if error is not None else None
        if not region.checked:
            is_new = len(region.site.tried) > suspects or (
                region.expected is not None and region.expected.is_partial
            )
            self._weigh(region.site, attempt.difference, is_new)
        if attempt.unread is not None:
            self._ledger.add(Unread(attempt.unread, region.site, whereabouts(region)))
            backward = autograd.backward_id()
            if (
                not self._optimizer_reads or len(self._ledger) >= MOST_UNREAD
            ) and backward != self._reads_after:
                self._reads_after = backward
                autograd.when_backward_ends(self._read)
        return attempt

    def recut(self, region: Region, args: Sequence[Any], own: Sequence[Any] | None) -> Attempt | Stop | None:
        self._regions.note_recomputation(region)
        attempt, fault, error = self._examiner.examine_piece(region, args, own)
        if fault is not None:
            return self._stop(fault, error)
        return attempt or (Stop(error) if error is not None else None)

    def tell(self, news: News) -> None:
        if not isinstance(news, Inspected):
            follow(lead_for(news), self.reporter)

    def note(self, region: Region, event: Event) -> Stop | None:
        if isinstance(event, Returned):
            if region.checked and not region.call.traits.is_converted:
                reentrant.watch_as_written(region, event, self._examiner.writers, self._lost)
            elif region.checked and self.reporter.wants(Lead(reentrant.KEY, lambda: None)):
                if words := reentrant.changed_by_conversion(region, event.args):
                    self.reporter.remark(words.partition("`")[0], lambda: words)
                reentrant.watch_converted(
                    region, event.args, event.output, lambda lead: follow(lead, self.reporter)
                )
            return None
        if isinstance(event, Recomputed):
            finding = reentrant.endless(region, event.output)
        else:
            lead = self._examiner.note(region, event)
            finding = lead and lead.make()
        return (
            self._stop(finding, event.error if isinstance(event, UnpackedTwice) else None)
            if finding
            else None
        )

    def skipped(self) -> None:
        pass

    def failed(self, region: Region | None, error: Exception) -> None:
        self.reporter.fault(uncovered.own_fault(region, error), error)

    def _weigh(self, site: Site, difference: Difference, is_new: bool = False) -> None:
        """Witnesses can miss a small effect, so anything unusual gets the site's next call checked in full."""
        is_unusual = is_new or (
            difference.level is Level.ROUNDING and Habit.ROUNDS_DIFFERENTLY not in site.habits
        )
        if is_unusual:
            schedule = self.sampler.of(site)
            schedule.check_next |= schedule.takes_surprise()

    def _before_step(self, *_: object) -> None:
        if not compiler.is_dynamo_tracing():
            self._optimizer_reads = True
            self._read()

    def _read(self) -> None:
        if not len(self._ledger):
            return
        try:
            results = list(self._ledger.read())
        except Exception as error:
            self.failed(None, error)
            return
        for entry, difference in results:
            self._weigh(entry.site, difference)
            self._examiner.tell_of_flips(difference.flips, entry.where)
            if difference.level > Level.ROUNDING:
                self.sampler.of(entry.site).check_next = True
                go_on(
                    self._stop(
                        unknown.not_investigated(entry.where, "the values were read after backward"), None
                    )
                )

    def _read_last(self) -> None:
        """No optimizer is left to keep from stepping, so a mismatch is only told."""
        self._optimizer_reads = False
        try:
            self._read()
        except RecomputationError as error:
            self.reporter.stopped(error.finding, is_raised=False)

    def _lost(self, lead: Lead) -> None:
        if (finding := lead.make()) is not None and finding.severity == "error":
            go_on(self._stop(finding, None))

    def _stop(self, finding: Finding, error: Exception | None) -> Stop:
        finding.ranks, finding.repaired_by_run = [distributed.rank()], False
        if error is not None and devices.is_out_of_memory(error):
            return Stop(attach(error, finding))
        # The program may know how to handle an exception of its own, if rematch has nothing to add.
        is_programs = finding.cause == Cause.UNKNOWN and not isinstance(error, checkpointing.CheckpointError)
        self.reporter.stopped(finding, is_raised=error is None or not is_programs)
        return Stop(error) if error is not None and is_programs else Stop(RecomputationError(finding), error)

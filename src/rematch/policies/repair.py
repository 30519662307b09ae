"""`run`: give backward a recomputation that matches its forward, or stop."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol, final

from torch.optim.optimizer import register_optimizer_step_pre_hook

from rematch._torch import autograd, checkpointing, compiler, devices, distributed
from rematch.diagnosis import sources
from rematch.diagnosis.causes import compile, nondeterministic_op, reentrant, uncovered, unknown
from rematch.diagnosis.describe.evidence import whereabouts
from rematch.diagnosis.describe.locate import Whereabouts
from rematch.diagnosis.examiner import Examiner
from rematch.diagnosis.lead import Audience, Lead, follow
from rematch.diagnosis.news import lead_for
from rematch.engines.base import (
    Event,
    Inspected,
    News,
    Recomputed,
    Returned,
    Stop,
    Uncopied,
    UnpackedTwice,
    go_on,
)
from rematch.policies import active
from rematch.policies.conversion import Converter
from rematch.policies.ledger import MOST_UNREAD, Fetched, Ledger, Unread
from rematch.policies.regions import Regions
from rematch.policies.sampling import Sampler
from rematch.recompute.attempt import Attempt
from rematch.recompute.call import Call
from rematch.recompute.difference import Comparison, Level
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

    def __init__(self, check_rate: float, reporter: Reporter, left: Sequence[str] = ()) -> None:
        """`left` has the names of `--leave`."""
        self.reporter, self.sampler, self.guarded = reporter, Sampler(check_rate), active.Guarded(self)
        self._examiner = Examiner(reporter, stock_first=False, left=left)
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
        # Witnesses can miss a small effect, so anything unusual gets the site's next call checked in full.
        is_partial = region.expected is not None and region.expected.is_partial
        if not region.checked and (len(region.site.tried) > suspects or is_partial):
            schedule = self.sampler.of(region.site)
            schedule.check_next |= schedule.takes_surprise()
        if attempt.unread is not None:
            is_closed = not region.state.consumables
            judge = partial(
                self._judge_late,
                attempt.unread,
                region.site,
                whereabouts(region),
                region.kernel_rounding(),
                is_closed,
            )
            self._read_later(Unread(attempt.unread.prints(), judge))
        return attempt

    def _read_later(self, unread: Unread) -> None:
        self._ledger.add(unread)
        backward = autograd.backward_id()
        if (not self._optimizer_reads or len(self._ledger) >= MOST_UNREAD) and backward != self._reads_after:
            self._reads_after = backward
            autograd.when_backward_ends(self._read)

    def _judge_late(
        self,
        comparison: Comparison,
        site: Site,
        where: Whereabouts,
        limit: Callable[[], float],
        is_closed: bool,
        fetched: Fetched,
    ) -> Finding | None:
        """Backward is over, so no experiment is possible. `is_closed` says that the region reaches no iterator."""
        difference = comparison.of_values(fetched)
        self._examiner.tell_of_flips(difference.flips, where)
        if difference.has_unused or difference.level > Level.ROUNDING:
            site.check_for_a_while()
        if difference.level <= Level.ROUNDING:
            return None
        if not sources.may_pass_late(comparison, difference, limit(), is_closed):
            return unknown.not_investigated(where, "the values were read after backward")
        if site.rounding is None:
            size = max(gap.size for gap in difference.gaps.values())
            self.reporter.remark("late rounding", partial(nondeterministic_op.passed_unexamined, where, size))
        return None

    def recut(self, region: Region, args: Sequence[Any], own: Sequence[Any] | None) -> Attempt | Stop | None:
        self._regions.note_recomputation(region)
        attempt, fault, error = self._examiner.examine_piece(region, args, own)
        if fault is not None:
            return self._stop(fault, error)
        return attempt or (Stop(error) if error is not None else None)

    def tell(self, news: News) -> None:
        if isinstance(news, Uncopied):
            self._read_later(Unread(news.prints, partial(compile.overwritten, news)))
        elif not isinstance(news, Inspected):
            follow(lead_for(news), self.reporter)

    def unmatched_names(self) -> list[str]:
        """Those of `--leave` that named no repeat."""
        return [name for name, has_matched in self._examiner.judge.left.items() if not has_matched]

    def note(self, region: Region, event: Event) -> Stop | None:
        if isinstance(event, Returned):
            if not region.call.traits.is_converted:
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

    def _before_step(self, *_: object) -> None:
        if not compiler.is_dynamo_tracing():
            # A CUDA graph may read nothing back, and its replays call no hook: then each backward pass must read.
            self._optimizer_reads = not devices.is_capturing()
            self._read()

    def _read(self) -> None:
        if not len(self._ledger) or devices.is_capturing():
            return
        try:
            fault = self._ledger.read()
        except Exception as error:
            self.failed(None, error)
            return
        if fault is not None:
            go_on(self._stop(fault, None))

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

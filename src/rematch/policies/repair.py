"""The long path of `rematch run`: give backward a recomputation that matches its forward, or stop."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from rematch._torch import checkpointing, compiler, devices, distributed
from rematch.diagnosis.causes import compile, reentrant
from rematch.diagnosis.examiner import Examination
from rematch.diagnosis.examiners import RepairingExaminer
from rematch.diagnosis.reporter import LazyFinding, Reporter
from rematch.engines import base
from rematch.engines.base import EngineEvent, RegionEvent, Stop, raise_if_stopped
from rematch.policies import active, conversion
from rematch.policies.active import contained
from rematch.policies.ledger import Ledger
from rematch.policies.regions import RegionPolicy
from rematch.recompute.attempt import Attempt
from rematch.recompute.call import Call
from rematch.recompute.region import Region
from rematch.report.finding import Cause, Finding, RecomputationError, attach
from rematch.state.search.cache import Search
from rematch.state.search.walk import Feature


class Repair(RegionPolicy):
    """Every pass that it hands to backward is compared with its forward before an optimizer steps."""

    def __init__(self, check_rate: float, reporter: Reporter, left: Sequence[str] = ()) -> None:
        """`left` has the names of `--leave`."""
        super().__init__(check_rate, RepairingExaminer(reporter, left))
        self.ledger, self.is_stopped = Ledger(reporter, self._read_ledger), False

    def install(self, undo: ExitStack) -> None:
        active.install(undo, self)
        compiler.pin_graphs(undo)
        undo.callback(self.reporter.resumed, is_uninstalled=True)
        undo.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        atexit.register(self._read_last)
        undo.callback(atexit.unregister, self._read_last)
        undo.callback(self._read_last)

    @contained
    def begin(self, call: Call) -> Region | None:
        if self.is_stopped:
            self.is_stopped = False
            self.reporter.resumed(is_uninstalled=False)
        return self.open_region(call)

    def prepare(self, region: Region, found: Search) -> None:
        # With other ranks about, a pass that differs could not be retried. So TorchScript optimises neither pass.
        if region.state.scripts and distributed.is_distributed():
            region.pin_scripts()
        if Feature.RNN_DROPOUT in region.state.features:
            region.reseeds_rnns = True
            devices.reseed_rnn_dropout()

    @contained
    def end_forward(self, region: Region, output: Any, error: BaseException | None) -> None:
        if (finding := self.close_region(region, output, error)) is not None and error is not None:
            attach(error, finding)

    @contained
    def converts(self, call: Call) -> bool:
        return conversion.converts(self.examiner, call, *self.find(call))

    @contained
    def revokes(self, region: Region, output: Any, error: Exception | None) -> bool:
        return conversion.revokes(self.examiner, region, output, error)

    @contained
    def recompute(self, region: Region, args: Sequence[Any]) -> Attempt | Stop | None:
        return self.recompute_and_examine(region, args)

    def recompute_and_examine(self, region: Region, args: Sequence[Any]) -> Attempt | Stop | None:
        region.is_short = False
        self.recomputations.count(region)
        if region.call.traits.is_converted and (lazy := reentrant.served_grad(region)):
            self.reporter.offer(lazy)
        return self.examined(region, partial(self.examiner.examine, region, args))

    def examined(self, region: Region, examine: Callable[[], Examination]) -> Attempt | Stop | None:
        site, suspects = region.site, len(region.site.tried)
        attempt, fault, error = examination = examine()
        self.reporter.compared()
        self.settle(region, examination)
        if fault is not None:
            return self._stop(fault, error)
        if attempt is None:
            return None if error is None else Stop(error)
        is_unusual = len(site.tried) > suspects or (
            region.expected is not None and region.expected.is_partial
        )
        if is_unusual and not region.checked and site.takes_surprise():
            site.check_next_calls("new state changed or a new branch ran, which its witnesses could miss", 1)
        if attempt.unread is not None:
            self.ledger.add_comparison(region, attempt.unread)
        return attempt

    def settle(self, region: Region, examination: Examination) -> None:
        """Decide whether the site's next calls may take the short path. Here there is none."""

    @contained
    def recompute_slice(
        self, region: Region, args: Sequence[Any], own: Sequence[Any] | None
    ) -> Attempt | Stop | None:
        self.recomputations.count(region)
        attempt, fault, error = self.examiner.examine_slice(region, args, own)
        if fault is not None:
            return self._stop(fault, error)
        return attempt or (None if error is None else Stop(error))

    @contained
    def on_engine_event(self, event: EngineEvent) -> None:
        if isinstance(event, base.Uncopied):
            self.ledger.add(event.prints, partial(compile.overwritten, event))
        elif not isinstance(event, base.Inspected):
            self.reporter.offer(compile.finding_for(event))
        elif self.budget is not None:
            self.budget.cannot_keep("in a compiled graph")

    @contained
    def on_region_event(self, region: Region, event: RegionEvent) -> Stop | None:
        if isinstance(event, base.Returned):
            if not region.call.traits.is_converted:
                reentrant.watch_as_written(region, event, self.examiner.threads, self._lost_gradient)
            elif region.checked and self.reporter.wants(LazyFinding(reentrant.KEY, lambda: None)):
                reentrant.watch_converted(region, event.args, event.output, self.reporter)
            return None
        if isinstance(event, base.Recomputed):
            finding = reentrant.endless(region, event.output)
        else:
            lazy = self.examiner.on_unpack(region, event)
            finding = lazy and lazy.make()
        error = event.error if isinstance(event, base.UnpackedTwice) else None
        return None if finding is None else self._stop(finding, error)

    def _before_step(self, *_: object) -> None:
        if not compiler.is_dynamo_tracing():
            # A CUDA graph may read nothing back, and its replays call no hook: then each backward pass must read.
            self.ledger.is_read_by_optimizer = not devices.is_capturing()
            self._read_ledger()

    def _read_ledger(self) -> None:
        if self.ledger.unread and not devices.is_capturing() and (fault := self.shield(self.ledger.read)):
            raise_if_stopped(self._stop(fault, None))

    def _read_last(self) -> None:
        """No optimizer is left to keep from stepping, so a mismatch is only told."""
        self.ledger.is_read_by_optimizer = False
        try:
            self._read_ledger()
        except RecomputationError as error:
            self.reporter.stopped(error.finding, is_raised=False)

    def _lost_gradient(self, lazy: LazyFinding) -> None:
        if (finding := lazy.make()) is not None and finding.severity == "error":
            raise_if_stopped(self._stop(finding, None))

    def _stop(self, finding: Finding, error: Exception | None) -> Stop:
        finding.ranks, finding.repaired_by_run = [distributed.rank()], False
        if error is not None and devices.is_out_of_memory(error):
            return Stop(attach(error, finding))
        # The program may know how to handle an exception of its own, if rematch has nothing to add.
        is_programs = finding.cause == Cause.UNKNOWN and not isinstance(error, checkpointing.CheckpointError)
        self.is_stopped = True
        self.reporter.stopped(finding, is_raised=error is None or not is_programs)
        return Stop(error) if error is not None and is_programs else Stop(RecomputationError(finding), error)

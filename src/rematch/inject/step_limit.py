"""One process under `rematch explain`: it diagnoses, counts steps, and keeps its record up to date."""

from __future__ import annotations

import atexit
import dataclasses
import functools
import gc
import multiprocessing.util
import os
import sys
import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from rematch._support import processes
from rematch._support.patching import replace
from rematch._support.session import Crash, Record, Session, launched_as
from rematch._torch import autograd, compiler, devices, distributed
from rematch.policies.diagnose import Diagnose
from rematch.report.summary import Report

# With `--steps N`, an optimizer that lags or never steps is awaited for this many times N steps,
STEP_CAP = 10
# and the next step of any optimizer for this many times N backward passes.
BACKWARD_CAP = 512


class StepLimit:
    def __init__(self, session: Session) -> None:
        self.session, self.report = session, Report()
        self.policy = Diagnose(self.report, self._on_change)
        # For each optimizer, its steps and the backward pass that the last one followed.
        self.optimizers: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        self.stepped_after = 0
        self.rank, self.world = launched_as() or (distributed.rank(), 1)
        self.state, self.limit = "running", ""
        self.has_published = self.has_collected = False
        self.crash: Crash | None = None

    def install(self, undo: ExitStack) -> None:
        self.policy.install(undo)
        stock = torch.optim.Optimizer.__init__

        @functools.wraps(stock)
        def __init__(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            self._publish()
            stock(optimizer, *args, **kwargs)
            self.optimizers[optimizer] = (0, self.policy.backward_passes)

        replace(undo, torch.optim.Optimizer, "__init__", __init__)
        undo.callback(register_optimizer_step_post_hook(self._after_step).remove)
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        """A forked child reports only its own work."""
        vars(self.report).update(vars(Report()))
        self.optimizers.update(dict.fromkeys(self.optimizers, (0, 0)))
        self.policy.backward_passes = self.stepped_after = 0
        self.has_published = self.has_collected = False

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if compiler.is_dynamo_tracing():
            return
        # An optimizer that steps inside backward follows the pass that is still running.
        in_backward = autograd.backward_id() >= 0
        backward = self.policy.backward_passes + in_backward
        steps, last = self.optimizers.get(optimizer, (0, 0))
        self.optimizers[optimizer] = (steps + (backward > last), backward)
        self.report.steps += backward > self.stepped_after
        self.stepped_after = backward
        if not in_backward:
            self._on_change()

    def _on_change(self) -> None:
        if (
            self.state == "running"
            and autograd.backward_id() < 0
            and not devices.is_capturing()
            and self._has_seen_enough()
        ):
            self._wait_for_the_end()
        self._publish()

    def _has_seen_enough(self) -> bool:
        wanted = self.session.steps
        if wanted is None:
            return False
        if self.report.steps >= wanted > self._fewest_steps() and not self.has_collected:
            self.has_collected = True
            gc.collect()  # The optimizer that lags may be one that the script has dropped.
        fewest = self._fewest_steps()
        idle = self.policy.backward_passes - self.stepped_after
        if fewest >= wanted:
            return True
        if self.report.steps >= STEP_CAP * wanted:
            self.limit = f"an optimizer had made only {fewest} of {wanted} step{'s' * (wanted > 1)}"
        elif idle >= BACKWARD_CAP * wanted:
            self.limit = f"no optimizer stepped in {idle:,} backward passes"
        return bool(self.limit)

    def _fewest_steps(self) -> int:
        return min((steps for steps, _ in self.optimizers.values()), default=0)

    def _wait_for_the_end(self) -> None:
        """The command kills all ranks together. Raising or signalling would run the script's handlers."""
        devices.wait()
        processes.ignore_signals()
        processes.flush_files()
        self.state = "done"
        self._publish()
        processes.wait_to_be_ended(self.session.folder, self.session.launcher)

    def _at_exit(self) -> None:
        # A worker of `multiprocessing` gets here while its error is on the way out.
        error = getattr(sys, "last_value", None) or sys.exc_info()[1]
        error = error.__context__ if isinstance(error, SystemExit) else error
        if self.state == "running" and isinstance(error, Exception):
            self.crash = self.policy.crashed(error)
        if self.state == "running" and (self.has_published or self.crash or self.report != Report()):
            self.state = "ended" if error is None else "failed"
            self._publish()

    def _publish(self) -> None:
        if not self.has_published and multiprocessing.parent_process() is not None:
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)  # A forked one skips `atexit`.
        self.has_published = True
        if distributed.is_distributed():
            self.rank, self.world = distributed.rank(), torch.distributed.get_world_size()
        report = dataclasses.asdict(self.report)
        self.session.publish(
            Record(os.getpid(), self.rank, self.world, self.state, report, self.limit, self.crash)
        )

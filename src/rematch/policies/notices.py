"""What `run` tells its user: one line for each repaired cause, and the stop of a run gone wrong."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
import traceback
from collections import deque
from collections.abc import Callable

from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from rematch._support.session import Session
from rematch._torch import distributed
from rematch.diagnosis.reporter import LazyFinding, Reporter
from rematch.report import text
from rematch.report.finding import Cause, Finding, RecomputationError, at, render_finding, render_repair

# The latest exceptions that rematch caught in its own code. The tests fail on any.
own_faults: deque[str] = deque(maxlen=4)


def remember(error: Exception) -> None:
    own_faults.append("".join(traceback.format_exception(error)))


def _not_covered(finding: Finding, why: str) -> str:
    return text.plain(f"rematch: not covered: `{finding.subject}`{at(finding)}; {why}")


class Notices(Reporter):
    def __init__(self, session: Session | None = None) -> None:
        self.session = session
        self._lines: dict[str, str] = {}
        self._printer = 0  # the process that will print them
        self._guard: RemovableHandle | None = None

    def wants(self, lazy: LazyFinding) -> bool:
        return lazy.key not in self._lines

    def report(self, finding: Finding) -> None:
        if finding.cause == Cause.UNCOVERED:
            self._add(finding._key, _not_covered(finding, finding.notes[0]))
        elif finding._leave_name:
            # A script that allows for the repeat goes wrong from now on, so this line cannot wait for the exit.
            self._add(finding._key, "")
            if self._is_first_to_tell(finding._key):
                print(render_repair(finding), file=sys.stderr, flush=True)
        else:
            self._add(finding._key, render_repair(finding) if finding.severity == "error" else "")

    def remark(self, key: str, words: Callable[[], str]) -> None:
        if f"remark {key}" not in self._lines:
            self._add(f"remark {key}", text.plain(f"rematch: {words()}"))

    def fault(self, finding: Finding, error: Exception) -> None:
        remember(error)
        if finding._key not in self._lines:
            self._show(finding)
            self._add(finding._key, _not_covered(finding, "there was a fault inside rematch"))

    def _add(self, key: str, line: str) -> None:
        self._lines.setdefault(key, line)
        if line and self._printer != os.getpid():
            self._printer = os.getpid()
            atexit.register(self.flush)
            multiprocessing.util.Finalize(None, self.flush, exitpriority=0)  # A forked worker skips `atexit`.

    def flush(self) -> None:
        for key, line in self._lines.items():
            if line and self._printer == os.getpid() and self._is_first_to_tell(key):
                print(line, file=sys.stderr, flush=True)
        self._lines = dict.fromkeys(self._lines, "")

    def _is_first_to_tell(self, key: str) -> bool:
        return self.session is None or self.session.claim(key)

    def _show(self, finding: Finding) -> None:
        if self._is_first_to_tell(f"stop {finding._key}"):
            print(render_finding(finding, text.wants_colour(sys.stderr)), file=sys.stderr, flush=True)

    def stopped(self, finding: Finding, is_raised: bool) -> None:
        """Keep the optimizer from stepping on half a backward pass, even if the script swallows the error."""

        def refuse(*_: object) -> None:
            raise RecomputationError(finding)

        if not is_raised:
            self._show(finding)
        self.resumed(is_uninstalled=True)
        self._guard = register_optimizer_step_pre_hook(refuse)
        if self.session is not None:
            self.session.stop(str(finding), other_ranks=distributed.is_distributed())

    def resumed(self, is_uninstalled: bool) -> None:
        """In a notebook the user mends the fault and goes on. A script under `rematch run` stays stopped."""
        if self._guard is not None and (is_uninstalled or self.session is None):
            self._guard.remove()
            self._guard = None

"""What `run` tells its user: one line per repaired cause at exit, and the stop of a run gone wrong."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
from collections.abc import Sequence
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from rematch._support.session import Session
from rematch._torch import engine
from rematch.diagnosis.describe.evidence import region_name
from rematch.diagnosis.describe.naming import path_text
from rematch.recompute.region import Region
from rematch.report import text
from rematch.report.finding import Finding, RecomputationError
from rematch.state.change import Change, Root


class Notices:
    def __init__(self, session: Session | None = None) -> None:
        self.session = session
        self._lines: dict[str, str] = {}
        self._printer = 0  # the process that will print them
        self._guard: Any = None

    def has(self, key: str) -> bool:
        return key in self._lines

    def repaired(self, finding: Finding) -> None:
        self._add(finding._key, text.render_repair(finding) if finding.severity == "error" else "")

    def untested(self, region: Region, changes: Sequence[Change]) -> None:
        """State was restored in a region that cannot be rerun to see whether that mattered."""
        for change in changes:
            # Context variables differ in every GPU run, merely because backward has its own thread.
            if change.path.root is not Root.AMBIENT or change.path.aspect.name != "VALUE":
                self._add(
                    f"untested {change.path.group}",
                    f"rematch: restored [{change.path.cause}] `{path_text(change.path)}` for `{region_name(region)}`; "
                    "whether earlier runs were affected is not known, as the region communicates with other ranks",
                )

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

    def show(self, finding: Finding) -> None:
        if self._is_first_to_tell(f"stop {finding._key}"):
            print(text.render_finding(finding, text.wants_colour(sys.stderr)), file=sys.stderr, flush=True)

    def stopped(self, finding: Finding) -> None:
        """Keep the optimizer from stepping on half a backward pass, even if the script swallows the error."""

        def refuse(*_: object) -> None:
            raise RecomputationError(finding)

        self.allow_steps()
        self._guard = register_optimizer_step_pre_hook(refuse)
        if self.session is not None:
            self.session.stop(str(finding), other_ranks=engine.is_distributed())

    def new_forward(self) -> None:
        """In a notebook the user mends the fault and goes on. A script under `rematch run` stays stopped."""
        if self._guard is not None and self.session is None:
            self.allow_steps()

    def allow_steps(self) -> None:
        if self._guard is not None:
            self._guard.remove()
            self._guard = None

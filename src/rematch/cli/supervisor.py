"""`rematch explain`: start the script, wait until its ranks have seen enough, end it, gather reports."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from rematch._support import processes
from rematch._support.session import TORCH_IMPORTED, Crash, Record, Session
from rematch.cli import launch
from rematch.report import text
from rematch.report.finding import merged
from rematch.report.summary import Report, load_report

_FORWARDED = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")  # by name, as Windows lacks some
# How long to wait, in seconds, after each event before the remaining processes are killed.
_AFTER_INTERRUPT, _AFTER_CRASH, _AFTER_FIRST_DONE, _AFTER_ALL_DONE = 30.0, 10.0, 120.0, 3.0
_WORKING = ("started", "running")
_SHOW_CURSOR, _CLEAR_LINE = "\033[?25h", "\r\033[K"


@dataclass
class Outcome:
    report: Report
    ranks: list[int]
    world: int
    interrupted: bool
    failure: str | None  # how the script failed, if it did
    ended_by_rematch: bool
    limit: str  # the cap that ended it short of its steps, if one did
    saw_torch: bool  # whether a covered process imported it
    crash: Crash | None = None

    @property
    def is_crash_explained(self) -> bool:
        return any(finding._ended_script for finding in self.report.findings)

    @property
    def status(self) -> int:
        if self.report.errors:
            return 1
        if self.interrupted:
            return 130
        return 2 if self.failure or not (self.report.regions_checked or self.report.regions_skipped) else 0


class Supervisor:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.interrupts = 0
        self.crashed: int | None = None  # the first rank that did

    def run(self, command: list[str]) -> Outcome:
        with contextlib.ExitStack() as undo:
            os.mkdir(self.session.folder, 0o700)
            undo.callback(shutil.rmtree, self.session.folder, ignore_errors=True)
            progress = _Progress(self.session.steps)
            undo.callback(progress.close)
            self.child = launch.start(self.session, command)
            undo.callback(self._end)
            signal.signal(signal.SIGINT, self._on_interrupt)
            for name in _FORWARDED:
                signal.signal(getattr(signal, name), lambda number, _: self.child.send_signal(number))
            return self._watch(progress)

    def _end(self) -> None:
        processes.end(self.session.folder, [self.child.pid] if self.child.returncode is None else [])
        self.child.wait()

    def _on_interrupt(self, number: int, _: object) -> None:
        self.interrupts += 1
        if not _is_foreground():  # A terminal has already sent it to the script.
            self.child.send_signal(number)

    def _watch(self, progress: _Progress) -> Outcome:
        since: dict[str, float] = {}
        while True:
            status, records, now = self.child.poll(), self._records(), time.monotonic()
            crashed = [r for state in ("lost", "failed") for r in records if r.state == state and r.world > 1]
            if crashed and self.crashed is None:
                self.crashed = crashed[0].rank
            waits = dict(self._reasons_to_end(status, records))
            since = {reason: since.get(reason, now) for reason in waits}
            if due := [reason for reason, wait in waits.items() if now - since[reason] >= wait]:
                return self._outcome(status, records, gave_up=due == ["first done"])
            if not self.interrupts:
                progress.show(records)
            elif now - since.get("interrupted", now) > 1:
                progress.show_waiting()
            time.sleep(0.05)

    def _records(self) -> list[Record]:
        records = self.session.records()
        dead = {r.pid for r in records if r.state in _WORKING and not processes.is_alive(r.pid)}
        gone = {"started": "ended", "running": "lost"}
        return [
            r._replace(state=gone.get(r.state, r.state)) if r.pid in dead else r
            for r in (self.session.records() if dead else records)  # One may just have had its last word.
        ]

    def _reasons_to_end(self, status: int | None, records: list[Record]) -> Iterator[tuple[str, float]]:
        """Each reason that holds just now, and for how long it must hold."""
        working = {r.pid for r in records if r.state in _WORKING}
        done = {r.pid for r in records if r.state == "done"}
        if self.interrupts:
            yield "interrupted", _AFTER_INTERRUPT if self.interrupts == 1 else 0.0
        if status is not None:  # Ranks that the script left behind may still be finishing their steps.
            yield "exited", 0.0 if not working else _AFTER_CRASH if status == 0 else 1.0
        if self.crashed is not None and working:
            yield "crashed", _AFTER_CRASH
        if done:
            yield "first done", _AFTER_FIRST_DONE
        if done and not (working and processes.unrelated(working, done)):
            # What still works is a rank's parent or child. Ranks on other nodes may be a little behind.
            is_alone = not working and _world(records) <= len(_ranks(records))
            yield "all done", 0.0 if is_alone else _AFTER_ALL_DONE

    def _is_later(self, record: Record) -> tuple[bool, bool]:
        """The other ranks and the launcher fail only because the first rank did."""
        return record.rank != self.crashed or record.world == 1, not (record.crash and record.crash[1])

    def _outcome(self, status: int | None, records: list[Record], gave_up: bool) -> Outcome:
        states, failure = {r.state for r in records}, None
        if self.crashed is not None and status != 0:
            failure = f"rank {self.crashed} crashed"
        elif status and not ("done" in states and states <= {"done", "ended"}):
            names = {-number: f"signal {number.name}" for number in signal.Signals}
            failure = names.get(status, f"exit status {status}")
        limit = next((r.limit for r in records if r.limit), "")
        if gave_up and (late := sorted({r.rank for r in records if r.state in _WORKING})):
            limit = f"{text.ranks(late)} had not finished {_AFTER_FIRST_DONE:g} s after the first to finish"
        return Outcome(
            _gather(records),
            _ranks(records),
            _world(records),
            self.interrupts > 0,
            failure,
            "done" in states,
            limit,
            self.session.is_claimed(TORCH_IMPORTED),
            next((Crash(*r.crash) for r in sorted(records, key=self._is_later) if r.crash), None),
        )


class _Progress:
    """Whole lines, ever rarer, on a terminal: a line redrawn in place would garble the script's own."""

    def __init__(self, steps: int | None) -> None:
        self.of = f" of {steps}" if steps else ""
        self.on = sys.stderr is not None and sys.stderr.isatty()
        self.is_styled = self.on and text.wants_colour(sys.stderr)
        self.start = (_CLEAR_LINE if self.is_styled else "") + "rematch: "  # A progress bar redraws itself.
        self.started = self.quiet_until = time.monotonic()
        self.shown = ""

    def show(self, records: list[Record]) -> None:
        now = time.monotonic()
        if not self.on or now < self.quiet_until:
            return
        report = _gather(records)
        line = "waiting for the first backward pass"
        if report != Report():
            line = f"step {report.steps}{self.of}; calls checked: {report.regions_checked:,}"
            line += f"; errors: {len(report.errors)}"
        if line != self.shown:
            self.shown, self.quiet_until = line, now + min(30.0, (now - self.started) / 4)
            self._write(f"{self.start}{line}\n")

    def show_waiting(self) -> None:
        line = f"waiting up to {_AFTER_INTERRUPT:g} s for the script to end; Ctrl-C again kills it"
        if line != self.shown:
            self.shown = line
            self._write(f"{self.start}{line}\n")

    def close(self) -> None:
        if self.is_styled:
            self._write(_SHOW_CURSOR)  # A progress bar that was killed leaves it hidden.

    def _write(self, words: str) -> None:
        with contextlib.suppress(OSError):  # The terminal may have closed.
            os.write(2, words.encode())


def _is_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _world(records: list[Record]) -> int:
    return max((record.world for record in records), default=1)


def _ranks(records: list[Record]) -> list[int]:
    """A process outside the job, such as the one that spawned it, is not its rank 0."""
    world = _world(records)
    return sorted({record.rank for record in records if record.world == world})


def _gather(records: list[Record]) -> Report:
    reports = [load_report(record.report) for record in records if record.report]
    return Report(
        merged(finding for report in reports for finding in report.findings),
        sum(report.regions_checked for report in reports),
        sum(report.regions_skipped for report in reports),
        max((report.steps for report in reports), default=0),
        sum(report.graphs_checked for report in reports),
        next((report.sites for report in reports if report.sites), []),
        max(
            filter(None, (report.memory for report in reports)),
            key=lambda account: (account.requested_bytes, account.total()),
            default=None,
        ),
    )

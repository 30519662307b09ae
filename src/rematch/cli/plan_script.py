"""`rematch plan SCRIPT`: start the script, wait for the plan that it leaves, and end it."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any

from rematch._support import processes
from rematch._support.session import ANSWER, FAILURE, STARTED, TORCH_IMPORTED, Session
from rematch.cli import launch


def follow(words: list[str], options: dict[str, Any]) -> dict[str, Any]:
    """The plan as `text`, `json` and `html`, and whether it `fits`. Raises `ValueError` if there is none."""
    command = launch.command_line(words)
    name = next((word for word in words if word.endswith(".py")), words[-1] if words[0] == "-m" else words[0])
    session = launch.new_session("plan", options={**options, "name": name})
    with contextlib.ExitStack() as undo:
        os.mkdir(session.folder, 0o700)
        undo.callback(shutil.rmtree, session.folder, ignore_errors=True)
        _mark_start(Path(session.folder, STARTED))
        for number in signal.SIGTERM, signal.SIGHUP:
            undo.callback(
                signal.signal, number, signal.signal(number, lambda number, _: sys.exit(128 + number))
            )
        child = launch.start(session, command)
        undo.callback(child.wait)
        undo.callback(lambda: processes.end(session.folder, [child.pid] if child.returncode is None else []))
        while child.poll() is None and session.left(ANSWER) is None:
            time.sleep(0.05)
        answer = (
            session.left(ANSWER) or session.left(FAILURE) or {"error": _silence(session, child.returncode)}
        )
    if "error" in answer:
        raise ValueError(answer["error"])
    return answer


def _mark_start(path: Path) -> None:
    """Files older than this one are the user's. File systems keep time in ticks, so let one pass."""
    path.touch()
    first = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == first:
        time.sleep(0.002)
        path.touch()


def _silence(session: Session, status: int) -> str:
    if status:
        return (
            f"the script failed (exit status {status}) before its first training step: see its output above"
        )
    if not session.is_claimed(TORCH_IMPORTED):
        return "no Python that rematch covers imported torch; it covers those of its own environment"
    return (
        "the script ended without a training step: give it the arguments that make it train, or describe the job "
        "with --model"
    )

"""`rematch plan SCRIPT`: start the script, wait for the plan that it leaves, and end it."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import time
from typing import Any

from rematch._support import processes
from rematch._support.session import ANSWER, FAILURE, TORCH_IMPORTED, Session
from rematch.cli import launch


def follow(words: list[str], options: dict[str, Any]) -> dict[str, Any]:
    """The plan as `text`, `json` and `html`, and whether it `fits`. Raises `ValueError` if there is none."""
    command = launch.command_line(words)
    from rematch.sandbox.supervisor import Sandbox  # only now: it needs a POSIX system

    name = next((word for word in words if word.endswith(".py")), words[-1] if words[0] == "-m" else words[0])
    session = launch.new_session("plan", options={**options, "name": name})
    with contextlib.ExitStack() as undo:
        os.mkdir(session.folder, 0o700)
        undo.callback(shutil.rmtree, session.folder, ignore_errors=True)
        processes.clean_up_later(session.folder)  # in case this process is killed
        sandbox = Sandbox(session.folder)
        undo.callback(sandbox.close)
        for number in signal.SIGTERM, signal.SIGHUP:
            undo.callback(
                signal.signal, number, signal.signal(number, lambda number, _: sys.exit(128 + number))
            )
        child = sandbox.start(command, lambda variables: launch.start(session, command, variables))
        undo.callback(child.wait)
        undo.callback(lambda: processes.end(session.folder, [child.pid] if child.returncode is None else []))
        while child.poll() is None and session.left(ANSWER) is None and not sandbox.failed_program():
            time.sleep(0.05)
        answer = session.left(ANSWER) or session.left(FAILURE)
        if program := sandbox.failed_program():
            answer = {"error": "\n".join(filter(None, [program, (answer or {}).get("error")]))}
        answer = answer or {"error": _silence(session, child.returncode)}
    if "error" in answer:
        raise ValueError(answer["error"])
    return answer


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

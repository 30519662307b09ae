"""Running the script so that it leaves no trace, until one of its processes has left an answer."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import signal
import sys
import time
from typing import Any

from rematch._support import processes
from rematch._support.session import ANSWER, FAILURE, TORCH_IMPORTED, Session
from rematch.cli import launch


def run(session: Session, command: list[str], seconds: float = math.inf, **options: Any) -> dict[str, Any]:
    """The answer or failure that was left. Without one: the exit `status`, or None after `seconds`, and `saw_torch`.

    `options` are for `subprocess.Popen`. Raises `ValueError` if the command cannot be confined.
    """
    from rematch.sandbox.supervisor import Sandbox  # only now: it needs a POSIX system

    with contextlib.ExitStack() as undo:
        os.mkdir(session.folder, 0o700)
        cleaner = processes.clean_up_later(session.folder)  # in case this process is killed
        undo.callback(processes.end, session.folder, cleaner)
        undo.callback(shutil.rmtree, session.folder, ignore_errors=True)
        sandbox = Sandbox(session.folder)
        undo.callback(sandbox.close)
        for number in signal.SIGTERM, signal.SIGHUP:
            undo.callback(
                signal.signal, number, signal.signal(number, lambda number, _: sys.exit(128 + number))
            )
        child = sandbox.start(command, lambda variables: launch.start(session, command, variables, **options))
        undo.callback(child.wait)
        undo.callback(lambda: processes.end(session.folder, [child.pid] if child.returncode is None else []))
        deadline = time.monotonic() + seconds
        while child.poll() is None and session.left(ANSWER) is None and not sandbox.failed_program():
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        answer = session.left(ANSWER) or session.left(FAILURE)
        if program := sandbox.failed_program():
            answer = {"error": "\n".join(filter(None, [program, (answer or {}).get("error")]))}
        return answer or {"status": child.returncode, "saw_torch": session.is_claimed(TORCH_IMPORTED)}

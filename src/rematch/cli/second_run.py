"""Whether checkpointing is behind a crash: the script runs once more without it, and leaves no trace."""

from __future__ import annotations

import signal
import subprocess
import sys

from rematch.cli import launch, sandboxed
from rematch.cli.supervisor import Outcome
from rematch.report.summary import load_finding

_LONGEST_FIRST_RUN = 600  # seconds; to repeat a longer one would cost the user too much
_UNTOLD = "rematch could not tell whether checkpointing is behind that"


def settle(outcome: Outcome, command: list[str], seconds: float) -> str:
    """Add the crash's finding to the report if the second run confirms it. Otherwise return what is known."""
    crash = outcome.crash
    if crash is None:
        return f"{_UNTOLD}, since no Python error was seen"
    if crash.suspect is None:
        return "no checkpointing had been turned on or had run by then"
    if seconds > _LONGEST_FIRST_RUN:
        return f"{_UNTOLD}: it does not repeat a run of over {_LONGEST_FIRST_RUN // 60} minutes"
    print("\nrematch: running the script again without checkpointing; no file is changed", file=sys.stderr)
    session = launch.new_session("without checkpointing", steps=outcome.report.steps + 2)
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        answer = sandboxed.run(session, command, 60 + 4 * seconds, **quiet)
    except KeyboardInterrupt:
        return f"{_UNTOLD}: the second run was interrupted"
    except ValueError:
        return f"{_UNTOLD}: this system cannot keep a second run from writing files"
    error = answer.get(
        "error", {0: "", None: "it took too long"}.get(answer.get("status"), "it failed otherwise")
    )
    if error == crash.key:
        off = (
            "torch's and its libraries' checkpointing, but with the script's own engine"
            if crash.has_own_engine
            else ""
        )
        return f"it fails in the same way without {off or 'checkpointing'}"
    if error:
        return f"{_UNTOLD}; without checkpointing: {error.partition(chr(10))[0]}"
    finding = load_finding(crash.suspect)
    finding.confirmed = True
    finding.notes.append("confirmed: without checkpointing, the script gets past that point")
    outcome.report.findings.insert(0, finding)
    return ""

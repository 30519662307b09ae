"""`rematch explain --traceback FILE`: the likely causes of the error in a log. It runs nothing and needs no torch."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections import defaultdict, deque
from collections.abc import Iterable

from rematch.cli.launch import UsageError
from rematch.report.finding import Finding, Location
from rematch.report.symptoms import GUESSES, LoggedError, likely_causes
from rematch.report.text import plain

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_RANK = re.compile(r"\[(?:rank ?|default)(\d+)\]|^\s*(\d+): |pid=(\d+)")  # torch, torchrun, srun and Ray
_FRAME = re.compile(r'File "([^"]+)", line (\d+), in (\S+)')
_ERROR = re.compile(r"(?<![\w.])(?:\w+\.)*(\w*(?:Error|Exception)(?:: .*|$))")
# What launchers and the other ranks raise once one rank has failed.
_AFTERMATH = re.compile(
    r"ChildFailedError|Process(Raised|Exited)Exception|SignalException|CalledProcessError|BrokenPipe"
    r"|Connection (closed|reset)|remote process exit"
)
_HEADER = "Traceback (most recent call last)"
_LINES_OF_AN_ERROR, _LATEST, _LONGEST_LINE = 12, 16, 4000


def errors_in(lines: Iterable[str]) -> list[LoggedError]:
    """The latest errors, each with the frames that its own rank printed before it."""
    errors = deque[LoggedError](maxlen=_LATEST)
    frames = defaultdict[object, deque[tuple[str, int, str]]](lambda: deque(maxlen=500))
    growing: dict[object, LoggedError] = {}
    for whole in lines:
        if not (growing or "Error" in whole or "Exception" in whole or "File " in whole or _HEADER in whole):
            continue
        line = _COLOUR.sub("", whole[:_LONGEST_LINE]).rstrip()
        rank = (tag := _RANK.search(line)) and "".join(tag.groups(""))
        if _HEADER in line:
            frames[rank].clear()
            growing.pop(rank, None)
        elif frame := _FRAME.search(line):
            frames[rank].append((frame[1].replace("\\", "/"), int(frame[2]), frame[3]))
        elif (found := _ERROR.search(line)) and not re.search(r"\b(raise|except) ", line[: found.start()]):
            growing[rank] = error = LoggedError(found[1], list(frames.pop(rank, ())))
            errors.extend([error] * (not _AFTERMATH.search(line)))
        elif rank in growing:
            growing[rank].text += f"\n{line}"
            if growing[rank].text.count("\n") >= _LINES_OF_AN_ERROR:
                del growing[rank]
    return list(errors)


def read(file: str) -> tuple[list[Finding], str]:
    """The guesses, and the text to print."""
    source = sys.stdin.fileno() if file == "-" else file
    with open(source, encoding="utf-8", errors="replace", closefd=file != "-") as log:
        errors = errors_in(log)
    if not errors:
        raise UsageError(f"{file} holds no Python error, as UTF-8 text: give the job's stderr")
    # An error that was only logged has no frames, and one that was handled is followed by others.
    errors.sort(key=lambda error: bool(error.frames))
    error = next((error for error in errors[:-4:-1] if likely_causes(error)), errors[-1])
    own = [frame for frame in error.frames if not re.search(r"-packages/|^<|/lib/python", frame[0])]
    places = [Location(name, line, "raised here", function) for name, line, function in own[-1:]]
    first, script = error.text.partition("\n")[0][:200], os.path.basename(own[0][0]) if own else "train.py"
    findings = [
        Finding(cause, "a guess from the traceback", *GUESSES[cause], locations=places, gradients="raises")
        for cause in likely_causes(error)
    ]
    lines = [f"the log has {first}", *(f"  --> {place.file}:{place.line}" for place in places), ""]
    for number, finding in enumerate(findings, 1):
        lines += [f"{number}. perhaps [{finding.cause}]: {finding.headline}", f"   = help: {finding.fix}"]
    verdict = (
        "these are guesses, the likeliest first"
        if findings
        else "this text suggests no cause in checkpointing"
    )
    lines += [""] * bool(findings)
    lines += [f"rematch: {verdict}. To find out, put `rematch explain` before the job's command:"]
    return findings, "\n".join(map(plain, [*lines, f"    rematch explain {shlex.quote(script)}"]))


def refuse_as_script(word: str) -> None:
    if os.path.isfile(word) and not word.endswith((".py", ".pyz")) and not os.access(word, os.X_OK):
        with open(word, "rb") as file:
            file.seek(max(os.path.getsize(word) - (1 << 20), 0))
            if _HEADER.encode() in file.read() or word.endswith((".log", ".out", ".err")):
                raise UsageError(f"{word} is a log: use `rematch explain --traceback {shlex.quote(word)}`")

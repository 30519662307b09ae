"""Turning what follows `rematch run` or `rematch explain` into a command, and starting it."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from typing import Any, NoReturn

from rematch._support.session import Session

# In the sandbox the script's sockets lie in the session's folder, and a socket's path may have 104 bytes.
_LONGEST_PARENT = 32


class UsageError(Exception):
    pass


def new_session(command: str, **settings: Any) -> Session:
    parent = os.path.realpath(tempfile.gettempdir())
    if command not in ("run", "explain") and len(parent) > _LONGEST_PARENT:
        parent = os.path.realpath("/tmp")
    return Session(command, os.path.join(parent, f"rematch-{os.urandom(8).hex()}"), os.getpid(), **settings)


def command_line(words: list[str]) -> list[str]:
    """`words` is what `python` takes, or a command on PATH."""
    if os.name != "posix":
        raise UsageError("this needs Linux or macOS; here, use rematch.enable() or rematch.explain() instead")
    if not words:
        raise UsageError("give a script (train.py), a module (-m package.train) or a command (torchrun ...)")
    first, *rest = words
    if first in ("python", "python3"):
        return _python(sys.executable, rest)
    if first.startswith("-") or first.endswith((".py", ".pyz")):
        return _python(sys.executable, words)
    # The commands of rematch's own environment are found even when that is not activated.
    if program := shutil.which(first) or shutil.which(first, path=os.path.dirname(sys.executable)):
        is_python = re.fullmatch(r"python[\d.]*", os.path.basename(program))
        return _python(program, rest) if is_python else _other_program([program, *rest])
    if os.path.exists(first):
        return [sys.executable, *words]
    raise UsageError(f"no such script or command: {first}")


def _python(program: str, words: list[str]) -> list[str]:
    """Refuse a missing script, and the options that make Python skip `sitecustomize`."""
    remaining = iter(words)
    for word in remaining:
        if not word.startswith("-") and not os.path.exists(word):
            raise UsageError(f"no such script: {word}")
        # Letters that stand alone, then perhaps one that takes a value, then that value.
        option = re.fullmatch(r"-(?=\w)([^cmWX]*)([cmWX]?)(.*)", word, re.DOTALL)
        if option is None:
            break
        if flag := re.search("[IES]", option[1]):
            raise UsageError(f"python's -{flag[0]} keeps rematch from starting in the script: leave it out")
        if option[2] in ("c", "m"):
            break
        if option[2] and not option[3]:
            next(remaining, None)
    return [program, *words]


def _other_program(command: list[str]) -> list[str]:
    """Warn of a shell script or an `env` that replaces PYTHONPATH: nothing of rematch runs there to mend it."""
    texts = [("the command", word) for word in command]
    for path in filter(os.path.isfile, command[:2]):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            if "\0" not in (text := file.read(1 << 16)) and not path.endswith(".py"):
                texts.append((path, text))
    for where, text in texts:
        if re.search(r"^[^#\n]*\bPYTHONPATH=(?!.*\$\{?PYTHONPATH)", text, re.MULTILINE):
            print(
                f"rematch: warning: {where} replaces PYTHONPATH, so a Python that it starts is not covered; "
                "add to it instead, as in PYTHONPATH=src:$PYTHONPATH, or set it before `rematch`",
                file=sys.stderr,
                flush=True,
            )
            break
    return command


def _environment(session: Session, root: str) -> dict[str, str]:
    environment = {**os.environ, **session.variables(), "REMATCH_ROOT": root}
    environment.pop("REMATCH_STARTED", None)
    return environment


def become(session: Session, command: list[str]) -> NoReturn:
    """Replace this process with the script's, which so gets its signals and gives its exit status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    # Python ignores these, and a new program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command[0], command, _environment(session, str(os.getpid())))
    except OSError as error:
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None


def start(
    session: Session, command: list[str], variables: dict[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """Start the script as a child that shares this process's terminal and open files."""
    environment = _environment(session, f"child of {os.getpid()}") | (variables or {})
    try:
        return subprocess.Popen(command, env=environment, close_fds=False, **options)
    except OSError as error:
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None

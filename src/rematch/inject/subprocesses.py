"""Keeping a script's children covered when it replaces PYTHONPATH or hands them an environment of its own."""

from __future__ import annotations

import functools
import os
import sys
from contextlib import ExitStack
from typing import Any

from rematch._support.patching import after_import, replace
from rematch._support.session import VARIABLE, Session, python_path


def keep_covered(undo: ExitStack, session: Session) -> None:
    """Only what children inherit is mended: `os.environ` still reads as the script wrote it."""
    put, unset = os.putenv, os.unsetenv

    def putenv(name: Any, value: Any, /) -> None:
        put(name, python_path(os.fsdecode(value)) if os.fsdecode(name) == "PYTHONPATH" else value)

    def unsetenv(name: Any, /) -> None:
        unset(name)
        if os.fsdecode(name) == "PYTHONPATH":
            put(name, python_path(""))

    replace(undo, os, "putenv", putenv)
    replace(undo, os, "unsetenv", unsetenv)
    after_import(undo, "subprocess", lambda: _mend_popen(undo, session))


def _mend_popen(undo: ExitStack, session: Session) -> None:
    popen = sys.modules["subprocess"].Popen
    stock = popen.__init__

    @functools.wraps(stock)
    def __init__(self: Any, args: Any, *more: Any, **options: Any) -> None:
        if options.get("env") is not None:
            given = {os.fsdecode(name): os.fsdecode(value) for name, value in options["env"].items()}
            if VARIABLE in given or _starts_this_python(args):
                options["env"] = {**session.variables(), **given}
                options["env"]["PYTHONPATH"] = python_path(given.get("PYTHONPATH", ""))
        stock(self, args, *more, **options)

    replace(undo, popen, "__init__", __init__)


def _starts_this_python(args: Any) -> bool:
    words = list(map(str, args[:2])) if isinstance(args, list | tuple) else []
    return words[:1] == [sys.executable] and words[1:] != ["-I"]

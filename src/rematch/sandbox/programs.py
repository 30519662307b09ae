"""The other programs that a script starts: which line started one, and refusing them where none can be supervised."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import traceback
from typing import Any

from rematch._support import origin
from rematch._support.session import VARIABLE, python_path
from rematch.sandbox.overlay import WRITE_FLAGS
from rematch.sandbox.redirect import Redirect

GREETING = "/proc/rematch"  # Only a supervisor lets a process remove this folder.
_STARTS = (
    "subprocess.Popen",
    "os.exec",
    "os.posix_spawn",
)  # audit events: the words are second, the variables last
_C_WRITERS = re.compile(
    r"(f?open|creat|truncate)(at)?(64)?|(mkdir|unlink|rename|link|symlink)(at)?|rmdir|remove|system|popen"
)
# These write through a folder of files, or one that they choose themselves.
_NATIVE_STORES = (
    "lmdb",
    "_dbm",
    "_gdbm",
    "duckdb",
    "polars",
    "tensorstore",
    "rocksdict",
    "plyvel",
    "netCDF4",
)
_WAY_OUT = "Leave that out while planning, or describe the job with --model"


def note_lines(files: Redirect) -> None:
    """Before each program starts, leave the script's line where the supervisor finds it."""

    def noting(stock: Any) -> Any:
        @functools.wraps(stock)
        def start(*args: Any, **options: Any) -> Any:
            with open(f"{files.overlay.scratch}/line-{os.getpid()}", "wb") as file:
                file.write(os.fsencode(origin.last_user_line(traceback.extract_stack())))
            if entry := files.find(options.get("cwd")):
                options["cwd"] = files.working_folder(entry)
            return stock(*args, **options)

        return start

    os.system = noting(os.system)
    subprocess.Popen.__init__ = noting(subprocess.Popen.__init__)  # type: ignore[method-assign]


def describe_failure(scratch: str, pid: int, path: str) -> str:
    """What to say if the program `pid`, which is writing `path`, fails."""
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        command = shlex.join(map(os.fsdecode, file.read().split(b"\0")[:-1]))
    while pid > 1 and not os.path.exists(f"{scratch}/line-{pid}"):
        pid = _status(pid, "PPid")
    line = ""
    with contextlib.suppress(FileNotFoundError), open(f"{scratch}/line-{pid}", "rb") as file:
        line = os.fsdecode(file.read())
    return (
        f"{line}`{command}` wrote {path}, and failed. While rematch plans, a program's writes go to a scratch "
        f"folder, from which only Python reads them back.\n{_WAY_OUT}"
    )


def process_of(thread: int) -> int:
    return _status(thread, "Tgid")


def _status(pid: int, field: str) -> int:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", errors="replace") as file:
        return int(file.read().partition(f"\n{field}:")[2].split()[0])
    return 0


def is_this_python(pid: int) -> bool:
    return os.path.realpath(f"/proc/{pid}/exe") == os.path.realpath(sys.executable)


def unsupervised_notice(has_landlock: bool) -> str:
    return (
        "rematch: this system cannot redirect the writes of other programs and of native code, so planning starts "
        "no other program"
        + (", and such a write fails" if has_landlock else ", and refuses the native writers that it knows")
    )


def starts_this_python(command: Any) -> bool:
    """Whether `command` is rematch's own Python, with no option that keeps rematch out, or one of its scripts."""
    if not isinstance(command, list | tuple) or not command:
        return False
    first, *rest = map(os.fsdecode, command)
    program = shutil.which(first) or first
    with contextlib.suppress(OSError), open(program, "rb") as file:
        if file.read(2) == b"#!":
            words = os.fsdecode(file.readline()).split() or [""]
            return starts_this_python(words[words[0].endswith("/env") :])
    options = [word for word in rest[:2] if re.match(r"-[a-zA-Z]*[IES]", word)]
    is_beside = os.path.dirname(os.path.abspath(program)) == os.path.dirname(sys.executable)
    return is_beside and os.path.realpath(program) == os.path.realpath(sys.executable) and not options


def refusal(command: Any) -> str:
    words = (
        shlex.join(map(os.fsdecode, command)) if isinstance(command, list | tuple) else os.fsdecode(command)
    )
    return f"`{words}` is not started, since on this system nothing could keep it from changing files.\n{_WAY_OUT}"


def is_supervised() -> bool:
    """Asked of the kernel, since a rank that a scheduler's daemon started has the variables but no supervisor."""
    with contextlib.suppress(OSError):
        os.rmdir(GREETING)
        return True
    return False


def _keeps_rematch(variables: Any) -> bool:
    if variables is None:
        return True
    path = variables.get("PYTHONPATH", "")
    return VARIABLE in variables and path == python_path(path)


def refuse_unsupervised(files: Redirect) -> None:
    """Python's audit events show each start of a program, and each write that the wrappers did not take."""

    def refuse(reason: str) -> None:
        """A library that probes the system, as with `uname`, expects that this may fail."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            module = frame.f_globals.get("__name__", "")
            if origin.of_file(frame.f_code.co_filename) is origin.Origin.USER:
                files.deny(reason)
            if module not in ("os", "subprocess", "ctypes") and not module.startswith("rematch."):
                break
        raise PermissionError(errno.EACCES, reason)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "os.system":
            refuse(refusal(args[0]))
        elif event in _STARTS and not (starts_this_python(args[1]) and _keeps_rematch(args[-1])):
            refuse(refusal(args[1]))
        elif event == "open" and args[2] & WRITE_FLAGS and args[1] is not None:  # `io.FileIO`, by name
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if not caller.startswith("rematch.sandbox") and files.find(args[0]):
                files.deny(f"this opens {os.fsdecode(args[0])} in a way that cannot be redirected")
        elif event == "ctypes.dlsym" and _C_WRITERS.fullmatch(str(args[1])):
            refuse(
                f"C's `{args[1]}` could change files, which cannot be redirected on this system.\n{_WAY_OUT}"
            )
        elif event == "import" and args[0] in _NATIVE_STORES:
            reason = f"{args[0]} writes files in native code, which cannot be redirected on this system"
            raise ImportError(reason, name=args[0])

    sys.addaudithook(audit)

"""Linux's two ways to confine a process without privileges. Both bind one thread, and all that it starts.

Landlock denies writes outside some folders: https://docs.kernel.org/userspace-api/landlock.html
A seccomp listener lets another process answer chosen system calls: `man 2 seccomp_unotify`.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import struct
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from rematch.sandbox.overlay import WRITE_FLAGS

# Each call's numbers on x86-64 and on AArch64, and its arguments: `d` is a descriptor, `p` a path (which starts
# at the descriptor before it), `s` another string, and `i` a number. Calls that set attributes share one name.
_CALLS: list[tuple[Any, ...]] = [
    ("open", 2, None, "pii"),
    ("open", 257, 56, "dpii"),
    ("creat", 85, None, "pi"),
    ("truncate", 76, 45, "pi"),
    ("mkdir", 83, None, "pi"),
    ("mkdir", 258, 34, "dpi"),
    ("mknod", 133, None, "pi"),
    ("mknod", 259, 33, "dpi"),
    ("symlink", 88, None, "sp"),
    ("symlink", 266, 36, "sdp"),
    ("link", 86, None, "pp"),
    ("link", 265, 37, "dpdp"),
    ("rename", 82, None, "pp"),
    ("rename", 264, 38, "dpdp"),
    ("rename", 316, 276, "dpdpi"),
    ("rmdir", 84, None, "p"),
    ("unlink", 87, None, "p"),
    ("unlink", 263, 35, "dpi"),
    *(("set", number, None, "p") for number in (90, 92, 94, 132, 235)),  # chmod, (l)chown, utime(s)
    *(
        ("set", *numbers, "p") for numbers in ((188, 5), (189, 6), (197, 14), (198, 15))
    ),  # extended attributes
    *(
        ("set", *numbers, "d") for numbers in ((91, 52), (93, 55), (190, 7), (199, 16))
    ),  # those, by descriptor
    *(
        ("set", *numbers, "dp") for numbers in ((268, 53), (452, 452), (260, 54), (261, None), (280, 88))
    ),  # *at
    ("exit", 231, 94, ""),
]
# io_uring_setup, openat2, setxattrat and removexattrat: programs fall back on older calls where these are missing.
_HIDDEN_CALLS = (425, 437, 463, 466)
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}  # column, audit id, `seccomp`

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _ERRNO = 0x7FFF0000, 0x7FC00000, 0x00050000
_NEW_LISTENER, _NO_SPECULATION_MITIGATION, _UNINTERRUPTED = 8, 4, 32
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_AT_FDCWD, _PATH_MAX = -100, 4096

_LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 444, 445, 446
_WRITE_FILE, _TRUNCATE, _CHANGE_FOLDER = 1 << 1, 1 << 14, 0x3FF0


def _call(number: int, *args: int | bytes) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *args))
    result = ctypes.CDLL(None, use_errno=True).syscall(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def _give_up_privileges() -> None:
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, "this is not Linux")
    ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (38, 1, 0, 0, 0)))  # PR_SET_NO_NEW_PRIVS


def deny_writes_outside(paths: Iterable[str]) -> None:
    """Raises `OSError` without Landlock, and with its first version, which forbids moving any file."""
    _give_up_privileges()
    version = _call(_LANDLOCK_CREATE, 0, 0, 1)
    on_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    rules = _call(_LANDLOCK_CREATE, struct.pack("Q", on_files | _CHANGE_FOLDER), 8, 0)
    for path in paths:
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:  # It is missing, or a pipe.
            undo.callback(os.close, place := os.open(path, os.O_PATH))
            rights = on_files | (_CHANGE_FOLDER if os.path.isdir(path) else 0)
            _call(_LANDLOCK_ADD, rules, 1, struct.pack("=Qi", rights, place), 0)
    _call(_LANDLOCK_RESTRICT, rules, 0)
    os.close(rules)


class SystemCall(NamedTuple):
    """A call whose thread waits for the listener's answer."""

    id: int
    thread: int
    name: str
    paths: list[str]  # absolute; empty if the process's memory cannot be read
    others: list[int | str]


class Listener:
    """Hears of each call that changes a file, opens a folder, or exits with status 0.

    Once it is closed those calls fail, so a script that outlives the command still writes nothing.
    """

    def __init__(self) -> None:
        _give_up_privileges()
        system = os.uname()
        release = tuple(map(int, re.findall(r"\d+", system.release)[:2]))
        if system.machine not in _MACHINES or release < (5, 9):
            raise OSError(errno.ENOSYS, "this needs Linux 5.9 on x86-64 or AArch64")
        column, architecture, seccomp = _MACHINES[system.machine]
        self._calls = {
            item[column]: (name, kinds) for name, *item, kinds in _CALLS if item[column] is not None
        }
        steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), (_RETURN, 0, 0, _ERRNO | errno.ENOSYS)]
        steps.append((_LOAD, 0, 0, 0))
        for number, body in (
            *((number, _filter_for(*call)) for number, call in self._calls.items()),
            *((number, [(_RETURN, 0, 0, _ERRNO | errno.ENOSYS)]) for number in _HIDDEN_CALLS),
        ):
            steps += [(_IF_EQUAL, 0, len(body), number), *body]
        steps.append((_RETURN, 0, 0, _ALLOW))
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        flags = _NEW_LISTENER | _NO_SPECULATION_MITIGATION | (_UNINTERRUPTED if release >= (5, 19) else 0)
        self._descriptor = _call(seccomp, 1, flags, struct.pack("HP", len(steps), ctypes.addressof(code)))

    def fileno(self) -> int:
        return self._descriptor

    def receive(self) -> SystemCall:
        """Raises `FileNotFoundError` if the caller has died."""
        message = bytearray(80)
        fcntl.ioctl(self, _RECEIVE, message)
        call_id, thread, _, number, _, _, *args = struct.unpack("QIIiIQ6Q", message)
        name, kinds = self._calls[number]
        try:
            return SystemCall(call_id, thread, name, *_decode(thread, kinds, args))
        except OSError:
            return SystemCall(call_id, thread, name, [], [])

    def let_through(self, call: SystemCall) -> None:
        self._send(call, 0, 0, 1)

    def answer(self, call: SystemCall, error: int = 0) -> None:
        self._send(call, 0, -error, 0)

    def hand_over(self, call: SystemCall, descriptor: int, flags: int) -> None:
        """Answer an `open` with a file that this process has opened."""
        message = bytearray(struct.pack("QIIII", call.id, 0, descriptor, 0, flags & os.O_CLOEXEC))
        self._send(call, fcntl.ioctl(self, _ADD_DESCRIPTOR, message), 0, 0)

    def _send(self, call: SystemCall, value: int, error: int, flags: int) -> None:
        with contextlib.suppress(FileNotFoundError):  # The caller has died.
            fcntl.ioctl(self, _SEND, bytearray(struct.pack("QqiI", call.id, value, error, flags)))


def _filter_for(name: str, kinds: str) -> list[tuple[int, int, int, int]]:
    notify, allow = (_RETURN, 0, 0, _NOTIFY), (_RETURN, 0, 0, _ALLOW)
    if name == "open":
        flags_at = 16 + 8 * kinds.index("i")
        return [(_LOAD, 0, 0, flags_at), (_IF_ANY_BIT, 0, 1, WRITE_FLAGS | os.O_DIRECTORY), notify, allow]
    return [(_LOAD, 0, 0, 16), (_IF_EQUAL, 0, 1, 0), notify, allow] if name == "exit" else [notify]


def _decode(thread: int, kinds: str, args: list[int]) -> tuple[list[str], list[int | str]]:
    paths: list[str] = []
    others: list[int | str] = []
    process, start = f"/proc/{thread}", "cwd"
    for kind, value in zip(kinds, args, strict=False):
        if kind == "d" and (descriptor := ctypes.c_int(value).value) != _AT_FDCWD:
            start = f"fd/{descriptor}"
        elif kind == "i":
            others.append(value)
        elif kind == "s":
            others.append(_string(process, value))
        if kind == "p" or kinds == "d":
            path = _string(process, value) if kind == "p" and value else ""
            if not path.startswith("/"):
                path = os.readlink(f"{process}/{start}") + f"/{path}" * bool(path)
            paths.append(re.sub(r"^/proc/(thread-)?self\b|^/dev(?=/fd/)", process, path))
            start = "cwd"
    return paths, others


def _string(process: str, address: int) -> str:
    memory = os.open(f"{process}/mem", os.O_RDONLY)
    try:
        return os.fsdecode(os.pread(memory, _PATH_MAX, address).partition(b"\0")[0])
    finally:
        os.close(memory)

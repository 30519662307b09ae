"""Finding and ending every process of a session, however it was started or orphaned.

This file also runs as a script, without its package, so it imports only the standard library.
"""

from __future__ import annotations

import contextlib
import gc
import io
import math
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple, NoReturn

_HAS_PROC = os.path.exists("/proc/self/environ")
# These free the shared memory of processes that died, and then end by themselves.
_JANITORS = (b"from multiprocessing.resource_tracker import main", b"bin/torch_shm_manager")
_JANITORS_WAIT_S = 5.0


class _Process(NamedTuple):
    parent: int
    session: bytes  # as its environment names it
    command: bytes


def members(folder: str, known: Iterable[int] = ()) -> list[int]:
    """The other live processes that are `known` or inherited the session, and all their descendants."""
    return list(_members(folder, known))


def _members(folder: str, known: Iterable[int]) -> dict[int, _Process]:
    """Parents come before their children."""
    mark, table = os.path.basename(folder).encode(), _table()
    roots = {*known, *(pid for pid, process in table.items() if mark in process.session)}
    lines = {pid: _lineage(pid, table) for pid in table if pid != os.getpid()}
    found = [pid for pid, line in lines.items() if not roots.isdisjoint(line)]
    return {pid: table[pid] for pid in sorted(found, key=lambda pid: len(lines[pid]))}


def unrelated(pids: Iterable[int], others: Collection[int]) -> set[int]:
    """Those of `pids` that are neither above nor below any of `others` in the process tree."""
    table = _table()
    above = {pid for other in others for pid in _lineage(other, table)}
    return {pid for pid in pids if pid not in above and not set(others) & set(_lineage(pid, table))}


def _lineage(pid: int, table: dict[int, _Process]) -> list[int]:
    line = [pid]
    while line[-1] in table and table[line[-1]].parent not in line:
        line.append(table[line[-1]].parent)
    return line


def _table() -> dict[int, _Process]:
    return dict(_from_proc() if _HAS_PROC else _from_ps())


def _from_proc() -> Iterator[tuple[int, _Process]]:
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if (parent := _parent(pid)) is not None:
            session = (b"\0" + _read(pid, "environ")).partition(b"\0REMATCH_SESSION=")[2].partition(b"\0")[0]
            yield pid, _Process(parent, session, _read(pid, "cmdline"))


def _from_ps() -> Iterator[tuple[int, _Process]]:
    command = ["ps", "-Eww", "-Ao", "pid=,ppid=,stat=,command="]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env={"PATH": os.defpath}) as ps:
        for line in ps.communicate()[0].splitlines():
            pid, parent, state = line.split()[:3]
            if int(pid) != ps.pid and not state.startswith(b"Z"):
                yield int(pid), _Process(int(parent), line.partition(b" REMATCH_SESSION=")[2], line)


def _read(pid: int, name: str) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
    return b""


def _parent(pid: int) -> int | None:
    """None if the process is dead, reaped or not."""
    with contextlib.suppress(ValueError):
        state, parent = _read(pid, "stat").rpartition(b") ")[2].split()[:2]
        return None if state in b"ZX" else int(parent)
    return None


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return not _HAS_PROC or _parent(pid) is not None


def end(folder: str, known: Iterable[int] = ()) -> None:
    """Freeze them all, then kill them all: none lives to see another die, and no handler runs."""
    spare_until = time.monotonic() + _JANITORS_WAIT_S
    while time.monotonic() < spare_until + 2 and (left := _members(folder, known)):
        known = list(left)
        spared = _JANITORS if time.monotonic() < spare_until else ()
        doomed = [pid for pid in left if not any(name in left[pid].command for name in spared)]
        # Parents freeze first and die last, since a child can ask for a signal on its parent's death.
        for number, pids in ((signal.SIGSTOP, doomed), (signal.SIGKILL, doomed[::-1])):
            for pid in pids:
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
        time.sleep(0.02)


def ignore_signals() -> None:
    """Keep the script's handlers from running, as on torchrun's signal when another rank fails."""
    with contextlib.suppress(ValueError):  # Only the main thread may change them.
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, lambda *_: None)


def wait_to_be_ended(folder: str, command: int) -> NoReturn:
    while is_alive(command):
        time.sleep(0.2)
    end(folder)  # The command was killed, so its last duties fall to this process.
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(2)


def flush_files() -> None:
    """Write out what this process's files still buffer, since it is about to end without closing them."""
    kinds = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}
    gc.unfreeze()  # Frozen objects are not listed.
    for file in gc.get_objects():
        with contextlib.suppress(Exception):
            if type(file) in kinds and stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # A pipe could block.
                file.flush()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def clean_up_later(folder: str, grace: float = math.inf, last_words: str = "") -> list[int]:
    """Leave behind a small process that removes `folder` once the session is over. Returns its pid, if it starts.

    If the session outlasts `grace` seconds, that process prints `last_words` and ends it.
    """
    with contextlib.suppress(OSError):
        started = subprocess.run(
            [sys.executable, "-I", "-S", __file__, folder, str(os.getpid()), str(grace)],
            input=last_words.encode(errors="backslashreplace"),
            stdout=subprocess.PIPE,
            stderr=None if last_words else subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if not name.startswith("REMATCH_")},
            cwd="/",
            start_new_session=True,
        )
        return [int(pid) for pid in started.stdout.split()]
    return []


def _clean_up(folder: str, caller: int, grace: float, last_words: bytes) -> None:
    deadline, left = time.monotonic() + grace, {caller}
    while os.path.isdir(folder) and (left := set(filter(is_alive, left)) or set(members(folder))):
        if time.monotonic() > deadline:
            with contextlib.suppress(OSError):
                os.write(2, last_words)
            end(folder, left)
            break
        time.sleep(0.05)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    words = sys.stdin.buffer.read()
    if cleaner := os.fork():  # The user's script must not find a child that it never started.
        print(cleaner)
    else:
        os.close(1)  # The caller reads the pipe to its end.
        _clean_up(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), words)

"""The command's side: it starts the script confined, and carries out native code's writes on the overlay.

Reads are not intercepted, since that would slow every import. So other programs and native code read the real
files, and one that needs what it wrote fails. That failure ends the command.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import shutil
import stat
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from rematch._support import processes
from rematch.sandbox import bytecode, kernel, programs
from rematch.sandbox.kernel import SystemCall
from rematch.sandbox.overlay import SHARED_MEMORY, WRITE_FLAGS, Entry, Overlay, failure, is_within

T = TypeVar("T")

_NO_REPLACE, _REMOVE_FOLDER = 1, 0x200  # flags of `renameat2` and `unlinkat`
# Compilers read back what they write, so their caches move to the temporary folder, which they can read.
_CACHES = ("CUDA_CACHE_PATH", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR")


class Sandbox:
    def __init__(self, scratch: str) -> None:
        self.overlay = Overlay.create(scratch)
        self._listener: kernel.Listener | None = None
        self._has_landlock = False
        self._shared_memory: set[str] = set()  # what the script has made there
        self._writers: dict[int, str] = {}  # programs that wrote and have not succeeded yet, and what to say
        # The overlay's lock may be held by a process that waits for an answer, so another thread takes it.
        self._worker = ThreadPoolExecutor(1)

    def start(self, command: list[str], launch: Callable[[dict[str, str]], T]) -> T:
        """Call `launch` confined, with variables for the script's environment. Raises `ValueError` if unsafe."""
        with ThreadPoolExecutor(1) as thread:  # The confinement binds only that thread and its children.
            thread.submit(self._confine).result()
            if self._listener is not None:
                threading.Thread(target=self._listen, args=(self._listener,), daemon=True).start()
            elif programs.starts_this_python(command):
                print(programs.unsupervised_notice(self._has_landlock), file=sys.stderr, flush=True)
            else:
                raise ValueError(programs.refusal(command))
            return thread.submit(launch, self._variables()).result()

    def _confine(self) -> None:
        writable = self.overlay.scratch, self.overlay.hub, "/dev", "/proc", "/dev/stdout", "/dev/stderr"
        with contextlib.suppress(OSError):
            kernel.deny_writes_outside(writable)
            self._has_landlock = True
        with contextlib.suppress(OSError):
            self._listener = kernel.Listener()

    def _variables(self) -> dict[str, str]:
        entry = self.overlay.find("/tmp")
        assert entry is not None
        temporary = self.overlay.for_writing(entry)
        variables = {name: f"{temporary}/{name.lower()}" for name in _CACHES}
        variables |= {"TMPDIR": temporary, "HF_HUB_DISABLE_XET": "1"}  # Xet downloads in native code.
        if not os.path.isdir(self.overlay.hub):  # Making it would leave a trace.
            variables["HF_HUB_CACHE"] = f"{self.overlay.scratch}/hub"
        return variables

    def failed_program(self) -> str | None:
        """What to say of a program that failed after one of its writes was redirected."""
        for pid in list(self._writers):
            if not processes.is_alive(pid) and (message := self._writers.get(pid)):
                return message
        return None

    def close(self) -> None:
        """Once every process of the script has ended."""
        for path in self._shared_memory:
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.unlink(path)
        self._worker.shutdown(cancel_futures=True)
        bytecode.keep(self.overlay.scratch)

    def _listen(self, listener: kernel.Listener) -> None:
        waiting = select.poll()
        waiting.register(listener, select.POLLIN)
        while waiting.poll()[0][1] & select.POLLIN:  # until the last process has gone
            with contextlib.suppress(FileNotFoundError):
                call = listener.receive()
                if call.name == "exit":
                    self._writers.pop(programs.process_of(call.thread), None)
                if call.paths == [programs.GREETING]:
                    listener.answer(call)
                elif self._is_harmless(call):
                    listener.let_through(call)
                else:
                    self._worker.submit(self._redirect, listener, call)

    def _is_harmless(self, call: SystemCall) -> bool:
        if not call.paths:
            return call.name == "exit" or self._has_landlock
        if call.name == "open" and not int(call.others[0]) & WRITE_FLAGS:
            # Only a new folder needs an answer, so that `mkdir -p` and `cp` can enter it.
            return os.path.lexists(call.paths[0])
        return all(self._may_stay(call, path) for path in call.paths)

    def _may_stay(self, call: SystemCall, path: str) -> bool:
        if path in ("/dev/stdout", "/dev/stderr"):
            return True
        folder, name = os.path.split(path.rstrip("/"))
        follows = call.name in ("open", "creat", "truncate", "set")
        path = os.path.realpath(path) if follows else os.path.join(os.path.realpath(folder), name)
        if is_within(path, self.overlay.scratch):
            return True
        if path.startswith(f"{SHARED_MEMORY}/"):  # Ranks and loaders meet there. What is new goes at the end.
            top = "/".join(path.split("/")[:4])
            if not os.path.lexists(top):
                self._shared_memory.add(top)
            return top in self._shared_memory
        if is_within(path, self.overlay.hub):  # `Overlay.find` lets only downloads come this far.
            return programs.is_this_python(call.thread)
        with contextlib.suppress(OSError):
            if call.name == "open" and stat.S_ISFIFO(os.stat(path).st_mode):  # It would block the worker.
                return True
        return is_within(path, "/dev") or is_within(path, "/proc")

    def _redirect(self, listener: kernel.Listener, call: SystemCall) -> None:
        try:
            if call.name == "creat":
                call = call._replace(
                    name="open", others=[os.O_WRONLY | os.O_CREAT | os.O_TRUNC, *call.others]
                )
            flags = int(call.others[0]) if call.name == "open" and call.others else 0
            if call.paths and (call.name != "open" or flags & WRITE_FLAGS):
                self._note_writer(call)
            if (descriptor := self._carry_out(call, flags)) is None:
                listener.answer(call)
            else:
                try:
                    listener.hand_over(call, descriptor, flags)
                finally:
                    os.close(descriptor)
        except Exception as error:  # Whatever went wrong, the caller must not wait for ever.
            listener.answer(call, getattr(error, "errno", None) or errno.EACCES)

    def _carry_out(self, call: SystemCall, flags: int) -> int | None:
        overlay, is_exclusive = self.overlay, flags & os.O_CREAT and flags & os.O_EXCL
        follow = call.name in ("open", "truncate") and not (flags & os.O_NOFOLLOW or is_exclusive)
        entries: list[Entry] = [entry for path in call.paths if (entry := overlay.find(path, follow))]
        if len(entries) != len(call.paths) or not entries:
            raise failure(errno.EXDEV if entries else errno.EACCES)
        others: list[Any] = call.others
        match call.name:
            case "open":
                return overlay.open(entries[0], flags & ~os.O_PATH, others[1] & 0o7777)
            case "truncate":
                os.truncate(
                    overlay.for_writing(entries[0], others[0] if entries[0].mode else None), others[0]
                )
            case "mkdir":
                overlay.mkdir(entries[0], others[0] & 0o7777)
            case "symlink":
                overlay.symlink(others[0], entries[0])
            case "link":
                overlay.link(*entries)
            case "unlink" | "rmdir":
                overlay.remove(entries[0], call.name == "rmdir" or others == [_REMOVE_FOLDER])
            case "rename" if others == [_NO_REPLACE] and entries[1].mode:
                raise failure(errno.EEXIST)
            case "rename" if others in ([], [0], [_NO_REPLACE]):
                overlay.rename(*entries)
            case "set":  # An original's permissions and times stay as they are.
                pass
            case _:
                raise failure(errno.EACCES)
        return None

    def _note_writer(self, call: SystemCall) -> None:
        """Native code in a Python raises its errors in the script, which then gives the line itself."""
        pid = programs.process_of(call.thread)
        if pid not in self._writers and not programs.is_this_python(pid):
            self._writers[pid] = programs.describe_failure(self.overlay.scratch, pid, call.paths[-1])

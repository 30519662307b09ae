"""Keeping the files that a script finds as they are, while `rematch plan` follows it.

A script may start by emptying its output folder or truncating its log. Here such a write goes to a scratch copy,
and a removal does nothing. Only Python's own file functions are covered.
"""

from __future__ import annotations

import builtins
import functools
import io
import os
import shutil
from contextlib import ExitStack
from typing import Any

from rematch._support.patching import replace
from rematch._support.session import STARTED


class Untouched:
    """A file is the script's to change only if the script made it, before it got any made-up value."""

    def __init__(self, scratch: str) -> None:
        self.scratch, self.diverts_new_files = scratch, False
        self.copies: dict[str, str] = {}
        self.removed: set[str] = set()
        self.started = os.stat(os.path.join(scratch, STARTED)).st_ctime_ns
        homes = [
            os.environ.get(name) for name in ("HF_HOME", "HF_DATASETS_CACHE", "HF_HUB_CACHE", "TORCH_HOME")
        ]
        homes += [os.environ.get("XDG_CACHE_HOME"), os.path.expanduser("~/.cache"), scratch, "/dev", "/proc"]
        self.caches = tuple(os.path.join(os.path.realpath(each), "") for each in homes if each)

    def install(self, undo: ExitStack) -> None:
        stock_open = builtins.open

        @functools.wraps(stock_open)
        def open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if not isinstance(file, int) and (self.copies or set(mode) & set("wax+")):
                file = self._target(file, mode)
            return stock_open(file, mode, *args, **kwargs)

        replace(undo, builtins, "open", open)
        replace(undo, io, "open", open)
        for owner, name in (os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree"):
            replace(undo, owner, name, self._removing(getattr(owner, name)))
        for name in "rename", "replace":
            replace(undo, os, name, self._renaming(getattr(os, name)))
        replace(undo, os, "mkdir", self._making(os.mkdir))

    def _is_kept(self, path: str) -> bool:
        """Whether it was there before the script, and is no cache."""
        if path.startswith(self.caches) or not os.path.lexists(path):
            return False
        if os.path.isdir(path):
            return self._holds_older(path)
        return os.path.isfile(path) and os.stat(path).st_ctime_ns < self.started

    def _holds_older(self, folder: str) -> bool:
        names = (os.path.join(root, name) for root, _, files in os.walk(folder) for name in files)
        return any(os.lstat(each).st_ctime_ns < self.started for each in names)

    def _target(self, file: Any, mode: str) -> Any:
        path = os.path.realpath(os.fsdecode(file))
        if path not in self.copies and set(mode) & set("wax+") and not os.path.isdir(path):
            is_new = not os.path.exists(path) and not path.startswith(self.caches)
            if self._is_kept(path) or (is_new and self.diverts_new_files):
                copy = os.path.join(self.scratch, f"copy-{os.urandom(8).hex()}")
                if not is_new and "w" not in mode and path not in self.removed:
                    shutil.copyfile(path, copy)
                self.copies[path] = copy
        return self.copies.get(path, file)

    def _removing(self, stock: Any) -> Any:
        @functools.wraps(stock)
        def remove(path: Any, *args: Any, **kwargs: Any) -> None:
            real = os.path.realpath(os.fsdecode(path))
            if kwargs.get("dir_fd") is None and (real in self.copies or self._is_kept(real)):
                self.removed.add(real)
            else:
                stock(path, *args, **kwargs)

        return remove

    def _renaming(self, stock: Any) -> Any:
        @functools.wraps(stock)
        def rename(source: Any, target: Any, **kwargs: Any) -> None:
            old, new = (os.path.realpath(os.fsdecode(each)) for each in (source, target))
            if old in self.copies:
                self.copies[new] = self.copies.pop(old)
            elif self._is_kept(old):
                self.removed.add(old)
            elif self._is_kept(new):
                self.copies[new] = os.path.join(self.scratch, f"copy-{os.urandom(8).hex()}")
                shutil.move(old, self.copies[new])
            else:
                stock(source, target, **kwargs)

        return rename

    def _making(self, stock: Any) -> Any:
        @functools.wraps(stock)
        def mkdir(path: Any, *args: Any, **kwargs: Any) -> None:
            real = os.path.realpath(os.fsdecode(path))
            was_removed = any(real == each or real.startswith(each + os.sep) for each in self.removed)
            if not (was_removed and os.path.isdir(real)):
                stock(path, *args, **kwargs)

        return mkdir

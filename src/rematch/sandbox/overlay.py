"""A copy-on-write view of the whole file system, kept in a scratch folder.

Linux's overlayfs would do this, but it needs privileges that containers and clusters withhold, copies a file
whole when it is opened for appending, and cannot rename a folder without root.

Invariants:
- Nothing outside the scratch folder is written, apart from devices and the model hub's downloads.
- All state is on disk, so every process of the script sees the same view. Changes take one lock; reads take none.
- What the script sees at `/a/b` is `<scratch>/files/a/b` if that exists, else `b` in the original of `/a`.
- A *pointer* is a symbolic link whose text starts with `_POINTER`. In place of a file it names the original that
  was renamed to there, or nothing after a removal. Inside a folder it names the original whose files show through.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import mmap
import os
import shutil
import stat
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

# `redirect.py` replaces the functions of `os`, and leaves these names as they are.
from posix import (  # isort: skip
    chmod,
    getcwd,
    link,
    listdir,
    lstat,
    mkdir,
    readlink,
    rename,
    symlink,
    unlink,
    utime,
)
from posix import open as os_open  # isort: skip

LARGEST_COPIED = 64 << 20
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
SHARED_MEMORY = "/dev/shm"
_POINTER = ".rematch-original"
_DEVICES = ("/dev", "/proc")
_DOWNLOADERS = ("huggingface_hub.file_download", "huggingface_hub._snapshot_download")
_MOST_LINKS = 40


class Entry(NamedTuple):
    """One name in the view."""

    path: str  # as the script sees it, with no symbolic link in it; the root's is empty
    parent: Entry | None
    mode: int  # 0 if there is nothing
    original: str | None  # the real file, or the real folder whose files show through
    copy: str | None = None  # its place in the scratch folder, once the script has made or changed it

    @property
    def stored_at(self) -> str:
        if not self.mode:
            raise failure(errno.ENOENT)
        return self.copy or self.original or "/"

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_untouched(self) -> bool:
        return self.copy is None and self.original == self.path


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


def hub_cache() -> str:
    """Where huggingface_hub keeps its downloads."""
    get = os.environ.get
    home = get("HF_HOME") or os.path.join(get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    given = get("HF_HUB_CACHE") or get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return os.path.realpath(os.path.expandvars(os.path.expanduser(given)))


class Overlay:
    """Its methods fail as the system calls of the same names do."""

    def __init__(self, scratch: str) -> None:
        self.scratch, self.hub = scratch, hub_cache()
        self.root = Entry("", None, stat.S_IFDIR, "", f"{scratch}/files")
        self._thread = threading.local()
        # Imports look up tens of thousands of names in folders that nothing has changed. Those folders are
        # remembered until any process changes or removes a folder, and so writes a new mark to this file.
        self._untouched: dict[str, tuple[bytes, Entry]] = {}
        with io.FileIO(f"{scratch}/changes", "r+") as file:
            self._changes = mmap.mmap(file.fileno(), 8)

    @classmethod
    def create(cls, scratch: str) -> Overlay:
        for name in "files", "spare":
            mkdir(f"{scratch}/{name}")
        with io.FileIO(f"{scratch}/changes", "x") as file:
            file.write(bytes(8))
        return cls(scratch)

    # Looking

    def find(self, path: str, follow: bool = True, dir_fd: int | None = None) -> Entry | None:
        """None for what the view leaves alone: devices, rematch's own files, and the hub's downloads."""
        if not path:
            raise failure(errno.ENOENT)
        if not path.startswith("/"):
            path = f"{getcwd() if dir_fd is None else path_of(dir_fd)}/{path}"
        (folder, _, name), changes = path.rpartition("/"), self._changes[:]
        if self.is_in_untouched_folder(path):
            return self._walk(self._untouched[folder][1], [name], follow)
        entry = self._walk(self.root, self.as_seen(path).split("/")[::-1], follow)
        if entry and (parent := entry.parent) and parent.is_untouched and entry.path == path:
            self._untouched[folder] = changes, parent
        return entry

    def is_in_untouched_folder(self, path: str) -> bool:
        """A quick test for an absolute path. False may also mean that `find` has not been there yet."""
        folder, _, name = path.rpartition("/")
        known = self._untouched.get(folder)
        return known is not None and known[0] == self._changes[:] and name != ".."

    def _walk(self, entry: Entry, names: list[str], follow: bool) -> Entry | None:
        """`names` has the next one last."""
        links = 0
        while names:
            name = names.pop()
            if not entry.is_folder and (entry.mode or any(names) or name):
                raise failure(errno.ENOTDIR if entry.mode else errno.ENOENT)
            if name in ("", ".", ".."):
                entry = entry.parent or entry if name == ".." else entry
                continue
            entry = self.child(entry, name)
            if entry.path == self.scratch or (entry.path in _DEVICES and names[-1:] != ["shm"]):
                return None
            if stat.S_ISLNK(entry.mode) and (follow or names):
                if (links := links + 1) > _MOST_LINKS:
                    raise failure(errno.ELOOP)
                target = self.as_seen(readlink(entry.stored_at))
                names += target.split("/")[::-1]
                entry = self.root if target.startswith("/") else entry.parent or self.root
        return None if self._is_download(entry) else entry

    def as_seen(self, path: str) -> str:
        """The working folder and TMPDIR can lie in the scratch folder, where they stand for their own names."""
        files = self.root.stored_at
        return path[len(files) :] or "/" if is_within(path, files) else path

    def child(self, folder: Entry, name: str) -> Entry:
        path = f"{folder.path}/{name}"
        original = None if folder.original is None else f"{folder.original}/{name}"
        if folder.copy and (mode := _mode_of(copy := f"{folder.copy}/{name}")):
            pointed = _pointer_at(f"{copy}/{_POINTER}" if stat.S_ISDIR(mode) else copy)
            if pointed is None or stat.S_ISDIR(mode):
                return Entry(path, folder, mode, pointed, copy)
            original = pointed or None
        mode = _mode_of(original) if original else 0
        return Entry(path, folder, mode, original if mode else None)

    def _is_download(self, entry: Entry) -> bool:
        """Only the hub's own download code writes to its cache for good: a script may keep other things there."""
        if entry.copy or not is_within(entry.path, self.hub):
            return False
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__") not in _DOWNLOADERS:
            frame = frame.f_back
        return frame.f_back is not None and bool(entry.parent and entry.parent.original == entry.parent.path)

    def for_reading(self, entry: Entry) -> str:
        """A renamed folder gets a copy first, so that a descriptor or the working folder tells its new name."""
        if entry.is_folder and not entry.copy and not entry.is_untouched:
            with self._changing(entry) as (entry,):
                entry = self._own_folder(entry)
        return entry.stored_at

    def names_in(self, folder: Entry) -> list[str]:
        if not folder.is_folder:
            raise failure(errno.ENOTDIR if folder.mode else errno.ENOENT)
        names = dict.fromkeys(listdir(folder.original or "/") if folder.original is not None else (), True)
        for name in listdir(folder.copy) if folder.copy else ():
            names[name] = name != _POINTER and _pointer_at(f"{folder.copy}/{name}") != ""
        return [name for name, exists in names.items() if exists and f"{folder.path}/{name}" != self.scratch]

    # Changing

    def open(self, entry: Entry, flags: int, mode: int = 0o666) -> int:
        if flags & os.O_CREAT and flags & os.O_EXCL:
            with self.making(entry) as place:
                return os_open(place, flags, mode)
        if entry.is_folder and flags & WRITE_FLAGS:  # an unnamed file in it, or an error
            return os_open(self.for_writing(entry), flags, mode)
        if not flags & WRITE_FLAGS or (entry.mode and not stat.S_ISREG(entry.mode)):  # a pipe, for one
            return os_open(self.for_reading(entry), flags & ~(os.O_CREAT | os.O_TRUNC))
        with self._changing(entry) as (entry,):
            if not entry.mode and flags & os.O_CREAT:
                return os_open(self._vacate(entry), flags, mode)
            if flags & os.O_TRUNC or not self.is_large(entry):
                return os_open(self.for_writing(entry, 0 if flags & os.O_TRUNC else None), flags, mode)
        self.tell_of_large(entry)
        if not (flags & os.O_APPEND and flags & os.O_WRONLY):
            return os_open(entry.stored_at, flags & ~WRITE_FLAGS)
        hole = os_open(self._spare_name(), flags | os.O_CREAT, mode)
        os.ftruncate(hole, lstat(entry.stored_at).st_size)  # so that `tell` is right
        return hole

    def is_large(self, entry: Entry) -> bool:
        """Whether this is an original that is too large to copy."""
        return not entry.copy and stat.S_ISREG(entry.mode) and lstat(entry.stored_at).st_size > LARGEST_COPIED

    def tell_of_large(self, entry: Entry) -> None:
        found = lstat(entry.stored_at)
        with contextlib.suppress(FileExistsError):
            mkdir(f"{self.scratch}/spare/told-{found.st_dev}-{found.st_ino}")
            os.write(
                2,
                os.fsencode(
                    f"rematch: {entry.path} is too large to copy ({found.st_size >> 20:,} MiB), so it keeps reading "
                    "as it is: what is appended is dropped, a memory map is private, and any other write fails\n"
                ),
            )

    def for_writing(self, entry: Entry, keep: int | None = None) -> str:
        """The path of a copy that may be changed, with the first `keep` bytes or all. For a new file, its place."""
        with self._changing(entry) as (entry,):
            if entry.copy:
                return entry.copy
            if entry.is_folder:
                return self._own_folder(entry).stored_at
            if not entry.mode and keep is None:
                raise failure(errno.ENOENT)
            if not entry.mode:
                return self._vacate(entry)
            if (keep is None or keep > LARGEST_COPIED) and self.is_large(entry):
                self.tell_of_large(entry)
                raise failure(errno.EROFS)
            draft = self._spare_name()
            _copy(entry.stored_at, draft, keep)
            rename(draft, place := self._place(entry))
            return place

    def mkdir(self, entry: Entry, mode: int = 0o777) -> None:
        with self.making(entry) as place:
            mkdir(place, mode | stat.S_IRWXU)  # The scratch folder must stay removable.

    def symlink(self, target: str, entry: Entry) -> None:
        with self.making(entry) as place:
            symlink(target, place)

    def link(self, source: Entry, entry: Entry) -> None:
        if source.is_folder or not source.mode:
            raise failure(errno.EPERM if source.mode else errno.ENOENT)
        copy = None if self.is_large(source) else self.for_writing(source)
        with self.making(entry) as place:
            if copy:
                link(copy, place, follow_symlinks=False)
            else:
                symlink(_POINTER + source.stored_at, place)

    @contextlib.contextmanager
    def making(self, entry: Entry) -> Iterator[str]:
        """The place at which to create `entry`, which must not exist."""
        if entry.mode:
            raise failure(errno.EEXIST)
        with self._changing(entry) as (entry,):
            if entry.mode:
                raise failure(errno.EEXIST)
            yield self._vacate(entry)

    def remove(self, entry: Entry, is_folder: bool) -> None:
        with self._changing(entry) as (entry,):
            self._check_replaceable(entry, is_folder)
            self._vacate(entry)
            self._hide_original(entry)

    def rename(self, source: Entry, target: Entry) -> None:
        with self._changing(source, target) as (source, target):
            stored_at = source.stored_at
            if source.path == target.path:
                return
            if is_within(target.path, source.path):
                raise failure(errno.EINVAL)
            if target.mode:
                self._check_replaceable(target, source.is_folder)
            if not source.copy:
                symlink(_POINTER + stored_at, stored_at := self._spare_name())
            # A file replaces another in one step, since a rank may be reading it.
            rename(stored_at, self._vacate(target) if source.is_folder else self._place(target))
            self._vacate(source)
            self._hide_original(source)

    def _check_replaceable(self, entry: Entry, is_folder: bool) -> None:
        if is_folder and self.names_in(entry):
            raise failure(errno.ENOTEMPTY)
        if not is_folder and (entry.is_folder or not entry.mode):
            raise failure(errno.EISDIR if entry.mode else errno.ENOENT)

    def _hide_original(self, entry: Entry) -> None:
        behind = entry.parent and entry.parent.original
        if behind is not None and _mode_of(f"{behind}/{os.path.basename(entry.path)}"):
            symlink(_POINTER, self._place(entry))
        self._changes[:] = os.urandom(8)

    def _place(self, entry: Entry) -> str:
        return f"{self._own_folder(entry.parent or self.root).copy}/{os.path.basename(entry.path)}"

    def _vacate(self, entry: Entry) -> str:
        """Its place in the scratch folder, with nothing there."""
        place = self._place(entry)
        if stat.S_ISDIR(mode := _mode_of(place)):
            rename(place, self._spare_name())  # It holds only pointers.
        elif mode:
            unlink(place)
        return place

    def _own_folder(self, folder: Entry) -> Entry:
        if folder.copy:
            return folder
        place = self._place(folder)
        if not stat.S_ISDIR(_mode_of(place)):
            mkdir(draft := self._spare_name())
            symlink(_POINTER + folder.stored_at, f"{draft}/{_POINTER}")
            _copy_attributes(folder.stored_at, draft)
            rename(draft, self._vacate(folder))
            self._changes[:] = os.urandom(8)
        return folder._replace(copy=place)

    def _spare_name(self) -> str:
        return f"{self.scratch}/spare/{os.urandom(8).hex()}"

    @contextlib.contextmanager
    def _changing(self, *entries: Entry) -> Iterator[list[Entry]]:
        """Hold the lock, and look the entries up again: another process may have changed them."""
        with contextlib.ExitStack() as undo:
            if not getattr(self._thread, "has_lock", False):
                lock = undo.enter_context(io.FileIO(f"{self.scratch}/spare/lock", "a"))
                self._thread.has_lock = True
                undo.callback(setattr, self._thread, "has_lock", False)
                fcntl.flock(lock, fcntl.LOCK_EX)
                undo.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # A child forked meanwhile shares the file.
            yield [self.find(entry.path or "/", follow=False) or entry for entry in entries]


def path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
    return readlink(f"/proc/self/fd/{descriptor}")


def _mode_of(path: str) -> int:
    try:
        return lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _pointer_at(path: str) -> str | None:
    try:
        text = readlink(path)
    except OSError:
        return None
    return text[len(_POINTER) :] if text.startswith(_POINTER) else None


def _copy(original: str, copy: str, keep: int | None) -> None:
    if stat.S_ISLNK(_mode_of(original)):
        symlink(readlink(original), copy)
        return
    with io.FileIO(copy, "x") as raw, io.BufferedWriter(raw) as target:
        if keep != 0:
            with io.FileIO(original) as source:
                shutil.copyfileobj(source if keep is None else io.BytesIO(source.read(keep)), target)
    _copy_attributes(original, copy)


def _copy_attributes(original: str, copy: str) -> None:
    found = lstat(original)
    chmod(copy, stat.S_IMODE(found.st_mode) | (stat.S_IRWXU if stat.S_ISDIR(found.st_mode) else 0))
    utime(copy, ns=(found.st_atime_ns, found.st_mtime_ns))

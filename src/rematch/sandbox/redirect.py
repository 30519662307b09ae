"""Python's file functions, made to work on the overlay."""

from __future__ import annotations

import errno
import functools
import inspect
import io
import mmap
import os
import stat
import sys
from collections.abc import Callable
from posix import lstat
from typing import Any, NoReturn

from rematch.sandbox.overlay import LARGEST_COPIED, WRITE_FLAGS, Entry, Overlay, failure, path_of

Deny = Callable[[str], NoReturn]  # ends the command with this reason and the script's line

# Functions that take one path, and whether each follows a symbolic link at its end.
_READERS = {"stat": True, "lstat": False, "readlink": False, "statvfs": True, "pathconf": True}
_READERS |= {"access": True, "getxattr": True, "listxattr": True}
_ATTRIBUTE_WRITERS = dict.fromkeys(("chmod", "chown", "utime", "setxattr", "removexattr", "chflags"), True)
_ATTRIBUTE_WRITERS |= {"lchmod": False, "lchown": False, "lchflags": False, "fchmod": True, "fchown": True}
_MAKERS = ("mkfifo", "mknod")
_UNCHANGED = object()  # a wrapper's answer for a call that the stock function takes as it is


class _Function:
    """Stands in for a builtin function: it binds to no instance, and pickles by its name."""

    def __init__(self, stock: Any, wrapper: Callable[..., Any]) -> None:
        functools.update_wrapper(self, stock)
        self.stock, self.wrapper = stock, wrapper

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        try:
            result = self.wrapper(self.stock, *args, **options)
        except OSError as error:
            paths = [arg for arg in args[:2] if isinstance(arg, str | bytes | os.PathLike)]
            if paths and error.errno:  # as the script spelled them
                error.filename = os.fspath(paths[0])
                if self.stock.__name__ in ("rename", "replace", "link", "symlink"):
                    error.filename2 = os.fspath(paths[-1])
            raise
        return self.stock(*args, **options) if result is _UNCHANGED else result

    def __reduce__(self) -> str:
        return str(self.stock.__name__)


class Redirect:
    """Each wrapper takes the stock function first, and then the script's arguments."""

    def __init__(self, overlay: Overlay, deny: Deny) -> None:
        self.overlay, self.deny = overlay, deny
        self._read_only: set[tuple[int, int]] = set()  # large originals that the script opened for writing

    def install(self) -> None:
        wrappers: dict[str, Callable[..., Any]] = {
            **{name: functools.partial(self._read, follow) for name, follow in _READERS.items()},
            **{name: functools.partial(self._set, follow) for name, follow in _ATTRIBUTE_WRITERS.items()},
            **dict.fromkeys(_MAKERS, self._make),
            **dict.fromkeys(("remove", "unlink", "rmdir"), self._remove),
            **dict.fromkeys(("rename", "replace"), self._rename),
            **dict.fromkeys(("getcwd", "getcwdb"), self._getcwd),
        }
        for name in "open", "truncate", "mkdir", "symlink", "link", "listdir", "scandir", "chdir":
            wrappers[name] = getattr(self, f"_{name}")
        new = [_Function(getattr(os, name), item) for name, item in wrappers.items() if hasattr(os, name)]
        for function in new:  # `shutil` asks these sets what a function can do.
            for kind in "dir_fd", "fd", "follow_symlinks", "effective_ids":
                if function.stock in (able := getattr(os, f"supports_{kind}")):
                    able.add(function)
        _replace_everywhere([*new, _Function(io.open, self._open_file)])
        mmap.mmap = self._private_where_large(mmap.mmap)  # type: ignore[misc]

    def find(self, path: Any, follow: bool = True, dir_fd: int | None = None) -> Entry | None:
        if isinstance(path, str | bytes | os.PathLike):
            return self.overlay.find(os.fsdecode(path), follow, dir_fd)
        return None  # a descriptor, or something that the stock function refuses

    def _read(self, follow: bool, stock: Any, /, path: Any = None, *args: Any, **options: Any) -> Any:
        if type(path) is str and not (args or options) and self.overlay.is_in_untouched_folder(path):
            if not follow:
                return _UNCHANGED
            if stock.__name__ == "stat" and not stat.S_ISLNK((found := lstat(path)).st_mode):
                return found
        try:
            entry = self.find(path, options.get("follow_symlinks", follow), options.get("dir_fd"))
            if entry is None or entry.is_untouched:
                return _UNCHANGED
            return stock(_like(path, self.overlay.for_reading(entry)), *args, **options)
        except OSError:
            if stock.__name__ == "access":
                return False
            raise

    def _set(self, follow: bool, stock: Any, /, *args: Any, **options: Any) -> Any:
        path, *rest = args or [options.pop("path" if "path" in options else "fd")]
        if isinstance(path, int):
            if not (name := path_of(path)).startswith("/") or name.startswith(self.overlay.scratch):
                return _UNCHANGED
            return None  # An original, which was opened for reading.
        entry = self.find(path, options.get("follow_symlinks", follow), options.get("dir_fd"))
        if entry is None:
            return _UNCHANGED
        if not self.overlay.is_large(entry):
            stock(copy := self.overlay.for_writing(entry), *rest, **options)
            if entry.is_folder and stock.__name__ == "chmod":  # The scratch folder must stay removable.
                stock(copy, os.stat(copy).st_mode | stat.S_IRWXU)
        return None

    def _open(self, stock: Any, /, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None) -> Any:
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        entry = self.find(path, not (flags & os.O_NOFOLLOW or is_exclusive), dir_fd)
        if entry is None:
            return _UNCHANGED
        descriptor = self.overlay.open(entry, flags, mode)
        if flags & WRITE_FLAGS and self.overlay.is_large(entry):
            original, opened = os.stat(entry.path), os.fstat(descriptor)
            if os.path.samestat(original, opened) and not flags & os.O_TRUNC:
                self._read_only.add((opened.st_dev, opened.st_ino))
        return descriptor

    def _open_file(self, stock: Any, /, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if isinstance(file, int) or options.get("opener") or len(args) > 5:  # An opener calls `os.open`.
            return _UNCHANGED
        options["opener"] = functools.partial(os.open, mode=0o666)
        opened = stock(file, mode, *args, **options)
        if "+" in mode and self._is_read_only(opened.fileno()):
            buffer = getattr(opened, "buffer", opened)
            raw = getattr(buffer, "raw", buffer)
            raw.truncate = raw.write = lambda *_: self.deny_large(file)
            if "a" in mode:
                raw.write = lambda data: memoryview(data).nbytes
        return opened

    def deny_large(self, path: Any) -> NoReturn:
        self.deny(
            f"this changes {os.fsdecode(path)} in place. It is too large to copy (over {LARGEST_COPIED >> 20} MiB), "
            "and must stay as it is"
        )

    def _is_read_only(self, descriptor: int) -> bool:
        found = os.fstat(descriptor)
        return (found.st_dev, found.st_ino) in self._read_only

    def _private_where_large(self, stock: type[mmap.mmap]) -> type[mmap.mmap]:
        """NumPy's `memmap` opens for writing by default, and is mostly used to read a large dataset."""

        def __new__(kind: Any, fileno: int, length: int, *args: Any, **options: Any) -> Any:
            given = dict(zip(("flags", "prot", "access", "offset"), args, strict=False)) | options
            writes = given.get("access") != mmap.ACCESS_READ and given.get("prot") != mmap.PROT_READ
            if fileno >= 0 and writes and self._is_read_only(fileno):
                # Without MAP_NORESERVE, Linux refuses a private map that is larger than the memory.
                flags = mmap.MAP_PRIVATE | (0x4000 if sys.platform == "linux" else 0)
                given = {"flags": flags, "offset": given.get("offset", 0)}
            return stock.__new__(kind, fileno, length, **given)

        return type("mmap", (stock,), {"__new__": __new__, "__module__": "mmap"})

    def _truncate(self, stock: Any, /, path: Any, length: int) -> Any:
        if (entry := self.find(path)) is None:
            return _UNCHANGED
        if length > LARGEST_COPIED and self.overlay.is_large(entry):
            self.deny_large(path)
        return stock(self.overlay.for_writing(entry, length if entry.mode else None), length)

    def _mkdir(self, stock: Any, /, path: Any, mode: int = 0o777, *, dir_fd: Any = None) -> Any:
        entry = self.find(path, False, dir_fd)
        return _UNCHANGED if entry is None else self.overlay.mkdir(entry, mode)

    def _make(self, stock: Any, /, path: Any, *args: Any, dir_fd: Any = None, **options: Any) -> Any:
        if (entry := self.find(path, False, dir_fd)) is None:
            return _UNCHANGED
        with self.overlay.making(entry) as place:
            return stock(place, *args, **options)

    def _symlink(self, stock: Any, /, src: Any, dst: Any, *_: Any, dir_fd: Any = None, **__: Any) -> Any:
        entry = self.find(dst, False, dir_fd)
        return _UNCHANGED if entry is None else self.overlay.symlink(os.fsdecode(src), entry)

    def _remove(self, stock: Any, /, path: Any, *, dir_fd: Any = None) -> Any:
        entry = self.find(path, False, dir_fd)
        return _UNCHANGED if entry is None else self.overlay.remove(entry, stock.__name__ == "rmdir")

    def _rename(self, stock: Any, /, src: Any, dst: Any, **options: Any) -> Any:
        ends = self._both(src, dst, options)
        return self.overlay.rename(*ends) if ends else _UNCHANGED

    def _link(self, stock: Any, /, src: Any, dst: Any, **options: Any) -> Any:
        ends = self._both(src, dst, options)
        return self.overlay.link(*ends) if ends else _UNCHANGED

    def _both(self, src: Any, dst: Any, options: dict[str, Any]) -> tuple[Entry, Entry] | None:
        source = self.find(src, False, options.get("src_dir_fd"))
        target = self.find(dst, False, options.get("dst_dir_fd"))
        if (source is None) != (target is None):
            raise failure(errno.EXDEV)  # as between two disks: `shutil.move` then copies
        return (source, target) if source and target else None

    def _folder(self, path: Any) -> Entry | None:
        """None if the stock function lists it rightly."""
        if isinstance(path, int):
            path = path_of(path) if stat.S_ISDIR(os.fstat(path).st_mode) else path
        entry = self.find("." if path is None else path)
        return None if entry is None or entry.is_untouched else entry

    def _listdir(self, stock: Any, /, path: Any = None) -> Any:
        folder = self._folder(path)
        return [_like(path, name) for name in self.overlay.names_in(folder)] if folder else _UNCHANGED

    def _scandir(self, stock: Any, /, path: Any = None) -> Any:
        if (folder := self._folder(path)) is None:
            return _UNCHANGED
        start = "" if isinstance(path, int) else "." if path is None else os.fspath(path)
        names = self.overlay.names_in(folder)
        return _Listing(_ListedFile(start, _like(path, name), f"{folder.path}/{name}") for name in names)

    def _chdir(self, stock: Any, /, path: Any) -> Any:
        entry = self.find(path)
        return _UNCHANGED if entry is None else stock(self.working_folder(entry))

    def working_folder(self, entry: Entry) -> str:
        """The real folder where there is one, since other programs read only real files."""
        return entry.path or "/" if entry.original == entry.path else self.overlay.for_reading(entry)

    def _getcwd(self, stock: Any, /) -> Any:
        return _like(real := stock(), self.overlay.as_seen(os.fsdecode(real)))


class _ListedFile:
    """`os.DirEntry`, which Python code cannot instantiate."""

    def __init__(self, folder: Any, name: Any, whole_path: str) -> None:
        self.name, self.path, self._whole_path = name, os.path.join(folder, name), whole_path

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole_path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._whole_path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._whole_path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._whole_path) and (follow_symlinks or not self.is_symlink())


class _Listing:
    """What `os.scandir` returns."""

    def __init__(self, files: Any) -> None:
        self._files = files

    def __iter__(self) -> _Listing:
        return self

    __enter__ = __iter__

    def __next__(self) -> Any:
        return next(self._files)

    def close(self, *_: object) -> None:
        self._files.close()

    __exit__ = close


def _like(given: Any, path: str) -> Any:
    """Functions that are given bytes answer in bytes."""
    return os.fsencode(path) if isinstance(given, bytes) else path


def _replace_everywhere(functions: list[_Function]) -> None:
    """Also in the modules and classes that have bound a function already, as `importlib` and `pathlib` have."""
    new = {id(function.stock): function for function in functions}
    modules = [
        module
        for name, module in list(sys.modules.items())
        if inspect.ismodule(module) and not name.startswith("rematch.sandbox")
    ]
    classes = {id(kind): kind for module in modules for kind in vars(module).values() if type(kind) is type}
    for owner in *modules, *classes.values():
        for name, value in list(vars(owner).items()):
            if function := new.get(id(value.__func__ if type(value) is staticmethod else value)):
                setattr(owner, name, function)

"""Libraries whose native code opens a file by its name: each is handed the file's place in the overlay.

The supervisor would catch their writes, but not their reads, and it does not run on every system.
"""

from __future__ import annotations

import functools
import os
import sys
import urllib.parse
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from rematch._support.patching import after_import
from rematch.sandbox.redirect import Redirect

_READS, _CHANGES, _REPLACES = "r", "r+", "w"


class _Opener(NamedTuple):
    name: str  # in its module
    at: int  # the path's position among the arguments
    keyword: str
    mode: str  # as `open` has it
    mode_keyword: str = ""  # of the argument after the path, where that gives another mode


_OPENERS = {
    "torch": [
        _Opener("_C.PyTorchFileWriter.__init__", 1, "", _REPLACES),
        _Opener("_C.PyTorchFileReader.__init__", 1, "", _READS),
        _Opener("distributed.FileStore.__init__", 1, "file_name", _CHANGES),
        _Opener("from_file", 0, "filename", _READS, "shared"),
        _Opener("UntypedStorage.from_file", 0, "filename", _READS, "shared"),
        _Opener("_C.ScriptModule.save", 1, "filename", _REPLACES),
        _Opener("_C.ScriptFunction.save", 1, "filename", _REPLACES),
        _Opener("_C.import_ir_module", 1, "", _READS),
    ],
    "safetensors": [
        _Opener("serialize_file", 1, "filename", _REPLACES),
        _Opener("safe_open", 0, "filename", _READS),
    ],
    "tokenizers": [
        _Opener("Tokenizer.save", 1, "path", _REPLACES),
        _Opener("Tokenizer.from_file", 0, "path", _READS),
    ],
    "sentencepiece": [_Opener("SentencePieceProcessor.LoadFromFile", 1, "arg", _READS)],
    "pyarrow": [
        _Opener("memory_map", 0, "path", _READS, "mode"),
        _Opener("OSFile", 0, "path", _READS, "mode"),
        _Opener("input_stream", 0, "source", _READS),
        _Opener("output_stream", 0, "source", _REPLACES),
        _Opener("create_memory_map", 0, "path", _REPLACES),
    ],
    "pyarrow.parquet": [
        _Opener("ParquetWriter.__init__", 1, "where", _REPLACES),
        _Opener("ParquetFile.__init__", 1, "source", _READS),
        _Opener("read_table", 0, "source", _READS),
    ],
    "pyarrow.feather": [
        _Opener("write_feather", 1, "dest", _REPLACES),
        _Opener("read_table", 0, "source", _READS),
    ],
    "pyarrow.csv": [
        _Opener("write_csv", 1, "output_file", _REPLACES),
        _Opener("read_csv", 0, "input_file", _READS),
    ],
    "h5py": [_Opener("File.__init__", 1, "name", _READS, "mode")],
    "cv2": [_Opener("imwrite", 0, "filename", _REPLACES), _Opener("imread", 0, "filename", _READS)],
}


def redirect_libraries(forever: ExitStack, files: Redirect) -> None:
    for module, openers in _OPENERS.items():
        after_import(forever, module, functools.partial(_redirect, files, module, openers))
    after_import(forever, "sqlite3", functools.partial(_redirect_sqlite, files))


def _redirect(files: Redirect, module: str, openers: Sequence[_Opener]) -> None:
    for opener in openers:
        *owners, name = opener.name.split(".")
        owner: Any = sys.modules[module]
        for part in owners:
            owner = getattr(owner, part, None)
        if owner is not None and hasattr(owner, name):
            wrapper = _wrapped(files, opener, getattr(owner, name))
            setattr(
                owner, name, staticmethod(wrapper) if isinstance(owner, type) and not opener.at else wrapper
            )


def _wrapped(files: Redirect, opener: _Opener, stock: Any) -> Callable[..., Any]:
    @functools.wraps(stock, updated=())
    def wrapper(*given: Any, **options: Any) -> Any:
        args, at = list(given), opener.at
        mode = opener.mode
        if opener.mode_keyword:
            asked = args[at + 1] if len(args) > at + 1 else options.get(opener.mode_keyword)
            mode = asked if isinstance(asked, str) else _CHANGES if asked else mode
        if len(args) > at:
            args[at] = _place(files, args[at], mode)
        elif opener.keyword in options:
            options[opener.keyword] = _place(files, options[opener.keyword], mode)
        return stock(*args, **options)

    return wrapper


def _place(files: Redirect, path: Any, mode: str) -> Any:
    is_path = isinstance(path, str | os.PathLike) and "://" not in os.fsdecode(path)
    if not is_path or (entry := files.find(path)) is None:
        return path
    if mode in (_READS, "rb"):
        return path if entry.is_untouched else files.overlay.for_reading(entry)
    if mode.startswith("w") or not entry.mode:
        return files.overlay.for_writing(entry, 0)
    if files.overlay.is_large(entry):
        files.deny_large(path)
    return files.overlay.for_writing(entry)


def _redirect_sqlite(files: Redirect) -> None:
    """SQLite opens every database for writing, and keeps its newest rows in files beside it."""
    library: Any = sys.modules["sqlite3"]
    stock = library.connect

    def keep_to_one_file(action: int, name: str | None, *_: object) -> int:
        """ATTACH and VACUUM INTO name their file in SQL, where it cannot be redirected."""
        if action == library.SQLITE_ATTACH and name not in ("", ":memory:"):
            files.deny(f"SQLite would open {name} for writing, which cannot be redirected")
        return int(library.SQLITE_OK)

    @functools.wraps(stock)
    def connect(database: Any, *args: Any, **options: Any) -> Any:
        name, query = os.fsdecode(database), ""
        if options.get("uri") and name.startswith("file:"):
            address = urllib.parse.urlsplit(name)
            name, query = urllib.parse.unquote(address.path), address.query
        if name not in ("", ":memory:") and "mode=memory" not in query and (entry := files.find(name)):
            if files.overlay.is_large(entry):
                files.overlay.tell_of_large(entry)
                name, query = entry.stored_at, "immutable=1"
            else:
                for ending in "-wal", "-journal":
                    if os.path.exists(entry.path + ending):
                        _place(files, entry.path + ending, _CHANGES)
                name = _place(files, name, _CHANGES)
            database, options["uri"] = f"file:{urllib.parse.quote(name)}?{query}", True
        connection = stock(database, *args, **options)
        connection.set_authorizer(keep_to_one_file)
        return connection

    library.connect = library.dbapi2.connect = connect

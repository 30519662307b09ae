"""Python's bytecode may outlive the command: without it, a fresh installation would compile torch at every start."""

from __future__ import annotations

import contextlib
import os
import shutil
from importlib.machinery import SourceFileLoader
from typing import Any

from rematch.sandbox.overlay import Overlay


def collect(overlay: Overlay) -> None:
    """In the script's process, which may write only to the scratch folder."""

    def set_data(loader: Any, path: str, data: bytes, **_: Any) -> None:
        with contextlib.suppress(OSError):
            if (source := overlay.find(loader.path)) and source.is_untouched:
                place = f"{overlay.scratch}/bytecode{os.path.abspath(path)}"
                os.makedirs(os.path.dirname(place), exist_ok=True)
                with open(draft := f"{place}.{os.getpid()}", "wb") as file:
                    file.write(data)
                os.replace(draft, place)

    SourceFileLoader.set_data = set_data  # type: ignore[method-assign,assignment]


def keep(scratch: str) -> None:
    """In the command's process, at its end."""
    root = f"{scratch}/bytecode"
    for folder, _, names in os.walk(root):
        for name in (name for name in names if name.endswith(".pyc")):
            target = os.path.join(folder.removeprefix(root), name)
            with contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                os.replace(shutil.move(os.path.join(folder, name), f"{target}.{os.getpid()}"), target)

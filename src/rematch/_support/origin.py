"""Whose code a file holds: the user's, a library's, or the platform's (torch, Python, rematch)."""

import enum
import functools
import json
import os
import sys
import sysconfig
import urllib.parse
from collections.abc import Iterable
from pathlib import Path
from traceback import FrameSummary, extract_tb


class Origin(enum.IntEnum):
    USER = 0
    LIBRARY = 1
    PLATFORM = 2


_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_SCRIPTS = sysconfig.get_path("scripts") + os.sep
_PLATFORM_PACKAGES = sys.stdlib_module_names | {"torch", "functorch", "numpy", "rematch", "typing_extensions"}


@functools.cache
def of_file(name: str) -> Origin:
    if name.startswith((_OWN, "<frozen", "<eval_with_key")) or "torchinductor_" in name:
        return Origin.PLATFORM
    parts = name.split(os.sep)
    for folder in ("site-packages", "dist-packages"):
        if folder in parts[:-1]:
            return Origin.PLATFORM if parts[parts.index(folder) + 1] in _PLATFORM_PACKAGES else Origin.LIBRARY
    torch_file = getattr(sys.modules.get("torch"), "__file__", None)
    if name.startswith(_STANDARD) or (torch_file and name.startswith(os.path.dirname(torch_file) + os.sep)):
        return Origin.PLATFORM
    return Origin.LIBRARY if name.startswith(_SCRIPTS) or _is_installed(name) else Origin.USER


def _is_installed(name: str) -> bool:
    """For a library in a folder of another name, as `pip install --target` makes."""
    folders = (os.path.join(name, "") for name in sys.path if isinstance(name, str) and name)
    return any(
        name.startswith(folder) and name[len(folder) :].split(os.sep)[0] in _installed_in(folder)
        for folder in folders
    )


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    records = Path(folder).glob("*.dist-info/RECORD")
    lines = (line for record in records for line in record.read_text(errors="replace").splitlines())
    return frozenset(line.partition(",")[0].partition("/")[0] for line in lines)


def last_user_line(frames: Iterable[FrameSummary]) -> str:
    """The last of the user's own lines, as the start of a message. Empty if there is none."""
    users = [frame for frame in frames if of_file(frame.filename) is Origin.USER]
    return (
        f"{os.path.relpath(users[-1].filename)}:{users[-1].lineno}\n    {users[-1].line}\n" if users else ""
    )


def error_key(error: BaseException) -> str:
    """Equal for two runs of a script that fail in the same way."""
    lines = last_user_line(extract_tb(error.__traceback__)).splitlines()
    return type(error).__name__ + "".join(f" at {line}" for line in lines[:1])


def is_platform_module(name: object) -> bool:
    """Whether the module called `name` belongs to torch, NumPy, rematch or the standard library."""
    return (
        isinstance(name, str) and name.partition(".")[0] in _PLATFORM_PACKAGES and not is_users_module(name)
    )


def is_users_module(name: str) -> bool:
    """By where its file lies: a user's file may bear the name of any library."""
    package = name.partition(".")[0]
    file = getattr(sys.modules.get(package), "__dict__", {}).get("__file__")
    return isinstance(file, str) and _is_users(package, file)


@functools.cache
def _is_users(package: str, file: str) -> bool:
    """A library that was installed with `pip install -e` lies outside `site-packages`, and is still a library."""
    if of_file(file) is not Origin.USER:
        return False
    from importlib import metadata

    sources = (found.read_text("direct_url.json") for found in metadata.distributions(name=package))
    folders = (
        urllib.parse.unquote(json.loads(text)["url"]).removeprefix("file://") for text in sources if text
    )
    return not any(file.startswith(os.path.join(folder, "")) for folder in folders)

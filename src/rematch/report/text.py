"""The small pieces of terminal text: colour, counts, ranks and file names."""

from __future__ import annotations

import os
import re
from itertools import groupby
from typing import TextIO

_COLOURS = {"error": "1;31", "note": "1;33", "frame": "1;34", "strong": "1", "help": "1;32"}
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def plain(text: str) -> str:
    """Users' names and source must not be able to move the cursor or start a line."""
    return _CONTROL.sub(lambda found: " " if found[0] == "\t" else repr(found[0])[1:-1], text)


def paint(text: str, style: str, colour: bool) -> str:
    return f"\033[{_COLOURS[style]}m{text}\033[0m" if colour else text


def file_name(file: str) -> str:
    installed = re.split(r"[/\\](?:site|dist)-packages[/\\]", file)[-1]
    try:
        nearby = os.path.relpath(file)
    except (OSError, ValueError):
        nearby = file
    return installed if installed != file else file if nearby.startswith("..") else nearby


def ranks(numbers: list[int]) -> str:
    runs = [
        [number for _, number in run]
        for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    return f"rank{'s' * (len(numbers) != 1)} " + ", ".join(
        f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs
    )


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def unit(count: float) -> tuple[str, int]:
    units = (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10))
    return next((found for found in units if count >= found[1]), ("B", 1))


def size(count: float) -> str:
    name, scale = unit(count)
    return f"{count / scale:,.{int(scale > 1)}f} {name}"


def duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"

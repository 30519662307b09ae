"""Sizes of memory, as users write them."""

import re

_UNITS = {"": 1, "b": 1}
_UNITS |= {f"{letter}b": 1000**power for power, letter in enumerate("kmgt", 1)}
_UNITS |= {f"{letter}ib": 1024**power for power, letter in enumerate("kmgt", 1)}


def read_bytes(size: object, examples: str = "44GiB, 40GB or 512MiB") -> int:
    """A number of bytes, or text such as `44GiB` or `40 GB`."""
    count = size
    if isinstance(size, str):
        match = re.fullmatch(r"(\d+\.?\d*(?:e\d{1,2})?)\s*([a-z]*)", size.strip().lower())
        if match is None or match[2] not in _UNITS:
            raise ValueError(f"cannot read the memory size {size!r}: write it like {examples}")
        count = float(match[1]) * _UNITS[match[2]]
    if not isinstance(count, int | float) or not 1024 <= count < 1 << 60:
        raise ValueError(f"a memory of {size!r} is not plausible: give bytes, or a unit as in 44GiB")
    return int(count)


def read_budget(size: object) -> int | float | None:
    """Bytes as an int, a share of the device as a float, or None for `auto`."""
    text = size.strip().lower() if isinstance(size, str) else ""
    if text == "auto":
        return None
    if match := re.fullmatch(r"(\d+\.?\d*)\s*%", text):
        if not 0 < float(match[1]) <= 100:
            raise ValueError(f"a share of the memory lies above 0% and at most at 100%, not at {size}")
        return float(match[1]) / 100
    return read_bytes(size, "70GiB, 90% or auto")

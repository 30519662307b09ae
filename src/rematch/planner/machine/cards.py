"""The table of GPUs, which imports without torch. docs/planner.md gives its sources."""

import re
from typing import NamedTuple

_PCIE3, _PCIE4, _PCIE5 = 16, 32, 64  # GB/s, one way, over 16 lanes


class Card(NamedTuple):
    """The maker's figures, but for `measured`. Rates are dense TFLOP/s and GB/s one way."""

    mebibytes: int
    float32: float
    tf32: float
    half: float
    measured: float  # in a published test of large 16-bit matrix products
    bandwidth: float
    link: float  # to its neighbours
    host_link: float  # to main memory
    processors: int  # streaming multiprocessors, or AMD's compute units
    capability: tuple[int, int] | None  # CUDA's
    throttles: bool = False  # its power limit lowers its clock under a lasting load


CARDS = {
    "A40": Card(45 << 10, 37.4, 74.8, 149.7, 119, 696, _PCIE4, _PCIE4, 84, (8, 6)),
    "A10G": Card(45 << 9, 35, 35, 70, 56, 600, _PCIE4, _PCIE4, 80, (8, 6)),
    "A6000": Card(48 << 10, 38.7, 77.4, 154.8, 123, 768, _PCIE4, _PCIE4, 84, (8, 6)),
    "A100": Card(40 << 10, 19.5, 156, 312, 271, 1555, 300, _PCIE4, 108, (8, 0)),
    "A100-80GB": Card(80 << 10, 19.5, 156, 312, 271, 2039, 300, _PCIE4, 108, (8, 0)),
    "H100": Card(80 << 10, 66.9, 494.7, 989.4, 795, 3350, 450, _PCIE5, 132, (9, 0), throttles=True),
    "H200": Card(140 << 10, 66.9, 494.7, 989.4, 795, 4800, 450, _PCIE5, 132, (9, 0), throttles=True),
    "B200": Card(179 << 10, 80, 1125, 2250, 1696, 8000, 900, _PCIE5, 148, (10, 0), throttles=True),
    "MI300X": Card(196592, 163.4, 653.7, 1307, 668, 5300, 448, _PCIE5, 304, None, throttles=True),
    "L4": Card(45 << 9, 30.3, 60, 121, 91, 300, _PCIE4, _PCIE4, 58, (8, 9), throttles=True),
    "L40S": Card(45 << 10, 91.6, 183, 362, 269, 864, _PCIE4, _PCIE4, 142, (8, 9), throttles=True),
    "T4": Card(15 << 10, 8.1, 8.1, 65, 42, 320, _PCIE3, _PCIE3, 40, (7, 5), throttles=True),
    "V100": Card(16 << 10, 15.7, 15.7, 125, 86, 900, 150, _PCIE3, 80, (7, 0)),
    "V100-32GB": Card(32 << 10, 15.7, 15.7, 125, 86, 900, 150, _PCIE3, 80, (7, 0)),
    "RTX3090": Card(24 << 10, 35.6, 35.6, 71, 76, 936, _PCIE4, _PCIE4, 82, (8, 6)),
    "RTX4090": Card(24 << 10, 82.6, 82.6, 165.2, 165, 1008, _PCIE4, _PCIE4, 128, (8, 9)),
    "RTX5090": Card(32 << 10, 104.8, 104.8, 209.5, 236, 1792, _PCIE5, _PCIE5, 170, (12, 0)),
}
_OTHER_NAMES = {"A10040GB": "A100", "H10080GB": "H100", "V10016GB": "V100", "RTXA6000": "A6000"}
_OTHER_NAMES |= {number: f"RTX{number}" for number in ("3090", "4090", "5090")}


def table_name(gpu: str) -> str | None:
    """Reads the names that drivers report too, such as `Tesla V100-SXM2-16GB`."""
    key = re.sub(r"NVIDIA|GEFORCE|TESLA|AMD|INSTINCT|SXM\d?|HBM\dE?|[^A-Z0-9]", "", gpu.upper())
    return {name.replace("-", ""): name for name in CARDS}.get(key) or _OTHER_NAMES.get(key)


def read_card(gpu: str) -> str:
    """Its name in the table."""
    name = table_name(gpu)
    if name is None:
        raise ValueError(
            f"unknown GPU {gpu!r}: choose from {', '.join(CARDS)}, cuda or cpu. For another card, name the "
            "nearest and set --memory, --tflops and --bandwidth"
        )
    return name


def default_precision(gpu: str) -> str:
    """Cards before Ampere have no tensor cores for bfloat16."""
    if gpu.lower() == "cpu":
        return "32-true"
    name = table_name(gpu)
    capability = CARDS[name].capability if name else None
    return "16-mixed" if capability and capability < (8, 0) else "bf16-mixed"

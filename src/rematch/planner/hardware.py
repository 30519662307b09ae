"""The rates of a device, and the time that an op takes at them. docs/planner.md gives the table's sources."""

import math
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from rematch.planner.kernels import AttentionKernels
from rematch.planner.measure.tape import OpCost


class _Datasheet(NamedTuple):
    mebibytes: int
    float32: float  # TFLOP/s, dense
    tf32: float
    half: float
    bandwidth: float  # GB/s
    link: float  # GB/s to its neighbours, one way


_LINKS = {"pcie": 32.0, "nvlink": 300.0, "infiniband": 200.0, "ethernet": 12.5}  # the last two: a node's
_GPUS = {
    "A40": _Datasheet(45 << 10, 37.4, 74.8, 149.7, 696, _LINKS["pcie"]),
    "A10G": _Datasheet(45 << 9, 35.0, 35.0, 70.0, 600, _LINKS["pcie"]),
    "A100": _Datasheet(40 << 10, 19.5, 156.0, 312.0, 1555, 300),
    "A100-80GB": _Datasheet(80 << 10, 19.5, 156.0, 312.0, 2039, 300),
    "H100": _Datasheet(80 << 10, 66.9, 494.7, 989.4, 3350, 450),
    "H200": _Datasheet(140 << 10, 66.9, 494.7, 989.4, 4800, 450),
    "RTX4090": _Datasheet(24 << 10, 82.6, 82.6, 165.2, 1008, _LINKS["pcie"]),
}
_OTHER_NAMES = {"A10040GB": "A100", "H10080GB": "H100", "4090": "RTX4090"}
_REACHED = 0.75  # the share of every datasheet rate that is assumed to be reached
_LAUNCH_SECONDS = 5e-6
_DEVICES_IN_A_NODE = 8


@dataclass(frozen=True)
class Hardware:
    """Rates are those that are reached, in FLOP/s and bytes/s."""

    name: str
    cuda: bool
    memory: int
    float32: float
    tf32: float
    half: float
    bandwidth: float
    link: float
    op_seconds: float  # what any op costs, however small
    # Python's own work, for a call from torch into a hook and for a checkpoint. A GPU computes meanwhile.
    hook_seconds: float = 0.0
    region_seconds: float = 0.0
    attention: float | None = None  # where it was timed apart from matrix products
    calibrated: bool = False
    kernels: AttentionKernels = AttentionKernels.FLASH

    @property
    def before_ampere(self) -> bool:
        return self.kernels is AttentionKernels.EFFICIENT

    @property
    def workspace(self) -> int:
        """cuBLAS takes a workspace for the forward's thread and one for the backward's."""
        each = 32 << 20 if re.search("H[12]00", self.name) else (8 << 20) + (128 << 10)
        return 2 * each if self.cuda else 0

    def seconds(self, op: OpCost) -> float:
        if not op.moved:
            return 0.0
        if self.attention and op.name.startswith("_scaled_dot_product"):
            rate = self.attention
        elif op.half:
            rate = self.half
        elif op.name.startswith("convolution") or torch.get_float32_matmul_precision() != "highest":
            rate = self.tf32
        else:
            rate = self.float32
        return self.op_seconds + max(op.flops / rate, op.moved / self.bandwidth)


def from_table(gpu: str) -> Hardware:
    name = table_name(gpu)
    if name is None:
        raise ValueError(
            f"unknown GPU {gpu!r}: choose from {', '.join(_GPUS)}, cuda or cpu. For another card, name the "
            "nearest and set --memory, --tflops and --bandwidth"
        )
    sheet = _GPUS[name]
    flops = [rate * 1e12 * _REACHED for rate in (sheet.float32, sheet.tf32, sheet.half)]
    return Hardware(
        name=name,
        cuda=True,
        memory=sheet.mebibytes << 20,
        float32=flops[0],
        tf32=flops[1],
        half=flops[2],
        bandwidth=sheet.bandwidth * 1e9 * _REACHED,
        link=sheet.link * 1e9 * _REACHED,
        op_seconds=_LAUNCH_SECONDS,
    )


def table_name(gpu: str) -> str | None:
    key = re.sub(r"NVIDIA|GEFORCE|SXM\d?|HBM\dE?|[^A-Z0-9]", "", gpu.upper())
    return {name.replace("-", ""): name for name in _GPUS}.get(key) or _OTHER_NAMES.get(key)


def overridden(
    hardware: Hardware,
    devices: int,
    interconnect: str | float | None,
    tflops: float | None,
    bandwidth: float | None,
    node_devices: int = _DEVICES_IN_A_NODE,
) -> Hardware:
    if tflops is not None:
        rate = _positive("tflops", tflops) * 1e12
        hardware = replace(hardware, float32=rate, tf32=rate, half=rate, attention=None)
    if bandwidth is not None:
        hardware = replace(hardware, bandwidth=_positive("bandwidth", bandwidth) * 1e9)
    if interconnect is None:
        between_nodes = _LINKS["infiniband"] * 1e9 * _REACHED if devices > node_devices else math.inf
        return replace(hardware, link=min(hardware.link, between_nodes))
    name = str(interconnect).strip().lower()
    if name in _LINKS:
        link = _LINKS[name] * 1e9 * _REACHED
        return replace(
            hardware, link=max(link, hardware.link) if name == "nvlink" and hardware.cuda else link
        )
    setting = f"interconnect, unless it is one of {', '.join(_LINKS)},"
    return replace(hardware, link=_positive(setting, str(interconnect).removesuffix("GB/s")) * 1e9)


def _positive(setting: str, value: str | float) -> float:
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not 1e-6 < number < 1e9:
        raise ValueError(f"{setting} must be a positive number, not {value!r}")
    return number

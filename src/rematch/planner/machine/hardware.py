"""The rates of a device, and the time that an op takes at them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from rematch.planner.machine.cards import CARDS, read_card
from rematch.planner.machine.fitted import FIT, Fit
from rematch.planner.machine.kernels import AttentionKernels
from rematch.planner.measure.tape import OpCost
from rematch.planner.question.options import read_rate

# Assumed, not fitted.
_LINKS = {"pcie": 32.0, "nvlink": 300.0, "infiniband": 200.0, "ethernet": 12.5}  # the last two: a node's
_LINK_SHARE = 0.75  # of a link's nominal rate
_COPY_SHARE = 0.9  # of the memory's nominal rate
_ATTENTION_SHARE = 0.55  # FlashAttention-2's published rates, against those of matrix products
_LAUNCH_SECONDS = 5e-6
_HOP_SECONDS = 5e-6
_TILE = 128  # the side of the square of results that one processor computes at a time
_SLOW_KERNEL = 0.5  # the rate of unaligned products and of memory-efficient attention, against the best


@dataclass(frozen=True)
class Hardware:
    """Rates are those that are reached, in FLOP/s and bytes/s. The defaults describe a CPU."""

    name: str
    cuda: bool
    memory: int
    float32: float
    tf32: float
    half: float
    attention: float  # as a share of the products' rate
    bandwidth: float
    link: float  # the slowest between any two of the job's devices
    node_link: float  # between those of one node
    op_seconds: float  # what any op costs the device, however small
    host_link: float = math.inf  # to main memory
    hop_seconds: float = 0.0  # a ring's latency from one device to the next
    processors: int = 1
    irregular: float = math.inf  # these three are explained in `Fit`
    unhidden: float = 1.0
    host_op_seconds: float = 0.0
    # Python's own work on a CPU, for a call from torch into a hook and for a checkpoint.
    hook_seconds: float = 0.0
    region_seconds: float = 0.0
    calibrated: bool = False
    kernels: AttentionKernels = AttentionKernels.FLASH

    @property
    def workspace(self) -> int:
        """cuBLAS takes a workspace for the forward's thread and one for the backward's."""
        each = 32 << 20 if re.search("[HB][12]00|MI300", self.name) else (8 << 20) + (128 << 10)
        return 2 * each if self.cuda else 0

    def seconds(self, op: OpCost) -> float:
        """A GPU's kernel pays for its bytes besides its FLOPs, which is what slows narrow products."""
        if not op.moved:
            return 0.0
        moving = op.moved / min(
            self.bandwidth, self.irregular * self.processors if op.irregular else math.inf
        )
        computing = op.flops / self._rate(op) if op.flops else 0.0
        return self.op_seconds + (computing + moving if self.cuda else max(computing, moving))

    def host_seconds(self, ops: Sequence[OpCost]) -> float:
        """To launch them, views included. The tape's nameless marks are no ops."""
        return self.host_op_seconds * sum(bool(op.name) for op in ops)

    def _rate(self, op: OpCost) -> float:
        attends = op.name.startswith("_scaled_dot_product")
        if op.half:
            emulated = op.bfloat16 and self.kernels is AttentionKernels.EFFICIENT
            rate = self.float32 if emulated else self.half
        elif op.name.startswith("convolution") or torch.get_float32_matmul_precision() != "highest":
            rate = self.tf32
        else:
            rate = self.float32
        if attends:
            rate *= self.attention * (_SLOW_KERNEL if "efficient" in op.name else 1)
        if not (self.cuda and op.shape):
            return rate
        count, rows, columns, depth = op.shape
        if op.half and not attends and (columns % 8 or depth % 8):
            rate *= _SLOW_KERNEL
        # Processors take tiles in waves, and the last wave is half empty on average. Given fewer tiles
        # than that, kernels split them further.
        tiles = count * math.ceil(rows / _TILE) * (1 if attends else math.ceil(columns / _TILE))
        return rate * tiles / (tiles + min(tiles, self.processors / 2))


def from_table(gpu: str, fit: Fit = FIT) -> Hardware:
    name = read_card(gpu)
    card = CARDS[name]
    reached = 1e12 * card.measured / card.half * (fit.throttled_products if card.throttles else fit.products)
    return Hardware(
        name=name,
        cuda=True,
        memory=card.mebibytes << 20,
        float32=card.float32 * reached,
        tf32=card.tf32 * reached,
        half=card.half * reached,
        attention=_ATTENTION_SHARE,
        bandwidth=card.bandwidth * 1e9 * _COPY_SHARE,
        link=card.link * 1e9 * _LINK_SHARE,
        node_link=card.link * 1e9 * _LINK_SHARE,
        op_seconds=_LAUNCH_SECONDS,
        host_link=card.host_link * 1e9 * _LINK_SHARE,
        hop_seconds=_HOP_SECONDS,
        processors=card.processors,
        irregular=fit.irregular,
        unhidden=fit.unhidden,
        host_op_seconds=fit.host_op_seconds,
        kernels=AttentionKernels.of(card.capability),
    )


def overridden(
    hardware: Hardware,
    devices: int,
    interconnect: str | float | None,
    tflops: float | None,
    bandwidth: float | None,
    node_devices: int,
) -> Hardware:
    """With several nodes, `interconnect` is the link between them."""
    if tflops is not None:
        rate = read_rate("tflops", tflops) * 1e12
        hardware = replace(hardware, float32=rate, tf32=rate, half=rate)
    if bandwidth is not None:
        hardware = replace(hardware, bandwidth=read_rate("bandwidth", bandwidth) * 1e9)
    several_nodes = devices > node_devices
    if interconnect is not None:
        link = _read_link(interconnect, hardware)
    else:
        link = min(hardware.link, _read_link("infiniband", hardware)) if several_nodes else hardware.link
    return replace(hardware, link=link, node_link=max(link, hardware.link) if several_nodes else link)


def _read_link(interconnect: str | float, hardware: Hardware) -> float:
    name = str(interconnect).strip().lower()
    if name in _LINKS:
        link = _LINKS[name] * 1e9 * _LINK_SHARE
        return max(link, hardware.link) if name == "nvlink" and hardware.cuda else link
    setting = f"interconnect, unless it is one of {', '.join(_LINKS)},"
    return read_rate(setting, str(interconnect).removesuffix("GB/s")) * 1e9

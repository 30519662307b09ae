"""The training job that is planned for, read from the user's settings and checked."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rematch.planner.parallelism.base import Parallelism
from rematch.planner.parallelism.fsdp import Fsdp1, Fsdp2, Hsdp1, Hsdp2
from rematch.planner.parallelism.replicated import Ddp, SingleDevice
from rematch.planner.parallelism.zero import Zero, Zero1, Zero2, Zero3
from rematch.planner.parallelism.zero_config import ZeroSettings, read_zero_config
from rematch.planner.question.options import OFFLOADS, check_counts, one_of, read_strategy
from rematch.planner.question.precision import PRECISIONS, Dtypes, Precision

_STRATEGIES: dict[str, type[Parallelism]] = {
    kind.name: kind for kind in (SingleDevice, Ddp, Fsdp1, Fsdp2, Hsdp1, Hsdp2, Zero1, Zero2, Zero3)
}
_NODE_DEVICES = 8
_LARGEST_MICRO_BATCH = 4096  # when no global batch bounds it


@dataclass(frozen=True)
class Job:
    """How the model is trained, whatever the hardware. `global_batch` divides evenly among the devices."""

    parallelism: Parallelism
    precision: Precision
    global_batch: int | None  # None for no gradient accumulation
    offload: tuple[str, ...] = ()  # what is kept in main memory
    node_devices: int = 1

    @property
    def default_headroom(self) -> float:
        return self.parallelism.headroom

    @property
    def devices(self) -> int:
        return self.parallelism.devices

    @property
    def dtypes(self) -> Dtypes:
        return self.parallelism.dtypes(self.precision)

    def accumulation(self, micro_batch: int) -> int:
        return self.global_batch // (self.devices * micro_batch) if self.global_batch else 1

    def micro_batches(self, fixed: int | None) -> list[int]:
        """The sizes worth trying, smallest first."""
        if self.global_batch is None:
            return [fixed] if fixed else [1 << power for power in range(_LARGEST_MICRO_BATCH.bit_length())]
        share = self.global_batch // self.devices
        if fixed and share % fixed:
            raise ValueError(f"a micro-batch of {fixed} does not divide each device's {share} samples a step")
        small = [size for size in range(1, math.isqrt(share) + 1) if share % size == 0]
        sizes = sorted({*small, *(share // size for size in small)})
        spaced = sizes[:1]
        for size in sizes[1:]:
            if size >= 1.2 * spaced[-1]:
                spaced.append(size)
        return [fixed] if fixed else spaced


def read_job(
    devices: int,
    strategy: str | Mapping[str, Any] | None,
    precision: str,
    no_sync: bool,
    global_batch: int | None,
    offload: Iterable[str] = (),
    node_devices: int | None = None,
) -> Job:
    """`strategy` is a name or a DeepSpeed configuration."""
    check_counts(devices=devices, global_batch=global_batch, node_devices=node_devices)
    node_devices = min(devices, node_devices or _NODE_DEVICES)
    names = [offload] if isinstance(offload, str) else offload
    asked = frozenset(one_of("offload", name, OFFLOADS) for name in names)
    settings = ZeroSettings()
    if isinstance(strategy, Mapping):
        config = read_zero_config(strategy)
        name, settings, asked = f"zero{config.stage}", config.settings, asked | config.offload
    else:
        name = read_strategy(strategy) if strategy else _default_strategy(devices, asked)
    parallelism = _parallelism(name, devices, node_devices, no_sync, settings)
    if global_batch is not None and global_batch % devices:
        raise ValueError(f"a global batch of {global_batch} cannot be split evenly over {devices} devices")
    offloaded = asked | parallelism.offloaded(asked - {"inputs"})
    return Job(
        parallelism,
        PRECISIONS[one_of("precision", precision, PRECISIONS)],
        global_batch,
        tuple(offload for offload in OFFLOADS if offload in offloaded),
        node_devices,
    )


def _default_strategy(devices: int, offload: frozenset[str]) -> str:
    if offload - {"inputs"}:
        return Zero3.name if "weights" in offload else Zero2.name
    return SingleDevice.name if devices == 1 else Fsdp1.name


def _parallelism(
    name: str, devices: int, node_devices: int, no_sync: bool, settings: ZeroSettings
) -> Parallelism:
    kind = _STRATEGIES[name]
    if issubclass(kind, Zero):  # the stage decides when gradients are reduced
        return kind(devices, kind is Zero1, settings)
    if (kind is SingleDevice) != (devices == 1):
        raise ValueError(
            f"strategy {name} does not go with {devices} device(s): single is for one, ZeRO for any number, "
            "and the rest for more"
        )
    if issubclass(kind, Hsdp1 | Hsdp2):
        if devices % node_devices:
            raise ValueError(f"{devices} devices are not whole nodes of {node_devices}: set --node-devices")
        return kind(devices, no_sync, node_devices)
    return kind(devices, no_sync)

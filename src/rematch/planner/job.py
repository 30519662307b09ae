"""The training job that is planned for, read from the user's settings and checked."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rematch.planner.options import check_counts, one_of
from rematch.planner.parallelism.base import Parallelism
from rematch.planner.parallelism.fsdp import Fsdp1, Fsdp2
from rematch.planner.parallelism.replicated import Ddp, SingleDevice
from rematch.planner.precision import PRECISIONS, Dtypes, Precision

_STRATEGIES: dict[str, type[Parallelism]] = {kind.name: kind for kind in (SingleDevice, Ddp, Fsdp1, Fsdp2)}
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
        return 0.1

    @property
    def devices(self) -> int:
        return self.parallelism.devices

    @property
    def dtypes(self) -> Dtypes:
        return Dtypes(self.precision, self.precision.mixed and self.parallelism.shards_weights)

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
    check_counts(devices=devices, global_batch=global_batch, node_devices=node_devices)
    default = SingleDevice if devices == 1 else Fsdp1
    kind = _STRATEGIES[one_of("strategy", strategy, _STRATEGIES)] if strategy else default
    if (kind is SingleDevice) != (devices == 1):
        raise ValueError(
            f"strategy {kind.name} does not go with {devices} device(s): single is for one, the rest for more"
        )
    if global_batch is not None and global_batch % devices:
        raise ValueError(f"a global batch of {global_batch} cannot be split evenly over {devices} devices")
    return Job(
        kind(devices, no_sync),
        PRECISIONS[one_of("precision", precision, PRECISIONS)],
        global_batch,
        tuple(offload),
        node_devices or min(devices, 8),
    )

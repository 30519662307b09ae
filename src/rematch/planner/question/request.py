"""The options of one plan, and the job and the machine that they describe."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from rematch._support.sizes import read_bytes
from rematch.planner.machine.cards import default_precision
from rematch.planner.machine.hardware import Hardware, from_table, overridden
from rematch.planner.measure.calibrate import calibrate
from rematch.planner.measure.optimizers import OptimizerMaker, read_optimizer
from rematch.planner.question import options
from rematch.planner.question.job import Job, read_job

LONGEST = "max"  # as `seq_len`


@dataclass(frozen=True)
class Request:
    """The options as they were given, with `rematch.plan`'s names and defaults. Making one checks them.

    All else is derived from the fields, so `dataclasses.replace` gives just what a changed command would plan.
    """

    seq_len: int | str | None = None
    global_batch: int | None = None
    micro_batch: int | None = None
    precision: str | None = None
    optimizer: str | OptimizerMaker = "adamw"
    checkpointing: str = "auto"
    blocks: Any = None
    gpu: str | None = None
    devices: int = 1
    memory: int | str | None = None
    headroom: float | str | None = None
    strategy: str | Mapping[str, Any] | None = None
    no_sync: bool = True
    interconnect: str | float | None = None
    tflops: float | None = None
    bandwidth: float | None = None
    lora: int | None = None
    lora_targets: Any = None
    quantize: str | None = None
    loss: str | None = None  # a name; the user's function goes with the model
    image_size: int | None = None
    offload: Any = ()
    node_devices: int | None = None

    def __post_init__(self) -> None:
        for name in ("blocks", "lora_targets", "offload"):  # an iterator could be read only once
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, (given,) if isinstance(given, str | type) else tuple(given))
        for name, choices in ("quantize", options.QUANTIZATIONS), ("loss", options.LOSSES):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, options.one_of(name, given, choices))
        counts: dict[str, Any] = {"seq_len": None if self.seq_len == LONGEST else self.seq_len}
        options.check_counts(
            micro_batch=self.micro_batch, lora=self.lora, image_size=self.image_size or None, **counts
        )
        if self.lora_targets and not self.lora:
            raise ValueError("--lora-targets needs --lora, the adapters' rank")
        _ = self.allowed, self.make_optimizer, self.limit, self.sizes

    @property
    def length(self) -> int | None:
        """`seq_len`, once it is a number."""
        return self.seq_len if isinstance(self.seq_len, int) else None

    @property
    def allowed(self) -> options.Checkpointing:
        return options.read_checkpointing(self.checkpointing)

    @property
    def make_optimizer(self) -> OptimizerMaker:
        return read_optimizer(self.optimizer)

    @property
    def card(self) -> str:
        return str(self.gpu or ("cuda" if torch.cuda.is_available() else "cpu")).strip()

    @cached_property
    def job(self) -> Job:
        precision = self.precision or default_precision(self.card)
        return read_job(
            self.devices,
            self.strategy,
            precision,
            bool(self.no_sync),
            self.global_batch,
            self.offload or (),
            self.node_devices,
        )

    @property
    def sizes(self) -> list[int]:
        return self.job.micro_batches(self.micro_batch)

    @cached_property
    def hardware(self) -> Hardware:
        name, job = self.card.lower(), self.job
        at_hand = name == "cpu" or name.startswith("cuda")
        stock = calibrate(name, job.precision.dtype) if at_hand else from_table(self.card)
        return overridden(
            stock, self.devices, self.interconnect, self.tflops, self.bandwidth, job.node_devices
        )

    @property
    def capacity(self) -> int:
        """One device's bytes."""
        if self.memory is not None:
            return read_bytes(self.memory)
        if not self.hardware.memory:
            raise ValueError("cannot tell how much memory this machine has: give --memory")
        return self.hardware.memory // (1 if self.hardware.cuda else self.devices)

    @property
    def free_share(self) -> float:
        return self.job.default_headroom if self.headroom is None else options.read_share(self.headroom)

    @property
    def limit(self) -> int:
        """The bytes that a plan may use."""
        return int(self.capacity * (1 - self.free_share))

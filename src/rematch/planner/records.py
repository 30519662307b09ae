"""The parts of a plan.

Their fields are those of its JSON, so a new field needs a default for saved plans to go on loading. Plans that
earlier releases pickled name these classes and this module.
"""

from dataclasses import dataclass
from typing import Literal

# The fields of `Memory`.
MemoryKind = Literal[
    "weights",
    "gradients",
    "optimizer",
    "activations",
    "recomputation",
    "logits",
    "communication",
    "workspace",
]


@dataclass(frozen=True)
class RecomputedModule:
    """One checkpointed module."""

    module: str  # its path within the block; "" for the block itself
    keep: tuple[str, ...]  # results that are kept all the same, as in `mm.2` for its third `mm`
    buffers: tuple[str, ...]  # those that its forward writes
    keep_names: tuple[str, ...] = ()  # the user's names for `keep`, in its order, as in `q_proj`


Region = RecomputedModule  # its name in plans that release 0.1.0 pickled


@dataclass(frozen=True)
class Block:
    name: str
    fingerprint: str
    recompute: tuple[RecomputedModule, ...]


@dataclass(frozen=True)
class Memory:
    """Bytes on one device at the moment of the peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    recomputation: int
    logits: int
    communication: int
    workspace: int


@dataclass(frozen=True)
class Candidate:
    """The fastest way found to run one micro-batch size; if none fits, the smallest."""

    micro_batch: int
    accumulation: int
    fits: bool
    peak_bytes: int
    memory: Memory
    blocks_kept: int
    blocks_partly_recomputed: int
    blocks_recomputed: int
    step_seconds: float
    recompute_seconds: float
    communication_seconds: float  # what computation does not hide
    step_flops: float  # on one device, without recomputation
    recompute_flops: float
    host_bytes: int = 0  # of main memory, for what one device offloads

    @property
    def sample_seconds(self) -> float:
        """The time of one sample on one device."""
        return self.step_seconds / (self.micro_batch * self.accumulation)


@dataclass(frozen=True)
class Point:
    """A stock setting, for comparison: no checkpointing, or every block."""

    micro_batch: int
    checkpointing: str
    peak_bytes: int
    step_seconds: float


@dataclass(frozen=True)
class Model:
    name: str
    fingerprint: str  # of all that lies outside the blocks
    parameters: int
    trainable: int
    weight_dtype: str = ""  # as the weights are stored
    attention: str = ""  # transformers' name for the kind, as in `sdpa`


@dataclass(frozen=True)
class Setup:
    device: str
    calibrated: bool
    devices: int
    memory_bytes: int
    headroom: float
    strategy: str
    no_sync: bool
    precision: str
    optimizer: str
    global_batch: int | None
    seq_len: int | None
    tflops: float
    bandwidth: float  # GB/s
    interconnect: float  # GB/s
    lora: int | None = None  # the rank of the adapters that planning added
    lora_targets: tuple[str, ...] = ()
    quantize: str | None = None
    loss: str | None = None  # "fused", or None for the model's or the user's own
    offload: tuple[str, ...] = ()  # what is kept in main memory
    sample_elements: int | None = None  # of one sample of the planned batch
    longest: bool = False  # `seq_len` is the longest that fits
    image_size: int | None = None
    node_devices: int | None = None
    speed_error: float = 0.0  # the share by which a true speed may lie off; 0 where that is not known

    @property
    def limit_bytes(self) -> int:
        return int(self.memory_bytes * (1 - self.headroom))


@dataclass(frozen=True, repr=False)
class PlanRecord:
    """All that a plan holds. `micro_batch` is that of one of the `candidates`, and `blocks` are chosen for it."""

    micro_batch: int
    model: Model
    setup: Setup
    blocks: tuple[Block, ...]
    candidates: tuple[Candidate, ...]
    stock: tuple[Point, ...] = ()
    notes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()  # guesses on which the peak rests, and which could make it too low

    @property
    def chosen(self) -> Candidate:
        return next(candidate for candidate in self.candidates if candidate.micro_batch == self.micro_batch)

    @property
    def accumulation(self) -> int:
        """Micro-batches in one optimizer step."""
        return self.chosen.accumulation

    @property
    def peak_bytes(self) -> int:
        """The most that one device's tensors hold at once."""
        return self.chosen.peak_bytes

    @property
    def step_seconds(self) -> float:
        """The time of one optimizer step."""
        return self.chosen.step_seconds

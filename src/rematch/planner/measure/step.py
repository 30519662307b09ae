"""What is known of one recorded step."""

from dataclasses import dataclass, field

import torch

from rematch.planner.measure.tape import Buffer, Save, Tape

TensorSpec = tuple[tuple[int, ...], torch.dtype]  # a shape and a dtype


@dataclass(eq=False)
class ModuleRun:
    """One run of a block or of a part of one.

    `start`, `backward` and `recompute` are ticks of their own, with no op in them.
    """

    block: int
    path: str  # within the block
    start: int
    inputs: list[Buffer]
    end: int = 0
    born: list[Buffer] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    parts: list["ModuleRun"] = field(default_factory=list)
    backward: int | None = None  # when the gradient of its output arrives
    recompute: int | None = None  # when the backward first needs something that it saved

    @property
    def done(self) -> int:
        """When the backward has let go of all that the call saved."""
        return max((save.release for save in self.saves), default=self.end)


@dataclass
class Weight:
    """A parameter, whole. It is not on the tape: the parallelism decides how much of it a device holds."""

    shape: tuple[int, ...]
    stored: torch.dtype
    computed: torch.dtype
    block: int | None  # None outside the blocks, or shared between them
    gradient: int | None = None  # when its gradient is complete; this tick and the next have no op


@dataclass
class RecordedStep:
    """A forward and a backward of the unwrapped model, without checkpointing. Predictions only read it.

    `forward < backward < update` are ticks with no op in them. `calls` are the blocks' runs in the order in which
    they began, and `weights` are in the order of `model.parameters()`.
    """

    tape: Tape
    weights: list[Weight]
    calls: list[ModuleRun] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)  # outside the blocks
    gradients: set[Buffer] = field(default_factory=set)
    written_buffers: list[tuple[str, ...]] = field(default_factory=list)  # by block
    constant_bytes: int = 0  # the modules' buffers
    forward: int = 0
    backward: int = 0
    update: int = 0  # the last tick, for the optimizer
    adapters: bool = False  # the model is peft's, whose FSDP1 policy wraps each trained layer apart

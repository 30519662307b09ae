"""What is known of one recorded step."""

from dataclasses import dataclass, field

import torch

from rematch.planner.measure.tape import Buffer, Save, Tape
from rematch.planner.question.loop import Loop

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
    constants: list[Buffer] = field(default_factory=list)  # its first input, if that needs no gradient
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
    result_names: dict[int, str] = field(default_factory=dict)  # by tick: the user's, for ops with a family
    adapters: bool = False  # the model is peft's, whose FSDP1 policy wraps each trained layer apart
    # Families whose results cannot be kept. A plan names a result by its order among its family, and whether
    # a quantised product counts as an `mm` depends on the release of bitsandbytes.
    unnumbered: frozenset[str] = frozenset()
    quadratic_attention: str = ""  # what kind of attention found no fused kernel, if any
    first_input: int | None = None  # elements of the first tensor given to a block that runs with grad
    loop: Loop = field(default_factory=Loop)
    constant_bytes: int = 0  # the modules' buffers
    forward: int = 0
    backward: int = 0
    update: int = 0  # the last tick, for the optimizer

"""What is learned of a script: the settings seen on the way, and its first step."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

import torch
from torch import nn

from rematch._torch.following import Loaded
from rematch.planner.model.steps import Loss
from rematch.planner.question.loop import Zeroing
from rematch.planner.result import Plan


@dataclass
class Seen:
    """Each part of the follower writes here what it sees as the script sets itself up."""

    on_gpu: bool  # whether the plan is for one
    scratch: str  # a folder that goes when the command ends
    shows_card: bool = False  # this machine has no GPU, and the script is made to see the plan's
    devices: int = 1
    strategy: str | dict[str, Any] | None = None  # a name, or a DeepSpeed configuration
    replicates: bool = False  # whether the framework would take DDP for several devices
    is_one_unit: bool = False  # FSDP wraps the whole model at once
    node_devices: int | None = None
    offload: set[str] = field(default_factory=set)
    no_sync: bool | None = None
    precision: str | None = None  # as a framework's setting names it
    accumulation: int | None = None  # as a framework's setting gives it
    checkpoints_all: bool = False  # a setting would have checkpointed every block
    compiled: bool = False
    fused_loss: bool = False
    attention: str | None = None  # the kind that SDPA stands in for
    settings: Callable[[Plan], str] | None = None  # how a library that drives a plain loop gets a micro-batch
    loaded: deque[Loaded] = field(default_factory=lambda: deque(maxlen=3))  # the latest batches
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)
    optimizer_name: str | None = None  # where a configuration names it
    assumed: dict[str, bool] = field(default_factory=dict)

    def assume(self, sentence: str, could_be_low: bool = False) -> None:
        """With `could_be_low`, the sentence stands beside the predicted peak."""
        self.assumed[sentence] = could_be_low


@dataclass(frozen=True)
class ScriptJob:
    """A script's training step, in the form that the planner takes. `loss` runs the script's own code."""

    framework: str
    model: nn.Module
    batch: Callable[..., Any]
    loss: Loss
    micro_batch: int
    accumulation: int
    seq_len: int | None
    seq_len_from: str  # empty if all samples are alike
    settings: Callable[[Plan], str]  # how to get the plan's micro-batch
    zeroing: Zeroing = "before-forward"
    loose_bytes: int = (
        0  # real tensors besides the models' and the batch's, on the device that the script uses
    )
    waiting_bytes: int = 0  # batches that wait on the device
    can_accumulate: bool = True
    shards_others: bool = False  # its other models are sharded if the trained one is
    checkpointed: frozenset[nn.Module] = frozenset()  # in a way that `loss` does not repeat


class Ending(Protocol):
    """Neither `plan` nor `refuse` returns to the script."""

    def settle_for(self, read: Callable[[], ScriptJob]) -> None:
        """From now on the script may end, fail or be refused: then this is planned."""

    def plan(self, read: Callable[[], ScriptJob]) -> NoReturn: ...
    def refuse(self, reason: Exception) -> NoReturn: ...

"""`rematch.plan`. What needs SciPy or a recent torch is imported only once both are known to be there."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from rematch.planner.question.loop import Loop
from rematch.planner.result import Plan


def plan(
    model: nn.Module,
    batch: Any = None,
    *,
    loss: Callable[[Any, Any], Any] | str | None = None,
    seq_len: int | str | None = None,
    global_batch: int | None = None,
    micro_batch: int | None = None,
    precision: str | None = None,
    optimizer: str | Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer] = "adamw",
    checkpointing: str = "auto",
    blocks: Iterable[type | str] | None = None,
    gpu: str | None = None,
    devices: int = 1,
    memory: int | str | None = None,
    headroom: float | str | None = None,
    strategy: str | Mapping[str, Any] | None = None,
    no_sync: bool = True,
    interconnect: str | float | None = None,
    tflops: float | None = None,
    bandwidth: float | None = None,
    lora: int | None = None,
    lora_targets: Iterable[str] | None = None,
    quantize: str | None = None,
    image_size: int | None = None,
    offload: Iterable[str] = (),
    node_devices: int | None = None,
    loop: Loop | None = None,
) -> Plan:
    """Predict the fastest micro-batch and checkpointing for `model` that fit in one device's memory.

    `model` may be on any device, `meta` included, and is left as it was. `batch` is an example whose first
    dimension is the batch, or a function from a batch size to one; it also gets `seq_len`, if it has a parameter
    of that name. `loss(model, batch)` returns the loss;
    whatever else it returns with it is counted as held through the backward. The other arguments, and
    `loss="fused"`, are the options of `rematch plan`: docs/planner.md and docs/fine-tuning.md describe them.
    `loop` is what a script was seen to hold besides the step.

    Raises `NothingFits`, a `ValueError`, with the shortfall and what would help.
    """
    arguments = dict(locals())
    check_requirements()
    from rematch.planner.answer.flow import answer, read_arguments

    given, request = read_arguments(arguments)
    return answer(lambda _: given, request)


def check_requirements() -> None:
    if torch.__version__ < "2.5":
        raise ImportError(
            f"planning needs torch 2.5 or newer, and this is {torch.__version__}. A plan made elsewhere with "
            "--checkpointing whole-blocks can be loaded and applied here"
        )
    if importlib.util.find_spec("scipy") is None:
        raise ImportError("planning needs SciPy's solver: pip install scipy")

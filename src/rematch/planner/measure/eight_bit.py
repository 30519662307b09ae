"""bitsandbytes' optimizers on fake tensors, and a stand-in for its 8-bit AdamW that needs no bitsandbytes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

_BLOCK = 256  # elements that share a scale
_SMALLEST = 4096  # a smaller parameter's moments stay in float32


class AdamW8bit(torch.optim.Optimizer):
    """Holds the bytes that bitsandbytes' does and moves as many. It computes nothing of use."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__(parameters, {})
        self._tables = torch.empty(2, 256)  # the values that each moment's bytes stand for

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for item in (item for group in self.param_groups for item in group["params"]):
            state, small = self.state[item], item.numel() < _SMALLEST
            for moment in () if state else "12":
                state[f"state{moment}"] = torch.zeros_like(
                    item, dtype=torch.float32 if small else torch.uint8
                )
                if not small:
                    state[f"absmax{moment}"] = item.new_zeros(-(-item.numel() // _BLOCK), dtype=torch.float32)
            _update(item, state)


def without_kernels(optimizer: Any) -> None:
    """An optimizer of bitsandbytes goes on making its own state, but its kernels are not called."""
    if any(kind.__module__.startswith("bitsandbytes.") for kind in type(optimizer).__mro__):
        state = optimizer.state
        optimizer.update_step = lambda group, parameter, *_: _update(parameter, state[parameter])


def _update(parameter: Any, state: dict[str, torch.Tensor]) -> None:
    """The real kernel works in place, and borrows nothing."""
    parameter.add_(parameter.grad)
    for name in ("state1", "state2"):
        if name in state:
            state[name].neg_()

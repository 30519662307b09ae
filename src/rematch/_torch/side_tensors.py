"""Tensors that leave a reentrant forward sideways have no grad on stock PyTorch, and scripts rely on that.

They plot an attention map with `.numpy()`, or deep-copy the model that holds it. rematch gives such a tensor grad,
to repair or to notice a gradient that it would lose. From then on, those two calls detach where they would raise.
"""

import copy
import functools
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from rematch._support.patching import replace

_has_given_grad = False


def note_given_grad() -> None:
    global _has_given_grad
    _has_given_grad = True


def install(undo: ExitStack) -> None:
    stock_numpy, stock_deepcopy = Tensor.numpy, Tensor.__deepcopy__

    @functools.wraps(stock_numpy)
    def numpy(tensor: Tensor, **options: Any) -> Any:
        return stock_numpy(tensor.detach() if _has_given_grad and tensor.requires_grad else tensor, **options)

    @functools.wraps(stock_deepcopy)
    def __deepcopy__(tensor: Tensor, memo: dict[int, Any]) -> Any:
        if _has_given_grad and not tensor.is_leaf:
            return copy.deepcopy(tensor.detach(), memo)
        return stock_deepcopy(tensor, memo)

    replace(undo, Tensor, "numpy", numpy)
    replace(undo, Tensor, "__deepcopy__", __deepcopy__)

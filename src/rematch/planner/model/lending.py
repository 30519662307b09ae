"""Giving a model other tensors for a while."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from rematch._torch.modules import BUFFERS, PARAMETERS
from rematch._torch.planning_modules import COMPILED_CALL


@contextmanager
def lent(model: nn.Module, replace: Callable[[torch.Tensor, bool], torch.Tensor]) -> Iterator[None]:
    """Swap each tensor of `model` for `replace(tensor, registered)`, where parameters and buffers are registered.

    Afterwards every module has its own attributes back, whatever was set on it or added to its lists and
    dicts meanwhile: hooks, caches, the training flag.
    """
    before = [(module, dict(vars(module))) for module in model.modules()]
    swapped: dict[int, torch.Tensor] = {}

    def swap(value: Any, registered: bool) -> Any:
        if type(value) in (list, tuple):
            return type(value)(swap(item, False) for item in value)
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in swapped:
            swapped[id(value)] = replace(value, registered)
        return swapped[id(value)]

    try:
        for module, state in before:
            for table in (PARAMETERS, BUFFERS):
                vars(module)[table] = {name: swap(value, True) for name, value in state[table].items()}
        for module, state in before:
            for name, value in state.items():
                if name not in (PARAMETERS, BUFFERS):
                    copied = type(value) in (
                        dict,
                        OrderedDict,
                        defaultdict,
                        set,
                    )  # A subclass may be a config.
                    vars(module)[name] = value.copy() if copied else swap(value, False)
            vars(module).pop(COMPILED_CALL, None)
        yield
    finally:
        for module, state in before:
            vars(module).clear()
            vars(module).update(state)

"""A script's optimizers, made again for the planner's parameters."""

import functools
import inspect
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from rematch._support.patching import replace
from rematch.planner.measure.optimizers import OptimizerMaker
from rematch.planner.script.reading import Seen
from rematch.state.containers import leaves


def watch_optimizers(undo: ExitStack, seen: Seen) -> None:
    stock = torch.optim.Optimizer.__init__

    @functools.wraps(stock)
    def __init__(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        stock(optimizer, *args, **kwargs)
        seen.optimizers.append(optimizer)

    replace(undo, torch.optim.Optimizer, "__init__", __init__)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [item for group in optimizer.param_groups for item in group["params"]]


def in_use(optimizers: list[torch.optim.Optimizer], model: nn.Module) -> list[torch.optim.Optimizer]:
    """Those of `model`. A later one takes the place of an earlier one with any of the same parameters.

    One that holds others is a mere container, and they stand for it.
    """
    free, found = set(map(id, model.parameters())), []
    own = set(free)
    for optimizer in reversed(optimizers):
        taken = set(map(id, parameters_of(optimizer))) & own
        is_container = any(isinstance(item, torch.optim.Optimizer) for item in leaves(vars(optimizer)))
        if taken and taken <= free and not is_container:
            free -= taken
            found.append(optimizer)
    return found[::-1]


def maker(optimizers: list[torch.optim.Optimizer], model: nn.Module) -> OptimizerMaker:
    """The planner's parameters have no names, so each joins a group that had one of its shape, else the largest."""
    groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
    shapes = [Counter(item.shape for item in group["params"] if item.requires_grad) for _, group in groups]
    left_out = Counter(parameter.shape for parameter in model.parameters() if parameter.requires_grad) - sum(
        shapes, Counter()
    )
    largest = max(range(len(groups)), key=lambda at: sum(s.numel() * n for s, n in shapes[at].items()))

    def make(parameters: Iterable[nn.Parameter]) -> Any:
        room = [item.copy() for item in (*shapes, left_out)]
        members: list[list[nn.Parameter]] = [[] for _ in room]
        for parameter in parameters:
            at = next((at for at, item in enumerate(room) if item[parameter.shape]), None)
            if at is not None:
                room[at][parameter.shape] -= 1
            members[largest if at is None else at].append(parameter)
        made = []
        for optimizer in optimizers:
            own = [
                {key: value for key, value in group.items() if key != "param_names"} | {"params": taken}
                for (owner, group), taken in zip(groups, members, strict=False)
                if owner is optimizer and taken
            ]
            made += [type(optimizer)(own, **_options(optimizer))] if own else []
        name = " and ".join(type(optimizer).__name__ for optimizer in made)
        return made[0] if len(made) == 1 else type(name, (_Several,), {})(made)

    return make


def _options(optimizer: Any) -> dict[str, Any]:
    known = dict(optimizer.defaults)
    if bits := getattr(getattr(optimizer, "args", None), "optim_bits", None):  # bitsandbytes keeps it apart
        known["optim_bits"] = bits
    takes = inspect.signature(type(optimizer)).parameters
    # bitsandbytes' 8-bit classes accept only their default for `optim_bits`.
    fixed = {"optim_bits"} if "8bit" in type(optimizer).__name__ else set()
    return {name: value for name, value in known.items() if name in takes and name not in fixed}


class _Several:
    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.optimizers = optimizers
        self.defaults: dict[str, Any] = {}
        self.param_groups = [group for optimizer in optimizers for group in optimizer.param_groups]

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

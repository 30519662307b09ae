"""A script's own code as the planner's `loss`: at the planned precision, and with numbers for its logging."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from rematch._support.patching import replace
from rematch._torch.absent_gpu import OnTheCpu
from rematch._torch.following import outside_dispatch_modes
from rematch._torch.planning_fakes import LightFake
from rematch.planner.measure.nested import map_tensors
from rematch.planner.model.steps import Loss
from rematch.planner.script.weightless import made_up

_READERS = ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "__format__")
_CHECKS = ("unique", "equal", "allclose")  # as torchmetrics makes of its inputs


class ScriptLoss:
    """Where the script has an autocast of its own, the planner's covers just what that does."""

    def __init__(self, loss: Loss, model: nn.Module, shows_card: bool) -> None:
        self.loss, self.shows_card = loss, shows_card
        self._modes = {module: module.training for module in model.modules()}
        self.is_planned = False  # until then a run only shows what the script does
        self.autocast: torch.dtype | None = None  # the script's own
        self.has_no_autocast = False  # around the script's code, even in a mixed precision
        self._depth = 0  # of modules' calls

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        planned = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        for module, is_training in self._modes.items():  # The planner takes a model out of eval mode.
            module.training = is_training
        with ExitStack() as undo:
            if self.autocast or self.has_no_autocast:
                undo.enter_context(_without_autocast())
            if self.shows_card:
                undo.enter_context(OnTheCpu())
            self._follow_autocast(undo, planned)
            self._answer_readers(undo)
            return self.loss(model, batch)

    def _follow_autocast(self, undo: ExitStack, planned: torch.dtype | None) -> None:
        stock = torch.autocast.__enter__

        def __enter__(context: Any) -> Any:
            entered = stock(context)  # Its `__exit__` restores what is changed here.
            if torch.is_autocast_enabled("cpu") and not self.is_planned:
                self.autocast = self.autocast or torch.get_autocast_dtype("cpu")
            elif torch.is_autocast_enabled("cpu"):
                torch.set_autocast_enabled("cpu", planned is not None)
                torch.set_autocast_dtype("cpu", planned or torch.get_autocast_dtype("cpu"))
            return entered

        replace(undo, torch.autocast, "__enter__", __enter__)

    def _answer_readers(self, undo: ExitStack) -> None:
        """Outside every module a value is read for a metric. Inside one it may decide a shape."""
        stock_call = nn.Module.__call__

        def __call__(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            self._depth += 1
            try:
                return stock_call(module, *args, **kwargs)
            finally:
                self._depth -= 1

        def read(tensor: torch.Tensor, name: str, *args: Any, **kwargs: Any) -> Any:
            if self._depth:
                return getattr(torch.Tensor, name)(tensor, *args, **kwargs)
            with outside_dispatch_modes():
                value = getattr(made_up(tensor), name)(*args, **kwargs)
            return value and tensor.dtype != torch.bool if name == "__bool__" else value

        def on_values(stock: Any, *args: Any, **kwargs: Any) -> Any:
            return stock(*(args if self._depth else map_tensors(made_up, args)), **kwargs)

        replace(undo, nn.Module, "__call__", __call__)
        for name in _CHECKS:
            replace(undo, torch, name, functools.partial(on_values, getattr(torch, name)))
        for name in _READERS:
            replace(undo, LightFake, name, functools.partialmethod(read, name))


@contextmanager
def _without_autocast() -> Iterator[None]:
    """As if none had been entered, so that leaving the script's own frees the weights that it converted."""
    was_on = torch.is_autocast_enabled("cpu")
    torch.set_autocast_enabled("cpu", False)
    torch.autocast_decrement_nesting()
    try:
        yield
    finally:
        torch.autocast_increment_nesting()
        torch.set_autocast_enabled("cpu", was_on)

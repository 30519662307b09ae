"""Following a training loop that the script spells out, to its first optimizer step.

From the first training forward on, modules run on fake tensors, and `backward` and `step` do not run at all.
"""

import functools
from contextlib import ExitStack, nullcontext
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rematch._support.patching import replace
from rematch._torch.following import runs_hook_on_gradient, skip_checkpoints, without_torch_function
from rematch._torch.functions import apply_for_any_class
from rematch._torch.planning_fakes import is_fake
from rematch._torch.wrappers import unwrap
from rematch.planner.measure.writer import TapeWriter
from rematch.planner.script import source
from rematch.planner.script.models import is_trained, live_models, loose_storages, size_of
from rematch.planner.script.plain_job import Habits, read_loop
from rematch.planner.script.reading import Ending, Seen
from rematch.planner.script.structures import places, rebuilt
from rematch.planner.script.trace import Trace, TracedStep
from rematch.planner.script.weightless import FAKES, weightless

_LARGEST_RUN = 1 << 22  # parameters of a model that is really run before training, as in a first evaluation
_MOST_BACKWARDS = 4096


class PlainLoop:
    """Notes the first micro-batch, from its first forward to its backward, and only counts the others."""

    def __init__(self, seen: Seen, ending: Ending) -> None:
        self.seen, self.ending = seen, ending
        self.is_active = True  # until a framework takes over
        self.trace: Trace | None = None
        self.step: TracedStep | None = None
        self.backwards = self.depth = 0
        self.habits = Habits()
        self._marked: list[nn.Parameter] = []  # weights with a gradient, whose going shows `zero_grad`
        self._outputs: dict[Any, Any] = {}
        self._is_tracing = False

    def install(self, undo: ExitStack) -> None:
        stock_call, stock_apply = nn.Module.__call__, apply_for_any_class(torch.autograd.Function)
        stock_backward = torch.autograd.backward

        def __call__(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if self.depth or not self.is_active:
                return stock_call(module, *args, **kwargs)
            return self._call(unwrap(module) if _is_thin(module) else module, args, kwargs, stock_call)

        def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(stock_apply, function, *args, **kwargs)
            if self.trace is None or self.depth or not self.is_active:
                return run()
            return self.trace.note(functools.partial(stock_apply, function), args, kwargs, run)

        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if self.trace is None or not self.is_active:  # It trains no module.
                return stock_backward(tensors, *args, **kwargs)
            return self._backward([tensors] if isinstance(tensors, torch.Tensor) else list(tensors))

        replace(undo, nn.Module, "__call__", __call__)
        replace(undo, torch.autograd.Function, "apply", classmethod(apply))
        replace(undo, torch.autograd, "backward", backward)
        skip_checkpoints(undo, self._plain_call)
        undo.callback(register_optimizer_step_pre_hook(self._step).remove)
        undo.callback(setattr, self, "is_active", False)

    def _plain_call(self, function: Any) -> Any:
        if not self.depth and isinstance(owner := getattr(function, "__self__", function), nn.Module):
            self.habits.checkpointed.add(unwrap(owner))
        return nullcontext(self.is_active)

    def _call(self, module: nn.Module, args: Any, kwargs: Any, stock: Any) -> Any:
        with without_torch_function():
            weights = list(module.parameters())
            if self.trace is None and torch.is_grad_enabled() and is_trained(module):
                self._begin(weights)
            is_real = not any(map(is_fake, (*weights, *(item for _, item in places((args, kwargs))))))
            is_real &= (self.trace is None or not weights) and size_of(module) <= _LARGEST_RUN
            if weights and self.step is None and torch.is_grad_enabled():
                self.habits.inputs[module] = rebuilt((args, kwargs), lambda item: item.detach().to("meta"))

        def run() -> Any:
            self.depth += 1
            try:
                with without_torch_function():
                    return (
                        stock(module, *args, **kwargs)
                        if is_real
                        else self._faked(module, args, kwargs, stock)
                    )
            finally:
                self.depth -= 1

        if self.trace is not None and not self._is_tracing and self.step is None:
            self._is_tracing = True
            self.trace.__enter__()
            torch.autograd.graph.saved_tensors_hooks(_alias, lambda item: item).__enter__()
        return run() if self.trace is None else self.trace.note(module, args, kwargs, run)

    def _faked(self, module: nn.Module, args: Any, kwargs: Any, stock: Any) -> Any:
        shapes = tuple((place, item.shape, item.dtype) for place, item in places((args, kwargs)))
        plain = repr([item for item in (*args, *kwargs.items()) if not any(places(item))])
        key = module, torch.is_grad_enabled(), shapes, plain
        if key in self._outputs and (self.trace is None or self.step is not None):
            return self._outputs[key]  # an evaluation before training, or a further micro-batch
        with TapeWriter(FAKES, cuda=False):
            output = stock(module, *args, **kwargs)
        if self.trace is None or self.step is not None:
            self._outputs[key] = output
        return output

    def _begin(self, weights: list[nn.Parameter]) -> None:
        self._outputs.clear()
        self.habits.loose = loose_storages(live_models())
        self._marked = [weight for weight in weights if weight.requires_grad and weight.grad is None][:1]
        for parameter in self._marked:
            parameter.grad = weightless(parameter.detach())
        self.trace = Trace()

    def _backward(self, losses: list[torch.Tensor]) -> None:
        assert self.trace is not None
        self.backwards += 1
        if self.step is None:
            try:
                self.step = self.trace.finish(losses)
            except ValueError as error:
                self.ending.refuse(error)
            self.habits.loaded, self.habits.keeps_variables = list(self.seen.loaded), source.keeps_variables()
            if source.zeroes_in_place():
                self.habits.zeroing = "in-place"
            elif any(parameter.grad is None for parameter in self._marked):
                self.habits.zeroing = "after-forward"
            trained = [p for module in self.step.modules for p in module.parameters() if p.requires_grad]
            for parameter in trained:
                parameter.grad = weightless(parameter.detach())
            if self.seen.accumulation:
                self._end(self.seen.accumulation)
            if any(map(runs_hook_on_gradient, trained)):
                self.seen.assume(
                    "Hooks on the gradients, as of an optimizer that steps inside backward, free nothing: the "
                    "peak is an upper bound."
                )
            if not self.seen.optimizers or any(map(runs_hook_on_gradient, trained)):
                self._end(1)
        if self.backwards == _MOST_BACKWARDS:
            self.seen.assume(
                f"No optimizer stepped in {_MOST_BACKWARDS:,} backward passes: each is taken as a step."
            )
            self._end(1)

    def _step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self.is_active:
            return
        closure = next(filter(callable, (*args[1:], *kwargs.values())), None)
        if self.step is None and closure is not None:
            with torch.enable_grad():
                closure()
        if self.step is None:
            self.ending.refuse(ValueError("an optimizer stepped before any module's forward had a backward"))
        accumulation = self.backwards
        if accumulation == 1 and source.runs_at_intervals() and (accumulation := self.step.divisor) > 1:
            self.seen.assume(
                f"The first step follows one backward, but the loss is divided by {accumulation}: that is taken "
                "for the accumulation. If it is not, give --global-batch."
            )
        self._end(accumulation, optimizer)

    def _end(self, accumulation: int, optimizer: Any = None) -> NoReturn:
        assert self.step is not None
        self.ending.plan(
            functools.partial(read_loop, self.step, self.habits, self.seen, accumulation, optimizer)
        )


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    with without_torch_function():
        return tensor.detach()


def _is_thin(module: nn.Module) -> bool:
    """Whether the follower's own stand-in for DDP or FSDP is all that `module` adds."""
    return vars(module).get("_rematch_thin", False)

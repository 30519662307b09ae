"""Following a training loop that the script spells out, to its second optimizer step.

From the first training forward on, modules run on fake tensors, `backward` does not run, and optimizers see no
gradient. The second step shows what the first leaves behind: variables, and gradients that are cleared late.
"""

import functools
import itertools
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rematch._support.patching import replace
from rematch._torch.following import Loaded, runs_hook_on_gradient, skip_checkpoints, without_torch_function
from rematch._torch.functions import apply_for_any_class
from rematch._torch.planning_fakes import is_fake
from rematch._torch.wrappers import unwrap
from rematch.planner.measure.writer import TapeWriter
from rematch.planner.script import batches
from rematch.planner.script.models import is_trained, live_models, loose_storages, size_of
from rematch.planner.script.plain_job import Habits, read_loop
from rematch.planner.script.reading import Ending, ScriptJob, Seen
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
        self._steps: list[int] = []  # the count of backward passes at each optimizer step
        self._gradients: dict[torch.Tensor, torch.Tensor] = {}
        self._hidden: list[list[torch.Tensor]] = []  # for each running `step`, whose gradients it has taken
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
        undo.callback(register_optimizer_step_post_hook(self._after_step).remove)
        undo.callback(setattr, self, "is_active", False)

    def on_batch(self, loaded: Loaded) -> Any:
        """A job runs out of memory on its longest batch, so the script's own code is given that one."""
        self.seen.loaded.append(loaded)
        samples = batches.samples_of(loaded) if self.is_active and torch.is_grad_enabled() else None
        if samples is None or not (samples.vary and samples.length and loaded.size):
            return loaded.batch
        return (
            longest
            if batches.are_alike(longest := samples.batch(loaded.size, None), loaded.batch)
            else loaded.batch
        )

    def _plain_call(self, function: Any) -> Any:
        if not self.depth and isinstance(owner := getattr(function, "__self__", function), nn.Module):
            self.habits.checkpointed.add(unwrap(owner))
        return nullcontext(self.is_active)

    def _call(self, module: nn.Module, args: Any, kwargs: Any, stock: Any) -> Any:
        with without_torch_function():
            weights = list(module.parameters())
            if torch.is_grad_enabled() and is_trained(module):
                self._before_forward(module)
            is_real = not any(map(is_fake, (*weights, *(item for _, item in places((args, kwargs))))))
            is_real &= (self.trace is None or not weights) and size_of(module) <= _LARGEST_RUN
            if weights and self.step is None and torch.is_grad_enabled():
                self.habits.inputs[module] = rebuilt((args, kwargs), lambda item: item.detach().to("meta"))

        def run() -> Any:
            self.depth += 1
            try:
                with nullcontext() if self.seen.shows_card else without_torch_function():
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
        is_repeatable = self.trace is None or self.step is not None  # an evaluation, or a further micro-batch
        is_repeatable &= not any(item.is_leaf and item.requires_grad for _, item in places((args, kwargs)))
        if not (is_repeatable and key in self._outputs):
            with TapeWriter(FAKES, cuda=False):
                output = stock(module, *args, **kwargs)
            if not is_repeatable:
                return output
            self._outputs[key] = output
        return rebuilt(self._outputs[key], lambda tensor: tensor[...])  # The script may change a list in it.

    def _before_forward(self, module: nn.Module) -> None:
        habits = self.habits
        if self.trace is None:
            self._outputs.clear()
            self._first, habits.models = module, live_models()
            habits.loose, self.trace = loose_storages(habits.models, self.seen.shows_card), Trace()
        elif self.step is not None:
            if habits.survivors is None:
                habits.survivors = self.step.survivors()
            if self._steps[-1:] == [self.backwards] and not habits.has_second_step:
                habits.has_second_step = True
                habits.zeroing = "after-forward" if self._has_gradients() else "before-forward"

    def _has_gradients(self) -> bool:
        return any(weight.grad is not None for weight in self._gradients)

    def _backward(self, losses: list[torch.Tensor]) -> None:
        assert self.trace is not None
        habits, seen = self.habits, self.seen
        if (self.step is None or self.trace.pieces) and self.trace.takes_as_piece(losses, self._first):
            return
        if self.step is None:
            try:
                self.step = self.trace.finish(losses)
            except ValueError as error:
                self.ending.refuse(error)
            trained = (p for module in self.step.modules for p in module.parameters() if p.requires_grad)
            self._gradients = {weight: weightless(weight.detach()) for weight in trained}
            habits.loaded = list(seen.loaded)
            self.ending.settle_for(self._read)
            if any(map(runs_hook_on_gradient, self._gradients)):
                seen.assume(
                    "Hooks on the gradients, as of an optimizer that steps inside backward, free nothing: the "
                    "peak is an upper bound."
                )
                self.ending.plan(self._read)
        elif self._steps[-1:] == [self.backwards] and self._has_gradients():
            habits.zeroing = "in-place"
        self.backwards += 1
        for weight, gradient in self._gradients.items():
            weight.grad = gradient
        if self.backwards == _MOST_BACKWARDS:
            seen.assume(
                f"No optimizer stepped in {_MOST_BACKWARDS:,} backward passes: each is taken as a step."
            )
        is_known = (seen.accumulation or not seen.optimizers) and self.backwards > (seen.accumulation or 1)
        if is_known or self.backwards == _MOST_BACKWARDS:
            self.ending.plan(self._read)

    def _step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self.is_active:
            return
        closure = next(filter(callable, (*args[1:], *kwargs.values())), None)
        if self.step is None and closure is not None:
            with torch.enable_grad():
                closure()
        if self.step is None and self.trace is not None and self.trace.pieces:
            self._backward([])
        if self.step is None:
            self.ending.refuse(ValueError("an optimizer stepped before any module's forward had a backward"))
        if self._steps[-1:] != [self.backwards]:
            self._steps.append(self.backwards)
        if len(self._steps) == 1:
            self.habits.stepping.append(optimizer)
        if len(self._steps) > 1 or closure is not None:
            self.ending.plan(self._read)
        self._hidden.append([weight for weight in self._gradients if weight.grad is not None])
        for weight in self._hidden[-1]:
            weight.grad = None

    def _after_step(self, *_: object) -> None:
        for weight in self._hidden.pop() if self._hidden else ():
            weight.grad = self._gradients[weight]

    def _read(self) -> ScriptJob:
        """With `if step % n == 0`, the first step follows one backward and only the second shows n."""
        assert self.step is not None
        if self.backwards == 1:
            self.seen.assume(
                "Only one backward could be followed: each is taken as a step, whose results last."
            )
        counts = [after - before for before, after in itertools.pairwise([0, *self._steps])]
        so_far = self.backwards if self.seen.optimizers and 0 < self.backwards < _MOST_BACKWARDS else 1
        return read_loop(
            self.step, self.habits, self.seen, self.seen.accumulation or max(counts, default=so_far)
        )


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    with without_torch_function():
        return tensor.detach()


def _is_thin(module: nn.Module) -> bool:
    """Whether the follower's own stand-in for DDP or FSDP is all that `module` adds."""
    return vars(module).get("_rematch_thin", False)

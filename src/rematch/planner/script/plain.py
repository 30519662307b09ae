"""Following a training loop that the script spells out, to its first optimizer step.

From the first training forward on, modules run on fake tensors, and `backward` and `step` do not run at all.
"""

import functools
import linecache
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rematch._support import origin
from rematch._support.patching import replace
from rematch._torch.following import runs_hook_on_gradient, skip_checkpoints, without_torch_function
from rematch._torch.planning_fakes import is_fake
from rematch.planner.loop import Zeroing
from rematch.planner.measure.writer import TapeWriter
from rematch.planner.model.wrappers import unwrap
from rematch.planner.result import Plan
from rematch.planner.script import batches
from rematch.planner.script.models import holding, is_trained, live_models, loose_storages, size_of
from rematch.planner.script.optimizers import parameters_of
from rematch.planner.script.reading import Ending, ScriptJob, Seen
from rematch.planner.script.structures import Slot, places, rebuilt
from rematch.planner.script.trace import Trace, TracedStep
from rematch.planner.script.weightless import FAKES, weightless

_LARGEST_RUN = 1 << 22  # parameters of a model that is really run before training, as in a first evaluation
_MOST_BACKWARDS = 4096
_KEEPS_GRADIENTS = re.compile(r"zero_grad\(\s*(set_to_none\s*=\s*)?False")


class PlainLoop:
    """Notes the first micro-batch, from its first forward to its backward, and only counts the others."""

    def __init__(self, seen: Seen, ending: Ending, on_made_up: Callable[[], None]) -> None:
        self.seen, self.ending, self.on_made_up = seen, ending, on_made_up
        self.is_active = True  # until a framework takes over
        self.trace: Trace | None = None
        self.replay: TracedStep | None = None
        self.backwards = self.depth = 0
        self.zeroing: Zeroing = "before-forward"
        self._marked: list[nn.Parameter] = []  # weights with a gradient, whose going shows `zero_grad`
        self._first_inputs: dict[nn.Module, Any] = {}
        self._outputs: dict[Any, Any] = {}
        self._checkpointed: list[Any] = []

    def install(self, undo: ExitStack) -> None:
        stock_call, stock_apply = nn.Module.__call__, vars(torch.autograd.Function)["apply"].__func__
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
        self._checkpointed += [function] * (not self.depth and self.replay is None)
        return nullcontext(self.is_active)

    def _call(self, module: nn.Module, args: Any, kwargs: Any, stock: Any) -> Any:
        with without_torch_function():
            weights = list(module.parameters())
            if self.trace is None and torch.is_grad_enabled() and is_trained(module):
                self._begin(weights)
            is_real = not any(map(is_fake, (*weights, *(each for _, each in places((args, kwargs))))))
            is_real &= (self.trace is None or not weights) and size_of(module) <= _LARGEST_RUN
            if weights and self.replay is None and torch.is_grad_enabled():
                self._first_inputs[module] = rebuilt((args, kwargs), lambda each: each.detach().to("meta"))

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

        if self.trace is not None and not self._is_tracing and self.replay is None:
            self._is_tracing = True
            self.trace.__enter__()
            torch.autograd.graph.saved_tensors_hooks(_alias, lambda each: each).__enter__()
        return run() if self.trace is None else self.trace.note(module, args, kwargs, run)

    _is_tracing = False

    def _faked(self, module: nn.Module, args: Any, kwargs: Any, stock: Any) -> Any:
        self.on_made_up()
        shapes = tuple((place, each.shape, each.dtype) for place, each in places((args, kwargs)))
        plain = repr([each for each in (*args, *kwargs.items()) if not any(places(each))])
        key = module, torch.is_grad_enabled(), shapes, plain
        if key in self._outputs and (self.trace is None or self.replay is not None):
            return self._outputs[key]  # an evaluation before training, or a further micro-batch
        with TapeWriter(FAKES, cuda=False):
            output = stock(module, *args, **kwargs)
        if self.trace is None or self.replay is not None:
            self._outputs[key] = output
        return output

    def _begin(self, weights: list[nn.Parameter]) -> None:
        self._outputs.clear()
        self.loose = loose_storages(live_models())
        self._marked = [each for each in weights if each.requires_grad and each.grad is None][:1]
        for each in self._marked:
            each.grad = weightless(each.detach())
        self.trace = Trace()

    def _backward(self, losses: list[torch.Tensor]) -> None:
        assert self.trace is not None
        self.backwards += 1
        if self.replay is None:
            try:
                self.replay = self.trace.finish(losses)
            except ValueError as error:
                self.ending.refuse(error)
            self.loaded = self.seen.loaded
            self._read_zeroing()
            trained = [p for each in self.replay.modules for p in each.parameters() if p.requires_grad]
            for each in trained:
                each.grad = weightless(each.detach())
            if self.seen.accumulation:
                self._end(self.seen.accumulation)
            if any(map(runs_hook_on_gradient, trained)):
                self.seen.assume(
                    "Hooks on the gradients, as of an optimizer that steps inside backward, free nothing: the "
                    "peak is an upper bound."
                )
            if not self.seen.optimizers or any(map(runs_hook_on_gradient, trained)):
                self._end(self.replay.divisor)
        if self.backwards == _MOST_BACKWARDS:
            self.seen.assume(
                f"No optimizer stepped in {_MOST_BACKWARDS:,} backward passes: each is taken as a step."
            )
            self._end(1)

    def _read_zeroing(self) -> None:
        if any(each.grad is None for each in self._marked):
            self.zeroing = "after-forward"
        frame: Any = sys._getframe()
        while frame := frame.f_back:  # The call itself may come only after the step, which never runs.
            is_users = origin.of_file(frame.f_code.co_filename) is origin.Origin.USER
            if is_users and _KEEPS_GRADIENTS.search("".join(linecache.getlines(frame.f_code.co_filename))):
                self.zeroing = "in-place"

    def _step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self.is_active:
            return
        closure = next(filter(callable, (*args[1:], *kwargs.values())), None)
        if self.replay is None and closure is not None:
            with torch.enable_grad():
                closure()
        if self.replay is None:
            self.ending.refuse(ValueError("an optimizer stepped before any module's forward had a backward"))
        accumulation = self.backwards
        if accumulation == 1 and (accumulation := self.replay.divisor) > 1:
            self.seen.assume(
                f"The first step follows one backward, but the loss is divided by {accumulation}: that is taken "
                "for the accumulation. If it is not, give --global-batch."
            )
        self._end(accumulation, optimizer)

    def _end(self, accumulation: int, optimizer: Any = None) -> NoReturn:
        self.ending.plan(lambda: self._read(accumulation, optimizer))

    def _read(self, accumulation: int, optimizer: Any) -> ScriptJob:
        replay, seen = self.replay, self.seen
        assert replay is not None
        models = live_models()
        called = holding(
            filter(is_trained, models), (p for each in replay.modules for p in each.parameters())
        )
        if not called:
            raise ValueError("the first backward reaches no model with trainable weights")
        model = (holding(called, parameters_of(optimizer) if optimizer else ()) or called)[0]
        replay.bind(models)
        parts = set(model.modules())
        first = next(each for each in replay.modules if unwrap(each) in parts and each in self._first_inputs)
        loaded = self.loaded
        extent = batches.Extent.of(self._first_inputs[first], loaded and loaded.size)
        if not (loaded and loaded.size == extent.samples):
            seen.assume(f"The first dimension of the model's input, {extent.samples}, is the micro-batch.")
        seq_len, whence = extent.length, ""
        tokens = loaded and batches.tokens_of(loaded.batch)
        if seq_len and loaded and loaded.size and tokens is not None and extent.axis == 0:
            samples = batches.Samples(loaded)
            if samples.vary and samples.length and abs(tokens.shape[1] - seq_len) <= 1:
                seq_len, whence = max(seq_len, seq_len + samples.length - tokens.shape[1]), samples.describe()
        seen.checkpoints_all |= any(each in parts for each in map(_module_of, self._checkpointed))
        names = {n: place[-1] for each in replay.actions for place, n in _named(each.arguments)}

        def make(size: int, length: int | None) -> Any:
            inputs = {
                n: extent.resized(t.detach().requires_grad_(t.requires_grad), size, length, names.get(n))
                for n, t in replay.inputs.items()
            }
            longer = length - extent.length if length and extent.length else 0
            lengths = [extent.length + step for step in (-1, 1, 0)] if extent.length else []
            return inputs, {each: each + longer for each in lengths} | {extent.samples: size}

        def loss(_: nn.Module, batch: dict[str, Any]) -> Any:
            return replay.run(*batches.unpacked(batch))

        def settings(plan: Plan) -> str:
            more = (
                f", with `loss / {plan.accumulation}` and one optimizer step for {plan.accumulation} of them"
            )
            return f"load batches of {plan.micro_batch}" + (
                more if plan.accumulation > 1 else ", and step after each"
            )

        own = {
            each.untyped_storage().data_ptr()
            for each in replay.inputs.values()
            if not is_fake(each) and each.untyped_storage().nbytes() <= 2 * each.nbytes
        }
        return ScriptJob(
            "a plain loop",
            model,
            batches.planner_batches(make),
            loss,
            extent.samples,
            accumulation,
            seq_len,
            whence,
            seen.settings or settings,
            self.zeroing,
            sum(size for address, size in self.loose.items() if address not in own),
            can_accumulate=accumulation > 1 or seen.settings is not None,
        )


def _named(arguments: Any) -> list[tuple[Any, int]]:
    return [(place, slot.number) for place, slot in places(arguments, Slot)]


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    with without_torch_function():
        return tensor.detach()


def _is_thin(module: nn.Module) -> bool:
    """Whether the follower's own stand-in for DDP or FSDP is all that `module` adds."""
    return vars(module).get("_rematch_thin", False)


def _module_of(function: Any) -> Any:
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, nn.Module) else None

"""Finding the blocks on the tape."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rematch._torch.blocks import parts_of
from rematch.planner.measure.nested import tensors_in
from rematch.planner.measure.step import ModuleRun, RecordedStep, Weight
from rematch.planner.measure.writer import Packed, TapeWriter


class BlockMarks:
    """Marks on the tape where blocks begin and end, and what each of them saves.

    It leaves its hooks on the model, so attach it only to a model that is `lent`.
    """

    def __init__(self, writer: TapeWriter, step: RecordedStep) -> None:
        self.writer, self.step, self.tape = writer, step, step.tape
        self.open: tuple[ModuleRun, ...] = ()  # the block that is running, and the part of it

    def attach(self, model: nn.Module, blocks: list[nn.Module]) -> None:
        owners = Counter(module for _, module in model.named_modules(remove_duplicate=False))
        for at, block in enumerate(blocks):
            for path, module in [("", block), *parts_of(block)]:
                if owners[module] == 1 or not path:
                    module.forward = self._marked(at, path, module.forward)
        for weight, parameter in zip(self.step.weights, model.parameters(), strict=True):
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._gradient_hook(weight))

    def _marked(self, block: int, path: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        def marked(*args: Any, **kwargs: Any) -> Any:
            outer = self.open
            if self.step.backward and not path:
                raise ValueError(
                    "the model is already checkpointed: its forward calls `checkpoint` around a block. "
                    "Turn that off, and let the plan checkpoint the blocks"
                )
            if len(outer) != bool(path) or self.step.backward:
                return forward(*args, **kwargs)
            given = tensors_in((args, kwargs))
            if self.step.first_input is None and given and torch.is_grad_enabled():
                self.step.first_input = given[0].numel()
            call = ModuleRun(
                block, path, self.tape.mark(), list(filter(None, map(self.writer.buffer_of, given)))
            )
            call.constants = call.inputs[:1] if given and not given[0].requires_grad else []
            (outer[0].parts if outer else self.step.calls).append(call)
            first, self.open = len(self.tape.buffers), (*outer, call)
            try:
                output = forward(*args, **kwargs)
            finally:
                self.open = outer
            call.end, call.born = self.tape.now, self.tape.buffers[first:]

            def arrived(_: object) -> None:
                call.backward = call.backward or self.tape.mark()

            for tensor in () if path else tensors_in(output):
                if tensor.grad_fn is not None and all(tensor is not other for other in given):
                    tensor.register_hook(arrived)
            return output

        return marked

    def _gradient_hook(self, weight: Weight) -> Callable[[torch.Tensor], None]:
        def take(parameter: torch.Tensor) -> None:
            """From here on the gradient is the parallelism's to hold, shard or add up."""
            if parameter.grad is not None and (buffer := self.writer.buffer_of(parameter.grad)):
                buffer.death = min(buffer.death, self.tape.now)
                self.step.gradients.add(buffer)
            parameter.grad = None
            weight.gradient = weight.gradient or self.tape.mark()
            self.tape.mark()

        return take

    def pack(self, tensor: torch.Tensor) -> tuple[Packed, tuple[ModuleRun, ...]]:
        packed = self.writer.pack(tensor)
        for saves in [call.saves for call in self.open] or [self.step.saves]:
            saves.append(packed.save)
        return packed, self.open

    def unpack(self, token: tuple[Packed, tuple[ModuleRun, ...]]) -> torch.Tensor:
        packed, calls = token
        for call in calls if self.step.backward else ():
            call.recompute = call.recompute or self.tape.mark()
        return self.writer.unpack(packed)

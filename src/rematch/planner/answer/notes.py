"""What a plan's reader must know about how far its figures hold."""

import math
from collections.abc import Iterator
from itertools import groupby

import torch

from rematch.planner.measure.step import RecordedStep
from rematch.planner.model.quantized import QuantizedLinear
from rematch.planner.question.request import Request
from rematch.planner.question.subject import Subject
from rematch.report.text import size

_MOST_NAMED = 4


def notes_on(subject: Subject, request: Request, step: RecordedStep) -> Iterator[str]:
    yield from step.tape.guesses
    if not subject.blocks:
        yield "No blocks were found, so nothing can be checkpointed: name their classes with --blocks."
    yield from subject.notes
    hardware = request.hardware
    if (
        hardware.cuda
        and request.job.precision.dtype == torch.bfloat16
        and not hardware.kernels.efficient(torch.bfloat16)
    ):
        yield f"The {hardware.name} has no bfloat16 arithmetic of its own: it trains faster with --precision 16-mixed."
    if hardware.cuda and step.quadratic_attention:
        yield (
            f"The {hardware.name} has no fused kernel for this attention ({step.quadratic_attention}), so its "
            "memory grows with the square of the length."
        )
    yield from _quantized(subject, step)


def idle_parts(subject: Subject, step: RecordedStep) -> Iterator[str]:
    """Blocks and weights that another batch might bring to life."""
    ran = {call.block for call in step.calls}
    idle = [name for at, name in enumerate(subject.blocks) if at not in ran]
    if idle:
        yield (
            f"{len(idle)} of the {len(subject.blocks)} blocks never ran on the planned batch: {_ranges(idle)}. "
            "Only their weights are counted, and they are not checkpointed. If training runs them it needs more "
            "memory: plan with a batch that does."
        )
    untrained = {
        name: parameter.numel()
        for (name, parameter), weight in zip(subject.model.named_parameters(), step.weights, strict=True)
        if parameter.requires_grad
        and weight.gradient is None
        and (weight.block is None or weight.block in ran)
    }
    if untrained:
        yield (
            f"{sum(untrained.values()):,} trainable parameters, such as {max(untrained, key=untrained.__getitem__)}, "
            "got no gradient from the planned batch, so no gradient or optimizer state is counted for them."
        )


def _quantized(subject: Subject, step: RecordedStep) -> Iterator[str]:
    modules = list(subject.model.modules())
    kinds = {module.kind for module in modules if isinstance(module, QuantizedLinear)}
    if not kinds:
        return
    if not any(
        weight.gradient is not None and len(weight.shape) > 1 and weight.block is not None
        for weight in step.weights
    ):
        yield "Quantised weights are frozen, and no adapter trains in their place: for QLoRA add --lora RANK."
    if "int8" in kinds:
        yield (
            "bitsandbytes' int8 layers hold their inputs where a non-reentrant checkpoint cannot free them. "
            "That is counted; nf4 holds none."
        )
    stacked = [weight for weight in step.weights if len(weight.shape) == 3 and weight.block is not None]
    held = sum(math.prod(weight.shape) * weight.stored.itemsize for weight in stacked)
    if held > sum(
        math.prod(weight.shape) for weight in step.weights if weight.stored in (torch.uint8, torch.int8)
    ):
        yield (
            f"{size(held)} of stacked weights, such as experts, stay unquantised: bitsandbytes takes only "
            "linear layers."
        )


def _ranges(names: list[str]) -> str:
    runs = []
    for _, group in groupby(names, lambda name: name.rpartition(".")[0]):
        first, *rest = group
        runs.append(f"{first} to {rest[-1].rpartition('.')[2]}" if rest else first)
    return ", ".join(runs[:_MOST_NAMED]) + (" and others" if runs[_MOST_NAMED:] else "")

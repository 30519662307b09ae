"""The job of a plain loop, from what was noted of its first micro-batch."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from rematch._torch.following import Loaded
from rematch._torch.planning_fakes import is_fake
from rematch._torch.wrappers import unwrap
from rematch.planner.question.loop import Zeroing
from rematch.planner.result import Plan
from rematch.planner.script import batches
from rematch.planner.script.models import Together, holding, is_trained, live_models
from rematch.planner.script.optimizers import parameters_of
from rematch.planner.script.reading import ScriptJob, Seen
from rematch.planner.script.structures import Slot, places
from rematch.planner.script.trace import TracedStep


@dataclass
class Habits:
    """What a loop shows besides its calls."""

    loose: dict[int, int] = field(default_factory=dict)  # as `loose_storages` found them before the forward
    inputs: dict[nn.Module, Any] = field(default_factory=dict)  # of each module that it calls, without values
    checkpointed: set[nn.Module] = field(default_factory=set)  # by the loop itself
    loaded: list[Loaded] = field(default_factory=list)  # the latest batches
    zeroing: Zeroing = "before-forward"
    survivors: set[int] | None = None  # of the first micro-batch's results, at the second's forward
    has_second_step: bool = False
    stepping: list[Any] = field(default_factory=list)  # the optimizers of the first step
    models: list[nn.Module] = field(
        default_factory=list
    )  # held, since the script may end before it is planned


def read_loop(step: TracedStep, habits: Habits, seen: Seen, accumulation: int) -> ScriptJob:
    """The model is made of those that ran and that the first step's optimizers train."""
    models = live_models()
    called = holding(filter(is_trained, models), (p for module in step.modules for p in module.parameters()))
    if not called:
        raise ValueError("the first backward reaches no model with trainable weights")
    trained = (
        holding(called, (weight for each in habits.stepping for weight in parameters_of(each))) or called[:1]
    )
    model = trained[0] if len(trained) == 1 else Together(trained)
    step.bind(models)
    parts = set(model.modules())
    first = next(module for module in step.modules if unwrap(module) in parts and module in habits.inputs)
    loader_size = habits.loaded[-1].size if habits.loaded else None
    extent = batches.Extent.of(habits.inputs[first], loader_size)
    if loader_size != extent.samples:
        seen.assume(f"The first dimension of the model's input, {extent.samples}, is the micro-batch.")
    samples = batches.samples_of(habits.loaded[-1]) if habits.loaded else None
    # The model's input may be a token shorter than the batch.
    is_longest = samples is not None and abs((samples.length or 0) - (extent.length or 0)) <= 1
    if samples is not None and samples.vary and not is_longest:
        seen.assume("The samples' sizes vary, and the planned batch may not be the largest.", True)
    names = {slot.number: at[-1] for action in step.actions for at, slot in places(action.arguments, Slot)}

    def make(size: int, length: int | None) -> Any:
        def resized(number: int, tensor: torch.Tensor) -> torch.Tensor:
            return extent.resized(
                tensor.detach().requires_grad_(tensor.requires_grad), size, length, names.get(number)
            )

        inputs = {number: resized(number, tensor) for number, tensor in step.inputs.items()}
        kept = step.held if habits.survivors is None else habits.survivors
        left = {number: resized(number, step.held[number]).nbytes for number in kept}
        return inputs, extent.sizes(size, length), left

    def loss(_: nn.Module, batch: dict[str, Any]) -> Any:
        return step.run(*batches.unpacked(batch))

    own = {
        tensor.untyped_storage().data_ptr()
        for tensor in step.inputs.values()
        if not is_fake(tensor) and tensor.untyped_storage().nbytes() <= 2 * tensor.nbytes
    }
    return ScriptJob(
        framework="a plain loop",
        model=model,
        batch=batches.planner_batches(make),
        loss=loss,
        micro_batch=extent.samples,
        accumulation=accumulation,
        seq_len=extent.length,
        seq_len_from=samples.describe() if samples and samples.vary and samples.length and is_longest else "",
        settings=seen.settings or _settings,
        zeroing=habits.zeroing,
        loose_bytes=sum(size for address, size in habits.loose.items() if address not in own),
        can_accumulate=accumulation > 1 or seen.settings is not None,
        checkpointed=frozenset(habits.checkpointed),
    )


def _settings(plan: Plan) -> str:
    if plan.accumulation == 1:
        return f"load batches of {plan.micro_batch}, and step after each"
    return (
        f"load batches of {plan.micro_batch}, divide the loss by {plan.accumulation}, and step once in "
        f"{plan.accumulation} batches"
    )

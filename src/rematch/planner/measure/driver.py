"""Running a training step for the recorder, from a function for the batch and one for the loss."""

import gc
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from rematch.planner.machine.kernels import AttentionKernels
from rematch.planner.measure.fakes import Fakes
from rematch.planner.measure.lines import is_rematch, user_frames
from rematch.planner.measure.nested import map_tensors
from rematch.planner.measure.recorder import StepRecorder
from rematch.planner.measure.step import RecordedStep
from rematch.planner.model.steps import BatchMaker, Loss, find_loss
from rematch.planner.question.loop import Loop
from rematch.planner.question.options import StepFailed, Unplannable
from rematch.planner.question.precision import PRECISIONS, Dtypes

_STEPS_KEPT = 4  # for the hints, which ask for the same few again. A recorded step is large.
_T = TypeVar("_T")


@dataclass(frozen=True)
class StepDriver:
    """Takes a step at any micro-batch size and precision. The model and torch's CPU RNG are left as they were."""

    model: nn.Module
    blocks: dict[str, nn.Module]
    batch: BatchMaker
    loss: Loss
    cuda: bool
    kernels: AttentionKernels = AttentionKernels.FLASH
    fakes: Fakes = field(default_factory=Fakes)
    loop: Loop = field(default_factory=Loop)
    _recent: dict[tuple[int, Dtypes], RecordedStep] = field(default_factory=dict, init=False)

    def record(self, micro_batch: int, dtypes: Dtypes) -> RecordedStep:
        key = micro_batch, dtypes
        self._recent[key] = self._recent.pop(key) if key in self._recent else self._take_step(*key)
        if len(self._recent) > _STEPS_KEPT:
            del self._recent[next(iter(self._recent))]
        return self._recent[key]

    def evaluate(self, work: Callable[[], _T]) -> _T:
        """Call `work` while the model has fake tensors, to learn a shape."""
        recorder = StepRecorder(self.model, {}, Dtypes(PRECISIONS["32-true"], False), False, self.fakes)
        with recorder.faked(), _undisturbed(), recorder.recording():
            return work()

    def _take_step(self, micro_batch: int, dtypes: Dtypes) -> RecordedStep:
        recorder = StepRecorder(self.model, self.blocks, dtypes, self.cuda, self.fakes, self.kernels)
        recorder.step.loop, shapes = self.loop, "not made"
        with recorder.faked(), _undisturbed():
            if not self.model.training:
                self.model.train()
            try:
                with recorder.recording():
                    batch = map_tensors(recorder.on_device, self.batch(micro_batch))
                    shapes = f"{map_tensors(lambda tensor: tensor.shape, batch)!r:.300}"
                    recorder.begin_forward()
                    with dtypes.autocast():
                        held = self.loss(self.model, batch)
                    loss = _scalar(held)
                    recorder.begin_backward()
                    loss.backward()
            except Exception as error:
                raise _failure(error, micro_batch, shapes) from error
        return recorder.step


def _scalar(returned: Any) -> torch.Tensor:
    loss = find_loss(returned)
    if loss is None or not loss.requires_grad:
        raise ValueError("`loss` must return a scalar that needs a gradient, alone or as its first item")
    return loss


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Shield the step from the caller's grad mode and the collector, and the caller's RNG from the step."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        if collecting:
            gc.enable()


def _failure(error: Exception, micro_batch: int, batch: str) -> Unplannable:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = user_frames(frames)
    if isinstance(error, ValueError) and is_rematch(frames[-1]):
        return (
            Unplannable(error.problem, error.cure)
            if isinstance(error, Unplannable)
            else Unplannable(str(error))
        )
    where = f" at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else ""
    if "Trainer" in str(error):
        cure = "Planning runs `training_step` without a Trainer: give a `loss` that does not need one"
    else:
        cure = (
            f"The batch was {batch}: give a `batch` and a `loss` that suit the model. Kernels "
            "outside torch's dispatcher, such as Triton's, need a custom op with a fake implementation"
        )
    problem = f"a step with micro-batch {micro_batch} failed on fake tensors{where}: {type(error).__name__}: {error}"
    return StepFailed(problem, cure, where)

"""What would help when nothing fits. Each hint is the result of planning again with the options that it names."""

import math
import operator
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, islice
from typing import Any, NamedTuple

import torch

from rematch.planner.answer.describe import describe
from rematch.planner.answer.longest import longest
from rematch.planner.answer.trials import Trials
from rematch.planner.choose.search import BatchSearch
from rematch.planner.display.text import speed_range, speed_unit
from rematch.planner.model import huggingface
from rematch.planner.model.quantized import QuantizedLinear
from rematch.planner.question.options import Checkpointing, flag
from rematch.planner.question.request import Request
from rematch.planner.question.subject import Subject
from rematch.planner.records import Candidate
from rematch.report.text import size, unit

_MOST_DEVICES = 1024
_RANK = 16
_Change = dict[str, Any]  # of a request's fields


class _Hint(NamedTuple):
    change: _Change
    fits: bool
    text: str


def advise(trials: Trials, request: Request, failed: BatchSearch, any_length: bool) -> list[str]:
    """`any_length` says that the user asked for the longest sequence, and `request` has the shortest."""
    chosen, subject = failed.chosen, trials.subject(request)
    same_model, other_model = list(_same_model(request, failed, subject)), list(_adapted(request, subject))
    samples = chosen.memory.activations + chosen.memory.recomputation + chosen.memory.logits
    may_shorten = subject.length_varies and not any_length and samples > chosen.peak_bytes - request.limit

    def tried(changes: Iterable[_Change]) -> Iterator[_Hint]:
        """A change that this model or strategy refuses is no hint, nor is one that saves nothing."""
        for change in changes:
            with suppress(ValueError, ImportError):
                if hint := _hint(trials, request, change, any_length, chosen.peak_bytes):
                    yield hint

    # Finding a longest sequence takes many plans, so one that fits is enough.
    hints = _until_one_fits(tried(same_model)) if any_length else list(tried(same_model))
    if not any(hint.fits for hint in hints):
        hints += tried(_together(trials, request, same_model))
    hints += tried(_first_that_fits(trials, request, _more_devices(request, failed, subject.given.is_script)))
    if may_shorten and request.length:
        with suppress(ValueError):
            shorter = {"seq_len": longest(trials, request, solve=False)[0].length}
            hints += [hint for hint in tried([shorter]) if hint.fits]
    hints += _until_one_fits(tried(other_model))  # each gives up more than the one before

    name, scale = unit(chosen.peak_bytes)
    needed = math.ceil(10 * (chosen.peak_bytes + 1) / (1 - request.free_share) / scale) / 10
    return [
        *(hint.text for hint in sorted(hints, key=lambda hint: not hint.fits)),
        f"As it is, the job needs a device with {needed:,.1f} {name}.",
    ]


def faster_arithmetic(trials: Trials, request: Request, chosen: Candidate) -> Iterator[str]:
    """For a float32 job that fits a card with tensor cores."""
    hardware, changes = request.hardware, dict[str, _Change]()
    if hardware.tf32 > hardware.float32 and torch.get_float32_matmul_precision() == "highest":
        changes['TF32, by `torch.set_float32_matmul_precision("high")`,'] = {"tflops": hardware.tf32 / 1e12}
    if hardware.half > hardware.float32 and hardware.kernels.efficient(torch.bfloat16):
        changes["Autocast to bfloat16 (--precision bf16-mixed)"] = {"precision": "bf16-mixed"}
    for words, change in changes.items() if hardware.cuda and request.job.precision.name == "32-true" else ():
        with suppress(ValueError):
            found = trials.search(replace(request, micro_batch=chosen.micro_batch, **change)).chosen
            if found.fits and (gain := chosen.step_seconds / found.step_seconds) > 1.05:
                yield f"{words} would be {gain:.1f} times as fast, with less exact products."


def _hint(trials: Trials, request: Request, change: _Change, any_length: bool, peak: int) -> _Hint | None:
    changed, flags = replace(request, **change), " ".join(_flag(*item) for item in change.items())
    if any_length and trials.fits(changed):
        return _Hint(
            change, True, f"{flags} would take sequences of {longest(trials, changed)[0].length:,} tokens."
        )
    search = trials.search(changed)
    found = search.chosen
    if not found.fits and found.peak_bytes > 0.99 * peak:
        return None
    # A plan fills its budget, so its own peak would hide the margin.
    least = min(found.peak_bytes, trials.least_peak(changed)) if found.fits else found.peak_bytes
    text = f"{flags} would need {size(least)}, which {'fits' if found.fits else 'is still too much'}."
    if found.fits:
        plan = describe(trials.subject(changed), changed, search, longest=False)
        text += f" Predicted: {' to '.join(speed_range(plan, found))} {speed_unit(plan)}."
    return _Hint(change, found.fits, text)


def _until_one_fits(hints: Iterable[_Hint]) -> list[_Hint]:
    taken = []
    for hint in hints:
        taken.append(hint)
        if hint.fits:
            break
    return taken


def _first_that_fits(trials: Trials, request: Request, changes: Iterable[_Change]) -> list[_Change]:
    for change in changes:
        with suppress(ValueError):
            if trials.fits(replace(request, **change)):
                return [change]
    return []


def _together(trials: Trials, request: Request, changes: list[_Change]) -> list[_Change]:
    """The first few changes that fit at once, less those that it can do without. Of two values the later wins."""
    for change in _first_that_fits(trials, request, islice(accumulate(changes, operator.or_), 1, None)):
        for name in list(change)[:-1] if len(change) > 2 else ():
            fewer = {key: value for key, value in change.items() if key != name}
            change = fewer if _first_that_fits(trials, request, [fewer]) else change
        return [change]
    return []


def _same_model(request: Request, failed: BatchSearch, subject: Subject) -> Iterator[_Change]:
    """Changes after which the same weights train. Those that cost least come first."""
    job, held, cuda = request.job, failed.chosen.memory, request.hardware.cuda
    if request.allowed is Checkpointing.NONE:
        yield {"checkpointing": "auto"}
    if job.parallelism.no_sync and job.devices > 1 and job.accumulation(request.sizes[0]) > 1:
        yield {"no_sync": False}
    if failed.update.name in ("AdamW", "Adam") and cuda:
        yield {"optimizer": "adamw-fused"}
    if failed.update.name in ("AdamW", "Adam", "AdamW (fused)", "Adam (fused)"):
        yield {"optimizer": "adamw-8bit"}
    if (request.micro_batch or 1) > 1:
        yield {"micro_batch": 1}
    # Never 16-true, in which Adam's second moment underflows and the weights become NaN.
    if (job.precision.mixed or job.precision.dtype.itemsize > 2) and request.hardware.kernels.efficient(
        torch.bfloat16
    ):
        yield {"precision": "bf16-true"}
    if _may_fuse(request, subject) and held.logits > 0.01 * failed.chosen.peak_bytes:
        yield {"loss": "fused"}
    for what in ("inputs", "optimizer") if cuda else ():
        if what not in job.offload:
            yield {"offload": (*job.offload, what)}


def _adapted(request: Request, subject: Subject) -> Iterator[_Change]:
    """Fine-tuning fewer weights, which makes sense only for a pretrained model."""
    model = subject.model
    if not huggingface.pretrained_inside(model):
        return
    change: _Change = {}
    if not any(hasattr(module, "lora_A") for module in model.modules()):
        yield (change := {"lora": _RANK})
    if not any(isinstance(module, QuantizedLinear) for module in model.modules()):
        yield (change := change | {"quantize": "nf4"})
    if change and _may_fuse(request, subject):
        yield change | {"loss": "fused"}


def _may_fuse(request: Request, subject: Subject) -> bool:
    inner = huggingface.pretrained_inside(subject.model)
    return not request.loss and bool(inner) and inner.get_output_embeddings() is not None


def _more_devices(request: Request, failed: BatchSearch, is_script: bool) -> Iterator[_Change]:
    """Ever more shards, by doubling."""
    job, held = request.job, failed.chosen.memory
    shards = job.parallelism.shards_weights
    devices = 2 * job.devices if shards else max(job.devices, 2)
    name = job.parallelism.name
    strategy = name if shards else "zero3" if name.startswith("zero") else "fsdp"
    while devices <= _MOST_DEVICES and held.activations + held.recomputation + held.logits < request.limit:
        change: _Change = {"devices": devices, "strategy": strategy}
        if job.global_batch:
            step = devices * (request.micro_batch or 1)
            # A script's global batch would grow with --devices, and the hint is planned without that.
            if job.global_batch % step or is_script:
                change["global_batch"] = -(-job.global_batch // step) * step
            if job.global_batch > step and request.no_sync and strategy != "zero3":
                change["no_sync"] = False
        yield change
        devices *= 2


def _flag(name: str, value: Any) -> str:
    values = " ".join(value) if isinstance(value, tuple) else value
    return flag(name) if isinstance(value, bool) else f"{flag(name)} {values}"

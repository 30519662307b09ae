"""Writing down the result of a search as a plan."""

import math
from collections import Counter

import torch
from torch import nn

from rematch._torch.modules import PARAMETERS
from rematch._torch.planning_modules import plain_parameters
from rematch.planner.answer.notes import idle_parts, notes_on
from rematch.planner.choose.search import BatchSearch
from rematch.planner.machine.fitted import SPEED_ERROR
from rematch.planner.model import identity
from rematch.planner.model.fused import FusedLoss
from rematch.planner.model.quantized import QuantizedLinear
from rematch.planner.question.request import Request
from rematch.planner.question.subject import Subject
from rematch.planner.records import Block, Model, RecomputedModule, Setup
from rematch.planner.result import Plan


def describe(subject: Subject, request: Request, search: BatchSearch, longest: bool) -> Plan:
    model, step = subject.model, search.prediction.step
    prints = identity.fingerprints(model, subject.blocks)
    counts = _counts(model)
    return Plan(
        micro_batch=search.chosen.micro_batch,
        model=Model(
            name=subject.given.name or type(subject.called).__name__,
            fingerprint=prints[""],
            parameters=sum(counts.values()),
            trainable=sum(count for parameter, count in counts.items() if parameter.requires_grad),
            weight_dtype=_weight_dtype(model, search, counts),
            attention=identity.attention_kind(model),
        ),
        setup=_setup(subject, request, search, longest),
        blocks=tuple(
            Block(
                name, prints[name], tuple(_recomputed(search, at, *choice) for choice in search.choices[at])
            )
            for at, name in enumerate(subject.blocks)
        ),
        candidates=tuple(search.candidates),
        stock=tuple(search.stock),
        notes=(*search.notes, *notes_on(subject, request, step)),
        doubts=tuple(idle_parts(subject, step)),
    )


def _setup(subject: Subject, request: Request, search: BatchSearch, longest: bool) -> Setup:
    job, hardware = request.job, request.hardware
    elements = search.prediction.step.first_input
    return Setup(
        device=hardware.name,
        calibrated=hardware.calibrated,
        devices=job.devices,
        memory_bytes=request.capacity,
        headroom=request.free_share,
        strategy=job.parallelism.name,
        no_sync=job.parallelism.no_sync,
        precision=job.precision.name,
        optimizer=search.update.name,
        global_batch=job.global_batch,
        seq_len=request.length,
        tflops=(hardware.float32 if job.precision.dtype == torch.float32 else hardware.half) / 1e12,
        bandwidth=hardware.bandwidth / 1e9,
        interconnect=hardware.link / 1e9,
        lora=request.lora,
        lora_targets=request.lora_targets or (),
        quantize=request.quantize,
        loss="fused" if isinstance(subject.given.loss, FusedLoss) else request.loss,
        offload=job.offload,
        sample_elements=elements and elements // search.chosen.micro_batch,
        longest=longest and search.chosen.fits,
        image_size=request.image_size,
        node_devices=job.node_devices,
        speed_error=SPEED_ERROR if hardware.cuda else 0.0,
    )


def _counts(model: nn.Module) -> dict[nn.Parameter, int]:
    """How many numbers each parameter stands for. A packed one holds more than it has elements."""
    return {
        vars(module)[PARAMETERS][name]: math.prod(shape)
        for module, own in plain_parameters(model).items()
        for name, (shape, _) in own.items()
    }


def _weight_dtype(model: nn.Module, search: BatchSearch, counts: dict[nn.Parameter, int]) -> str:
    """The commonest first, as in "nf4 and float32"."""
    packed = {module.weight: module.kind for module in model.modules() if isinstance(module, QuantizedLinear)}
    kinds: Counter[str] = Counter()
    for parameter, weight in zip(model.parameters(), search.prediction.step.weights, strict=True):
        kinds[packed.get(parameter) or str(weight.stored).removeprefix("torch.")] += counts[parameter]
    return " and ".join(kind for kind, _ in kinds.most_common())


def _recomputed(search: BatchSearch, block: int, path: str, keep: frozenset[str]) -> RecomputedModule:
    step, prefix = search.prediction.step, f"{path}." if path else ""
    buffers = tuple(
        name.removeprefix(prefix) for name in step.written_buffers[block] if name.startswith(prefix)
    )
    results = search.prediction.activations.replays[block][path][0].keepable
    kept = tuple(name for name in results if name in keep)
    names = {name: step.result_names.get(results[name].buffers[0].birth, name) for name in kept}
    if "attention.0" in names and "attention.1" not in results:  # there is no other to tell it from
        names["attention.0"] = "attention"
    return RecomputedModule(path, kept, buffers, tuple(names.values()))

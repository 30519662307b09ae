"""`rematch.plan`. What needs SciPy or a recent torch is imported only once both are known to be there."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from rematch.planner.hardware import Hardware, from_table, overridden
from rematch.planner.job import Job, read_job
from rematch.planner.model import identity, steps
from rematch.planner.model.blocks import find_blocks
from rematch.planner.model.wrappers import holds_fsdp, unwrap
from rematch.planner.options import check_counts, read_bytes, read_checkpointing, read_share
from rematch.planner.records import Block, Model, RecomputedModule, Setup
from rematch.planner.result import NothingFits, Plan


def plan(
    model: nn.Module,
    batch: Any = None,
    *,
    loss: Callable[[Any, Any], Any] | None = None,
    seq_len: int | None = None,
    global_batch: int | None = None,
    micro_batch: int | None = None,
    precision: str | None = None,
    optimizer: str | Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer] = "adamw",
    checkpointing: str = "auto",
    blocks: Iterable[type | str] | None = None,
    gpu: str | None = None,
    devices: int = 1,
    memory: int | str | None = None,
    headroom: float | str | None = None,
    strategy: str | Mapping[str, Any] | None = None,
    no_sync: bool = True,
    interconnect: str | float | None = None,
    tflops: float | None = None,
    bandwidth: float | None = None,
    lora: int | None = None,
    lora_targets: Iterable[str] | None = None,
    quantize: str | None = None,
    image_size: int | None = None,
    offload: Iterable[str] = (),
    node_devices: int | None = None,
) -> Plan:
    """Predict the fastest micro-batch and checkpointing for `model` that fit in one device's memory.

    `model` may be on any device, `meta` included, and is left as it was. `batch` is an example whose first
    dimension is the batch, or a function from a batch size to one. `loss(model, batch)` returns the loss;
    whatever else it returns with it is counted as held through the backward. The other arguments are the
    options of `rematch plan`, and docs/planner.md describes them.

    Raises `NothingFits`, a `ValueError`, with the shortfall and what would help.
    """
    check_requirements()
    from rematch.planner.advice import advise
    from rematch.planner.choose.search import BatchSearch
    from rematch.planner.measure.driver import StepDriver
    from rematch.planner.measure.optimizers import read_optimizer

    if lora or lora_targets or quantize or image_size:
        raise ValueError("fine-tuning options cannot be planned for yet")
    model = _checked(model)
    check_counts(micro_batch=micro_batch, seq_len=seq_len)
    allowed = read_checkpointing(checkpointing)
    gpu = str(gpu or ("cuda" if torch.cuda.is_available() else "cpu")).strip()
    precision = precision or ("32-true" if gpu.lower() == "cpu" else "bf16-mixed")
    job = read_job(devices, strategy, precision, bool(no_sync), global_batch, offload, node_devices)
    hardware = overridden(_hardware(gpu, job), devices, interconnect, tflops, bandwidth, job.node_devices)
    if memory is None and not hardware.memory:
        raise ValueError("cannot tell how much memory this machine has: give --memory")
    capacity = hardware.memory // (1 if hardware.cuda else devices) if memory is None else read_bytes(memory)
    headroom = job.default_headroom if headroom is None else read_share(headroom)

    found = find_blocks(model, blocks)
    make_batch = steps.batch_maker(model, batch, seq_len)
    driver = StepDriver(model, found, make_batch, loss or steps.default_loss, hardware.cuda, hardware.kernels)
    search = BatchSearch(driver, job, read_optimizer(optimizer), hardware, int(capacity * (1 - headroom)))
    search.run(job.micro_batches(micro_batch), allowed)

    step = search.prediction.step
    notes = [] if search.chosen.fits else advise(search, allowed, capacity)
    notes += [*search.notes, *step.tape.guesses]
    if not step.calls:
        notes.append(
            "No blocks were found, so nothing can be checkpointed: name their classes with --blocks."
        )
    prints = identity.fingerprints(model, found)
    result = Plan(
        micro_batch=search.chosen.micro_batch,
        model=Model(
            name=type(model).__name__,
            fingerprint=prints[""],
            parameters=sum(each.numel() for each in model.parameters()),
            trainable=sum(each.numel() for each in model.parameters() if each.requires_grad),
        ),
        setup=Setup(
            device=hardware.name,
            calibrated=hardware.calibrated,
            devices=devices,
            memory_bytes=capacity,
            headroom=headroom,
            strategy=job.parallelism.name,
            no_sync=job.parallelism.no_sync,
            precision=job.precision.name,
            optimizer=search.update.name,
            global_batch=global_batch,
            seq_len=seq_len,
            tflops=(hardware.float32 if job.precision.dtype == torch.float32 else hardware.half) / 1e12,
            bandwidth=hardware.bandwidth / 1e9,
            interconnect=hardware.link / 1e9,
            offload=job.offload,
            node_devices=job.node_devices,
        ),
        blocks=tuple(
            Block(name, prints[name], tuple(_recomputed(path, keep, written) for path, keep in choice))
            for name, choice, written in zip(found, search.choices, step.written_buffers, strict=True)
        ),
        candidates=tuple(search.candidates),
        stock=tuple(search.stock),
        notes=tuple(notes),
    )
    if not search.chosen.fits:
        raise NothingFits(result)
    return result


def check_requirements() -> None:
    if torch.__version__ < "2.5":
        raise ImportError(
            f"planning needs torch 2.5 or newer, and this is {torch.__version__}. A plan made elsewhere with "
            "--checkpointing whole-blocks can be loaded and applied here"
        )
    if importlib.util.find_spec("scipy") is None:
        raise ImportError("planning needs SciPy's solver: pip install scipy")


def _checked(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ValueError(f"`model` must be an nn.Module, not {type(model).__name__}")
    if holds_fsdp(model):
        raise ValueError("plan before FSDP wraps the model, or on a copy built on the meta device")
    identity.refuse_other_checkpointing(model)
    if any(isinstance(each, nn.UninitializedParameter) for each in model.parameters()):
        raise ValueError("the model has lazy modules without shapes yet: run one batch through it first")
    if not any(each.requires_grad for each in model.parameters()):
        cure = ": call its configure_model() first" if hasattr(model, "configure_model") else ""
        raise ValueError(f"the model has no trainable parameter{cure}")
    return unwrap(model)


def _recomputed(path: str, keep: frozenset[str], written: tuple[str, ...]) -> RecomputedModule:
    prefix = f"{path}." if path else ""
    buffers = tuple(name.removeprefix(prefix) for name in written if name.startswith(prefix))
    return RecomputedModule(path, tuple(sorted(keep)), buffers)


def _hardware(gpu: str, job: Job) -> Hardware:
    from rematch.planner.measure.calibrate import calibrate

    at_hand = gpu.lower() == "cpu" or gpu.lower().startswith("cuda")
    return calibrate(gpu.lower(), job.precision.dtype) if at_hand else from_table(gpu)

"""What would help when nothing fits. Each suggestion's peak is predicted, not guessed."""

import math
from contextlib import suppress
from dataclasses import replace

from rematch.planner.choose.search import BatchSearch
from rematch.planner.display.text import size
from rematch.planner.job import Job
from rematch.planner.measure.optimizers import OptimizerMaker, read_optimizer
from rematch.planner.options import Checkpointing
from rematch.planner.parallelism.fsdp import Fsdp1
from rematch.planner.precision import PRECISIONS
from rematch.planner.predict.prediction import Prediction

_MOST_DEVICES = 1024


def advise(search: BatchSearch, checkpointing: Checkpointing, memory: int) -> list[str]:
    job, chosen, limit = search.job, search.chosen, search.limit
    parallelism = job.parallelism
    steps = {(chosen.micro_batch, job.dtypes): search.prediction.step}

    def peak(
        changed: Job, micro_batch: int = chosen.micro_batch, optimizer: OptimizerMaker = search.optimizer
    ) -> int:
        key = micro_batch, changed.dtypes
        if key not in steps:
            steps[key] = search.driver.record(*key)
        update = search.update_of(optimizer, steps[key], changed)
        prediction = Prediction(steps[key], micro_batch, changed, search.hardware, update)
        return int(prediction.total(prediction.least()).max())

    options: dict[str, int] = {}
    if checkpointing is Checkpointing.NONE:
        options["--checkpointing auto"] = peak(job)
    if chosen.micro_batch > 1:
        with suppress(ValueError):  # batch norm may refuse a single sample
            options["--micro-batch 1"] = peak(job, micro_batch=1)
    if parallelism.shards_weights and parallelism.no_sync and chosen.accumulation > 1:
        options["--sync-every-batch"] = peak(replace(job, parallelism=replace(parallelism, no_sync=False)))
    if job.precision.mixed or job.precision.dtype.itemsize > 2:
        with suppress(ValueError):  # not every model runs in 16 bits
            options["--precision bf16-true"] = peak(replace(job, precision=PRECISIONS["bf16-true"]))
    if search.update.name in ("AdamW", "Adam") and search.hardware.cuda:
        options["--optimizer adamw-fused"] = peak(job, optimizer=read_optimizer("adamw-fused"))

    # More shards: the fewest, by doubling, that fit.
    kind = type(parallelism) if parallelism.shards_weights else Fsdp1
    devices = 2 * job.devices if parallelism.shards_weights else max(job.devices, 2)
    unsharded = chosen.memory.activations + chosen.memory.recomputation + chosen.memory.logits
    while devices <= _MOST_DEVICES and unsharded < limit:
        batch = job.global_batch and max(job.global_batch, devices * chosen.micro_batch)
        changed = replace(job, parallelism=kind(devices, no_sync=False), global_batch=batch)
        if (needed := peak(changed)) <= limit:
            flags = f"--devices {devices} --strategy {kind.name}"
            flags += f" --global-batch {batch}" if batch != job.global_batch else ""
            flags += " --sync-every-batch" if changed.accumulation(chosen.micro_batch) > 1 else ""
            options[flags] = needed
            break
        devices *= 2

    lines = [
        f"{flags} would need {size(needed)}, which {'fits' if needed <= limit else 'is still too much'}."
        for flags, needed in sorted(options.items(), key=lambda option: option[1] > limit)
        if needed < 0.99 * chosen.peak_bytes or needed <= limit
    ]
    held = chosen.memory
    if unsharded > chosen.peak_bytes - limit:
        cure = ", or a loss computed in chunks," if held.logits > held.activations else ""
        lines.append(f"Shorter or smaller samples{cure} would help.")
    if held.gradients + held.optimizer > chosen.peak_bytes - limit:
        lines.append(
            f"Gradients and optimizer hold {size(held.gradients + held.optimizer)}: training fewer weights, "
            "as with LoRA, would help."
        )
    return [
        *lines,
        f"As it is, the job needs a device with {size(math.ceil(chosen.peak_bytes * memory / limit))}.",
    ]

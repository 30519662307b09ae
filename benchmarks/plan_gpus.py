"""Predicted peaks and speeds against published GPU runs.

    python benchmarks/plan_gpus.py [PREFIX ...]

It fails if a peak is off by more than 10%, or speeds by more than 10% at the median or 25% in any run.
A run marked ~ differed from what is planned here, and is shown but not scored. The time model's constants are
fitted to these runs, by plan_fit.py.
"""

import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch

import plan_gpu_models as models
import rematch
from plan_gpu_models import Decoder, transformers_model

GIB = 2**30


@dataclass(frozen=True)
class Run:
    name: str  # its first word names the source
    model: Callable[[], torch.nn.Module]
    loss: Callable | str
    shape: tuple[int, int, int]  # micro-batch, length, accumulation
    checkpointing: str
    job: dict = field(default_factory=dict)
    speed: float | None = None  # tokens/s a GPU
    peak: float | None = None  # allocated bytes; where none is published, the run must be predicted to fit
    differs: str = ""

    @property
    def tokens(self) -> int:
        return self.shape[0] * self.shape[1] * self.shape[2]

    @property
    def global_batch(self) -> int:
        return self.shape[0] * self.shape[2] * self.job.get("devices", 1)

    def plan(self) -> rematch.Plan:
        with torch.device("meta"):
            model = self.model()
        sizes = {"micro_batch": self.shape[0], "seq_len": self.shape[1], "global_batch": self.global_batch}
        try:
            return rematch.plan(model, loss=self.loss, checkpointing=self.checkpointing, **sizes, **self.job)
        except rematch.planner.NothingFits as refusal:
            return refusal.plan


def litgpt():
    """litgpt's tutorials/resource-tables.md: phi-1.5 with LoRA, torch 2.1."""
    model, job = partial(Decoder, models.PHI, models.LITGPT_PHI), {"gpu": "A100", "precision": "bf16-true"}
    for devices, size, peak in (1, 1, 4.82), (1, 2, 6.76), (1, 4, 10.68), (2, 1, 4.86), (2, 4, 5.88):
        shape, checkpointing = (size, 1044, 128 // size), "none" if devices == 1 else "full"
        name, spread = f"litgpt {devices} GPU, {size}", job | {"devices": devices}
        yield Run(name, model, models.litgpt_loss, shape, checkpointing, spread, peak=peak * 1e9)
    for size, minutes in (1, 1.62), (4, 1.70):  # for 1,000 micro-batches
        shape, speed = (size, 128, 128 // size), 1000 * size * 128 / (60 * minutes)
        yield Run(
            f"litgpt short, {size}",
            model,
            models.litgpt_loss,
            shape,
            "none",
            job,
            speed,
            None,
            "length guessed",
        )


def tinyllama():
    """TinyLlama's README."""
    job = {"gpu": "A100", "devices": 16, "optimizer": partial(torch.optim.AdamW, foreach=False)}
    model = partial(Decoder, models.TINYLLAMA, models.TINYLLAMA_KERNELS)
    yield Run("tinyllama", model, models.loss_in_16_bits, (8, 2048, 8), "none", job, 24000)


def torchtitan():
    """torchtitan's benchmarks/llama3_h100_202412_torchtitan.md, and its docs/performance.md at 9515a14."""
    # These H100s have 96 GB at 2.4 TB/s, and were capped at 500 W. Only their reserved memory is published.
    job = {"gpu": "H100", "devices": 8, "strategy": "fsdp2", "bandwidth": 0.9 * 2400, "memory": "95GiB"}
    model = partial(Decoder, models.LLAMA3_8B, replace(models.TORCHTITAN, checkpoints="ops"))
    yield Run("torchtitan 8B, H100", model, models.torchtitan_loss, (2, 8192, 1), "none", job, 5762)
    job = {"gpu": "A100-80GB", "devices": 64, "strategy": "fsdp2"}
    for checkpoints, speed in ("", 2162), ("layers", 1914), ("ops", 1904):
        model = partial(
            Decoder, models.LLAMA2_13B, replace(models.TORCHTITAN_TRITON_NORM, checkpoints=checkpoints)
        )
        name = f"torchtitan 13B, {checkpoints or 'none'}"
        yield Run(name, model, models.early_torchtitan_loss, (2, 4096, 1), "none", job, speed)


def torchtune():
    """The README of torchtune 0.6.1."""
    job = {"gpu": "A100-80GB", "precision": "bf16-true", "optimizer": "adamw-fused"}
    model, shape = partial(Decoder, models.LLAMA3_3B, models.TORCHTUNE), (2, 4096, 1)
    for way, speed, peak in ("none", 9174, 42.9), ("full", 7210, 24.9):
        yield Run(
            f"torchtune {way}", model, models.torchtune_loss, shape, way, job, speed, peak * GIB, "compiled"
        )


def fms():
    """foundation-model-stack/fms-acceleration, scripts/benchmarks/refs/: transformers 4.48's Trainer."""
    job = {"gpu": "A100-80GB", "precision": "bf16-true"}
    for family, lora, devices, size, speed, peak in (
        ("mistral", False, 1, 4, 3063, 72_434_837_504),
        ("mistral", False, 2, 2, 2777, 36_225_939_968),
        ("mistral", False, 2, 4, 3009, 36_226_136_576),
        ("mistral", True, 1, 4, 3324, 26_704_571_904),
        ("mistral", True, 1, 8, 3354, 38_742_912_512),
        ("mixtral", True, 2, 2, 1571, 57_554_708_992),
    ):
        name = f"fms {family}{' LoRA' * lora}, {devices} GPU, {size}"
        model, loss = partial(transformers_model, models.MISTRAL, family, lora), models.transformers_4_48_loss
        yield Run(name, model, loss, (size, 4096, 1), "full", job | {"devices": devices}, speed, peak)
    model = partial(transformers_model, models.LLAMA3_8B, "llama", True)
    yield Run(
        "fms llama LoRA",
        model,
        models.own_loss,
        (4, 4096, 1),
        "full",
        job,
        3829,
        37_644_015_616,
        "fused kernels",
    )


def mpt():
    """llm-foundry's scripts/train/benchmarking/README.md at 061f2c7."""
    sizes = {"125M": (12, 768, 12), "1B": (24, 2048, 16), "7B": (32, 4096, 32), "13B": (40, 5120, 40)}
    for gpu, size, shape, way, speed in (
        ("A100-80GB", "125M", (32, 2048, 2), "none", 141737),
        ("A100-80GB", "1B", (14, 2048, 4), "none", 20513),
        ("A100-80GB", "7B", (6, 2048, 2), "none", 4641),
        ("A100-80GB", "7B", (64, 1024, 2), "full", 4357),
        ("A100-80GB", "7B", (1, 65536, 2), "full", 1013),
        ("A100-80GB", "13B", (2, 2048, 3), "none", 2262),
        ("A100-80GB", "13B", (40, 1024, 3), "full", 2330),
        ("H100", "1B", (14, 2048, 1), "none", 45455),
        ("H100", "7B", (6, 2048, 1), "none", 10643),
        ("H100", "7B", (64, 1024, 2), "full", 10203),
        ("H100", "7B", (1, 65536, 2), "full", 1956),
    ):
        name = f"mpt {size}, {gpu[:4]}, {shape[0]} x {shape[1]}"
        model = partial(Decoder, models.mpt_size(*sizes[size]), models.LLM_FOUNDRY)
        job = {"gpu": gpu, "devices": 8, "no_sync": False, "optimizer": "adamw-fused"}
        differs = "attention kernel of 2023" if shape[1] > 8192 else ""
        yield Run(name, model, models.loss_in_16_bits, shape, way, job, speed, None, differs)


RUNS = [run for source in (litgpt, tinyllama, torchtitan, torchtune, fms, mpt) for run in source()]


def summarize(what: str, errors: list[float]) -> tuple[float, float]:
    """The median and the largest of the errors' sizes."""
    if not errors:
        return 0.0, 0.0
    median = statistics.median(map(abs, errors))
    print(f"{len(errors)} {what}: median error {median:.1%}, from {min(errors):+.1%} to {max(errors):+.1%}")
    return median, max(map(abs, errors))


def main() -> None:
    runs = [run for run in RUNS if run.name.startswith(tuple(sys.argv[1:]) or "")]
    if not runs:
        raise SystemExit(f"no run begins so: choose from {'; '.join(run.name for run in RUNS)}")
    print(f"{'':32}{'GiB':>7}{'publ.':>7}{'error':>8}{'tokens/s':>10}{'publ.':>9}{'error':>8}")
    peaks, speeds, refused = [], [], []
    for run in runs:
        plan = run.plan()
        line = f"{'~' * bool(run.differs) + run.name:32}{plan.peak_bytes / GIB:7.1f}"
        if run.peak:
            error = plan.peak_bytes / run.peak - 1
            line += f"{run.peak / GIB:7.1f}{error:+8.1%}"
            peaks += [] if run.differs else [error]
        else:
            line += f"{'fits' if plan.chosen.fits else 'does not fit':>15}"
        refused += [] if plan.chosen.fits or run.differs else [run.name]
        if run.speed:
            speed = run.tokens / plan.step_seconds
            line += f"{speed:10,.0f}{run.speed:9,.0f}{speed / run.speed - 1:+8.1%}"
            speeds += [] if run.differs else [speed / run.speed - 1]
        print(line, run.differs, flush=True)
    (_, worst_peak), (median_speed, worst_speed) = summarize("peaks", peaks), summarize("speeds", speeds)
    if worst_peak > 0.1 or median_speed > 0.1 or worst_speed > 0.25 or refused:
        raise SystemExit(f"an error is too large, or a run is predicted not to fit: {refused}")


if __name__ == "__main__":
    main()

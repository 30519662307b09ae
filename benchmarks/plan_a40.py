"""On 8 A40s, below which bandwidth does checkpointing TinyLlama for a larger micro-batch pay?

    python benchmarks/plan_a40.py

All figures are predictions. Each job is compared with its fastest micro-batch that fits without checkpointing.
"""

import functools
import sys
from dataclasses import replace
from pathlib import Path

import torch
from scipy.optimize import brentq

from rematch._torch.blocks import find_blocks
from rematch.planner.choose.search import BatchSearch, best_choices
from rematch.planner.machine.fitted import FIT
from rematch.planner.machine.hardware import from_table
from rematch.planner.measure.driver import StepDriver
from rematch.planner.measure.optimizers import read_optimizer
from rematch.planner.model.steps import batch_maker
from rematch.planner.predict.prediction import Prediction
from rematch.planner.question.job import read_job
from rematch.planner.question.options import Checkpointing

sys.path.append(str(Path(__file__).parent.parent / "pretrain"))
from model import tiny_llama_1b

LENGTH, GLOBAL_BATCH, SIZES = 2048, 512, (4, 8, 16, 32, 64)


class Question:
    """One job's fastest step under each kind of checkpointing, at any bandwidth."""

    def __init__(self, driver, optimizer, strategy: str, no_sync: bool, unhidden: float) -> None:
        self.job = read_job(8, strategy, "bf16-mixed", no_sync, GLOBAL_BATCH)
        self.card = replace(from_table("A40"), unhidden=unhidden)
        self.limit = int(self.card.memory * (1 - self.job.default_headroom))
        self.steps = {size: driver.record(size, self.job.dtypes) for size in SIZES}
        search = BatchSearch(driver, self.job, optimizer, self.card, self.limit)
        self.update = search.update_of(optimizer, self.steps[SIZES[0]], self.job)
        self.choices = functools.cache(lambda size, way: best_choices(self.at(size, 24), way, self.limit))

    def at(self, size: int, bandwidth: float) -> Prediction:
        return Prediction(
            self.steps[size], size, self.job, replace(self.card, link=bandwidth * 1e9), self.update
        )

    def speed(self, way: Checkpointing, bandwidth: float) -> float:
        """Tokens/s. Sizes that need no checkpointing do not count for the kinds that have it."""
        sizes = [size for size in SIZES if way is Checkpointing.NONE or any(self.choices(size, way))]
        rows = [self.at(size, bandwidth).candidate(self.choices(size, way), self.limit) for size in sizes]
        return GLOBAL_BATCH * LENGTH / min(row.step_seconds for row in rows if row.fits)

    def gain(self, way: Checkpointing, bandwidth: float) -> float:
        return self.speed(way, bandwidth) / self.speed(Checkpointing.NONE, bandwidth) - 1

    def break_even(self, way: Checkpointing) -> str:
        if self.gain(way, 0.5) <= 0:
            return "never"
        return f"{brentq(lambda bandwidth: self.gain(way, bandwidth), 0.5, 300, rtol=0.01):.1f} GB/s"


def main() -> None:
    with torch.device("meta"):
        given = tiny_llama_1b(LENGTH)
    model = given["model"]
    driver = StepDriver(
        model, find_blocks(model, None), batch_maker(model, given["batch"], LENGTH), given["loss"], True
    )
    print(f"{'':34}{'without, tokens/s':>20}{'every block':>24}{'as planned':>24}")
    print(f"{'':34}{'24 GB/s':>10}{'6 GB/s':>10}" + f"{'24 GB/s':>12}{'pays below':>12}" * 2)
    for name, *job in (
        ("FSDP with no_sync", "fsdp", True, FIT.unhidden),
        ("FSDP, reducing every micro-batch", "fsdp", False, FIT.unhidden),
        ("FSDP with no_sync, ideal overlap", "fsdp", True, 0.0),
        ("DDP", "ddp", True, FIT.unhidden),
    ):
        question = Question(driver, read_optimizer(given["optimizer"]), *job)
        line = f"{name:34}" + "".join(
            f"{question.speed(Checkpointing.NONE, each):10,.0f}" for each in (24, 6)
        )
        for way in Checkpointing.FULL, Checkpointing.AUTO:
            line += f"{question.gain(way, 24):+12.1%}{question.break_even(way):>12}"
        print(line, flush=True)


if __name__ == "__main__":
    main()

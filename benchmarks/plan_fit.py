"""Fit the constants in rematch/planner/machine/fitted.py to the runs of plan_gpus.py, and estimate their errors.

    python benchmarks/plan_fit.py

To estimate the error on other runs, each source is also predicted by a fit that leaves it out.
"""

import itertools
from collections.abc import Callable, Iterable

import numpy as np
import torch
from scipy.optimize import least_squares

from plan_gpus import RUNS, Run, summarize
from rematch._torch.blocks import find_blocks
from rematch.planner.choose.search import BatchSearch
from rematch.planner.machine.fitted import FIT, Fit
from rematch.planner.machine.hardware import from_table, overridden
from rematch.planner.measure.driver import StepDriver
from rematch.planner.measure.optimizers import read_optimizer
from rematch.planner.model.steps import batch_maker
from rematch.planner.predict.prediction import Prediction
from rematch.planner.question.job import read_job

Errors = Callable[[Fit], float]
RATIO_WEIGHT = 2  # a plan is chosen by ratios, from which the quirks of a cluster cancel


def log_error(run: Run) -> Errors:
    """Records the run's step once, to be timed under any constants."""
    with torch.device("meta"):
        model = run.model()
    (size, length, _), given = run.shape, run.job.get
    precision = given("precision", "bf16-mixed")
    job = read_job(
        given("devices", 1), given("strategy"), precision, given("no_sync", True), run.global_batch
    )

    def hardware(fit: Fit):
        return overridden(
            from_table(given("gpu"), fit), job.devices, None, None, given("bandwidth"), job.node_devices
        )

    driver = StepDriver(model, find_blocks(model, None), batch_maker(model, None, length), run.loss, True)
    step, optimizer = driver.record(size, job.dtypes), read_optimizer(given("optimizer", "adamw"))
    update = BatchSearch(driver, job, optimizer, hardware(FIT), 0).update_of(optimizer, step, job)

    def error(fit: Fit) -> float:
        prediction = Prediction(step, size, job, hardware(fit), update)
        seconds = prediction.candidate(getattr(prediction, run.checkpointing), 0).step_seconds
        return float(np.log(run.tokens / seconds / run.speed))

    return error


def pairs(names: Iterable[str]) -> list[tuple[str, str]]:
    """Runs of one job, which differ in micro-batch or checkpointing only."""
    jobs = {run.name: (run.name.split(",")[0], run.job) for run in RUNS if not run.differs}
    return [(a, b) for a, b in itertools.combinations(names, 2) if a in jobs and jobs[a] == jobs.get(b)]


def fitted(errors: dict[str, Errors]) -> Fit:
    """Least squares on the logarithms of the speeds, and of their ratios within a job. No share may pass 1."""
    scale = np.array([1, 1, 3e10, 1, 1e-4])

    def residuals(x: np.ndarray) -> list[float]:
        found = {name: error(Fit(*x * scale)) for name, error in errors.items()}
        return [*found.values(), *(RATIO_WEIGHT * (found[a] - found[b]) for a, b in pairs(found))]

    best = least_squares(residuals, np.array(FIT) / scale, bounds=(0.05, 1), diff_step=1e-3, xtol=1e-3)
    return Fit(*map(float, best.x * scale))


def main() -> None:
    # litgpt's short samples wait for the host at any length, so its guess does not matter to that constant.
    runs = [run for run in RUNS if run.speed and (not run.differs or run.name.startswith("litgpt"))]
    errors = {run.name: log_error(run) for run in runs}
    scored = [run.name for run in runs if not run.differs]
    fit = fitted(errors)
    print(", ".join(f"{name}={value:.3g}" for name, value in fit._asdict().items()))
    own = {name: errors[name](fit) for name in scored}
    summarize("speeds, all fitted", list(np.expm1(list(own.values()))))
    summarize("ratios within a job", [float(np.expm1(own[a] - own[b])) for a, b in pairs(own)])

    left_out = []
    for source in dict.fromkeys(name.split()[0] for name in scored):
        without = fitted({name: error for name, error in errors.items() if not name.startswith(source)})
        found = [float(np.expm1(errors[name](without))) for name in scored if name.startswith(source)]
        summarize(f"of {source}, left out", found)
        left_out += found
    summarize("speeds, each source left out", left_out)


if __name__ == "__main__":
    main()

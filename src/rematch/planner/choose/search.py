"""Trying micro-batch sizes, each with its best checkpointing, and taking the preferred one."""

from rematch.planner.choose import preference, solver
from rematch.planner.choose.menus import menus
from rematch.planner.machine.hardware import Hardware
from rematch.planner.measure.driver import StepDriver
from rematch.planner.measure.optimizers import OptimizerMaker, Update, measure_update
from rematch.planner.measure.step import RecordedStep
from rematch.planner.predict.activations import Choice
from rematch.planner.predict.prediction import Prediction
from rematch.planner.question.job import Job
from rematch.planner.question.options import Checkpointing
from rematch.planner.records import Candidate, Point

_Outcome = tuple[Candidate, list[Choice], Prediction]


def best_choices(prediction: Prediction, checkpointing: Checkpointing, limit: int) -> list[Choice]:
    """The fastest choices that fit in `limit` bytes; if none do, the smallest."""
    if checkpointing is Checkpointing.FULL:
        return prediction.full
    fits = prediction.total(prediction.none).max() <= limit
    if checkpointing is Checkpointing.NONE or fits or not any(prediction.activations.replays):
        return prediction.none
    options = menus(prediction.activations, selective=checkpointing is Checkpointing.AUTO)
    solved = solver.choose(
        prediction.activations, options, prediction.total, limit, prediction.clock.host_lead
    )
    found = [
        choices
        for choices in (solved, prediction.full)
        if choices and prediction.total(choices).max() <= limit
    ]
    return min(
        found,
        key=lambda choices: prediction.candidate(choices, limit).step_seconds,
        default=prediction.least(),
    )


class BatchSearch:
    """Goes up through the sizes until one does not fit.

    After `run`, `chosen` is one of `candidates`, and `choices` and `prediction` belong to it. Recorded steps are
    large, so only those of sizes that could still be chosen are held.
    """

    chosen: Candidate
    choices: list[Choice]
    prediction: Prediction
    update: Update  # the same at every size

    def __init__(
        self, driver: StepDriver, job: Job, optimizer: OptimizerMaker, hardware: Hardware, limit: int
    ) -> None:
        self.driver, self.job, self.optimizer, self.hardware, self.limit = (
            driver,
            job,
            optimizer,
            hardware,
            limit,
        )
        self.candidates: list[Candidate] = []
        self.stock: list[Point] = []
        self.notes: list[str] = []

    def update_of(self, optimizer: OptimizerMaker, step: RecordedStep, job: Job) -> Update:
        trained = [weight for weight in step.weights if weight.gradient is not None]
        return measure_update(optimizer, job.parallelism.optimized(trained), self.hardware, self.driver.fakes)

    def run(self, sizes: list[int], checkpointing: Checkpointing, until_fits: bool = False) -> None:
        """`until_fits` asks only whether anything fits: it stops at the first size that does, at its least peak."""
        job = self.job
        contenders: list[_Outcome] = []
        for size in sizes:
            last = self.candidates[-1] if self.candidates else None
            if last and not last.fits:
                # The largest size needs no accumulation, so its forward holds no gradients. It may be the leanest.
                hopeful = last.peak_bytes - self.limit < last.memory.gradients or not self.candidates[0].fits
                if not (hopeful and job.global_batch and size == sizes[-1]):
                    continue
            try:
                step = self.driver.record(size, job.dtypes)
            except ValueError as error:
                if size > 1 or len(sizes) == 1 or "more than 1 value per channel" not in str(error):
                    raise
                self.notes.append("A micro-batch of 1 was left out, because batch norm needs more.")
                continue
            if last is None:
                self.update = self.update_of(self.optimizer, step, job)
            prediction = Prediction(step, size, job, self.hardware, self.update)
            if until_fits and checkpointing in (Checkpointing.AUTO, Checkpointing.WHOLE_BLOCKS):
                choices = prediction.least()
            else:
                choices = best_choices(prediction, checkpointing, self.limit)
            candidate = prediction.candidate(choices, self.limit)
            self.candidates.append(candidate)
            self.stock += prediction.stock()
            best = preference.contenders(self.candidates)
            contenders = [item for item in (*contenders, (candidate, choices, prediction)) if item[0] in best]
            if until_fits and candidate.fits:
                break
        preferred = preference.preferred([contender[0] for contender in contenders], self.limit)
        self.chosen, self.choices, self.prediction = next(
            contender for contender in contenders if contender[0] is preferred
        )
        self.notes += job.parallelism.notes(self.prediction.work)
        if job.offload and not self.hardware.cuda:
            self.notes.append(
                "Offloading changes nothing on a CPU, so it was left out: name a GPU with --gpu."
            )

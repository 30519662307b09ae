"""What a plan says about its script: what was read, what was assumed, how it compares and what to set."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from rematch._torch.planning_modules import is_batch_norm
from rematch.planner.question.options import StepFailed, flag
from rematch.planner.records import Candidate
from rematch.planner.result import Plan
from rematch.planner.script.own_checkpoints import OwnCheckpoints
from rematch.planner.script.reading import ScriptJob, Seen
from rematch.report.text import size

# Options that change the job itself, which `run --plan` does not do for the script.
_OF_THE_JOB = (
    *("seq_len", "precision", "optimizer", "strategy", "lora", "lora_targets", "quantize", "loss", "no_sync"),
)
_ZEROING = {
    "before-forward": "",
    "after-forward": "; gradients are cleared only after the forward",
    "in-place": "; gradients are zeroed in place, and never freed",
}


def what_was_read(
    job: ScriptJob, plan: Plan, read: dict[str, Any], options: dict[str, Any], own: OwnCheckpoints
) -> str:
    total = sum(parameter.numel() for parameter in job.model.parameters() if parameter.requires_grad)
    parts = [f"{type(job.model).__name__} with {total:,} trainable parameters"]
    parts += [f"micro-batch {job.micro_batch}, {_accumulated(job.accumulation)}"]
    if job.seq_len:
        parts += [f"{job.seq_len:,} tokens a sample{job.seq_len_from and f', {job.seq_len_from}'}"]
    parts += [read["precision"]]
    parts += [plan.setup.optimizer] if "optimizer" not in options else []
    parts += [f"{plan.model.attention} attention"] if plan.model.attention else []
    parts += [plan.setup.strategy] if read.get("strategy") else []
    parts += ["its own loss", _own_checkpointing(own)]
    overridden = [
        name for name in options if read.get(name) not in (None, options[name]) or name == "optimizer"
    ]
    given = f" {_flags(overridden)} replaced what was read." if overridden else ""
    return f"Read from the script ({job.framework}): {'; '.join(parts)}{_ZEROING[job.zeroing]}.{given}"


def assumptions(job: ScriptJob, seen: Seen) -> Iterator[str]:
    sentences = [sentence for sentence, could_be_low in seen.assumed.items() if not could_be_low]
    if not job.seq_len_from:
        sentences.append("No later batch is larger than the first.")
    sentences.append("Evaluation needs less memory than training.")
    yield f"Assumed: {' '.join(sentences)}"


def other_models(models: list[nn.Module], held: int, is_sharded: bool) -> str:
    names = ", ".join(dict.fromkeys(type(module).__name__ for module in models[:3]))
    how = "are sharded too" if is_sharded else "stay whole on the devices"
    return f"The script's other modules ({names}) {how}, and hold {size(held)} on each."


def one_size_only(job: ScriptJob, error: StepFailed) -> str:
    return (
        f"The step works only at micro-batch {job.micro_batch}: at another it failed"
        f"{error.where}. To try one, change it in the script and plan again."
    )


def comparison(
    plan: Plan, own: OwnCheckpoints, least: Candidate, most: Candidate, alone: Candidate | None
) -> str:
    """`least` and `most` recompute the least and the most that the script's checkpointing can.

    `alone` is the plan's checkpointing at the script's micro-batch, if the plan has another.
    """
    peak = size(least.peak_bytes)
    if most.peak_bytes != least.peak_bytes:
        peak = f"between {size(most.peak_bytes)} and {peak}"
    start = (
        f"The script's own setting (micro-batch {least.micro_batch}, {_own_checkpointing(own)}) needs {peak}"
    )
    if not (least.fits or most.fits):
        return f"{start}, which does not fit."
    if not plan.chosen.fits:
        return f"{start}."

    def gain(seconds: float) -> str:
        gains = sorted({round(100 * (candidate.step_seconds / seconds - 1)) for candidate in (least, most)})
        amounts = (f"{abs(each)}% {'faster' if each >= 0 else 'slower'}" for each in gains)
        return "as fast" if gains == [0] else " to ".join(amounts)

    words = f"{start}. The plan is predicted to be {gain(plan.step_seconds)}"
    if alone is None:
        return f"{words}."
    without = f"is {gain(alone.step_seconds)}" if alone.fits else "does not fit"
    return f"{words} at micro-batch {plan.micro_batch}. With `run --plan` alone, at {alone.micro_batch}, it {without}."


def why_kept(job: ScriptJob, is_as_fast: bool) -> str:
    """Why the script's micro-batch stays if it fits; "" if it need not."""
    if is_as_fast:
        reason = "no other is clearly faster"
    elif any(map(is_batch_norm, job.model.modules())):
        reason = "batch norm would learn otherwise with another"
    elif not job.can_accumulate:
        reason = "the loop does not accumulate gradients"
    else:
        return ""
    return (
        f"The script's micro-batch of {job.micro_batch} stays, since it fits and {reason}. With --global-batch any "
        "can be chosen."
    )


def how_to_train(job: ScriptJob, plan: Plan, options: dict[str, Any]) -> Iterator[str]:
    if not plan.chosen.fits:
        return
    is_same = (plan.micro_batch, plan.accumulation) == (job.micro_batch, job.accumulation)
    yield f"For this micro-batch, {job.settings(plan)}{', as the script does' * is_same}."
    if plan.micro_batch != job.micro_batch and any(map(is_batch_norm, job.model.modules())):
        yield "The model has batch norm, so another micro-batch changes what it learns."
    changed = [name for name in _OF_THE_JOB if name in options]
    if set(options.get("offload", ())) - {"inputs"}:
        changed.append("offload")
    if changed:
        yield f"`rematch run --plan` sets only the checkpointing: the script itself must match {_flags(changed)}."


def _own_checkpointing(own: OwnCheckpoints) -> str:
    if parts := own.partly - own.whole:
        return f"checkpoints inside {len(parts)} of {len(own.blocks)} blocks"
    return f"{len(own.whole)} of {len(own.blocks)} blocks checkpointed" if own.whole else "no checkpointing"


def _accumulated(times: int) -> str:
    return f"accumulated {times} times" if times > 1 else "no accumulation"


def _flags(names: list[str]) -> str:
    return ", ".join(map(flag, names))

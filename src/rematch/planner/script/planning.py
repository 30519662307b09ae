"""From what was read of a script, and the command's options, to the plan and its notes."""

import functools
import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from rematch._torch.blocks import find_blocks
from rematch.planner.answer.describe import describe
from rematch.planner.answer.flow import answer
from rematch.planner.answer.trials import Trials
from rematch.planner.checkpointing import may_train_in_eval
from rematch.planner.choose.preference import contenders
from rematch.planner.measure.driver import StepDriver
from rematch.planner.model import identity
from rematch.planner.predict.activations import KEEP_ALL, Choice
from rematch.planner.question.loop import Loop
from rematch.planner.question.options import OtherModel, StepFailed
from rematch.planner.question.precision import PRECISIONS, Dtypes
from rematch.planner.question.request import LONGEST, Request
from rematch.planner.question.subject import COMPILED, Given, prepared
from rematch.planner.records import Candidate
from rematch.planner.result import NothingFits, Plan
from rematch.planner.script import optimizers, wording
from rematch.planner.script.models import live_models, tensors_of
from rematch.planner.script.own_checkpoints import OwnCheckpoints, remove_wrappers
from rematch.planner.script.ranks import MIXED
from rematch.planner.script.reading import ScriptJob, Seen
from rematch.planner.script.step import ScriptLoss

_TRUE = {torch.float32: "32-true", torch.bfloat16: "bf16-true", torch.float16: "16-true"}


def plan_script(
    job: ScriptJob, seen: Seen, options: dict[str, Any], name: str, saved: Plan | None
) -> Plan | Candidate:
    """The plan, whether or not it fits; or with a `saved` one, what the script needs under that.

    It changes the script's objects, which never train afterwards.
    """
    model, loss = job.model, ScriptLoss(job.loss, job.model, seen.shows_card)
    wrapped = remove_wrappers(model)
    may_train_in_eval(model)
    own = OwnCheckpoints(find_blocks(model, options.get("blocks")).values(), probing=True)
    own.switch_off(model)
    own.note({*wrapped, *job.checkpointed, *(own.blocks if seen.checkpoints_all else ())})
    given = Given(model, job.batch, loss, name=name, is_script=True)
    if options.get("seq_len") and job.seq_len is None:
        raise ValueError(
            "--seq-len needs a batch of token ids, and the script's has none: change its data instead"
        )
    with ExitStack() as undo:
        own.install(undo)
        _try_once(given, loss, job, seen)
        own.probing, loss.is_planned = False, True
        read = _options_read(job, seen, loss, options)
        request = Request(**read | options)
        given = replace(given, loop=_loop(job, seen, request))
        if saved is not None:
            with Trials(lambda _: given) as trials:
                request = replace(request, micro_batch=job.micro_batch, checkpointing="none")
                if reason := identity.mismatch(trials.subject(request).model, saved):
                    raise OtherModel(reason)
                return trials.search(request).prediction.candidate(_choices_of(saved), request.limit)
        try:
            plan = _answer(given, request)
        except StepFailed as error:
            if options.get("micro_batch"):
                raise
            seen.assume(wording.one_size_only(job, error))
            request = replace(request, micro_batch=job.micro_batch)
            plan = _answer(given, request)
        plan, comparison = _against_the_script(plan, given, request, job, own, options)
    plan = replace(plan, model=replace(plan.model, attention=seen.attention or plan.model.attention))
    notes = [
        wording.what_was_read(job, plan, read, options, own),
        *wording.assumptions(job, seen),
        *comparison,
        *plan.notes,
        *[COMPILED] * seen.compiled,
        *wording.how_to_train(job, plan, options),
    ]
    doubts = [sentence for sentence, could_be_low in seen.assumed.items() if could_be_low]
    return replace(plan, notes=tuple(notes), doubts=(*doubts, *plan.doubts))


def _choices_of(plan: Plan) -> list[Choice]:
    return [tuple((part.module, frozenset(part.keep)) for part in block.recompute) for block in plan.blocks]


def _try_once(given: Given, loss: ScriptLoss, job: ScriptJob, seen: Seen) -> None:
    """A forward at the script's own size shows its autocast, and which of its checkpoints hold blocks."""
    request = Request(gpu="A100", seq_len=job.seq_len)
    with prepared(given, request) as subject:
        precision = PRECISIONS[seen.precision if seen.precision in PRECISIONS else "bf16-mixed"]
        driver = StepDriver(subject.model, {}, functools.partial(job.batch, seq_len=job.seq_len), loss, False)
        loss.has_no_autocast = True
        driver.record(job.micro_batch, Dtypes(precision, False))
        loss.has_no_autocast = False


def _answer(given: Given, request: Request) -> Plan:
    try:
        return answer(lambda _: given, request)
    except NothingFits as refusal:
        return refusal.plan


def _options_read(job: ScriptJob, seen: Seen, loss: ScriptLoss, options: dict[str, Any]) -> dict[str, Any]:
    devices = options.get("devices", seen.devices)
    share = job.micro_batch * job.accumulation
    if size := options.get("micro_batch"):  # one that does not divide the script's step rounds it up
        share = math.ceil(share / size) * size
    read: dict[str, Any] = {"devices": devices, "global_batch": share * devices, "seq_len": job.seq_len}
    if options.get("seq_len") == LONGEST:
        read["micro_batch"] = 1
    read["precision"] = _precision(job.model, seen, loss, options)
    if "optimizer" not in options:
        read["optimizer"] = _optimizer(job.model, seen)
    if seen.fused_loss:
        read["loss"] = "fused"
    if seen.no_sync is not None or job.accumulation > 1:
        read["no_sync"] = bool(seen.no_sync)
    if options.get("strategy", seen.strategy) != seen.strategy:
        return read
    strategy = seen.strategy
    if isinstance(strategy, dict) and strategy.get("zero_optimization", {}).get("stage", 0) == 0:
        strategy, seen.replicates = None, True
    if devices == 1 and isinstance(strategy, str):
        if strategy != "ddp":
            seen.assume(f"One device, so the script's {strategy} shards nothing: give --devices.")
    elif strategy is not None:
        read |= {"strategy": strategy, "offload": tuple(seen.offload), "node_devices": seen.node_devices}
        if seen.is_one_unit:
            seen.assume(
                "FSDP wraps each block apart. The script wraps only the whole model, which is gathered at once "
                "and needs more than predicted: give FSDP a wrapping policy for the blocks.",
                True,
            )
    elif devices > 1 and not options.get("offload"):
        read["strategy"] = "ddp"
        if not seen.replicates:
            seen.assume(
                "The script shows no strategy, so each device holds a whole copy (ddp): give --strategy."
            )
    return read


def _precision(model: nn.Module, seen: Seen, loss: ScriptLoss, options: dict[str, Any]) -> str:
    if seen.precision and (seen.precision != "32-true" or isinstance(seen.strategy, dict)):
        return seen.precision
    if loss.autocast:
        return MIXED[loss.autocast]
    dtypes = Counter(parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
    if not dtypes.keys() <= _TRUE.keys():
        raise ValueError(f"weights in {(dtypes.keys() - _TRUE.keys()).pop()} cannot be planned for")
    if len(dtypes) == 1:
        return _TRUE[next(iter(dtypes))]
    # Only the mixed precisions leave each weight in its own dtype, as with float32 adapters on a 16-bit model.
    loss.has_no_autocast = "precision" not in options
    return MIXED[torch.float16 if torch.float16 in dtypes else torch.bfloat16]


def _optimizer(model: nn.Module, seen: Seen) -> Any:
    if found := optimizers.in_use(seen.optimizers, model):
        return optimizers.maker(found, model)
    if not seen.optimizer_name:
        seen.assume(
            "The script made no optimizer for this model, so plain SGD was planned: give --optimizer."
        )
    return seen.optimizer_name or "sgd"


def _loop(job: ScriptJob, seen: Seen, request: Request) -> Loop:
    """Other models count with their gradients and two moments, if an optimizer has their weights."""
    own = set(map(id, tensors_of([job.model])))
    others = [module for module in live_models() if not own >= set(map(id, module.parameters()))]
    optimized = {
        id(p) for optimizer in seen.optimizers for p in optimizers.parameters_of(optimizer) if p.requires_grad
    }
    held = sum(
        tensor.nbytes * (4 if id(tensor) in optimized else 1)
        for tensor in tensors_of(others)
        if id(tensor) not in own
    )
    is_sharded = job.shards_others and request.job.parallelism.shards_weights and request.devices > 1
    if held and is_sharded:  # with room to gather an embedding and a head, or a block and the next
        held = held // request.devices + 2 * max(tensor.nbytes for tensor in tensors_of(others))
    if held:
        seen.assume(wording.other_models(others, held, is_sharded))
    return Loop(held + job.loose_bytes + job.waiting_bytes, job.zeroing, is_checked=True)


def _against_the_script(
    plan: Plan, given: Given, request: Request, job: ScriptJob, own: OwnCheckpoints, options: dict[str, Any]
) -> tuple[Plan, list[str]]:
    """Predict the script's own setting. Its micro-batch stays if it fits, unless another is clearly faster."""
    size = job.micro_batch
    if (request.global_batch or 0) % (size * request.devices) or plan.setup.longest:
        return plan, []
    keeps = plan.micro_batch != size and not options.keys() & {"micro_batch", "global_batch"}
    request = replace(request, micro_batch=size, seq_len=plan.setup.seq_len)
    with Trials(lambda _: given) as trials:
        search = trials.search(request if keeps else replace(request, checkpointing="none"))
        subject, prediction = trials.subject(request), search.prediction
        rows = {candidate.micro_batch: candidate for candidate in (*plan.candidates, search.chosen)}
        reason = wording.why_kept(job, search.chosen in contenders(list(rows.values())))
        notes = [reason] if keeps and search.chosen.fits and reason else []
        if notes:
            stock = {
                (point.micro_batch, point.checkpointing): point for point in (*plan.stock, *search.stock)
            }
            plan = replace(
                describe(subject, request, search, False),
                candidates=tuple(rows[row] for row in sorted(rows)),
                stock=tuple(stock[item] for item in sorted(stock, key=lambda key: key[0])),
            )

        def predicted(recomputed: set[nn.Module]) -> Any:
            blocks = subject.blocks.values()
            choices = [
                full if module in recomputed else KEEP_ALL
                for module, full in zip(blocks, prediction.full, strict=True)
            ]
            return prediction.candidate(choices, request.limit)

        alone = prediction.candidate(_choices_of(plan), request.limit) if plan.micro_batch != size else None
        least, most = predicted(own.whole), predicted(own.whole | own.partly)
        return plan, [wording.comparison(plan, own, least, most, alone), *notes]

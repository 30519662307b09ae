"""A plan as text, and the wording that its page shares."""

import textwrap
from dataclasses import astuple
from itertools import groupby

from rematch.planner.choose.preference import contenders, preferred
from rematch.planner.records import Block, Candidate, PlanRecord, Point, Setup
from rematch.report.text import size, unit

_KINDS = ("weights", "grads", "optim", "activ", "recomp", "logits", "comm", "work")
_LEGEND = (
    "Memory is that of one device at its peak. recomp: rebuilt by a recomputation; logits: the head and the "
    "loss; comm: gathered weights and buffers for reduction; work: kernels' scratch. Blocks are counted as "
    "kept/partly/wholly recomputed. The shares of time are of the whole step; comm is the wait for any link."
)
_RANGE = (
    " The range is the error on published A100 and H100 runs: no run checks other cards, ZeRO or offloading."
)
_USE = (
    "To train with it, give the file from `--json FILE` to `rematch run --plan FILE SCRIPT`, or call "
    "`rematch.Plan.load(FILE).apply(model)`."
)
_WIDTH = 110


def render(plan: PlanRecord) -> str:
    header, *rows = table(plan)
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [
        " ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in (header, *rows)
    ]
    memory_start, time_start = (sum(widths[:at]) + at for at in (3, 13))
    memory = f"predicted memory, {table_unit(plan)[0]} ".ljust(sum(widths[3:12]) + 8, "-")
    groups = (" " * memory_start + memory).ljust(time_start) + "predicted time"
    parts = [
        "\n".join(
            [_wrap(verdict(plan)), *(_wrap(f"{names}: {what}", "  ") for names, what in choices(plan))]
        ),
        "\n".join(_wrap(line, hanging="  ") for line in summary(plan)),
        "\n".join([groups, *lines]),
        "\n".join(_wrap(note, "  ") for note in notes(plan)),
        _wrap(legend(plan)),
        _wrap(_USE) if plan.chosen.fits else "",
    ]
    return "\n\n".join(filter(None, parts))


def summary(plan: PlanRecord) -> list[str]:
    model, setup = plan.model, plan.setup
    frozen = f", {model.trainable:,} trainable" if model.trainable != model.parameters else ""
    rates = f"{setup.tflops:,.4g} TFLOP/s, memory {setup.bandwidth:,.0f} GB/s"
    rates += f", interconnect {setup.interconnect:.3g} GB/s" if setup.devices > 1 else ""
    lines = [
        f"{model.name}: {model.parameters:,} parameters{frozen}, {len(plan.blocks)} blocks",
        ", ".join(_makeup(plan)),
        ", ".join(_job(setup)),
        f"Budget: {size(setup.limit_bytes)} a device, which is {size(setup.memory_bytes)} less "
        f"{setup.headroom * 100:.3g}% headroom",
        f"{'Rates, timed here unless given' if setup.calibrated else 'Assumed rates'}: {rates}",
    ]
    return list(filter(None, lines))


def _makeup(plan: PlanRecord) -> list[str]:
    model, setup = plan.model, plan.setup
    stored = model.weight_dtype or setup.quantize
    targets = " ".join(setup.lora_targets) or "all linear layers but the head"
    parts = [
        stored and f"Weights in {stored}",
        setup.lora and f"LoRA of rank {setup.lora} on {targets}",
        model.attention and f"{model.attention} attention",
        setup.loss and f"{setup.loss} head and loss",
    ]
    return [part for part in parts if isinstance(part, str) and part]


def _job(setup: Setup) -> list[str]:
    strategy = setup.strategy
    if strategy.startswith("hsdp"):
        strategy += f" over nodes of {setup.node_devices}"
    if setup.global_batch and not strategy.startswith("zero"):
        strategy += " with no_sync" if setup.no_sync else " without no_sync"
    parts = [f"{setup.devices} x {setup.device}"]
    parts += [strategy] if setup.strategy != "single" else []
    parts += [f"offloading {'+'.join(setup.offload)}"] if setup.offload else []
    parts += [setup.precision, setup.optimizer]
    parts += [f"{setup.seq_len} tokens a sample"] if setup.seq_len else []
    parts += [f"images of {setup.image_size} pixels a side"] if setup.image_size else []
    return [
        *parts,
        f"global batch {setup.global_batch}" if setup.global_batch else "no gradient accumulation",
    ]


def legend(plan: PlanRecord) -> str:
    return _LEGEND + (_RANGE if plan.setup.speed_error else "")


def notes(plan: PlanRecord) -> list[str]:
    chosen, lines = plan.chosen, []
    fastest = min(
        (candidate for candidate in plan.candidates if candidate.fits),
        key=lambda candidate: candidate.sample_seconds,
        default=chosen,
    )
    # A script's own micro-batch may be kept for other reasons, which its notes give.
    is_preferred = chosen is preferred(contenders(plan.candidates), plan.setup.limit_bytes)
    if fastest.sample_seconds < chosen.sample_seconds and is_preferred:
        gain = chosen.sample_seconds / fastest.sample_seconds - 1
        why = "leaves more memory" if chosen.peak_bytes < fastest.peak_bytes else "recomputes less"
        lines.append(
            f"Micro-batch {fastest.micro_batch}, at {size(fastest.peak_bytes)}, is predicted {gain:.1%} faster. "
            f"That is within the model's error, and micro-batch {chosen.micro_batch} {why}."
        )
    if chosen.host_bytes:
        in_node = plan.setup.node_devices or plan.setup.devices
        node = f", so {size(chosen.host_bytes * in_node)} for a node's {in_node}" if in_node > 1 else ""
        lines.append(f"Offloading needs {size(chosen.host_bytes)} of main memory for each device{node}.")
    elif (
        plan.setup.offload == ("inputs",)
        and chosen.fits
        and not any(block.recompute for block in plan.blocks)
    ):
        lines.append("Nothing is checkpointed, so no inputs are offloaded.")
    return [*lines, *plan.notes]


def table(plan: PlanRecord) -> list[list[str]]:
    """The header, then a row for each micro-batch size."""
    scale = table_unit(plan)[1]
    rows = [["", "batch", "accum", *_KINDS, "peak", "blocks", "recomp", "comm", speed_unit(plan)]]
    rows[0] += ["range"] if plan.setup.speed_error else []
    for each in plan.candidates:
        shares = (each.recompute_seconds, each.communication_seconds)
        rows.append(
            [
                "*" if each is plan.chosen and each.fits else "",
                str(each.micro_batch),
                str(each.accumulation),
                *(f"{count / scale:.1f}" for count in (*astuple(each.memory), each.peak_bytes)),
                f"{each.blocks_kept}/{each.blocks_partly_recomputed}/{each.blocks_recomputed}",
                *(f"{seconds / each.step_seconds:.1%}" for seconds in shares),
                _rate(speed(plan, each)) if each.fits else "too big",
            ]
        )
        if plan.setup.speed_error:
            rows[-1].append("-".join(speed_range(plan, each)) if each.fits else "")
    return rows


def verdict(plan: PlanRecord) -> str:
    chosen, limit = plan.chosen, plan.setup.limit_bytes
    if not chosen.fits:
        return (
            f"Nothing fits. The smallest predicted peak, at micro-batch {chosen.micro_batch}, is "
            f"{size(chosen.peak_bytes)}: {size(chosen.peak_bytes - limit)} over the budget of {size(limit)}."
        )
    accumulated = f", accumulated {chosen.accumulation} times" if chosen.accumulation > 1 else ""
    longest = (
        f"The longest sequence that fits is {plan.setup.seq_len:,} tokens. " if plan.setup.longest else ""
    )
    rate = (
        " to ".join(speed_range(plan, chosen))
        if plan.setup.speed_error
        else f"about {_rate(speed(plan, chosen))}"
    )
    return (
        f"{longest}Use micro-batch {chosen.micro_batch}{accumulated}. Predicted: a peak of "
        f"{size(chosen.peak_bytes)} and {rate} {speed_unit(plan)}{' in all' if plan.setup.devices > 1 else ''}."
    ) + f" The peak could be higher. {' '.join(plan.doubts)}" * bool(plan.doubts)


def choices(plan: PlanRecord) -> list[tuple[str, str]]:
    """Each run of neighbouring blocks that are treated alike, and how."""
    runs = []
    for (_, what), group in groupby(
        plan.blocks, lambda block: (block.name.rpartition(".")[0], _treatment(block))
    ):
        first, *rest = (block.name for block in group)
        runs.append((f"{first} to {rest[-1].rpartition('.')[2]}" if rest else first, what))
    return runs if plan.chosen.fits else []


def _treatment(block: Block) -> str:
    regions = [
        (each.module or "all")
        + (f" (keeping {', '.join(each.keep_names or each.keep)})" if each.keep else "")
        for each in block.recompute
    ]
    return f"recompute {', '.join(regions)}" if regions else "no checkpointing"


def speed(plan: PlanRecord, row: Candidate | Point) -> float:
    samples = plan.setup.global_batch or row.micro_batch * plan.setup.devices
    return samples * (plan.setup.seq_len or 1) / row.step_seconds


def speed_range(plan: PlanRecord, row: Candidate) -> list[str]:
    """The lowest and the highest speed that the model's error allows, to two digits."""
    return [_rate(speed(plan, row) * (1 + side * plan.setup.speed_error), 2) for side in (-1, 1)]


def speed_unit(plan: PlanRecord) -> str:
    return "tokens/s" if plan.setup.seq_len else "samples/s"


def table_unit(plan: PlanRecord) -> tuple[str, int]:
    return unit(min(plan.setup.memory_bytes, plan.chosen.peak_bytes))


def _rate(value: float, digits: int = 3) -> str:
    return f"{float(f'{value:.{digits}g}'):,.12g}"


def _wrap(text: str, indent: str = "", hanging: str = "") -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=hanging or indent * 2,
        break_on_hyphens=False,
        break_long_words=False,
    )

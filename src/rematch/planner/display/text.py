"""A plan as text, and the wording that its page shares."""

import textwrap
from dataclasses import astuple
from itertools import groupby

from rematch.planner.records import Block, Candidate, PlanRecord, Point

_KINDS = ("weights", "grads", "optim", "activ", "recomp", "logits", "comm", "work")
LEGEND = (
    "Memory is that of one device at its peak. recomp: rebuilt by a recomputation; logits: the head and the "
    "loss; comm: gathered weights and buffers for reduction; work: kernels' scratch. Blocks are counted as "
    "kept/partly/wholly recomputed. The shares of time are of the whole step; comm is what is waited for. "
    "mm.0 is the result of a module's first matrix product."
)
_WIDTH = 110


def render(plan: PlanRecord) -> str:
    header, *rows = table(plan)
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [
        " ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))
        for row in (header, *rows)
    ]
    memory_start, time_start = (sum(widths[:at]) + at for at in (3, 13))
    memory = f"predicted memory, {table_unit(plan)[0]} ".ljust(sum(widths[3:12]) + 8, "-")
    groups = (" " * memory_start + memory).ljust(time_start) + "predicted time"
    parts = [
        "\n".join(summary(plan)),
        "\n".join([groups, *lines]),
        "\n".join(
            [_wrap(verdict(plan)), *(_wrap(f"{names}: {what}", "  ") for names, what in choices(plan))]
        ),
        "\n".join(_wrap(note, "  ") for note in plan.notes),
        _wrap(LEGEND),
        'To train with it, save it (`--json plan.json`) and call `rematch.Plan.load("plan.json").apply(model)`.'
        * plan.chosen.fits,
    ]
    return "\n\n".join(filter(None, parts))


def summary(plan: PlanRecord) -> list[str]:
    model, setup = plan.model, plan.setup
    frozen = f", {model.trainable:,} trainable" if model.trainable != model.parameters else ""
    job = [setup.precision, setup.optimizer]
    job += [f"{setup.seq_len} tokens a sample"] if setup.seq_len else []
    job += [f"global batch {setup.global_batch}" if setup.global_batch else "no gradient accumulation"]
    rates = f"{setup.tflops:.3g} TFLOP/s, memory {setup.bandwidth:,.0f} GB/s"
    if setup.devices > 1:
        syncs = "" if not setup.global_batch else " with no_sync" if setup.no_sync else " without no_sync"
        job.insert(0, setup.strategy + syncs)
        rates += f", interconnect {setup.interconnect:.3g} GB/s"
    return [
        f"{model.name}: {model.parameters:,} parameters{frozen}, {len(plan.blocks)} blocks",
        f"{setup.devices} x {setup.device}, {', '.join(job)}",
        f"Budget: {size(setup.limit_bytes)} a device, which is {size(setup.memory_bytes)} less "
        f"{setup.headroom * 100:.3g}% headroom",
        f"{'Rates, timed here unless given' if setup.calibrated else 'Assumed rates'}: {rates}",
    ]


def table(plan: PlanRecord) -> list[list[str]]:
    """The header, then a row for each micro-batch size."""
    scale = table_unit(plan)[1]
    rows = [["", "batch", "accum", *_KINDS, "peak", "blocks", "recomp", "comm", speed_unit(plan)]]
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
    return rows


def verdict(plan: PlanRecord) -> str:
    chosen, limit = plan.chosen, plan.setup.limit_bytes
    if not chosen.fits:
        return (
            f"Nothing fits. The smallest predicted peak, at micro-batch {chosen.micro_batch}, is "
            f"{size(chosen.peak_bytes)}: {size(chosen.peak_bytes - limit)} over the budget of {size(limit)}."
        )
    accumulated = f", accumulated {chosen.accumulation} times" if chosen.accumulation > 1 else ""
    return (
        f"Use micro-batch {chosen.micro_batch}{accumulated}. Predicted: a peak of {size(chosen.peak_bytes)} "
        f"and {_rate(speed(plan, chosen))} {speed_unit(plan)}{' in all' if plan.setup.devices > 1 else ''}."
    )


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
        (each.module or "all") + (f" (keeping {' '.join(each.keep)})" if each.keep else "")
        for each in block.recompute
    ]
    return f"recompute {', '.join(regions)}" if regions else "no checkpointing"


def speed(plan: PlanRecord, row: Candidate | Point) -> float:
    samples = plan.setup.global_batch or row.micro_batch * plan.setup.devices
    return samples * (plan.setup.seq_len or 1) / row.step_seconds


def speed_unit(plan: PlanRecord) -> str:
    return "tokens/s" if plan.setup.seq_len else "samples/s"


def table_unit(plan: PlanRecord) -> tuple[str, int]:
    return unit(min(plan.setup.memory_bytes, plan.chosen.peak_bytes))


def unit(count: float) -> tuple[str, int]:
    return next(
        ((name, 1 << bits) for name, bits in (("GiB", 30), ("MiB", 20)) if count >= 1 << bits), ("KiB", 1024)
    )


def size(count: int) -> str:
    name, scale = unit(count)
    return f"{count / scale:,.1f} {name}"


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=indent, subsequent_indent=indent * 2, break_on_hyphens=False
    )

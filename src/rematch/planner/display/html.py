"""A plan as a page: memory plotted against speed, the table, and what each block does."""

import math
from collections.abc import Sequence
from dataclasses import astuple
from html import escape

from rematch.planner.display import text
from rematch.planner.records import Candidate, PlanRecord, Point
from rematch.report.page import page

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 900, 400, 80, 24, 40, 48
_COLOURS = ("#4477aa", "#66ccee", "#228833", "#ccbb44", "#ee6677", "#aa3377", "#ee7733", "#999999")
_SERIES = {"planned": "planned", "none": "no checkpointing", "full": "every block recomputed"}
_STYLE = """
h1 { overflow-wrap: anywhere; } .verdict { font-size: 1.1rem; font-weight: 600; }
.wide { overflow-x: auto; } svg { width: 100%; min-width: 40rem; max-width: 60rem; }
svg text { fill: var(--dim); font-size: 12px; } svg .grid { stroke: var(--rule); }
svg .budget { stroke: var(--bad); stroke-dasharray: 5 4; } svg .over { fill: var(--bad-paper); opacity: .5; }
svg polyline { fill: none !important; stroke-width: 1.5; }
svg .ring { fill: none; stroke: var(--ink); stroke-width: 2; }
.planned { fill: var(--link); stroke: var(--link); } .none { fill: var(--good); stroke: var(--good); }
.full { fill: #c77700; stroke: #c77700; } svg g text { stroke: none; } svg .planned text { fill: var(--ink); }
.figures { font-size: 13px; }
.figures th, .figures td { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap;
  padding: .15rem .45rem; } .figures th[colspan] { text-align: center; }
.chosen { background: var(--panel); font-weight: 600; } .too-big { color: var(--bad); }
.bar { display: flex; width: 7rem; height: .7rem; } .key { display: inline-block; width: .6rem; height: .6rem; }
"""


def render(plan: PlanRecord) -> str:
    notes = "".join(f"<li>{escape(note)}</li>" for note in text.notes(plan))
    blocks = "".join(
        f"<tr><td><code>{escape(names)}</code></td><td>{escape(what)}</td></tr>"
        for names, what in text.choices(plan)
    )
    body = [
        f'<p class="verdict">{escape(text.verdict(plan))}</p>',
        f"<ul>{notes}</ul>" if notes else "",
        f'<p class="dim">{"<br>".join(map(escape, text.summary(plan)))}</p>',
        f'<h2>Predicted memory against speed</h2><div class="wide">{_plot(plan)}</div>',
        f'<h2>Micro-batches</h2><div class="wide">{_table(plan)}</div><p class="dim">{escape(text.legend(plan))}</p>',
        f"<h2>Blocks</h2><table>{blocks}</table>" if blocks else "",
    ]
    return page(f"Plan for {plan.model.name}", "\n".join(body), _STYLE)


def _table(plan: PlanRecord) -> str:
    header, *rows = text.table(plan)
    swatches = [f'<span class="key" style="background:{colour}"></span> ' for colour in _COLOURS]
    keys = [""] * 3 + swatches + [""] * (len(header) - 11)
    lines = [
        f'<tr><th colspan="3"></th><th colspan="9">predicted memory, {text.table_unit(plan)[0]}</th>'
        f'<th></th><th colspan="{len(header) - 13}">predicted time</th><th></th></tr>',
        "<tr>"
        + "".join(f"<th>{key}{cell}</th>" for key, cell in zip(keys, header, strict=True))
        + "<th></th></tr>",
    ]
    largest = max(candidate.peak_bytes for candidate in plan.candidates)
    for candidate, row in zip(plan.candidates, rows, strict=True):
        bar = "".join(
            f'<span style="width:{count / largest:.2%};background:{colour}"></span>'
            for count, colour in zip(astuple(candidate.memory), _COLOURS, strict=True)
        )
        kind = "too-big" if not candidate.fits else "chosen" if candidate is plan.chosen else "fits"
        cells = "".join(f"<td>{cell}</td>" for cell in row)
        lines.append(f'<tr class="{kind}">{cells}<td><div class="bar">{bar}</div></td></tr>')
    return f'<table class="figures">{"".join(lines)}</table>'


def _plot(plan: PlanRecord) -> str:
    name, scale = text.unit(plan.setup.memory_bytes)
    limit = plan.setup.limit_bytes / scale
    reach = 1.5 * max(plan.setup.limit_bytes, plan.chosen.peak_bytes)  # more would squash the rest
    series: dict[str, Sequence[Candidate | Point]] = {
        kind: [point for point in plan.stock if point.checkpointing == kind and point.peak_bytes <= reach]
        for kind in ("none", "full")
    }
    series["planned"] = [
        candidate for candidate in plan.candidates if candidate.fits or candidate is plan.chosen
    ]
    points = [item for line in series.values() for item in line]
    speeds = [text.speed(plan, point) for point in points]
    across = _ticks(0, 1.04 * max(limit, *(point.peak_bytes / scale for point in points)))
    up = _ticks(0.97 * min(speeds), 1.03 * max(speeds))
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM

    def x(value: float) -> float:
        return round(_LEFT + value / across[-1] * (right - _LEFT), 1)

    def y(value: float) -> float:
        return round(bottom - (value - up[0]) / (up[-1] - up[0]) * (bottom - _TOP), 1)

    parts = [
        f'<rect class="over" x="{x(limit)}" y="{_TOP}" width="{right - x(limit):.1f}" height="{bottom - _TOP}"/>'
    ]
    for value in across:
        parts.append(f'<line class="grid" x1="{x(value)}" x2="{x(value)}" y1="{_TOP}" y2="{bottom}"/>')
        parts.append(f'<text x="{x(value)}" y="{bottom + 18}" text-anchor="middle">{value:,.10g}</text>')
    for value in up:
        parts.append(f'<line class="grid" x1="{_LEFT}" x2="{right}" y1="{y(value)}" y2="{y(value)}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(value) + 4}" text-anchor="end">{value:,.10g}</text>')
    parts += [
        f'<line class="budget" x1="{x(limit)}" x2="{x(limit)}" y1="{_TOP}" y2="{bottom}"/>',
        f'<text x="{x(limit) - 6}" y="{bottom - 8}" text-anchor="end">budget</text>',
        f'<text x="{(_LEFT + right) / 2}" y="{_HEIGHT - 8}" text-anchor="middle">predicted peak of one device, '
        f"{name}; points are labelled with their micro-batch</text>",
        f'<text x="{_LEFT - 8}" y="18" text-anchor="end">{text.speed_unit(plan)}</text>',
    ]
    planned = {(curve.micro_batch, curve.peak_bytes) for curve in series["planned"]}
    for at, (kind, line) in enumerate(series.items()):
        spots = [(x(item.peak_bytes / scale), y(text.speed(plan, item))) for item in line]
        parts.append(f'<g class="{kind}"><polyline points="{" ".join(f"{a},{b}" for a, b in spots)}"/>')
        labels: list[tuple[float, float]] = []
        for each, (a, b) in zip(line, spots, strict=True):
            covered = kind != "planned" and (each.micro_batch, each.peak_bytes) in planned
            parts.append(
                f'<circle cx="{a}" cy="{b}" r="{6.5 if covered else 4}">'
                f"<title>micro-batch {each.micro_batch}, {_SERIES[kind]}: "
                f"{text.size(each.peak_bytes)}, {text.speed(plan, each):,.0f} {text.speed_unit(plan)}</title></circle>"
            )
            if not covered:
                side = 'dx="12" dy="8"' if kind == "planned" else 'dx="-7" dy="-5" text-anchor="end"'
                level = b
                while any(abs(a - left) < 20 and abs(level - top) < 12 for left, top in labels):
                    level += 2  # sizes that fill the budget lie close together
                labels.append((a, level))
                parts.append(f'<text x="{a}" y="{level:.1f}" {side}>{each.micro_batch}</text>')
            if each is plan.chosen and plan.chosen.fits:
                parts.append(f'<circle class="ring" cx="{a}" cy="{b}" r="8"/>')
        key = _LEFT + 40 + 200 * at
        label = _SERIES[kind] + (" (the choice is ringed)" if kind == "planned" and plan.chosen.fits else "")
        parts.append(f'<circle cx="{key}" cy="14" r="4"/><text x="{key + 10}" y="18">{label}</text></g>')
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Predicted peak memory against speed">'
        f"{''.join(parts)}</svg>"
    )


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that span the range in at most about eight steps."""
    power = 10.0 ** math.floor(math.log10((high - low) / 8))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 8 >= high - low)
    return [step * at for at in range(math.floor(low / step), math.ceil(high / step) + 1)]

"""A report as one self-contained page: source excerpts, and the two passes side by side."""

from __future__ import annotations

import linecache
import re
from collections.abc import Sequence
from html import escape

from rematch.report import text
from rematch.report.account import MemoryAccount
from rematch.report.finding import Finding, Location, Row, remarks
from rematch.report.page import page
from rematch.report.summary import Report, SiteSavings, summary_lines

_AROUND = 2
_STYLE = """
section { border: 1px solid var(--rule); border-radius: 8px; padding: 0 1rem 1rem; margin: 1.5rem 0; }
.error { color: var(--bad); } .help { color: var(--good); } h2 code { font-size: inherit; }
li, p { overflow-wrap: anywhere; } p { margin: .2rem 0; }
ul { padding-left: 1.2rem; } figure { margin: .7rem 0; } figcaption { overflow-wrap: anywhere; }
pre { background: var(--panel); margin: .2rem 0; padding: .4rem 0; overflow-x: auto; border-radius: 4px; }
pre span { display: block; padding: 0 .6rem; } pre i { color: var(--dim); font-style: normal; user-select: none; }
.at, .first { background: var(--bad-paper); }
.passes { font: 13px/1.5 ui-monospace, monospace; table-layout: fixed; } .passes td { overflow-wrap: anywhere; }
.passes th:first-child { width: 22%; } .differs td + td { color: var(--bad); } .first { font-weight: 600; }
.sites td { overflow-wrap: anywhere; } .sites :is(td, th):nth-child(n + 3) { text-align: right; }
.sites td:nth-child(n + 3) { white-space: nowrap; }
.memory td { overflow-wrap: anywhere; } .memory td:nth-child(3) { text-align: right; white-space: nowrap; }
.memory td:last-child { width: 40%; } .bar { background: var(--link); height: .8rem; min-width: 1px; }
.passes i { color: var(--dim); font-family: system-ui, sans-serif; } .first b { color: var(--bad); }
"""


def render(report: Report, ending: Sequence[str] = ()) -> str:
    summary = [*summary_lines(report), *(line.removeprefix("rematch: ") for line in ending)]
    head = "".join(f'<p class="dim">{_prose(line[:1].upper() + line[1:])}.</p>' for line in summary)
    sections = [*map(_finding, report.findings), _memory(report.memory), _sites(report.sites)]
    return page("rematch explain", head + "".join(sections), _STYLE)


def _memory(account: MemoryAccount | None) -> str:
    if account is None or not account.holders:
        return ""
    rows, most = "", max(holder.bytes for holder in account.holders) or 1
    for holder in account.holders:
        where = "".join(f"{text.file_name(place.file)}:{place.line}" for place in holder.locations[:1])
        bar = f'<div class="bar" style="width: {holder.bytes / most:.1%}"></div>'
        cells = (_prose(str(holder)), escape(where), text.size(holder.bytes), bar)
        rows += f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
    when = "when memory ran out" if account.requested_bytes else "at the start of a backward pass"
    peak = f"; its peak so far was {text.size(account.peak_bytes)}" * bool(account.peak_bytes)
    title = f"What holds {text.size(account.total())} on {escape(account.device)} {when}{peak}"
    return f'<section><h2>{title}</h2><table class="memory"><tbody>{rows}</tbody></table></section>\n'


def _sites(sites: list[SiteSavings]) -> str:
    if not sites:
        return ""
    titles = ("Site", "Line", "Calls", "Dropped", "Kept", "Peak of a recomputation", "Time")
    body = ""
    for site in sites:
        sizes = map(text.size, (site.dropped_bytes, site.kept_bytes, site.peak_bytes))
        where = f"{text.file_name(site.file)}:{site.line}" if site.file else ""
        cells = (site.name, where, str(site.calls), *sizes, text.duration(site.seconds))
        body += f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>"
    head = "".join(f"<th>{title}</th>" for title in titles)
    table = f'<table class="sites"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f"<section><h2>What checkpointing buys in one backward pass</h2>{table}</section>\n"


def _prose(words: str) -> str:
    return re.sub(r"`([^`]*)`", r"<code>\1</code>", escape(words))


def _finding(finding: Finding) -> str:
    title = f'<span class="{finding.severity}">{finding.severity}[{escape(finding.cause)}]</span>'
    title += f" {_prose(finding.headline)}"
    items = "".join(
        f'<li><b class="{kind}">{kind}:</b> {_prose(words)}</li>' for kind, words in remarks(finding)
    )
    excerpts = "".join(map(_excerpt, finding.locations))
    return f"<section><h2>{title}</h2>{excerpts}<ul>{items}</ul>{_passes(finding._rows)}</section>\n"


def _excerpt(place: Location) -> str:
    numbers = range(max(1, place.line - _AROUND), place.line + _AROUND + 1)
    lines = [(number, line) for number in numbers if (line := linecache.getline(place.file, number))]
    code = "".join(
        f'<span class="{"at" * (number == place.line)}"><i>{number:5} </i> {escape(line.rstrip())}</span>'
        for number, line in lines
    )
    function = f" in <code>{escape(place.function)}</code>" if place.function else ""
    caption = (
        f"<code>{escape(text.file_name(place.file))}:{place.line}</code>{function}: {_prose(place.label)}"
    )
    return f"<figure><figcaption>{caption}</figcaption>{f'<pre>{code}</pre>' if code else ''}</figure>"


def _passes(rows: list[Row]) -> str:
    if not rows:
        return ""
    first = next((at for at, row in enumerate(rows) if row.differs), None)
    body = ""
    for at, row in enumerate(rows):
        kind = "differs first" if at == first else "differs" if row.differs else ""
        where = escape(row.where) + ("<br><b>▶ first difference</b>" if at == first else "")
        left, right = (escape(side) or "<i>nothing</i>" for side in (row.forward, row.recomputed))
        if row.differs and row.forward == row.recomputed:
            right += " <i>other values</i>"
        body += f'<tr class="{kind}"><td class="dim">{where}</td><td>{left}</td><td>{right}</td></tr>'
    head = "<tr><th>Line</th><th>Forward</th><th>Recomputation</th></tr>"
    return f'<table class="passes"><thead>{head}</thead><tbody>{body}</tbody></table>'

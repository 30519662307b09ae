"""The options and the output of `rematch explain`."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import os
import sys
import time
from pathlib import Path

from rematch.cli import launch, log, second_run
from rematch.cli.supervisor import Outcome, Supervisor
from rematch.report import files, html, text
from rematch.report.summary import Report, render_report

_NODE_VARIABLES = ("NODE_RANK", "GROUP_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "RANK")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--steps",
        type=_steps,
        default=2,
        metavar="N",
        help="end the script after N optimizer steps, or `all` (default: 2)",
    )
    add("--traceback", metavar="FILE", help="run nothing, and guess the cause from a saved log; - for stdin")
    add("--json", type=Path, metavar="FILE", help="write the report as JSON")
    add("--html", type=Path, metavar="FILE", help="write a page with the two passes and the memory")


def _steps(word: str) -> int | None:
    if word != "all" and not (word.isdecimal() and int(word) > 0):
        raise argparse.ArgumentTypeError(f"give a positive number or `all`, not {word!r}")
    return None if word == "all" else int(word)


def read_log(args: argparse.Namespace, script: list[str]) -> int:
    if script or args.html:
        raise launch.UsageError("--traceback runs nothing: give no script and no --html with it")
    if args.json and os.path.realpath(args.json) == os.path.realpath(args.traceback):
        raise launch.UsageError("--json would overwrite the log")
    _check_paths([args.json] if args.json else [])
    findings, words = log.read(args.traceback)
    _say(words)
    status = 1 if findings else 2
    if args.json:
        files.write_text(args.json, _json(Report(findings), [], status))
    return status


def run(args: argparse.Namespace, command: list[str]) -> int:
    _check_paths([path for path in (args.json, args.html) if path is not None])
    started, doubt = time.monotonic(), ""
    outcome = Supervisor(launch.new_session("explain", steps=args.steps)).run(command)
    if outcome.failure and outcome.saw_torch and not (outcome.interrupted or outcome.is_crash_explained):
        doubt = second_run.settle(outcome, command, time.monotonic() - started)
    report, status, ending = outcome.report, outcome.status, _ending(outcome, doubt)
    colour = sys.stdout is not None and text.wants_colour(sys.stdout)
    _say("\n".join(["", render_report(report, colour), *ending]))
    pages = [  # JSON comes last, since it holds the exit status.
        (args.html, lambda: html.render(report, ending)),
        (args.json, lambda: _json(report, outcome.ranks, status)),
    ]
    for path, render in pages:
        if path is not None:
            path = _own_name(path, outcome)
            try:
                files.write_text(path, render())
                _say(f"rematch: wrote {path}")
            except OSError as error:
                print(f"rematch explain: error: cannot write {path}: {error.strerror}", file=sys.stderr)
                status = status or 2
    return status


def _json(report: Report, ranks: list[int], status: int) -> str:
    return json.dumps({**report.to_json(), "ranks": ranks, "exit_status": status}, indent=1) + "\n"


def _check_paths(paths: list[Path]) -> None:
    for path in paths:
        if path.suffix == ".py":
            raise launch.UsageError(
                f"will not write a report over {path}: --json and --html each take a FILE"
            )
        files.check_writable(path)
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise launch.UsageError("--json and --html name the same file")


def _say(words: str) -> None:
    """Print, but lose neither the report files nor the exit status to a closed pipe or terminal."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(words, flush=True)
    except OSError:
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _ending(outcome: Outcome, doubt: str) -> list[str]:
    """`doubt` says what is known of a crash that no finding explains."""
    report, lines = outcome.report, []
    if outcome.world > len(outcome.ranks) > 0:
        covered = f"{text.ranks(outcome.ranks)} of {outcome.world}"
        lines.append(f"this covers {covered}; each node writes its own report")
    if outcome.limit:
        lines.append(f"stopped waiting: {outcome.limit}")
    if outcome.interrupted:
        lines.append("interrupted; this covers what ran until then")
    elif outcome.failure and report.errors and not doubt:
        lines.append(f"the script failed ({outcome.failure}); this covers what ran until then")
    elif outcome.failure:
        lines.append(
            f"the script failed ({outcome.failure}): see its output above{f'; {doubt}' * bool(doubt)}"
        )
    elif not outcome.saw_torch:
        lines.append("no Python that rematch covers imported torch; it covers those of its own environment")
    elif not (report.findings or report.regions_checked or report.regions_skipped):
        lines.append("to have it checked, turn checkpointing on, and call backward in training mode")
        if outcome.ended_by_rematch:
            lines.append(
                "ended the script there; if checkpointing starts or memory runs out later, add `--steps all`"
            )
    elif outcome.ended_by_rematch and report.regions_checked and not report.errors:
        lines.append(
            "ended the script there. A fault may start later, after a warm-up or when a schedule moves: "
            "`--steps N` or `--steps all` looks further, and `rematch run` checks a whole run"
        )
    elif outcome.ended_by_rematch:
        lines.append("ended the script there; `--steps N` or `--steps all` follows it further")
    return [f"rematch: {line}" for line in lines]


def _own_name(path: Path, outcome: Outcome) -> Path:
    """Nodes often share a file system. Each but the first adds its lowest rank to the name."""
    first = outcome.ranks[0] if outcome.ranks else 0
    if outcome.world == 1:  # The script never joined its peers, so only the environment can tell.
        given = next(filter(str.isdecimal, (os.environ.get(name, "") for name in _NODE_VARIABLES)), "0")
        first = first or int(given)
    if not first or files.is_stream(path):
        return path
    return path.with_name(f"{path.stem}.rank{first}{path.suffix}")

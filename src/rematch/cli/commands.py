"""The `rematch` command. It must answer `--help` without importing torch."""

from __future__ import annotations

import argparse
import os
import sys

from rematch import __version__
from rematch._support.session import DEFAULT_CHECK_RATE, checked_rate
from rematch._support.sizes import read_budget
from rematch.cli import explain, launch, log, plan

_SCRIPT = "(script.py | -m module | command) [arguments ...]"


def _rate(word: str) -> float:
    try:
        return checked_rate(float(word))
    except ValueError:
        raise argparse.ArgumentTypeError(f"give a share of the calls, from 0 to 1, not {word!r}") from None


def _budget(word: str) -> str:
    try:
        read_budget(word)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return word


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="rematch", description="Activation checkpointing that you can trust."
    )
    parser.add_argument("--version", action="version", version=f"rematch {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str, usage: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=summary.capitalize() + ".", usage=usage, allow_abbrev=False
        )

    usage = f"rematch explain [--json FILE] [--html FILE] [--steps N] {_SCRIPT}"
    usage += "\n       rematch explain --traceback FILE"
    diagnose = add("explain", "find out why a script's recomputation differs from its forward", usage)
    diagnose.epilog = (
        "Exit status: 1 an error was found; 2 bad usage, another failure, or no checkpointed region ran; "
        "130 interrupted; else 0."
    )
    explain.add_arguments(diagnose)
    run = add(
        "run",
        "run a script with its recomputation kept consistent",
        f"rematch run [--memory SIZE | --plan FILE] [--check-rate R] [--leave NAME] {_SCRIPT}",
    )
    run.epilog = "Exit status: the script's own, and never 0 if rematch stopped it."
    run.add_argument(
        "--memory",
        type=_budget,
        metavar="SIZE",
        help="recompute only as much as needed to stay within SIZE on each device: 70GiB, 90%% or auto",
    )
    run.add_argument(
        "--check-rate",
        type=_rate,
        default=DEFAULT_CHECK_RATE,
        metavar="R",
        help="share of calls that are compared in full, after each region's first "
        "(default: %(default)s; 1 for all)",
    )
    run.add_argument(
        "--leave",
        action="append",
        default=[],
        metavar="NAME",
        help="let a repeated write to NAME stand, as on stock PyTorch: an attribute, a module or its class; repeatable",
    )
    run.add_argument(
        "--plan", metavar="FILE", help="checkpoint as this plan says, in place of the script's own way"
    )
    usage = (
        f"rematch plan [options] {_SCRIPT}\n       rematch plan [options] --model NAME|FOLDER|FILE.py:FACTORY"
    )
    planning = add("plan", "choose the micro-batch and the checkpointing that fit", usage)
    plan.add_arguments(planning)
    return parser, {"explain": diagnose, "run": run, "plan": planning}


def _usable_plan(file: str | None) -> str | None:
    """Its whole path, since the script may change its folder."""
    if file is None:
        return None
    from rematch.planner.result import Plan

    try:
        if not Plan.load(file).chosen.fits:
            raise ValueError(f"{file} says that nothing fits, so it cannot be applied")
    except ValueError as error:
        raise launch.UsageError(str(error)) from None
    return os.path.abspath(file)


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """rematch's own options, all of them long, come first. The rest belongs to the script."""
    at = 1
    while at < len(words) and (words[at] == "-h" or words[at].startswith("--")):
        if words[at] == "--":
            return words[:at], words[at + 1 :]
        at += 1 if "=" in words[at] or words[at] in ("-h", "--help") else 2
    return words[:at], words[at:]


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    parser, launching = _parsers()
    if not words or words[0] not in launching:
        parser.parse_args(words)  # It prints the help, the version or the error, and exits.
    if words[0] == "plan":
        options, script = plan.split(words[1:])
        return plan.run(launching["plan"].parse_args(options), script)
    own, script = _split(words)
    args = launching[own[0]].parse_args(own[1:])
    try:
        if own[0] == "explain" and args.traceback is not None:
            return explain.read_log(args, script)
        log.refuse_as_script("".join(script[:1]))
        command = launch.command_line(script)
        if own[0] == "explain":
            return explain.run(args, command)
        if args.memory and args.plan:
            raise launch.UsageError("--memory and --plan both choose what is recomputed: give one of them")
        launch.become(
            launch.new_session(
                "run",
                check_rate=args.check_rate,
                plan=_usable_plan(args.plan),
                left_alone=args.leave,
                memory=args.memory,
            ),
            command,
        )
    except (launch.UsageError, OSError) as error:
        print(f"rematch {own[0]}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130

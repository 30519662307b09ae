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
_EXAMPLES = """examples:
  rematch explain train.py                # why it crashes, or whether its gradients are right
  rematch explain --traceback job.log     # the likely causes, from a log alone
  rematch run --memory auto train.py      # fit the memory, and recompute no more than that takes
  rematch plan --gpu A100 train.py        # what fits a card that you do not have"""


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
        prog="rematch",
        description="Activation checkpointing that you can trust, for your script as it is.",
        epilog=_EXAMPLES,
        formatter_class=plan.HelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"rematch {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str, usage: str, epilog: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            usage=usage,
            epilog=epilog,
            allow_abbrev=False,
            formatter_class=plan.HelpFormatter,
        )

    diagnose = add(
        "explain",
        "find the cause of a crash, of wrong gradients or of running out of memory",
        f"rematch explain [options] {_SCRIPT}\n       rematch explain --traceback FILE",
        "example:\n  rematch explain torchrun --nproc-per-node 8 train.py\n\n"
        "Exit status: 0 no error, 1 an error was found, 2 nothing could be checked or the script\n"
        "failed for another reason, 130 interrupted.",
    )
    explain.add_arguments(diagnose)
    run = add(
        "run",
        "train with each recomputation checked and repaired, and within a memory budget",
        f"rematch run [options] {_SCRIPT}",
        "example:\n  rematch run --memory auto train.py\n\n"
        "Exit status: the script's own, and never 0 if rematch stopped it.",
    )
    run.add_argument(
        "--memory",
        type=_budget,
        metavar="SIZE",
        help="recompute only what SIZE on each device requires: 70GiB, 90%% or auto",
    )
    run.add_argument("--plan", metavar="FILE", help="checkpoint as this plan says, not as the script does")
    run.add_argument(
        "--leave",
        action="append",
        default=[],
        metavar="NAME",
        help="let a repeated write to NAME stand; repeatable",
    )
    run.add_argument(
        "--check-rate",
        type=_rate,
        default=DEFAULT_CHECK_RATE,
        metavar="R",
        help="the share of calls that are compared in full (default: %(default)s)",
    )
    planning = add(
        "plan",
        "choose the micro-batch and the checkpointing that fit a GPU, without one",
        f"rematch plan [options] {_SCRIPT}\n       rematch plan [options] --model NAME|FOLDER|FILE.py:FACTORY",
        "example:\n  rematch plan --gpu L4 --json plan.json train.py\n\n"
        "Exit status: 0 a plan was found, 1 nothing fits, 2 bad usage or an unreadable script.",
    )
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

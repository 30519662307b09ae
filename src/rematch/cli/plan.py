"""`rematch plan`: its options and exit status. Importing this module does not import torch."""

import argparse
import functools
import gc
import os
import sys
import textwrap
from pathlib import Path
from typing import Any

from rematch.cli import plan_script
from rematch.cli.launch import UsageError
from rematch.planner.machine.cards import table_name
from rematch.planner.question.checks import check_options
from rematch.report.files import check_writable, write_text
from rematch.report.text import size

_PLAN_OPTIONS = (
    *("seq_len", "global_batch", "micro_batch", "precision", "optimizer", "checkpointing", "blocks"),
    *("gpu", "devices", "memory", "headroom", "strategy", "no_sync", "interconnect", "tflops", "bandwidth"),
    *("lora", "lora_targets", "quantize", "loss", "image_size", "offload", "node_devices"),
)
_RARE = {"blocks": list, "lora-targets": list, "image-size": int, "node-devices": int, "headroom": str}
_RARE |= {"interconnect": str, "tflops": float, "bandwidth": float}
_LISTS = ("--blocks", "--lora-targets", "--offload")
_LAUNCHERS = (
    "python",
    "python3",
    "torchrun",
    "accelerate",
    "deepspeed",
    "fabric",
    "trl",
    "bash",
    "sh",
    "env",
    "uv",
)


HelpFormatter = functools.partial(argparse.RawDescriptionHelpFormatter, max_help_position=26, width=100)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Options replace what is read from the script. The usual ones come first."""

    def add(name: str, metavar: str, words: str, **options: Any) -> None:
        parser.add_argument(f"--{name}", metavar=metavar, help=words or argparse.SUPPRESS, **options)

    add("gpu", "NAME", "such as L4, A100-80GB or H100; cuda or cpu times the device at hand")
    add("devices", "N", "data-parallel devices (default: 1)", type=int)
    add("memory", "SIZE", "for each device, such as 44GiB (default: all that it has)")
    add("json", "FILE", "save the plan, for `rematch run --plan`", type=Path)
    add("check", "FILE", "exit with 1 if the script no longer fits this saved plan", type=Path)
    add("html", "FILE", "save a page that plots memory against speed", type=Path)
    add("model", "NAME", "in place of a script: a Hugging Face model, a folder or FILE.py:FACTORY")
    add("seq-len", "N|max", "tokens in a sample, or the most that fit", type=_length)
    add("global-batch", "N", "samples in an optimizer step, over all devices", type=int)
    add("micro-batch", "N", "plan for this micro-batch only", type=int)
    add("precision", "NAME", "32-true, bf16-mixed, bf16-true, 16-mixed or 16-true")
    add("optimizer", "NAME", "adamw, adamw-fused, adamw-8bit, adam, adafactor, sgd or sgd-momentum")
    add("strategy", "NAME", "single, ddp, fsdp, fsdp2, hsdp, hsdp2, zero1, zero2 or zero3")
    add("offload", "WHAT", "keep in main memory: optimizer, weights or inputs", nargs="+")
    add("checkpointing", "NAME", "auto, whole-blocks, none or full")
    add("lora", "RANK", "freeze the model and train LoRA adapters", type=int)
    add("quantize", "NAME", "nf4, nf4-dq or int8, for the frozen weights")
    add("loss", "NAME", "fused: a head and loss that never hold all logits")
    for name, kind in _RARE.items():
        add(name, "", "", **({"nargs": "+"} if kind is list else {"type": kind}))
    parser.add_argument(
        "--sync-every-batch", dest="no_sync", action="store_false", default=None, help=argparse.SUPPRESS
    )
    rare = ", ".join(f"--{name}" for name in (*_RARE, "sync-every-batch"))
    others = textwrap.fill(f"Also, in docs/planner.md: {rare}.", 100, break_on_hyphens=False)
    parser.epilog = f"{others}\n\n{parser.epilog}"


def _length(word: str) -> int | str:
    if word != "max" and not word.lstrip("-").isdecimal():
        raise argparse.ArgumentTypeError(f"give a number of tokens or `max`, not {word!r}")
    return word if word == "max" else int(word)


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """The options, and the script with its arguments. A list of names ends at the first word that can be run."""
    at = 0
    while at < len(words) and (words[at] == "-h" or words[at].startswith("--")):
        option, at = words[at], at + 1
        if option == "--":
            return words[: at - 1], words[at:]
        if "=" not in option and option not in ("-h", "--help", "--sync-every-batch"):
            at += 1
        while option in _LISTS and at < len(words) and not _starts_a_script(words[at]):
            at += 1
    return words[:at], words[at:]


def _starts_a_script(word: str) -> bool:
    return word.startswith("-") or word.endswith((".py", ".sh")) or "/" in word or word in _LAUNCHERS


def run(args: argparse.Namespace, script: list[str] | None = None) -> int:
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)  # imports and traces make millions of objects, and next to no garbage
    try:
        return _plan(args, script or [])
    except (ValueError, OSError, ImportError, UsageError) as error:
        print(f"rematch plan: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        gc.set_threshold(*thresholds)


def _plan(args: argparse.Namespace, script: list[str]) -> int:
    if args.model is None and not script:
        raise ValueError("give a training script, as in `rematch plan --gpu A100 train.py`, or --model")
    if args.model is not None and script:
        raise ValueError(f"give a script or --model, not both: {script[0]!r} is no option")
    for path in filter(None, (args.json, args.html)):
        if path.suffix == ".py":
            raise ValueError(f"will not write a plan over {path}: --json and --html each take a FILE")
        check_writable(path)
    if args.json and args.html and args.json.resolve() == args.html.resolve():
        raise ValueError("--json and --html name the same file")
    options = {name: getattr(args, name) for name in _PLAN_OPTIONS if getattr(args, name) is not None}
    check_options(options)
    if args.check:
        if args.model or args.json or args.html:
            raise ValueError(
                "--check takes a script and writes nothing: leave out --model, --json and --html"
            )
        return _check(args.check, script, options)

    answer = (
        plan_script.follow(script, options) if script else _from_model(args.model, options, bool(args.html))
    )
    print("\n" * bool(script) + answer["text"], flush=True)
    for path, form in (args.json, "json"), (args.html, "html"):
        if path:
            write_text(path, answer[form])
    return 0 if answer["fits"] else 1


def _check(file: Path, script: list[str], options: dict[str, Any]) -> int:
    """The machine is the plan's, unless options say otherwise. The job is the script's as it is today."""
    from rematch.planner.result import Plan

    setup = (plan := Plan.load(file)).setup
    gpu = table_name(setup.device) or ("cpu" if setup.device == "CPU" else "cuda")
    machine = {"gpu": gpu, "devices": setup.devices, "memory": setup.memory_bytes, "headroom": setup.headroom}
    machine |= {"strategy": setup.strategy, "offload": setup.offload} if setup.offload else {}
    answer = plan_script.follow(script, machine | options | {"check": os.path.abspath(file)})
    if "peak" in answer:
        answer["text"] = (
            f"The script {'fits' if answer['fits'] else 'no longer fits'} {file}: at its micro-batch of "
            f"{answer['micro_batch']} it needs {size(answer['peak'])}. The plan predicted {size(plan.peak_bytes)} "
            f"at {plan.micro_batch}, for a budget of {size(setup.limit_bytes)}."
        )
    print(f"\n{answer['text']}")
    return 0 if answer["fits"] else 1


def _from_model(source: str, options: dict[str, Any], wants_page: bool) -> dict[str, Any]:
    from rematch.planner import NothingFits
    from rematch.planner.display.html import render
    from rematch.planner.question.sources import plan_source

    try:
        plan = plan_source(source, options)
    except NothingFits as refusal:
        plan = refusal.plan
    return {
        "text": str(plan),
        "json": plan.to_json(),
        "html": wants_page and render(plan),
        "fits": plan.chosen.fits,
    }

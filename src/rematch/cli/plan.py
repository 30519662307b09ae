"""`rematch plan`: its options and exit status. Importing this module does not import torch."""

import argparse
import gc
import os
import sys
from pathlib import Path
from typing import Any

from rematch.cli import plan_script
from rematch.cli.launch import UsageError
from rematch.planner.machine.cards import CARDS, table_name
from rematch.planner.question.checks import check_options
from rematch.report.files import check_writable, write_text
from rematch.report.text import size

_PLAN_OPTIONS = (
    *("seq_len", "global_batch", "micro_batch", "precision", "optimizer", "checkpointing", "blocks"),
    *("gpu", "devices", "memory", "headroom", "strategy", "no_sync", "interconnect", "tflops", "bandwidth"),
    *("lora", "lora_targets", "quantize", "loss", "image_size", "offload", "node_devices"),
)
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Predict the fastest micro-batch and checkpointing that fit in memory, for the job that a script trains "
        "or for --model. Options replace what is read from the script. No GPU and no weights are needed. Exit "
        "status: 0 a plan was found, 1 nothing fits, 2 bad usage or a script that could not be followed."
    )
    job = parser.add_argument_group("the job").add_argument
    job(
        "--model",
        metavar="NAME|FOLDER|FILE.py:FACTORY",
        help="in place of a script: a Hugging Face model, read from its config, or a function that builds one",
    )
    job("--seq-len", type=_length, metavar="N|max", help="tokens per sample, or the most that fit")
    job("--image-size", type=int, metavar="N", help="pixels along each side of a sample's image")
    job(
        "--global-batch",
        type=int,
        metavar="N",
        help="samples per optimizer step, over all devices (default: no gradient accumulation)",
    )
    job("--micro-batch", type=int, metavar="N", help="plan for this micro-batch only")
    job(
        "--precision",
        metavar="NAME",
        help="32-true, bf16-mixed, bf16-true, 16-mixed or 16-true (default: bf16-mixed; on a CPU, 32-true)",
    )
    job(
        "--optimizer",
        metavar="NAME",
        help="adamw (default), adamw-fused, adamw-8bit, adam, adafactor, sgd or sgd-momentum",
    )
    job(
        "--checkpointing",
        metavar="NAME",
        help="auto (default), whole-blocks (no partial recomputation), none or full",
    )
    job("--blocks", nargs="+", metavar="CLASS", help="classes to checkpoint and shard (default: found)")

    tuning = parser.add_argument_group("fine-tuning").add_argument
    tuning("--lora", type=int, metavar="RANK", help="freeze the model and train LoRA adapters")
    tuning(
        "--lora-targets", nargs="+", metavar="NAME", help="layers to adapt (default: all linear but the head)"
    )
    tuning(
        "--quantize",
        metavar="NAME",
        help="nf4, nf4-dq or int8: store the frozen weights as bitsandbytes does",
    )
    tuning("--loss", metavar="NAME", help="fused: a head and loss that never hold all logits")

    machine = parser.add_argument_group("the machine").add_argument
    machine(
        "--gpu",
        metavar="NAME",
        help=f"{', '.join(CARDS)}; cuda or cpu times the device at hand (default: the device at hand)",
    )
    machine("--devices", type=int, metavar="N", help="data-parallel devices (default: 1)")
    machine("--node-devices", type=int, metavar="N", help="devices in one node (default: all, up to 8)")
    machine("--memory", metavar="SIZE", help="per device, such as 44GiB (default: all that it has)")
    machine("--headroom", metavar="SHARE", help="share of the memory to leave free (default: by strategy)")
    machine(
        "--strategy",
        metavar="NAME",
        help="single, ddp, fsdp, fsdp2, hsdp, hsdp2, zero1, zero2 or zero3 (default: fsdp on several devices)",
    )
    machine("--offload", nargs="+", metavar="WHAT", help="optimizer, weights or inputs: keep in main memory")
    machine(
        "--sync-every-batch",
        dest="no_sync",
        action="store_false",
        default=None,
        help="gradients are reduced after every micro-batch, not accumulated under no_sync",
    )
    machine(
        "--interconnect",
        metavar="NAME|GB/S",
        help="pcie, nvlink, infiniband, ethernet, or the GB/s that a collective reaches",
    )
    machine("--tflops", type=float, metavar="X", help="TFLOP/s that matrix products reach")
    machine("--bandwidth", type=float, metavar="GB/S", help="memory bandwidth that kernels reach")

    output = parser.add_argument_group("output").add_argument
    output(
        "--json",
        type=Path,
        metavar="FILE",
        help="save the plan, for `rematch run --plan` or rematch.Plan.load",
    )
    output(
        "--check", type=Path, metavar="FILE", help="exit with 1 if the script no longer fits this saved plan"
    )
    output("--html", type=Path, metavar="FILE", help="save a page that plots memory against speed")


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

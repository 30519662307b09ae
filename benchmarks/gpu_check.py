"""Check rematch on the GPU at hand, with the installed torch, in under 8 minutes: `make gpu-check`.

Each part runs in a process of its own under a time limit, so none can take the others down. The result is one
table, and the exit status is 1 if a row failed or ran out of time. On `sim` and the CPU the models are small.
"""

import argparse
import contextlib
import gc
import importlib.util
import json
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
ROW = "gpu-check row: "  # starts a line of a part's output that is meant for the table
GRACE = 3  # seconds in which an interrupted part may say how far it got
RECIPE_PACKAGES = ("lightning", "jsonargparse", "docstring_parser", "matplotlib", "tensorboard", "yaml")


class Row(NamedTuple):
    name: str
    verdict: str  # ok, measured, skipped, FAILED or TIMED OUT
    detail: str


class Part(NamedTuple):
    name: str
    seconds: float
    arguments: list[str]  # of `python`
    needs: tuple[str, ...] = ()
    skipped: str = ""  # why, if it is
    remark: str = ""


def missing(packages):
    return [name for name in packages if importlib.util.find_spec(name) is None]


def parts(device):
    """In order of running. What one part leaves of its seconds goes to the next, so the tests come last."""

    def measurement(name, seconds, needs=()):
        return Part(name, seconds, [__file__, "--device", device, "--measure", name], needs)

    def tests(name, seconds, arguments, needs=(), **options):
        command = [
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            "--continue-on-collection-errors",
        ]
        return Part(name, seconds, [*command, *arguments], ("pytest", "numpy", *needs), **options)

    def containing(text, folder):
        return [str(path) for path in sorted(ROOT.glob(f"tests/{folder}/*.py")) if text in path.read_text()]

    def gpu_tests(folder, seconds, needs):
        arguments = ["-m", "gpu", *containing("mark.gpu", folder)]
        return tests(f"{folder}-tests", seconds, arguments, needs, skipped="needs CUDA" * (device != "cuda"))

    core = ["tests/core", "--device", device, "-m", "not same_on_any_device"]
    if not missing(["xdist"]):
        core += ["-n", "auto", "--maxprocesses", "8", "--dist", "worksteal"]
    left_out = containing("hypothesis", "core") if missing(["hypothesis"]) else []
    core += [f"--ignore={path}" for path in left_out]
    return [
        measurement("failure", 40),
        measurement("overhead", 90),
        measurement("planner", 70, ("scipy",)),
        gpu_tests("planner", 30, ("scipy",)),
        gpu_tests("recipe", 90, RECIPE_PACKAGES),
        tests("core-tests", 130, core, remark="; some left out, for want of hypothesis" * bool(left_out)),
    ]


def run(part, seconds, log):
    """The part's rows. All that it prints is kept in the file `log`."""
    if part.skipped:
        return [Row(part.name, "skipped", part.skipped)]
    if lacking := missing(part.needs):
        return [Row(part.name, "skipped", f"this Python cannot import {', '.join(lacking)}")]
    folders = [str(ROOT / name) for name in ("src", "pretrain", "tests")]
    path = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    with log.open("w") as output:
        child = subprocess.Popen(
            [sys.executable, "-u", *part.arguments],
            cwd=ROOT,
            env={**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    in_time = finish(child, seconds)
    lines = [line for line in log.read_text(errors="replace").splitlines() if line.strip()]
    rows = [Row(*json.loads(line.removeprefix(ROW))) for line in lines if line.startswith(ROW)]
    tallies = [
        line.strip("= ") for line in lines if re.match(r"[= ]*\d+ (passed|failed|skipped|error)", line)
    ]
    last = (tallies or lines or ["no output"])[-1][:100] + part.remark
    if not in_time:
        return [*rows, Row(part.name, "TIMED OUT", f"after {seconds:.0f} s{progress(lines)}")]
    if child.returncode:
        return [*rows, Row(part.name, "FAILED", last)]
    return rows or [Row(part.name, "ok" if not tallies or "passed" in last else "skipped", last)]


def progress(lines):
    """How far pytest got, from its marks: it may have had no time for a summary."""
    marks = "".join(found[1] for line in lines if (found := re.fullmatch(r"([.FEsx]+) *(\[.*%\])?", line)))
    return f": {marks.count('.')} passed, {marks.count('F') + marks.count('E')} failed" if marks else ""


def finish(child, seconds):
    """Whether `child` ended in time. Either way nothing of it is left to hold the GPU's memory."""
    try:
        child.wait(seconds)
        return True
    except subprocess.TimeoutExpired:
        child.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(GRACE)
        return False
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def check(title, parts, logs):
    """Run the parts, print the table and return the exit status."""
    rows, deadline = [], time.monotonic()
    for part in parts:
        print(f"{part.name} ...", file=sys.stderr, flush=True)
        deadline += part.seconds
        rows += run(part, max(deadline - time.monotonic(), 0), logs / f"{part.name}.log")
    width = max(len(row.name) for row in rows)
    lines = [title, "", *(f"{row.name:{width}}  {row.verdict:9}  {row.detail}" for row in rows)]
    table = "\n".join(lines) + "\n"
    (logs / "table.txt").write_text(table)
    print(f"\n{table}\nThis table and each part's output are in {logs}")
    return int(any(row.verdict in ("FAILED", "TIMED OUT") for row in rows))


# The measurements. Each runs in a child process, which alone imports torch.


def tell(name, verdict, detail):
    verdict = {True: "ok", False: "FAILED"}.get(verdict, verdict)
    print("\n" + ROW + json.dumps([name, verdict, detail]))


def card(device):
    import torch

    from harness import machine

    if device != "cuda":
        return tell("card", True, "simulated accelerator on " * (device == "sim") + machine())
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device. DEVICE=sim runs on a simulated one")
    if torch.__version__ < "2.11":
        sys.exit(f"the check needs torch 2.11 or newer, and this is {torch.__version__}")
    found = torch.cuda.get_device_properties(0)
    tell("card", True, f"{found.name}, {found.total_memory / 2**30:.0f} GiB, torch {torch.__version__}")


def recipe_model(name, device, **options):
    from config import MODELS
    from model import blueprint, materialize

    return materialize(blueprint(MODELS[name], **options), device)


def checkpointed(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

    from model import Block

    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, Block))
    return model


def half_precision(device):
    import torch

    if device != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def backward_pass(model, size, device):
    """A function that adds the gradients of one fixed batch, in the recipe's precision."""
    import torch

    shape, half = (size, model.config.context + 1), half_precision(device)
    tokens = torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    tokens = tokens.to(device)

    def go():
        with torch.autocast(device, half, enabled=half is not None):
            loss = model(tokens[:, :-1], tokens[:, 1:])
        loss.backward()

    return go


def seconds_of(work, device):
    import torch

    module = getattr(torch, device)
    module.synchronize()
    start = time.perf_counter()
    work()
    module.synchronize()
    return time.perf_counter() - start


def peak_of(work, device):
    """The most that `work` holds at once, above what was held before."""
    import torch

    from harness import peak_bytes

    gc.collect()
    if device == "cpu":
        return peak_bytes(work)
    module = getattr(torch, device)
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    work()
    return module.max_memory_allocated() - before


def gibibytes(device):
    import torch

    return torch.cuda.get_device_properties(0).total_memory / 2**30 if device == "cuda" else 0


def failure(device):
    """TinyLlama's 27 saved tensors against 8. FSDP's part in it is to put w1 and w2 side by side."""
    import torch
    from torch.utils.checkpoint import CheckpointError

    import rematch
    from legacy_swiglu import LEGACY

    def gradients(wrap):
        model = recipe_model("micro", device, kernels=LEGACY)
        for block in model.transformer.h:
            w1, w2 = block.mlp.swiglu.w1.weight, block.mlp.swiglu.w2.weight
            w1.data, w2.data = torch.stack([w1.data, w2.data])
        go = backward_pass(wrap(model), 2, device)
        for _ in range(4):  # past the calls that are checked in full
            go()
        return [weight.grad for weight in model.parameters()]

    counts = []
    try:
        gradients(checkpointed)
    except CheckpointError as error:
        counts = re.findall(r"saved during \w+: (\d+)", str(error))
    detail = f"CheckpointError, {' against '.join(counts)} saved tensors" if counts else "no such error"
    tell("TinyLlama's failure: stock", counts == ["27", "8"], detail)

    with rematch.explain() as report, contextlib.suppress(CheckpointError):
        gradients(checkpointed)
    causes = [finding.cause for finding in report.errors]
    tell(
        "TinyLlama's failure: explain",
        causes == ["dispatch-state"],
        f"finds {', '.join(causes) or 'nothing'}",
    )

    expected = gradients(lambda model: model)
    with rematch.enabled():
        found = gradients(checkpointed)
    off = torch.stack([(a - b).norm() / a.norm() for a, b in zip(expected, found, strict=True)]).max().item()
    tell("TinyLlama's failure: run", off < 1e-3, f"gradients within {off:.0e} of those without checkpointing")


def overhead(device):
    """Forward and backward with every block checkpointed. An optimizer would only dilute the ratios."""
    import rematch
    import simulated

    name, size = ("tiny_LLaMA_1b" if device == "cuda" else "micro"), (8 if gibibytes(device) > 38 else 2)
    model = checkpointed(recipe_model(name, device))
    go = backward_pass(model, size, device)

    def step():
        go()
        model.zero_grad()

    def cost():
        step()
        peak = peak_of(step, device)
        return statistics.median(seconds_of(step, device) for _ in range(3)), peak

    def counted():
        if device != "sim":
            return ""
        launches, waits = simulated.launches(), simulated.waits()
        step()
        return f", {simulated.launches() - launches} launches, {simulated.waits() - waits} waits"

    seconds, peak = cost()
    job = f"{name}, {size} × {model.config.context} tokens"
    tell("step: stock", "measured", f"{seconds * 1e3:.0f} ms, {peak / 2**20:.0f} MiB{counted()} ({job})")
    for label, context in {
        "run": rematch.enabled(check_rate=0),
        "run, checked in full": rematch.enabled(check_rate=1),
        "explain": rematch.explain(),
    }.items():
        with context as report:
            ours, our_peak = cost()
            tell(
                f"step: {label}",
                "measured",
                f"{ours / seconds:.2f}× time, {our_peak / peak:.2f}× memory{counted()}",
            )
    causes = ", ".join(finding.cause for finding in report.errors)
    tell("step: findings", not causes and report.regions_checked > 0, causes or "no error in a healthy model")


def planner(device):
    """A peak must be predicted within the default headroom. The planner knows no `sim`: there the CPU stands in."""
    import torch

    import rematch
    from config import MODELS
    from model import blueprint, job

    device = "cpu" if device == "sim" else device
    name = "micro" if device == "cpu" else "tiny_LLaMA_1b" if gibibytes(device) > 38 else "tiny_LLaMA_120M"
    config, size = MODELS[name], 4 if device == "cpu" else 2
    precision = {None: "32-true", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}[
        half_precision(device)
    ]

    def plan(**options):
        options |= {"gpu": device, "micro_batch": size, "precision": precision, "headroom": 0}
        return rematch.plan(**job(blueprint(config), config.context), **options)

    def compare(label, plan):
        times = []

        def train():
            model = plan.apply(recipe_model(name, device))
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            go = backward_pass(model, size, device)

            def step():
                go()
                optimizer.step()
                optimizer.zero_grad()

            times[:] = [seconds_of(step, device) for _ in range(4)]

        peak = peak_of(train, device)
        if device == "cpu":  # The profiler that reads the CPU's peak slows the steps.
            train()
        for quantity, predicted, measured, unit, verdict in (
            ("peak", plan.peak_bytes / 2**20, peak / 2**20, "MiB", abs(plan.peak_bytes / peak - 1) < 0.1),
            ("step", plan.step_seconds * 1e3, statistics.median(times[1:]) * 1e3, "ms", "measured"),
        ):
            detail = (
                f"predicted {predicted:.1f} {unit}, measured {measured:.1f} ({predicted / measured - 1:+.1%})"
            )
            tell(f"plan, {label}: {quantity}", verdict, f"{detail}, {name}")

    none, full = plan(checkpointing="none"), plan(checkpointing="full")
    compare("no block", none)
    compare("every block", full)
    compare("halfway", plan(memory=math.ceil((none.peak_bytes + full.peak_bytes) / 2)))


def main():
    measurements = {function.__name__: function for function in (card, failure, overhead, planner)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "sim", "cpu"], default="cuda")
    parser.add_argument("--only", nargs="+", choices=[part.name for part in parts("cuda")], metavar="PART")
    parser.add_argument("--logs", type=Path, default=Path("out", "gpu-check"), help="a folder for the output")
    parser.add_argument("--measure", choices=measurements, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        if args.device == "sim":
            import simulated

            simulated.load()
        return measurements[args.measure](args.device)

    args.logs.mkdir(parents=True, exist_ok=True)
    probe = Part("card", 0, [__file__, "--device", args.device, "--measure", "card"], ("torch",))
    *_, found = run(
        probe, 25 if args.device == "cuda" else 180, args.logs / "card.log"
    )  # sim may need building
    if found.verdict != "ok":
        print(f"gpu-check cannot start with {sys.executable}: {found.detail}", file=sys.stderr)
        return 2
    chosen = [part for part in parts(args.device) if part.name in (args.only or [part.name])]
    # Parts that are not asked for leave their time to the others.
    spare = sum(part.seconds for part in parts(args.device) if part not in chosen)
    chosen[0] = chosen[0]._replace(seconds=chosen[0].seconds + spare)
    return check(found.detail, chosen, args.logs)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)

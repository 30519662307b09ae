"""Check rematch on the GPU at hand, with the installed torch, in under 8 minutes: `make gpu-check`.

Each part runs in a process of its own under a time limit, so none can take the others down. The result is one
table, and the exit status is 1 if a row failed or ran out of time. On `sim` and the CPU the models are small.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
MEASUREMENTS = str(ROOT / "benchmarks" / "gpu_measurements.py")  # Only child processes import torch.
ROW = "gpu-check row: "  # starts a line of a part's output that is meant for the table
GRACE = 3  # seconds in which an interrupted part may say how far it got
WITHOUT_A_GPU = 3  # times as long as on a GPU that a part may take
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
        return Part(name, seconds, [MEASUREMENTS, name, device], needs)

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
        measurement("failure", 35),
        measurement("overhead", 60),
        measurement("memory", 90, ("transformers", "scipy")),
        measurement("full", 20),
        measurement("planner", 60, ("scipy",)),
        gpu_tests("planner", 30, ("scipy",)),
        gpu_tests("recipe", 70, RECIPE_PACKAGES),
        tests("core-tests", 110, core, remark="; some left out, for want of hypothesis" * bool(left_out)),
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


def tell(name, verdict, detail):
    """How a part adds a row to the table."""
    verdict = {True: "ok", False: "FAILED"}.get(verdict, verdict)
    print("\n" + ROW + json.dumps([name, verdict, detail]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "sim", "cpu"], default="cuda")
    parser.add_argument("--only", nargs="+", choices=[part.name for part in parts("cuda")], metavar="PART")
    parser.add_argument("--logs", type=Path, default=Path("out", "gpu-check"), help="a folder for the output")
    args = parser.parse_args()
    args.logs.mkdir(parents=True, exist_ok=True)
    probe = Part("card", 0, [MEASUREMENTS, "card", args.device], ("torch",))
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
    if args.device != "cuda":
        chosen = [part._replace(seconds=part.seconds * WITHOUT_A_GPU) for part in chosen]
    return check(found.detail, chosen, args.logs)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)

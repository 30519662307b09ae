"""TinyLlama's checkpointing failure on two CPU ranks: reproduced, explained and repaired. Then its speed."""

import argparse
import csv
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

RECIPE = os.path.relpath(Path(__file__).parent.parent / "pretrain" / "tinyllama.py")
JOB = [RECIPE, "--devices", "2", "--model_name", "micro", "--kernels", "legacy", "--max_steps", "4"]


def start(folder, before=(), after=()):
    """Start the job. All that it prints is kept in FOLDER/output.txt."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "output.txt").open("w") as output:
        return subprocess.Popen(
            [sys.executable, *before, *JOB, *after, "--out_dir", str(folder)],
            env={"OMP_NUM_THREADS": "1", **os.environ, "CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )


def show(title, job):
    """Print the job's command, and wait for it."""
    print(f"\n{title}\n$ python {shlex.join(job.args[1:])}\n", flush=True)
    return subprocess.CompletedProcess(job.args, job.wait(), Path(job.args[-1], "output.txt").read_text())


def require(condition, expectation, result):
    if not condition:
        sys.exit(
            f"{result.stdout}\nThe demo expected {expectation}; the exit status was {result.returncode}."
        )


def losses(folder):
    with (folder / "metrics.csv").open(newline="") as file:
        return [row["loss"] for row in csv.DictReader(file)]


def failure_and_cause(out):
    with (
        start(out / "stock") as stock,
        start(out / "explain", before=["-m", "rematch", "explain"]) as explain,
    ):
        result = show("1. With stock PyTorch, the job fails.", stock)
        error = result.stdout.rfind("torch.utils.checkpoint.CheckpointError")
        require(result.returncode != 0 and error >= 0, "a CheckpointError", result)
        for line in result.stdout[error:].splitlines()[:3]:
            print(line.split("]: ")[-1])

        result = show("2. rematch explain finds the cause.", explain)
        require(result.returncode == 1 and "error[" in result.stdout, "an error finding", result)
        print(result.stdout[result.stdout.index("error[") :].rstrip())


def repair(out):
    with (
        start(out / "repaired", before=["-m", "rematch", "run"]) as run,
        start(out / "reference", after=["--activation_checkpointing", "none"]) as without,
    ):
        result = show("3. Under rematch run, the same job trains.", run)
        require(result.returncode == 0, "the job to train", result)
        print(
            *(line for line in result.stdout.splitlines() if line.startswith(("step ", "rematch:"))), sep="\n"
        )

        result = show("4. Its losses are compared with those without checkpointing.", without)
        require(result.returncode == 0, "the job to train", result)

    repaired, reference = losses(out / "repaired"), losses(out / "reference")
    print(f"step  {'rematch run':20}no checkpointing")
    for step, (ours, theirs) in enumerate(zip(repaired, reference, strict=True), start=1):
        print(f"{step:4}  {ours:20}{theirs}")
    require(repaired == reference, "equal losses", result)
    print("\nThey are equal, bit for bit. The story is in docs/tinyllama-fsdp.md.")


def spare_memory(out):
    with start(out / "memory", ["-m", "rematch", "run", "--memory", "auto"]) as run:
        result = show("5. With --memory, it recomputes only what its memory requires.", run)
    summary = re.search(r"rematch: --memory had .*", result.stdout)
    require(result.returncode == 0 and summary, "the job to train within a budget", result)
    require(losses(out / "memory") == losses(out / "reference"), "equal losses", result)
    print(f"{summary[0]}\n\nThe losses are the same again. The whole output is in {out}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out_dir", type=Path, default=Path("out", "demo"))
    out = parser.parse_args().out_dir
    try:  # Two jobs run at a time, because each spends most of its time importing, one rank after the other.
        failure_and_cause(out)
        repair(out)
        spare_memory(out)
    except KeyboardInterrupt:
        sys.exit(130)

"""A crash is blamed on checkpointing, or cleared of it, only with evidence. And `--traceback`, which has none."""

import subprocess
import sys

import pytest

from core.parts import needs_torch
from rematch.cli import log

WRAPPED = """
import sys, torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

with open("runs.txt", "a") as runs:
    runs.write("run ")
model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
average = {name: weight.clone() for name, weight in model.state_dict().items()}
apply_activation_checkpointing(model, check_fn=lambda module: module is model[0])
model(torch.randn(2, 4, requires_grad=True)).sum().backward()
for name, weight in model.named_parameters():
    average[NAME].lerp_(weight.detach(), 0.1)
"""


def test_a_model_that_checkpointing_has_changed(desk):
    desk.write("train.py", WRAPPED.replace("NAME", "name"))
    desk.rematch("explain", "--json", "report.json", "train.py", status=1)
    (finding,) = desk.json()["findings"]
    assert (finding["cause"], finding["confirmed"]) == ("changed-model", True)
    assert [place["line"] for place in finding["locations"]] == [12, 9]
    assert desk.read("runs.txt") == "run "  # The second run has left no trace.
    desk.write("train.py", WRAPPED.replace("NAME", finding["fix"].split("`")[-2]))
    desk.rematch("explain", "train.py", status=0)


def test_a_crash_that_happens_without_checkpointing_too(desk):
    desk.write("train.py", WRAPPED.replace("NAME", "'typo'"))
    printed = desk.rematch("explain", "train.py", status=2)
    assert "it fails in the same way without checkpointing" in printed and "error[" not in printed


def test_a_second_run_that_fails_otherwise_clears_nothing(desk):
    desk.write("train.py", "import os; os.mkdir('out')" + WRAPPED.replace("NAME", "name"))
    printed = desk.rematch("explain", "train.py", status=2)
    assert (
        "could not tell whether checkpointing is behind that; without checkpointing: FileExistsError"
        in printed
    )


def test_run_adds_the_account_to_an_error_of_memory(desk):
    desk.write(
        "train.py", "import torch\nkept = [torch.ones(1 << 20) for _ in range(4)]\ntorch.empty(1 << 60)"
    )
    printed = desk.rematch("run", "train.py", status=1)
    assert "error[out-of-memory]" in printed and "16.0 MiB, is held by `kept`" in printed


CAPPED = """
import resource, torch
from torch import nn

layers = nn.ModuleList(nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)) for _ in range(24))
model = type("Model", (nn.Module,), {"forward": lambda self, x: [x := x + each(x) for each in layers][-1]})()
model.layers, optimizer = layers, torch.optim.SGD(layers.parameters(), 1e-3)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (140 << 20),) * 2)
for step in range(5):
    model(torch.randn(2048, 64)).square().mean().backward()
    optimizer.step()
"""


@needs_torch("2.13")
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and a limit on the address space")
def test_main_memory_that_really_runs_out_is_explained_and_the_advice_works(desk):
    """No setting of malloc's helps here, and the account must be taken with next to no memory left."""
    desk.write("train.py", CAPPED)
    printed = desk.rematch("explain", "train.py", status=1)
    assert "error[out-of-memory]" in printed and "rematch run --memory auto" in printed
    assert "adds no checkpoint" not in desk.rematch("run", "--memory", "auto", "train.py", status=0)


def test_memory_is_checked_before_the_script_starts(desk):
    assert "write it like 70GiB" in desk.rematch("run", "--memory", "lots", "job.py", status=2)
    assert "give one of them" in desk.rematch(
        "run", "--memory", "auto", "--plan", "p.json", "job.py", status=2
    )


def traceback(error, *frames):
    lines = [
        "Traceback (most recent call last):",
        '  File "/home/me/train.py", line 31, in <module>',
        "    go()",
    ]
    lines += [f'  File "/env/site-packages/torch/{file}", line 9, in {name}' for file, name in frames]
    return lines + error.splitlines()


def metadata(saved, recomputed, dtypes=("float32", "float32")):
    forms = (
        f"{{'shape': torch.Size({shape}), 'dtype': torch.{dtype}}}"
        for shape, dtype in zip((saved, recomputed), dtypes, strict=True)
    )
    return (
        "CheckpointError: they have different metadata\nsaved metadata: {}\nrecomputed metadata: {}".format(
            *forms
        )
    )


SEED = traceback(
    "torch.utils.checkpoint.CheckpointError: torch.utils.checkpoint: A different number of tensors was saved "
    "during the original forward and recomputation.\nNumber of tensors saved during forward: 27\n"
    "Number of tensors saved during recomputation: 8",
    ("utils/checkpoint.py", "unpack_hook"),
)
OTHER_RANK = traceback(
    "RuntimeError: Connection closed by peer [10.0.0.1]:1", ("distributed/c10d.py", "barrier")
)
LAUNCHER = traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")


def interleaved(tag):
    longest = max(len(SEED), len(OTHER_RANK))
    return [
        tag.format(rank) + lines[at]
        for at in range(longest)
        for rank, lines in enumerate((SEED, OTHER_RANK))
        if at < len(lines)
    ]


LOGS = {
    "plain": "\n".join(SEED),
    "Windows": "\ufeff" + "\r\n".join(SEED),
    "ranks": "\n".join(interleaved("[rank{}]: ") + LAUNCHER),
    "srun": "\n".join(interleaved("{}: ")),
    "times and colours": "\n".join(f"2026-01-02T03:04:05Z \x1b[31m{line}\x1b[0m" for line in SEED),
    "a handled error before": "\n".join(traceback("torch.OutOfMemoryError: CUDA out of memory") + SEED),
    "a logged error after": "\n".join([*SEED, "wandb: ConnectionError: out of memory on the server"]),
    "only its last lines": "\n".join(SEED[-3:]),
    "long": "step 1 loss 2.0\r" * 200_000 + "\n".join(SEED),
}


@pytest.mark.parametrize("name", LOGS)
def test_27_against_8_leads_to_dispatch_state_in_any_log(name, tmp_path):
    (tmp_path / "job.log").write_bytes(LOGS[name].encode())
    findings, words = log.read(str(tmp_path / "job.log"))
    assert findings[0].cause == "dispatch-state" and not any(finding.confirmed for finding in findings)
    assert "guesses" in words and "confirmed" not in words and words.endswith("rematch explain train.py")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (metadata([8, 4], [8, 4], ("bfloat16", "float32")), "ambient-mode"),
        (metadata([4096], [0]), "parameter-swap"),
        (metadata([2, 8, 12, 64], [2, 8, 24, 64]), "mutated-argument"),
        (metadata([27], [32], ("int64", "int64")), "nondeterministic-op"),
        ("RuntimeError: Expected to mark a variable ready only once.", "reentrant"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "out-of-memory"),
        ("KeyError: '0._checkpoint_wrapped_module.weight'", "changed-model"),
        ("ZeroDivisionError: division by zero", None),
    ],
)
def test_the_likeliest_cause(error, cause, tmp_path):
    (tmp_path / "job.log").write_text("\n".join(traceback(error)))
    assert [finding.cause for finding in log.read(str(tmp_path / "job.log"))[0]][:1] == [cause] * bool(cause)


def test_the_command_reads_a_log_without_torch(desk):
    path = desk.write("job.log", LOGS["ranks"])
    desk.write("no torch/torch.py", "raise SystemExit('torch was imported')")
    with path.open() as stdin:
        printed = desk.rematch(
            "explain",
            "--json",
            "report.json",
            "--traceback",
            "-",
            status=1,
            stdin=stdin,
            env={"PYTHONPATH": "no torch"},
        )
    assert "1. perhaps [dispatch-state]" in printed and desk.json()["findings"][0]["confirmed"] is False
    assert "--traceback job.log" in desk.rematch("explain", "job.log", status=2)
    assert "No such file" in desk.rematch("explain", "--traceback", "gone.log", status=2)
    assert "no Python error" in desk.rematch(
        "explain", "--traceback", "-", status=2, stdin=subprocess.DEVNULL
    )

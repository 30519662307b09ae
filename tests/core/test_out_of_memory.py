"""`out-of-memory`: the account of what holds the memory, and each piece of advice applied."""

import contextlib
import gc

import pytest
import torch
from torch import nn

import rematch
import simulated
from core.parts import call, needs_torch, source_of

MIB = 2**20


class Block(nn.Module):
    def __init__(self, width=32, inner=256):
        super().__init__()
        self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


class Net(nn.Module):
    def __init__(self, depth=4, words=8, on=False, **sizes):
        super().__init__()
        self.blocks, self.on = nn.ModuleList(Block(**sizes) for _ in range(depth)), on
        self.head = nn.Linear(sizes.get("width", 32), words)

    def forward(self, x):
        for block in self.blocks:
            x = call(self.on, block, x)
        return self.head(x)


def fit(model, rows, steps=3, optimizer=torch.optim.SGD, keep=lambda logits: None, **options):
    optimizer, predictions = optimizer(model.parameters(), lr=0.01, **options), []
    for _ in range(steps):
        logits = model(torch.randn(rows, model.head.in_features))
        nn.functional.cross_entropy(logits, torch.zeros(rows, dtype=torch.long)).backward()
        predictions.append(keep(logits))
        del logits
        optimizer.step()
        optimizer.zero_grad()


def evaluate(context):
    model = Net(12).eval()
    with context():
        model(torch.randn(1024, 32))


def budgeted(job):
    def run():
        with rematch.enabled(memory="auto"):
            job()

    return run


def deep():
    fit(Net(12), 1024)


def wordy():
    fit(Net(2, 4096, on=True), 384)


# For each: the job, the same with the advice applied, the subject, the advice, and a line that is shown.
CASES = {
    "blocks": (deep, budgeted(deep), "Block", "--memory auto`, which checkpoints", "self.down("),
    "logits": (wordy, budgeted(wordy), "logits", "loss in pieces", "logits = "),
    "a list": (
        lambda: fit(Net(1, 512, on=True), 512, 24, keep=lambda logits: logits),
        lambda: fit(Net(1, 512, on=True), 512, 24, keep=lambda logits: logits.detach().cpu()),
        "predictions",
        ".detach().cpu()",
        "predictions.append",
    ),
    "evaluation": (
        lambda: evaluate(contextlib.nullcontext),
        lambda: evaluate(torch.no_grad),
        "Block",
        "torch.no_grad()",
        "self.down(",
    ),
    "optimizer": (
        lambda: fit(Net(6, on=True, width=256, inner=384), 8, optimizer=torch.optim.AdamW, foreach=False),
        lambda: fit(Net(6, on=True, width=256, inner=384), 8, optimizer=torch.optim.Adafactor, foreach=False),
        "optimizer state",
        "less state",
        "optimizer.step()",
    ),
    "copies": (
        lambda: fit(Net(5, on=True, width=256, inner=384), 8, optimizer=torch.optim.AdamW, foreach=True),
        lambda: fit(Net(5, on=True, width=256, inner=384), 8, optimizer=torch.optim.AdamW, fused=True),
        "optimizer state",
        "fused=True",
        "optimizer.step()",
    ),
    "batch": (
        lambda: fit(Net(2, on=True), 8192),
        lambda: fit(Net(2, on=True), 4096),
        "",
        "halve the micro-batch",
        "",
    ),
}


@pytest.mark.counts
@pytest.mark.parametrize("name", CASES)
def test_the_advice_is_enough(name):
    job, mended, subject, advice, line = CASES[name]
    gc.collect()
    capacity = torch.sim.memory_allocated() + 17 * MIB
    with simulated.capacity(capacity), pytest.raises(torch.OutOfMemoryError), rematch.explain() as report:
        job()
    finding = report.findings[0]
    assert (finding.cause, finding.severity) == ("out-of-memory", "error")
    assert subject in finding.subject and advice in finding.fix, str(finding)
    assert any(
        line in source_of(finding, place.label) for place in finding.locations[:1] + finding.locations[1:2]
    )
    assert (report.memory.growth_bytes > 0) == (name == "a list")
    gc.collect()
    with simulated.capacity(capacity):
        mended()


@pytest.mark.counts
@pytest.mark.parametrize("on", [False, True])
def test_the_account_is_within_5_percent_of_the_devices_count(on):
    gc.collect()
    before = torch.sim.memory_allocated()
    with rematch.explain() as report:
        fit(Net(8, 1024, on), 2048, optimizer=torch.optim.AdamW)
    account = report.memory
    assert account.total() == pytest.approx(account.allocated_bytes - before, rel=0.05)
    assert account.total("optimizer") == pytest.approx(2 * account.total("weights"), rel=0.01)
    assert account.total("logits") == 2 * 2048 * 1024 * 4
    assert account.total("inputs" if on else "activations") >= 8 * 2048 * 32 * 4


@needs_torch("2.13")
def test_a_run_that_succeeds_has_its_account_and_the_checkpointed_share():
    with rematch.explain() as report:
        fit(Net(4, on=True), 256)
    kinds = {holder["kind"] for holder in report.to_json()["memory"]["holders"]}
    assert kinds >= {"weights", "inputs"} and report.memory.checkpointed_share > 0.9
    assert "of the activations are checkpointed" in str(report) and report.findings == []


def test_one_absurd_tensor_gets_no_advice_about_checkpointing():
    with pytest.raises(RuntimeError, match="allocate"), rematch.explain() as report:
        loss = Net(4)(torch.randn(64, 32))
        loss + torch.empty(1 << 60, dtype=torch.uint8, device="cpu")
    assert "make the tensor that this line asks for smaller" in report.findings[0].fix


@needs_torch("2.4")
def test_tensors_without_memory_are_left_out_of_the_account():
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    held = [FakeTensorMode(shape_env=ShapeEnv()).from_tensor(torch.ones(3, 5), static_shapes=False)]
    held.append(nn.LazyLinear(4))
    with pytest.raises(RuntimeError, match="allocate"), rematch.explain() as report:
        torch.empty(1 << 60, dtype=torch.uint8, device="cpu")
    assert [finding.cause for finding in report.findings] == ["out-of-memory"]
    assert "held" not in {holder.name for holder in report.memory.holders}

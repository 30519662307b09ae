"""What rematch adds to a step where kernel launches and waits for the device are the cost."""

import contextlib
import itertools

import pytest
import torch
from torch import nn

import rematch
import simulated
from core.parts import call, stack, through
from rematch.recompute import fingerprint
from trials import heard, train

LAYERS = 3


class Gated(nn.Module):
    def __init__(self, hidden, middle):
        super().__init__()
        self.norm, self.middle = nn.LayerNorm(16), middle()
        self.gate, self.up, self.down = nn.Linear(16, hidden), nn.Linear(16, hidden), nn.Linear(hidden, 16)
        self.register_buffer("table", torch.rand(16))

    def forward(self, x):
        h = self.middle(self.norm(x) * self.table)
        return x + self.down(nn.functional.silu(self.gate(h)) * self.up(h))


def added(context, tokens=64, hidden=64, middle=nn.Identity, steps=4, backwards=1):
    """Over stock checkpointing, in the last step: launches for each region, and waits."""

    def counts(context):
        model, x = nn.ModuleList(Gated(hidden, middle) for _ in range(LAYERS)), torch.randn(tokens, 16)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        with context:
            for _ in range(steps):
                launches, waits = simulated.launches(), simulated.waits()
                optimizer.zero_grad()
                for _ in range(backwards):
                    through(model, True, x=x).backward()
                optimizer.step()
            return simulated.launches() - launches, simulated.waits() - waits

    (launches, waits), (stock_launches, stock_waits) = counts(context), counts(contextlib.nullcontext())
    return (launches - stock_launches) / LAYERS / backwards, waits - stock_waits


@pytest.mark.counts
@pytest.mark.parametrize("backwards", [1, 3])
@pytest.mark.parametrize(
    "middle",
    [nn.Identity, lambda: nn.BatchNorm1d(16), lambda: lambda x: x * x.topk(2)[0].sum(-1, keepdim=True)],
    ids=["plain", "statistics", "routing"],
)
def test_steady_state(middle, backwards):
    launches, waits = added(rematch.enabled(check_rate=0), middle=middle, backwards=backwards)
    assert launches <= (6 if middle is nn.Identity else 16)
    assert waits == 1


@pytest.mark.counts
def test_a_full_check_takes_as_many_launches_at_any_size():
    small, large = (added(rematch.explain(), *size, steps=3) for size in ((2048, 128), (4096, 1024)))
    assert large[0] <= small[0] <= 100
    assert max(small[1], large[1]) <= LAYERS


@pytest.mark.counts
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "expanded", "flat"])
def test_a_fingerprint_takes_few_kernels_and_little_memory(dtype, layout):
    x = torch.ones(8, 512, 512, dtype=dtype)
    x = {"transposed": x.transpose(0, 1), "expanded": x.expand(64, -1, -1, -1), "flat": x.view(-1)}.get(
        layout, x
    )
    fingerprint.fingerprints([x])
    torch.sim.reset_peak_memory_stats()
    launches, waits, held = simulated.launches(), simulated.waits(), torch.sim.memory_allocated()
    fingerprint.fingerprints([x])
    assert simulated.launches() - launches <= 3
    assert simulated.waits() == waits
    assert torch.sim.max_memory_allocated() - held <= 1 << 17


@pytest.mark.accelerator
def test_an_unchanged_buffer_gets_no_line(notices, capsys):
    with rematch.enabled(check_rate=0):
        train(
            nn.ModuleList([Gated(16, nn.Identity)]),
            lambda model: through(model, True, x=torch.randn(4, 16)),
            steps=6,
        )
    assert heard(notices, capsys) == ""


@pytest.mark.accelerator
@pytest.mark.parametrize("has_optimizer", [True, False])
def test_a_late_fault_stops_the_job_before_the_weights_move(has_optimizer):
    """Its values are read at the optimizer's step, or at the end of backward if there is no optimizer."""
    calls = itertools.count()
    model = stack(lambda: lambda x: x * (1 + max(next(calls) - 8, 0)), 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = optimizer.step if has_optimizer else lambda: None
    with rematch.enabled(check_rate=0):
        for _ in range(4):
            through(model, True).backward()
            step()
        before = model[0].up.weight.clone()
        with pytest.raises(rematch.RecomputationError):
            call(True, model[0], torch.randn(4, 8)).sum().backward()
            step()
    assert torch.equal(model[0].up.weight, before)

"""`memory=`: the job stays within its budget, recomputes only what it must, and ends as without checkpointing."""

import contextlib
import gc
import os
import random
import re
import tempfile
from dataclasses import dataclass, field, replace

import pytest
import torch
from torch import nn

import rematch
import simulated
from core.parts import BOTH_MODES, call
from rematch.budget.keeper import Keeper
from trials import AMPLE, differences, seed, unequal

WIDTH = 32
counts = pytest.mark.counts
_tally = tempfile.TemporaryFile()  # noqa: SIM115 - counted outside Python, where rematch undoes nothing
TALLY = _tally.fileno()


def runs():
    return os.fstat(TALLY).st_size


class Layer(nn.Module):
    def __init__(self, inner=128, norm=nn.LayerNorm, attends=False):
        super().__init__()
        self.norm, self.up, self.down = norm(WIDTH), nn.Linear(WIDTH, inner), nn.Linear(inner, WIDTH)
        self.attends = attends

    def forward(self, x):
        os.write(TALLY, b".")
        y = self.norm(x)
        if self.attends:
            y = (y @ y.T / WIDTH).softmax(-1) @ y
        return x + nn.functional.dropout(self.down(nn.functional.gelu(self.up(y))), 0.1, self.training)


class Model(nn.Module):
    def __init__(self, job, on):
        super().__init__()
        self.stem, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, job.words)
        self.layers = nn.ModuleList(job.layer() for _ in range(job.depth))
        self.on, self.reentrant = on, job.reentrant

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = call(self.on and torch.is_grad_enabled(), layer, x, reentrant=self.reentrant)
        return nn.functional.cross_entropy(self.head(x), torch.arange(len(x)) % self.head.out_features)


@dataclass
class Run:
    results: dict
    peak: int
    recomputed: list  # in each step, the share of the layers' calls


@dataclass
class Job:
    rows: list = field(default_factory=lambda: [512] * 8)
    depth: int = 8
    words: int = 8
    layer: object = Layer
    reentrant: bool = False
    forwards: int = 1  # for one backward
    accumulation: int = 1
    evaluations: dict = field(default_factory=dict)  # rows, by the step after whose forward they run
    optimizer: object = torch.optim.SGD

    def run(self, on=True, memory=None, capacity=None):
        seed()
        gc.collect(1)
        has_device = hasattr(torch, "sim")
        if has_device:
            torch.sim.reset_peak_memory_stats()
        with contextlib.ExitStack() as stack:
            if capacity:
                stack.enter_context(simulated.capacity(capacity))
            if memory:
                stack.enter_context(rematch.enabled(memory=memory))
            results, recomputed = self._train(Model(self, on))
        return Run(results, torch.sim.max_memory_allocated() if has_device else 0, recomputed)

    def _train(self, model):
        optimizer, results, recomputed = self.optimizer(model.parameters(), lr=0.01), {}, []
        for step, rows in enumerate(self.rows):
            loss = sum(model(torch.randn(rows, WIDTH)) for _ in range(self.forwards))
            if step in self.evaluations:
                with torch.no_grad():
                    results[f"evaluation {step}"] = model(torch.randn(self.evaluations[step], WIDTH)).cpu()
            before = runs()
            loss.backward()
            recomputed.append((runs() - before) / (self.depth * self.forwards))
            for name, weight in model.named_parameters():
                results[f"gradient {name} in step {step}"] = weight.grad.cpu().clone()
            if (step + 1) % self.accumulation == 0:
                optimizer.step()
                optimizer.zero_grad()
        return results | {name: value.cpu() for name, value in model.state_dict().items()}, recomputed


def between(job, share):
    """The run without checkpointing, and a budget that share of the way to its peak from stock checkpointing's."""
    plain, stock = job.run(on=False), job.run()
    return plain, int(stock.peak + share * (plain.peak - stock.peak))


@BOTH_MODES
def test_with_ample_memory_nothing_is_recomputed(reentrant, capsys):
    job = Job(rows=[64] * 6, depth=3, reentrant=reentrant)
    found = job.run(memory=AMPLE)
    assert job.run().recomputed[-1] == 1 and found.recomputed[-2:] == [0, 0]
    assert unequal(job.run(on=False).results, found.results) == []
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "--memory" in line]
    assert re.search(r"peak .+ of .+; kept \d+% of 18 .+ about \d+% .+ against \d+%", line), line


@pytest.mark.parametrize("on", [True, False])
def test_kept_calls_take_the_short_path(on, monkeypatch):
    made, install = [], Keeper.install
    monkeypatch.setattr(Keeper, "install", lambda keeper, undo: (made.append(keeper), install(keeper, undo)))
    job = Job(rows=[64] * 5, depth=2)
    model = Model(job, on)
    with rematch.enabled(memory=AMPLE):
        job._train(model)
    assert sum(site.short_calls for site in made[0]._sites) >= 3


def test_the_summary_counts_only_the_calls_of_a_block_that_checkpoints_inside(capsys):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Layer()

        def forward(self, x):
            return call(True, self.inner, x)

    with rematch.enabled(memory=AMPLE):
        with rematch.enabled(memory=AMPLE):
            pass
        Job(rows=[64], depth=3, layer=Outer).run(on=False)
    assert "kept 0% of 3 checkpointed calls" in capsys.readouterr().err


def test_without_the_option_every_call_is_recomputed():
    with rematch.enabled():
        assert Job(rows=[64] * 5, depth=2).run().recomputed == [1] * 5


def test_nothing_stays_patched():
    before = nn.Module.__call__, nn.functional.cross_entropy
    rematch.enable(memory="auto")
    assert (nn.Module.__call__, nn.functional.cross_entropy) != before
    rematch.disable()
    assert (nn.Module.__call__, nn.functional.cross_entropy) == before


@pytest.mark.parametrize("size", ["", "lots", "70", "-1GiB", "0%", "101%", "7 gigs", 0.9, True, "nan"])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match=r"memory"):
        rematch.enable(memory=size)


@counts
@pytest.mark.parametrize("on", [True, False], ids=["checkpointed", "never checkpointed"])
def test_half_the_room_spares_about_half_the_recomputation(on):
    job = Job(depth=12)
    plain, budget = between(job, 0.6)
    found = job.run(on, budget)
    assert plain.peak > budget >= found.peak > 0.85 * budget
    assert 0.3 < found.recomputed[-1] < 0.55
    assert unequal(plain.results, found.results) == []


@counts
def test_short_batches_are_kept_where_the_longest_barely_fits():
    job = Job(rows=[1024, 300, 100, 200, 150, 1200, 100, 200, 120])
    plain, budget = between(job, 0.05)
    found = job.run(memory=budget)
    assert found.peak <= budget and found.recomputed[5] > 0.8 and found.recomputed[-3:] == [0, 0, 0]
    assert unequal(plain.results, found.results) == []


def draw(number):
    rng = random.Random(number)
    typical, steps = rng.choice([200, 400]), 9
    rows = rng.choice(
        [
            [typical] * steps,
            [int(typical * 1.15**step) for step in range(steps)],
            [min(int(typical * rng.lognormvariate(0, 0.7)) + 8, 900) for _ in range(steps)],
        ]
    )
    inner, attends = rng.choice([64, 256]), rng.random() < 0.3
    norm = rng.choice([nn.LayerNorm, nn.LayerNorm, nn.BatchNorm1d])
    return rng, Job(
        rows,
        depth=rng.randint(3, 8),
        words=rng.choice([8, 8, 512]),
        layer=lambda: Layer(inner, norm, attends),
        reentrant=rng.random() < 0.3,
        forwards=rng.choice([1, 1, 2]),
        accumulation=rng.choice([1, 1, 3]),
        evaluations={rng.randrange(steps): typical * rng.choice([1, 3]) for _ in range(rng.randint(0, 2))},
        optimizer=rng.choice([torch.optim.SGD, torch.optim.AdamW]),
    )


@counts
@pytest.mark.parametrize("number", range(int(os.environ.get("REMATCH_EXAMPLES", 16))))
def test_no_random_job_exceeds_a_budget_that_stock_checkpointing_meets(number, capsys):
    rng, job = draw(number)
    plain, budget = between(job, rng.choice([0, 0.1, 0.3, 0.6, 0.9]))
    # `run` holds each call's fingerprints until the step. That is nothing on a real job, but shows on these.
    budget += 32 * 1024 * job.depth * job.forwards * job.accumulation
    found = job.run(rng.random() < 0.7, budget)
    assert found.peak <= budget
    compare = differences if "in pieces" in capsys.readouterr().err else unequal
    assert compare(plain.results, found.results) == []


@counts
def test_auto_fits_a_device_on_which_the_script_runs_out_of_memory():
    job = Job(rows=[4096, 2000, 3000, 4096, 1000, 3500, 4096, 2500], depth=6)
    plain, capacity = between(job, 0.6)
    with pytest.raises(torch.OutOfMemoryError):
        job.run(on=False, capacity=capacity)
    gc.collect()
    found = job.run(on=False, memory="auto", capacity=capacity)
    assert unequal(plain.results, found.results) == [] and found.recomputed[-1] < 0.7


@counts
def test_a_loss_that_sets_the_peak_is_taken_in_pieces(capsys):
    job = Job(rows=[512] * 3, depth=2, words=2048)
    plain, stock = job.run(on=False), job.run()
    found = job.run(memory=int(0.85 * stock.peak))
    assert found.peak <= 0.85 * stock.peak and "in pieces 3 times" in capsys.readouterr().err
    assert differences(plain.results, found.results) == []


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduction": "sum", "label_smoothing": 0.1},
        {"reduction": "none", "ignore_index": 3},
        {"weight": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(300, 256), (5, 256, 64)], ids=str)
def test_a_loss_in_pieces_has_the_values_and_gradients_of_torchs(options, shape, capsys):
    def losses():
        seed()
        logits, target = torch.randn(shape, requires_grad=True), torch.randint(8, (shape[0], *shape[2:]))
        target[0] = options.get("ignore_index", -100)
        given = options | ({"weight": torch.rand(256)} if "weight" in options else {})
        loss = nn.functional.cross_entropy(logits, target, **given)
        return {"loss": loss.detach(), "gradient": torch.autograd.grad(loss.square().sum(), logits)[0]}

    with rematch.enabled(memory=1024):
        found = losses()
    assert "in pieces" in capsys.readouterr().err and differences(losses(), found) == []


@counts
def test_inputs_are_offloaded_where_recomputing_is_not_enough(capsys):
    job = Job(rows=[1024] * 4, depth=40, layer=lambda: Layer(32))
    plain, stock = job.run(on=False), job.run()
    found = job.run(memory=int(0.6 * stock.peak))
    assert found.peak <= 0.6 * stock.peak and "offloaded the inputs" in capsys.readouterr().err
    assert unequal(plain.results, found.results) == []


@counts
def test_a_budget_that_cannot_be_met_is_told_with_what_holds_the_memory(capsys):
    job = Job(rows=[512] * 3, depth=2)
    found = job.run(memory="64KiB")
    assert re.search(r"cannot be met: .+ more than its budget.+weights", capsys.readouterr().err)
    assert unequal(job.run(on=False).results, found.results) == []


def test_weights_that_are_streamed_through_one_buffer_are_always_recomputed(capsys):
    def make_job(is_staged):
        staging = torch.zeros(128, WIDTH)

        class Streamed(Layer):
            def __init__(self):
                super().__init__()
                self.stored, self.up = torch.randn(128, WIDTH) / 8, None

            def forward(self, x):
                os.write(TALLY, b".")
                staging.data.copy_(self.stored)
                return x + self.down((self.norm(x) @ (staging if is_staged else self.stored).T).tanh())

        return Job(rows=[32] * 6, depth=3, layer=Streamed)

    expected = make_job(False).run(on=False).results
    assert unequal(expected, make_job(True).run(on=False).results)  # as they would be if kept
    found = make_job(True).run(memory=AMPLE)
    assert unequal(expected, found.results) == [] and found.recomputed[-1] == 1
    assert "always recomputes" in capsys.readouterr().err


class Overwrites(Layer):
    def forward(self, x):
        return super().forward(x.mul_(0.5).clone())


class Draws(Layer):
    def forward(self, x):
        return super().forward(x + random.uniform(0, 1) * x.flip(0))


class Counts(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += 1
        return super().forward(x) * (1 + self.seen / 100)


class Differentiates(Layer):
    def forward(self, x):
        y = super().forward(x)
        return y + torch.autograd.grad(y.square().sum(), x, create_graph=True)[0] / 100


@pytest.mark.parametrize("layer", [Overwrites, Draws, Counts, Differentiates])
@pytest.mark.parametrize("memory", [AMPLE, "64KiB"])
def test_added_checkpoints_change_no_result_of_a_script_that_had_none(layer, memory):
    job = Job(rows=[16] * 5, depth=2, layer=layer)
    assert unequal(job.run(on=False).results, job.run(on=False, memory=memory).results) == []


@pytest.mark.parametrize("layer", [Draws, Counts])
def test_a_site_that_needs_repair_is_kept_too(layer):
    job = Job(rows=[16] * 6, depth=2, layer=layer)
    expected, found = job.run(on=False).results, job.run(memory=AMPLE)
    assert unequal(expected, job.run().results)
    assert unequal(expected, found.results) == [] and found.recomputed[-1] == 0


def test_a_sample_of_calls_is_still_recomputed_and_compared():
    job = replace(Job(), rows=[16] * 12, depth=1)
    with rematch.enabled(check_rate=0.25):
        assert 0.2 <= sum(job.run(memory=AMPLE).recomputed[4:]) / 8 <= 0.3

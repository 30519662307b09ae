"""Near ties that a kernel's last bits take another way in the recomputation."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import rematch
from core.parts import BOTH_MODES, WIDTH, Scale, batch, call, needs_torch, source_of, stack, through
from rematch.recompute import decisions
from trials import faults, heard, reference, train, trial

pytestmark = needs_torch("2.4")
EXPERTS = 4
TOPK = torch.topk  # bound before rematch starts


class LastBits:
    """Stands for atomic adds: inside backward it favours another expert. A snapshot sees no state here."""

    def __init__(self, start=0):
        self.starts = itertools.chain(itertools.repeat(False, start), itertools.repeat(True))

    def __call__(self, scores):
        tilt = torch.arange(scores.size(-1), dtype=scores.dtype) * 1e-6
        is_noisy = torch._C._current_graph_task_id() >= 0 and next(self.starts)
        return scores + (tilt if is_noisy else -tilt)


def by_indices(choose):
    return lambda shares: (
        nn.functional.one_hot(choose(shares), EXPERTS).view(len(shares), -1, EXPERTS).sum(1) > 0
    )


ROUTERS = {
    "topk": by_indices(lambda shares: shares.topk(2)[1]),
    "topk by an alias": by_indices(lambda shares: TOPK(shares, 2, dim=-1).indices),
    "sort": by_indices(lambda shares: shares.sort(descending=True)[1][:, :2]),
    "sort as argsort": by_indices(lambda shares: shares.argsort(-1)[:, :2]),
    "max": by_indices(lambda shares: shares.max(-1)[1]),
    "argmax": by_indices(lambda shares: shares.argmax(-1)),
    "gt": lambda shares: shares > 1 / EXPERTS,
    "eq": lambda shares: shares == shares.amax(-1, keepdim=True),
    "nonzero": by_indices(
        lambda shares: (shares - 1 / EXPERTS + torch.eye(EXPERTS)[0]).relu().nonzero()[:, 1]
    ),
}


class Experts(nn.Module):
    """Its router starts with the same row for every expert, so that every token lies on a tie."""

    def __init__(self, route, start=0):
        super().__init__()
        self.route, self.noise, self.gain = route, LastBits(start), Scale()
        self.router = nn.Linear(WIDTH, 1).requires_grad_(False)  # On a tie its gradient is rounding alone.
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS))

    def forward(self, x):
        shares = self.noise(self.gain(self.router(x)).tanh().expand(-1, EXPERTS)).softmax(-1)
        chosen = self.route(shares)
        for index, expert in enumerate(self.experts):
            rows = chosen[:, index].nonzero()[:, 0]
            x = x.index_add(0, rows, expert(x[rows]).tanh() * shares[rows, index, None])
        return x


def job_of(route, start=0, steps=4, **options):
    return lambda on: train(
        stack(lambda: Experts(route, start)), lambda model: through(model, on, **options), steps=steps
    )


@pytest.mark.parametrize("name", ROUTERS)
def test_a_flip_is_repaired_from_the_first_call(name, notices, capsys):
    finding = trial(job_of(ROUTERS[name])).assert_repaired("", "nondeterministic-op", name.split()[0])
    assert "decisions flipped" in finding.notes[0] and not finding.notes[0].startswith("0 ")
    assert "shares" in source_of(finding, "decided here")
    assert "rematch: repaired [nondeterministic-op]" in heard(notices, capsys)


def test_the_finding_counts_the_flips():
    finding = trial(job_of(ROUTERS["argmax"])).assert_repaired("", "nondeterministic-op", "argmax")
    assert finding.notes[0].startswith("6 of its 6 decisions flipped")


@BOTH_MODES
def test_a_flip_that_starts_late(reentrant, notices, capsys):
    job = job_of(ROUTERS["topk"], start=3, steps=5, reentrant=reentrant)
    expected = reference(job)
    assert faults(job, expected) != []
    assert faults(job, expected, rematch.enabled(check_rate=0)) == []
    assert "[nondeterministic-op]" in heard(notices, capsys)


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product([False, True], repeat=2)))
def test_nested_regions(outer, inner):
    def job(on):
        def loss_of(model):
            inside = lambda x: model[1](call(on, model[0], x.sin(), reentrant=inner))  # noqa: E731
            return call(on, inside, batch(), reentrant=outer).square().mean()

        return train(stack(lambda: Experts(ROUTERS["topk"])), loss_of)

    expected = reference(job)
    assert faults(job, expected) != []
    assert faults(job, expected, rematch.enabled()) == []


def test_a_call_that_stays_reentrant():
    def route(shares):
        if shares.grad_fn is not None:
            shares.register_hook(lambda _: None)
        return ROUTERS["topk"](shares)

    trial(job_of(route, reentrant=True)).assert_repaired("gradient", "nondeterministic-op", "topk")


def test_a_flip_and_another_fault_are_both_repaired():
    def job(on):
        def loss_of(model):
            loss = through(model, on)
            model[0].middle.gain.scale *= 0.5
            return loss

        return train(stack(lambda: Experts(ROUTERS["topk"])), loss_of)

    found = trial(job)
    assert found.stock != [] and found.repaired == []
    assert {one.cause for one in found.report.errors} == {"nondeterministic-op", "module-state"}


@pytest.mark.parametrize("start", [0, 3])
def test_replay_does_not_hide_scores_that_differ_beyond_rounding(start):
    """Nothing but the decision depends on these scores, so a blind replay would make the passes match."""

    def job(on):
        calls = itertools.count()

        def route(x):
            scores = x.detach().roll(max(next(calls) - 2 * start, 0), 1)
            return x * (1 + scores.argmax(-1, keepdim=True))

        return train(stack(lambda: route, 1), lambda model: through(model, on), steps=start + 2)

    with pytest.raises(rematch.RecomputationError), rematch.enabled(check_rate=0):
        job(True)


def test_an_initialisation_that_decides_in_the_forward_alone_shifts_nothing():
    class Codebook(nn.Module):
        ready = False

        def forward(self, x):
            if not self.ready:
                self.ready, self.offset = True, (-x.detach()).argmax(-1).float().mean()
            return x * (self.offset + x.detach().argmax(-1, keepdim=True))

    trial(lambda on: train(stack(Codebook), lambda model: through(model, on))).assert_healthy()


def test_a_few_flipped_indices_do_not_pass_as_rounding(monkeypatch):
    """With no room on the tape they cannot be repaired, and so they stop the run."""
    monkeypatch.setattr(decisions, "LEAST_TAPE_BYTES", 1)
    monkeypatch.setattr(decisions, "INPUT_ELEMENTS_PER_BYTE", 1 << 30)

    def job(on):
        noise = LastBits()

        def route(x):
            scores = noise(torch.ones(len(x), 2))
            scores[2:, 0] += 1
            gains = (1 + torch.arange(2 * WIDTH).view(2, WIDTH) / 100).bfloat16().requires_grad_()
            return x * noise(x.detach()).cos() * nn.functional.embedding(scores.argmax(-1), gains)

        return train(stack(lambda: route, 1), lambda model: through(model, on, x=batch(4096)))

    expected = reference(job)
    assert faults(job, expected) != []
    assert "RecomputationError" in faults(job, expected, rematch.enabled())[0]


def test_a_tape_keeps_to_its_cap():
    tape = decisions.DecisionTape(SimpleNamespace(args=[torch.empty(1 << 20)], kwargs={}))
    cap = (1 << 20) // decisions.INPUT_ELEMENTS_PER_BYTE
    assert [tape.takes(size) for size in (cap // 2 + 1, cap // 2, cap // 2, 1)] == [False, True, True, False]


def test_decisions_outside_a_region_are_untouched():
    x = batch().detach()
    expected = [*x.topk(3), *x.sort(0), x.argmax(), x > 0, x.nonzero()]
    with rematch.enabled():
        assert all(map(torch.equal, expected, [*x.topk(3), *x.sort(0), x.argmax(), x > 0, x.nonzero()]))
        with pytest.raises(RuntimeError, match="out of range"):
            x.topk(100)

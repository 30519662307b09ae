"""What checkpointing buys, and the findings for where it buys nothing."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers

import rematch
from core.home_made import offload
from core.parts import (
    BOTH_MODES,
    ENDS_FAILED_FORWARDS,
    WIDTH,
    Block,
    batch,
    call,
    needs_torch,
    source_of,
    stack,
    through,
)
from trials import heard, train

ROWS = 64
ACTIVATION = ROWS * WIDTH * 4
SEES_GRAPHS = needs_torch("2.11")


def explained(model, loss_of):
    with rematch.explain() as report:
        train(model, loss_of, steps=2)
    return report


def ineffective(report):
    assert not report.errors or all(one.cause == "repeated-side-effect" for one in report.errors), str(report)
    (note,) = [one for one in report.findings if one.cause == "ineffective"]
    assert note.severity == "note" and len(str(note).splitlines()) <= 25
    return note


@pytest.mark.parametrize(
    "engine",
    [
        functools.partial(call, True),
        pytest.param(functools.partial(call, True, reentrant=True), marks=SEES_GRAPHS),
        pytest.param(offload, marks=SEES_GRAPHS),
    ],
    ids=["plain", "reentrant", "function"],
)
def test_each_site_is_measured(engine):
    """A block saves its input, its two weights, and what `exp` and `tanh` give."""

    def loss_of(model):
        x = batch(ROWS) * 1
        for block in (model[0], model[1], model[1]):
            x = engine(block, x)
        return x.sum()

    report = explained(stack(lambda: lambda x: (x / 8).exp()), loss_of)
    rows = [(one.name, one.calls, one.dropped_bytes, one.kept_bytes, one.peak_bytes) for one in report.sites]
    assert rows == [
        ("ModuleList.0", 1, 2 * ACTIVATION, ACTIVATION, 2 * ACTIVATION),
        ("ModuleList.1", 2, 4 * ACTIVATION, 2 * ACTIVATION, 2 * ACTIVATION),
    ]
    assert all(one.seconds > 0 for one in report.sites) and report.findings == []
    assert "dropped 12.0 KiB and kept 6.0 KiB; recomputing held up to 4.0 KiB" in str(report)
    assert report.to_json()["sites"][1]["dropped_bytes"] == 4 * ACTIVATION


@pytest.mark.cpu_only("measures the CPU's allocator")
def test_the_dropped_bytes_are_what_the_allocator_sees():
    from harness import peak_bytes

    model, x = stack(nn.GELU, 8), batch(1 << 14)
    forward = {on: peak_bytes(lambda on=on: through(model, on, x=x)) for on in (False, True)}
    report = explained(model, lambda model: through(model, True, x=x))
    assert sum(one.dropped_bytes for one in report.sites) == pytest.approx(
        forward[False] - forward[True], rel=0.15
    )


def deep(depth=16):
    return nn.Sequential(*(Block() for _ in range(depth)))


@SEES_GRAPHS
@BOTH_MODES
def test_one_region_around_the_whole_model(reentrant):
    note = ineffective(
        explained(deep(), lambda model: call(True, model, batch(ROWS), reentrant=reentrant).sum())
    )
    assert "Sequential" in note.subject and "checkpoint_sequential" in note.fix


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda model: call(True, model[1], call(True, model[0], batch(ROWS))).sum(),
        lambda model: model[1](call(True, model[0], batch(ROWS))).sum(),
        lambda model: call(True, lambda x: through(model[0], True, x=x), batch(ROWS)),
        lambda model: call(True, model[0], batch(ROWS)).sum(),
    ],
    ids=["two halves", "layers after it", "regions inside it", "layer drop"],
)
def test_a_large_region_that_saves_memory_gets_no_note(loss_of):
    assert explained(nn.ModuleList([deep(), deep()]), loss_of).findings == []


class Tower(nn.Module):
    use_checkpoint = False

    def __init__(self):
        super().__init__()
        self.blocks = stack()

    def forward(self, x):
        for block in self.blocks:
            is_on = self.use_checkpoint and self.training
            x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False) if is_on else block(x)
        return x


def two_towers(prepare):
    with rematch.explain() as report:
        first, second = Tower(), Tower()
        for tower in (first, second):
            tower.use_checkpoint = True
        second.save_checkpoint = True
        with prepare(second):
            x = second(batch())
        first(x.requires_grad_()).sum().backward()
    return report


@SEES_GRAPHS
def test_a_model_in_eval_mode():
    note = ineffective(two_towers(lambda tower: (tower.eval(), torch.enable_grad())[1]))
    assert "eval mode" in note.subject and source_of(note, "turned on") == "tower.use_checkpoint = True"


@pytest.mark.parametrize(
    "prepare",
    [
        lambda tower: torch.enable_grad(),
        lambda tower: (tower.eval(), torch.no_grad())[1],
        lambda tower: (setattr(tower, "use_checkpoint", False), torch.enable_grad())[1],
    ],
    ids=["in training", "a teacher without grad", "turned off again"],
)
def test_a_switch_that_loses_nothing(prepare):
    assert two_towers(prepare).findings == []


@pytest.mark.parametrize("kind", [Block, nn.Conv1d])
def test_a_policy_that_matches_no_module(kind):
    with rematch.explain() as report:
        wrappers.apply_activation_checkpointing(stack(), check_fn=lambda one: isinstance(one, kind))
    assert (report.findings == []) if kind is Block else ("`Block`" in ineffective(report).fix)


class Probed(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.keep = keep

    def forward(self, x):
        first = x.tanh()
        second = first.exp()
        self.latest = self.keep(first), self.keep(second)
        return second.tanh()


@BOTH_MODES
@SEES_GRAPHS
def test_activations_that_a_module_keeps(reentrant):
    def job(keep):
        return explained(
            stack(lambda: Probed(keep)),
            lambda model: through(model, True, x=batch(ROWS), reentrant=reentrant),
        )

    note = ineffective(job(torch.Tensor.detach))
    assert "latest" in note.subject and source_of(note, "kept here").startswith("self.latest =")
    assert not any(one.cause == "ineffective" for one in job(lambda x: x.detach().mean()).findings)


def test_a_recomputation_that_leaks():
    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            seen.append(ctx.saved_tensors[0])
            return gradient * 2

    seen = rematch.exclude([])
    note = ineffective(explained(stack(lambda: Spy.apply), lambda model: through(model, True, x=batch(ROWS))))
    assert "leaks 2.0 KiB" in note.headline


EITHER_PASS = pytest.mark.parametrize(
    "passes",
    [pytest.param([True], marks=ENDS_FAILED_FORWARDS), [False, True]],
    ids=["forward", "recomputation"],
)


class Hungry(nn.Module):
    """Asks the real allocator for too much, in the forward or in the recomputation."""

    def __init__(self, passes):
        super().__init__()
        self.passes = iter(passes)

    def forward(self, x):
        if next(self.passes, False):
            torch.empty(1 << 60, dtype=torch.uint8, device="cpu")
        return x


@EITHER_PASS
def test_memory_that_runs_out_is_an_error_under_both_commands(passes):
    with pytest.raises(RuntimeError, match="allocate"), rematch.explain() as report:
        through([Block(Hungry(passes))], True).backward()
    assert [(one.cause, one.severity) for one in report.findings] == [("out-of-memory", "error")]
    with rematch.enabled(), pytest.raises(RuntimeError, match="allocate") as raised:
        through([Block(Hungry(passes))], True).backward()
    assert type(raised.value) is RuntimeError


def test_memory_that_runs_out_in_a_region_that_could_be_split():
    model = nn.Sequential(Block(), Block(), Block(Hungry([False, True])), Block())
    with (
        rematch.enabled(),
        pytest.raises(RuntimeError, match=r"(?s)allocate.*error\[ineffective\].*a few of its"),
    ):
        through([model], True).backward()


@EITHER_PASS
@pytest.mark.parametrize("context", [rematch.explain, rematch.enabled])
def test_a_script_that_handles_it_goes_on_and_hears_nothing(passes, context, notices, capsys):
    block = Block(Hungry(passes))
    optimizer = torch.optim.SGD(block.parameters(), lr=0.1)
    with context() as report:
        with pytest.raises(RuntimeError):
            through([block], True).backward()
        optimizer.step()
        through([block], True).backward()
    assert (report is None or report.findings == []) and heard(notices, capsys) == ""

"""Autograd Functions that call something again in their backward."""

import functools
import gc

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import rematch
from core.home_made import (
    ENGINES,
    Careful,
    Coupling,
    Invertible,
    Inverting,
    Offload,
    Reversible,
    Tiled,
    leaves,
    offload,
    phase,
)
from core.parts import WIDTH, Block, Scale, batch, call, source_of, stack
from processes import ROOT, python
from rematch.engines.passes import Passes
from rematch.policies.notices import own_faults
from simulated.placement import device
from trials import faults, heard, reference, train, trial

EVERY_ENGINE = pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)


def dropout():
    return nn.Dropout(0.3)


def anneal(model):
    for one in model.modules():
        if isinstance(one, Scale):
            one.scale *= 0.9


def job_of(
    engine, middle=nn.Identity, between=lambda model: None, plain=lambda block, x: block(x), cast=False
):
    def job(on):
        def loss_of(model):
            x = batch()
            with torch.autocast(torch.device(device()).type, torch.bfloat16, enabled=cast):
                for block in model:
                    x = engine(block, x) if on else plain(block, x)
            between(model)
            return x.square().mean()

        return train(stack(middle), loss_of)

    return job


@EVERY_ENGINE
def test_a_healthy_block(engine, notices, capsys):
    trial(job_of(engine)).assert_healthy()
    assert heard(notices, capsys) == ""


@EVERY_ENGINE
def test_dropout(engine):
    finding = trial(job_of(engine, dropout)).assert_repaired("gradient", "randomness", "dropout")
    assert "preserve_rng_state" not in str(finding) and "get_rng_state" in finding.fix


@EVERY_ENGINE
def test_an_attribute(engine):
    trial(job_of(engine, Scale, anneal)).assert_repaired("gradient", "module-state", "scale")


@EVERY_ENGINE
def test_running_statistics(engine):
    job = job_of(engine, lambda: nn.BatchNorm1d(WIDTH))
    finding = trial(job).assert_repaired("running_mean", "repeated-side-effect", "middle.")
    assert "rematch.checkpoint" not in finding.fix


@pytest.mark.cpu_only("the simulated device has no autocast")
def test_autocast():
    finding = trial(job_of(offload, cast=True)).assert_repaired("gradient", "ambient-mode", "autocast")
    assert "torch.autocast" in source_of(finding, "entered here")


def test_the_finding_points_at_the_users_call():
    finding = trial(job_of(offload, dropout)).report.errors[0]
    assert "Offload.apply" in source_of(finding, "checkpointed here")
    assert "ctx.function(x)" in source_of(finding, "recomputed here")


def test_an_engine_that_rewinds_the_generator_hears_nothing(notices, capsys):
    trial(job_of(lambda block, x: Careful.apply(block, x), dropout)).assert_healthy()
    assert heard(notices, capsys) == ""


class Stashing(Scale):
    """Its gain moves at each forward. Under `Careful`, the second pass takes the first one's from a stash."""

    def __init__(self):
        super().__init__()
        self.gain, self.stash = 1.0, []

    def forward(self, x):
        if getattr(phase, "name", None) == "second":
            return super().forward(x * self.stash.pop())
        self.gain += 0.1
        self.stash += [self.gain] * (getattr(phase, "name", None) == "first")
        return super().forward(x * self.gain)


def test_an_engines_phase_flag_is_left_to_it():
    made = []
    middle = lambda: made.append(Stashing()) or made[-1]  # noqa: E731
    trial(job_of(lambda block, x: Careful.apply(block, x), middle)).assert_healthy()
    trial(job_of(lambda block, x: Careful.apply(block, x), middle, anneal)).assert_repaired(
        "gradient", "module-state", "scale"
    )
    assert not any(one.stash for one in made)


def in_tiles(block, x):
    return torch.cat([block(tile) for tile in x.chunk(2)])


@pytest.mark.parametrize(
    ("middle", "symptom", "cause"),
    [
        (dropout, "gradient", "randomness"),
        (lambda: nn.BatchNorm1d(WIDTH), "running_mean", "repeated-side-effect"),
    ],
)
def test_tiles_are_paired_by_their_inputs(middle, symptom, cause):
    job = job_of(lambda block, x: Tiled.apply(block, x, 2), middle, plain=in_tiles)
    trial(job).assert_repaired(symptom, cause, "")


def test_other_tiles_get_the_remedy_of_the_forwards_own(notices, capsys):
    found = trial(job_of(lambda block, x: Tiled.apply(block, x, 3), Scale, anneal))
    found.assert_repaired("gradient", "module-state", "scale")
    assert [one.cause for one in found.report.findings] == ["module-state", "uncovered"]
    assert "not covered: `Tiled`" in heard(notices, capsys)


def test_dropout_in_other_tiles_stops_the_run():
    found = trial(job_of(lambda block, x: Tiled.apply(block, x, 3), dropout, plain=in_tiles))
    assert any("gradient" in fault for fault in found.stock)
    assert "error[randomness]" in found.repaired[0]
    assert [(one.cause, one.repaired_by_run) for one in found.report.errors] == [("randomness", False)]


def reversible(middle, between=lambda model: None, dtype=torch.float64):
    def job(on):
        def loss_of(model):
            a = b = batch().to(dtype)
            if on:
                a, b = Reversible.apply(model, a, b)
            for block in () if on else model:
                a, b = block(a, b)
            between(model)
            return (a * b).tanh().mean()

        blocks = (Coupling(Block(middle()), Block(middle())) for _ in range(3))
        return train(nn.ModuleList(blocks).to(dtype), loss_of)

    return job


def test_a_reversible_network():
    trial(reversible(nn.Identity)).assert_healthy()
    trial(reversible(dropout)).assert_repaired("gradient", "randomness", "dropout")
    trial(reversible(Scale, anneal)).assert_repaired("gradient", "module-state", "scale")


def test_inputs_that_are_computed_back_in_16_bits_are_no_fault():
    job = reversible(nn.Identity, dtype=torch.bfloat16)
    torch.manual_seed(0)
    stock = reference(lambda _: job(True))
    assert faults(job, stock, rematch.enabled()) == []


def invertible(middle, between=lambda model: None, steps=1):
    def job(on):
        def loss_of(model):
            x = torch.cat([batch(), batch()], -1).double()
            for block in model:
                x = Inverting.apply(block.forward, block.inverse, x) if on else block(x)
            between(model)
            return x.tanh().square().mean()

        blocks = (Invertible(*(Block(middle()) for _ in range(steps))) for _ in range(2))
        return train(nn.ModuleList(blocks).double(), loss_of)

    return job


def test_an_inverse_gets_the_forwards_state_too():
    trial(invertible(nn.Identity)).assert_healthy()
    trial(invertible(Scale, anneal)).assert_repaired("gradient", "module-state", "scale")
    trial(invertible(dropout)).assert_repaired("gradient", "randomness", "dropout")
    trial(invertible(lambda: nn.BatchNorm1d(WIDTH))).assert_repaired(
        "running_mean", "repeated-side-effect", ""
    )


def test_an_inverse_that_draws_in_another_order_stops_the_run():
    found = trial(invertible(dropout, steps=2))
    assert found.stock != [] and "error[randomness]" in found.repaired[0]


class FixedPoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function, z = function, x
        for _ in range(30):
            z = x + function(z) / 8
        ctx.save_for_backward(z)
        return z

    @staticmethod
    def backward(ctx, gradient):
        (z,) = leaves(ctx.saved_tensors)
        with torch.enable_grad():
            (ctx.function(z) / 8).backward(gradient)
        return None, gradient + z.grad


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x, by_flag):
        ctx.function, ctx.by_flag = function, by_flag
        ctx.save_for_backward(x)
        return function(x, is_hard=True)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = leaves(ctx.saved_tensors)
        with torch.enable_grad():
            (ctx.function(x, is_hard=False) if ctx.by_flag else ctx.function(x / 2, is_hard=True)).backward(
                gradient
            )
        return None, x.grad, None


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("evaluations", torch.zeros(()))

    def forward(self, x, is_hard=False):
        self.evaluations += 1
        return (x * 9).tanh() if is_hard else x


@pytest.mark.parametrize(
    "engine",
    [
        lambda block, x: FixedPoint.apply(block, x),
        lambda block, x: Surrogate.apply(block, x, True),
        lambda block, x: Surrogate.apply(block, x, False),
    ],
    ids=["a solver", "other options", "other inputs"],
)
def test_a_call_that_recomputes_nothing_is_left_alone_and_named(engine):
    found = trial(lambda _: job_of(engine, Counting)(True))
    assert (found.repaired, found.diagnosed) == ([], [])
    assert {one.cause for one in found.report.findings} == {"uncovered"}


class Hidden(torch.autograd.Function):
    block = None

    @staticmethod
    def forward(ctx, x):
        ctx.x, ctx.block = x, Hidden.block
        return ctx.block(x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = leaves([ctx.x])
        with torch.enable_grad():
            ctx.block(x).backward(gradient)
        return x.grad


def test_an_engine_that_shows_no_callable_is_reported_beside_a_healthy_checkpoint(notices, capsys):
    def engine(block, x):
        Hidden.block = block
        return call(True, torch.sin, Hidden.apply(x))

    report = trial(job_of(engine, plain=lambda block, x: block(x).sin())).report
    assert "enable_grad" in source_of(report.findings[0], "turned on")
    assert "no error; checked 8 checkpointed calls; could not check `" in str(report)
    assert "not covered" in heard(notices, capsys)


def test_weights_that_get_no_gradient_stop_the_run():
    def job(on):
        def loss_of(model):
            x = batch().detach()
            return model[1](offload(model[0], x) if on else model[0](x)).square().mean()

        return train(stack(), loss_of)

    found = trial(job)
    assert any("missing" in fault for fault in found.stock)
    assert "error[reentrant]" in found.repaired[0]
    assert not found.report.errors[0].repaired_by_run and "use_reentrant=True" not in str(found.report)


@pytest.mark.parametrize("outer", ["torch", "reentrant", "function"])
@pytest.mark.parametrize("inner", ["torch", "function"])
def test_engines_inside_each_other(outer, inner):
    engines = {
        "torch": functools.partial(call, True),
        "reentrant": functools.partial(call, True, reentrant=True),
        "function": offload,
    }
    job = job_of(lambda block, x: engines[outer](lambda x: engines[inner](block, x), x), Scale, anneal)
    expected = reference(job)
    assert faults(job, expected) != []
    assert faults(job, expected, rematch.enabled()) == []


def test_the_engine_sees_what_it_was_given():
    seen = []

    class Looking(Offload):
        @staticmethod
        def forward(ctx, function, x):
            seen.append(function)
            return Offload.forward(ctx, function, x)

    class Gate:
        gain = 2

        def __call__(self, x):
            return x * self.gain

    block, gate = Block(), Gate()
    before = dict(vars(block))
    with rematch.explain() as report:
        for function in (block, block.forward, functools.partial(block), gate):
            Looking.apply(function, batch()).sum().backward()
    assert seen[0] is block and seen[1].__self__ is block and seen[2].func is block
    assert isinstance(seen[3], Gate) and {gate: 1}[seen[3]] == 1 and seen[3].gain == 2
    assert vars(block) == before and report.regions_checked == 4


def test_an_offloaded_input_is_freed():
    block = Block()
    with rematch.enabled():
        x = batch(4096) * 2
        reference_to_x, output = StorageWeakRef(x.untyped_storage()), offload(block, x)
        del x
        gc.collect()
        assert reference_to_x.expired()
        output.sum().backward()


def test_a_backward_that_raises_leaves_no_trap():
    block = Block()
    before = dict(vars(block))
    with rematch.enabled(), pytest.raises(ZeroDivisionError):
        block.up.weight.register_hook(lambda _: 1 / 0)
        offload(block, batch()).sum().backward()
    assert vars(block) == before


@pytest.mark.parametrize("method", ["_new_call", "_pair"])
def test_a_fault_in_the_pairing_ends_no_job(method, monkeypatch, notices, capsys):
    job = job_of(offload)
    monkeypatch.setattr(Passes, method, lambda *_: 1 / 0)
    assert faults(job, reference(job), rematch.enabled()) == []
    assert "not covered" in heard(notices, capsys)
    own_faults.clear()


REPLACED = """
import sys, torch, torch.utils.checkpoint as stock
from core.home_made import Offload

class Theirs(Offload):
    calls = 0

    @staticmethod
    def forward(ctx, function, preserve, x):
        Theirs.calls += 1
        return Offload.forward(ctx, function, x)

    @staticmethod
    def backward(ctx, gradient):
        return None, *Offload.backward(ctx, gradient)

def patch():
    torchs = stock.checkpoint
    stock.CheckpointFunction = Theirs
    stock.checkpoint = lambda function, x, use_reentrant: torchs(function, x, use_reentrant=True)

if sys.argv[1] == "before":
    patch()
import rematch
rematch.enable()
if sys.argv[1] == "after":
    patch()
x = torch.ones(64, requires_grad=True)
y = stock.checkpoint(torch.nn.Dropout(0.5), x, use_reentrant=True)
y.sum().backward()
assert Theirs.calls == 1 and torch.equal(x.grad, y)
"""


@pytest.mark.same_on_any_device
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_library_that_replaces_torchs_function_keeps_it_and_is_covered(when):
    done = python("-c", REPLACED, when, cwd=ROOT / "tests")
    assert done.returncode == 0 and "repaired [randomness]" in done.stdout, done.stdout

"""Recomputation inside compiled graphs."""

import gc

import pytest
import torch
import torch._functorch.config
from torch import nn

import rematch
from core.parts import WIDTH, Block, batch, call, needs_torch, source_of
from processes import python
from trials import heard, train, trial

pytestmark = [needs_torch("2.11"), pytest.mark.cpu_only("dynamo does not know the simulated device")]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """These tests need real compilation, which a stance or a mode left by an earlier test would turn off."""
    gc.collect()  # Ends the contexts of abandoned generators.
    with torch.compiler.set_stance("default"):
        yield
    torch._dynamo.reset()


def job_of(middle, budget=None, between=lambda model: None):
    def job(on):
        torch._dynamo.reset()
        model = Block(middle())
        is_checkpointed = on and budget is None
        compiled = torch.compile(
            lambda x: call(is_checkpointed, model, x), backend="aot_eager", fullgraph=True
        )

        def loss_of(_):
            loss = compiled(batch()).square().mean()
            between(model)
            return loss

        with torch._functorch.config.patch(
            activation_memory_budget=budget if on and budget is not None else 1.0
        ):
            return train(model, loss_of)

    return job


class Noisy(nn.Module):
    def forward(self, x):
        return x * torch.randn_like(x)


@pytest.mark.parametrize("middle", [lambda: nn.Dropout(0.3), Noisy])
def test_a_random_op_under_a_memory_budget(middle, notices, capsys):
    finding = trial(job_of(middle, budget=0.0)).assert_repaired(
        "gradient", "compile", "activation_memory_budget"
    )
    assert middle is not Noisy or "randn_like" in source_of(finding, "drawn here")
    assert "repaired [compile]" in heard(notices, capsys)


class Attending(nn.Module):
    def forward(self, x):
        heads = x[None, None]
        return nn.functional.scaled_dot_product_attention(heads, heads, heads)[0, 0]


@pytest.mark.parametrize(
    ("middle", "budget"),
    [(lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(0.3)), None), (Attending, 0.0)],
    ids=["dropout and statistics in a checkpoint", "attention without dropout"],
)
def test_a_healthy_graph(middle, budget, notices, capsys):
    found = trial(job_of(middle, budget))
    found.assert_healthy()
    assert (found.report.graphs_checked, found.report.regions_skipped) == (1, 0)
    assert heard(notices, capsys) == ""


class Shifted(nn.Module):
    def __init__(self, decays=False):
        super().__init__()
        self.decays = decays
        self.register_buffer("shift", torch.ones(WIDTH))

    def forward(self, x):
        x = x + self.shift
        if self.decays:
            self.shift.mul_(0.5)
        return x


def test_a_buffer_that_the_graph_writes():
    finding = trial(job_of(lambda: Shifted(decays=True))).assert_repaired(
        "gradient", "compile", "middle.shift"
    )
    assert "x + self.shift" in source_of(finding, "read here")


@pytest.mark.parametrize(("through_data", "symptom"), [(True, "gradient"), (False, "raises")])
def test_a_buffer_that_is_written_before_backward(through_data, symptom):
    def between(model):
        (model.middle.shift.data if through_data else model.middle.shift).mul_(0.5)

    finding = trial(job_of(Shifted, between=between)).assert_repaired(symptom, "compile", "middle.shift")
    assert finding.gradients == ("wrong" if through_data else "raises")


def test_a_buffer_that_stays_as_it_is():
    trial(job_of(Shifted)).assert_healthy()


def custom(name, function):
    op = torch.library.custom_op(
        f"graph_tests::{name}", function, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    return lambda: lambda x: x * op(x.detach())


def test_a_custom_op_that_draws():
    found = trial(job_of(custom("jitter", lambda x: torch.rand_like(x) + 1)))
    assert any("gradient" in fault for fault in found.stock) and found.repaired == []
    assert [(one.cause, one.confirmed) for one in found.report.errors] == [("compile", False)]


def test_any_other_custom_op_is_not_covered():
    found = trial(job_of(custom("wave", lambda x: x.sin())))
    assert (found.stock, found.repaired) == ([], [])
    assert [(one.cause, one.subject) for one in found.report.findings] == [
        ("uncovered", "the custom op wave")
    ]


def test_a_region_under_a_transform_is_not_covered():
    with rematch.explain() as report:
        torch.func.vmap(lambda row: call(True, torch.sin, row))(batch().detach())
    assert "torch.func" in report.findings[0].notes[0] and "nothing was checked" in str(report)


CACHED = """
import contextlib, torch, torch._functorch.config, torch._inductor.config, rematch
from torch._dynamo.utils import counters

torch._inductor.config.cpp.vec_isa_ok = False
torch._inductor.config.cpp_cache_precompile_headers = False
torch._inductor.config.compile_threads = 1
torch._functorch.config.activation_memory_budget = 0.0

def is_right(context):
    torch._dynamo.reset()
    x = torch.ones(64, requires_grad=True)
    with context:
        y = torch.compile(lambda x: torch.nn.functional.dropout(x, 0.5))(x)
        y.sum().backward()
    return torch.equal(x.grad, y), counters["aot_autograd"].pop("autograd_cache_hit", 0)

print([is_right(context()) for context in (rematch.enabled, contextlib.nullcontext) * 2])
"""


@pytest.mark.same_on_any_device
def test_the_disk_cache_mixes_no_repaired_graph_with_a_stock_one(tmp_path):
    done = python("-c", CACHED, env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}, timeout=300)
    assert "[(True, 0), (False, 0), (True, 0), (False, 1)]" in done.stdout, done.stdout


def test_a_function_breaks_no_graph():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    x = batch()
    with rematch.enabled():
        alias = Double.apply
        torch.compile(lambda x: alias(Double.apply(x)), backend="aot_eager", fullgraph=True)(
            x
        ).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 4))


class Tabled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.ones(1 << 14, WIDTH))
        self.gains = nn.Parameter(torch.ones(1 << 14, WIDTH))

    def forward(self, x):
        return x * self.table.mean(0) * self.gains.mean(0)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.middle.table, "data", model.middle.table * 0.7),
        lambda model: model.middle.table.data[:2].add_(1000),
        lambda model: model.middle.gains.data.mul_(0.5),
    ],
    ids=["replaced", "two rows", "weight"],
)
def test_an_input_that_is_too_large_to_copy_is_compared(change):
    trial(job_of(Tabled)).assert_healthy()
    found = trial(job_of(Tabled, between=change))
    assert any("gradient" in fault for fault in found.stock) and "RecomputationError" in found.repaired[0]
    assert [(error.cause, error.repaired_by_run) for error in found.report.errors] == [("compile", False)]


def test_numpy_is_still_traced():
    with rematch.enabled():
        compiled = torch.compile(lambda x: torch.from_numpy(x.numpy() + 1), backend="eager", fullgraph=True)
        assert compiled(torch.ones(2)).tolist() == [2, 2]


def test_a_diagnosis_never_runs_flex_attention_uncompiled(monkeypatch):
    """That would form all the scores, which a real job has no memory for."""
    import importlib

    from torch.nn.attention.flex_attention import flex_attention

    from rematch.diagnosis.op_trace import OpTrace, Untraceable

    kernels, calls, heads = (
        importlib.import_module("torch._higher_order_ops.flex_attention"),
        [],
        torch.ones(1, 1, 4, 16),
    )
    stock = kernels.math_attention
    monkeypatch.setattr(
        kernels, "math_attention", lambda *args, **options: calls.append(1) or stock(*args, **options)
    )
    attend = torch.compile(flex_attention, backend="eager")
    with pytest.raises(Untraceable), OpTrace().watching():
        attend(heads, heads, heads)
    assert calls == []
    with torch.compiler.set_stance("force_eager"):
        attend(heads, heads, heads)
    assert calls

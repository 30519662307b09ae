"""Beside `torch.compile`."""

import pytest
import torch
import torch._dynamo
from torch import nn
from torch.utils.checkpoint import checkpoint

import rematch
from core.parts import WIDTH, Block, batch, call, needs_torch, stack, stack_job, through
from rematch._torch import compiler
from trials import differences, train, trial


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


@pytest.mark.parametrize("function", [checkpoint, pytest.param("rematch", marks=needs_torch("2.4"))])
def test_no_new_graph_break(function):
    function = rematch.checkpoint if function == "rematch" else function

    def gradients(context):
        torch._dynamo.reset()
        torch.manual_seed(0)
        model = Block()
        step = torch.compile(
            lambda x: function(model, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
        )
        with context as report:
            step(batch()).sum().backward()
        return {name: weight.grad for name, weight in model.named_parameters()}, report

    expected, _ = gradients(torch.enable_grad())
    assert differences(expected, gradients(rematch.enabled())[0]) == []
    found, report = gradients(rematch.explain())
    assert differences(expected, found) == []
    assert (report.findings, report.regions_checked + report.regions_skipped) == ([], 1)


@needs_torch("2.4")
def test_a_compiled_part_inside_a_region_with_a_fault():
    def job(on):
        model = stack(
            lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), torch.compile(nn.GELU(), backend="aot_eager"))
        )
        return train(model, lambda model: through(model, on))

    trial(job).assert_repaired("running_mean", "repeated-side-effect", "middle.0")


def standardise(x, up, down):
    wide = x @ up
    return (wide - wide.mean(1, keepdim=True)) / wide.std(1, keepdim=True) @ down


def two_lengths(dynamic):
    def job(on):
        torch._dynamo.reset()
        compiled = torch.compile(standardise, backend="aot_eager", dynamic=dynamic)
        model = nn.ParameterList([torch.randn(16, 32) / 4, torch.randn(32, 16) / 4])

        def block(x):
            return x + compiled(x.sin(), *model)

        def loss_of(_):
            fine = call(on, block, torch.randn(2, 16, 16, requires_grad=True))
            return call(on, block, fine.view(2, 2, 8, 16).mean(2)).square().mean()

        return train(model, loss_of)

    return job


@pytest.mark.skipif(
    not compiler.CAN_PIN_GRAPHS, reason="this torch cannot keep a function on its first graph"
)
def test_a_second_graph_made_between_the_passes():
    trial(two_lengths(None)).assert_repaired("raises", "compile", "graph", explain_cures=False)


@needs_torch("2.4")
def test_the_printed_fix_for_a_second_graph():
    trial(two_lengths(dynamic=False)).assert_healthy()


@needs_torch("2.6")
def test_a_stance_for_the_forward_alone():
    def job(on):
        gate = torch.compile(lambda x: x * x.sigmoid() * x.cos(), backend="aot_eager")
        return stack_job(lambda: gate, lambda _: torch.compiler.set_stance("force_eager"))(on)

    trial(job).assert_repaired("raises", "ambient-mode", "set_stance")


def test_torchscript_optimises_a_function_after_its_first_call():
    def job(on):
        gate = torch.jit.CompilationUnit(
            "def gate(x, y):\n  return x * torch.sigmoid(1.7 * x) + y * y * x\n"
        ).gate
        return train(stack(lambda: lambda x: gate(x, x.cos()), 1), lambda model: through(model, on))

    trial(job).assert_repaired("gradient", "compile", "torch.jit.script")


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch cannot script a module")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_modules_buffers():
    def job(on):
        with torch.jit.optimized_execution(False):
            return train(
                stack(lambda: torch.jit.script(nn.BatchNorm1d(WIDTH))), lambda model: through(model, on)
            )

    trial(job).assert_repaired("running_mean", "repeated-side-effect", "middle.")

"""Trouble with checkpointing that is no plain mismatch, and advice that must be usable."""

import pytest
import torch
from torch import nn

import rematch
from core.home_made import offload
from core.parts import (
    ENDS_FAILED_FORWARDS,
    WIDTH,
    Block,
    Scale,
    batch,
    call,
    needs_torch,
    source_of,
    stack,
    stack_job,
    through,
)
from trials import faults, heard, reference, train, trial


def by_func(x):
    return x - torch.func.grad(lambda x: x.sin().sum())(x)


def by_autograd(x):
    return x - torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]


def retaining(x):
    x.retain_grad()
    return x


@ENDS_FAILED_FORWARDS
@pytest.mark.parametrize(
    ("middle", "reentrant", "subject", "is_repaired"),
    [
        (by_func, False, "torch.func.grad", False),
        (by_autograd, True, "grad", False),
        (retaining, True, "retain", True),
    ],
)
def test_a_forward_that_raises_because_it_is_checkpointed(middle, reentrant, subject, is_repaired):
    found = trial(stack_job(lambda: middle, reentrant=reentrant))
    assert found.stock[0].startswith("raises RuntimeError")
    (finding,) = found.report.findings
    assert (finding.cause, finding.repaired_by_run) == ("incompatible-op", is_repaired)
    assert subject in finding.subject and "grad" in source_of(finding, "raised here")
    assert (found.repaired == []) == is_repaired


@ENDS_FAILED_FORWARDS
def test_run_names_it_in_the_traceback():
    with rematch.enabled(), pytest.raises(RuntimeError, match=r"error\[incompatible-op\]"):
        call(True, by_func, batch())


@pytest.mark.parametrize(
    "body", [lambda x: x @ x, lambda x: x.detach().sum().backward()], ids=["shapes", "autograd"]
)
@ENDS_FAILED_FORWARDS
def test_a_forward_that_raises_anyway_is_not_blamed_on_checkpointing(body):
    with rematch.explain() as report, pytest.raises(RuntimeError):
        call(True, body, batch())
    assert report.findings == []


def tied(hook, engine=lambda block, x: call(True, block, x, reentrant=True)):
    def job(on):
        model = nn.ModuleList([Block()])
        hook(model[0].up.weight)

        def loss_of(_):
            x = batch()
            for _ in range(3):
                x = engine(model[0], x) if on else model[0](x)
            return x.square().mean()

        return train(model, loss_of)

    return job


def stepping(weight):
    def step(weight):
        with torch.no_grad():
            weight.sub_(weight.grad)
        weight.grad = None

    weight.register_post_accumulate_grad_hook(step)


def clipping(weight):
    weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))


@pytest.mark.parametrize("hook", [stepping, clipping])
def test_a_gradient_hook_that_fires_once_for_each_region(hook, notices, capsys):
    finding = trial(tied(hook)).assert_repaired("gradient", "reentrant", "gradient hook")
    assert "up.weight" in finding.headline and finding.locations[0].label == "the hook"
    assert "fire once" in heard(notices, capsys)


@pytest.mark.parametrize("hook", [stepping, clipping])
def test_under_another_engine_it_stops_the_run(hook):
    found = trial(tied(hook, offload))
    assert found.stock != [] and "error[reentrant]" in found.repaired[0]


def test_a_hook_that_scales_is_only_noted():
    found = trial(tied(lambda weight: weight.register_hook(lambda gradient: gradient / 2), offload))
    assert (found.stock, found.repaired) == ([], [])
    assert [(one.cause, one.severity) for one in found.report.findings] == [("reentrant", "note")]


def test_a_hook_that_fires_once_a_backward_is_left_as_it_was():
    block = Block()
    clipping(block.up.weight)
    before = dict(block.up.weight._backward_hooks)
    with rematch.explain() as report:
        for loss in [through([block], True, reentrant=True) for _ in range(2)]:
            loss.backward()
    assert report.findings == [] and block.up.weight._backward_hooks == before


@pytest.mark.parametrize("engine", [lambda block, x: call(True, block, x, reentrant=True), offload])
@pytest.mark.parametrize(
    "read", [lambda x: x.gain, lambda x: getattr(x, "gain", 1)], ids=["raises", "silent"]
)
def test_an_attribute_that_detach_drops(engine, read):
    def job(on):
        def loss_of(model):
            x, body = batch(), lambda x: model[0](x * read(x))
            x.gain = 2
            return (engine(body, x) if on else body(x)).square().mean()

        return train(stack(depth=1), loss_of)

    expected = reference(job)
    assert faults(job, expected) != [] and faults(job, expected, rematch.enabled()) == []
    (finding,) = trial(job).report.errors
    assert (finding.cause, finding.repaired_by_run) == ("reentrant", True) and "gain" in finding.subject


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = stack(Scale)

    def forward(self, x):
        for block in self.blocks:
            x = call(True, block, x)
        return x


def test_two_faults_in_two_models_are_two_findings():
    first, second = Net(), Net()
    with rematch.explain() as report:
        loss = second(first(batch())).sum()
        for block in (*first.blocks, *second.blocks):
            block.middle.scale = 0.5
        loss.backward()
    assert [(one.cause, one.occurrences) for one in report.findings] == [("module-state", 2)] * 2


def test_one_fault_in_a_list_of_blocks_is_one_finding_at_any_depth_of_nesting():
    blocks = stack(Scale, 3)

    def outer(x):
        return blocks[2](call(True, blocks[1], blocks[0](x)))

    with rematch.explain() as report:
        loss = call(True, outer, batch()).sum()
        for block in blocks:
            block.middle.scale = 0.5
        loss.backward()
    assert [(one.cause, one.occurrences) for one in report.findings] == [("module-state", 2)]


@needs_torch("2.4")
def test_a_custom_ops_node_has_its_authors_name():
    op = torch.library.custom_op(
        "advice::square", lambda x: x * x, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_autograd(
        lambda ctx, gradient: gradient * (ctx.saved_tensors[0] + ctx.saved_tensors[0]),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    with rematch.explain() as report:
        call(True, lambda x: op(nn.Linear(WIDTH, WIDTH)(x)), batch()).sum().backward()
    assert "`advice::square backward`" in str(report) and "GeneratedBackward" not in str(report)

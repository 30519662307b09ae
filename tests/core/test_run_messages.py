"""`run` tells of each repair, and `explain` says of `run` only what is so."""

import functools

import pytest
import torch
from torch import nn
from torch.utils import checkpoint as checkpointing

import rematch
from core.parts import WIDTH, batch, call, needs_torch, stack, stack_job, through
from trials import faults, heard, reference, small_heap, train, trial

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs")


@pytest.fixture(autouse=True)
def quick_scans():
    with small_heap():
        yield


def no_input_with_grad(on):
    return train(stack(), lambda model: model[1](call(on, model[0], batch().detach(), reentrant=True)).sum())


def tensor_in_a_dict(on):
    def loss_of(model):
        output, extra = call(
            on, lambda x: (model(x), {"penalty": model.up(x).abs().mean()}), batch(), reentrant=True
        )
        return output.square().mean() + extra["penalty"]

    return train(stack(depth=1)[0], loss_of)


def autograd_grad(on):
    def loss_of(model):
        x = batch()
        return (
            torch.autograd.grad(through(model, on, x=x, reentrant=True), x, create_graph=True)[0]
            .square()
            .sum()
        )

    return train(stack(), loss_of)


def backward_to_weights(on):
    model = stack()
    return train(
        model,
        lambda model: call(on, model[0], batch(), reentrant=True).sum() + through(model[1:], False),
        backward=lambda loss: loss.backward(inputs=list(model.parameters())),
    )


def shared_activation(on):
    def loss_of(model):
        x = batch()
        memory = model[0](x)
        for block in model[1:]:
            x = call(on, functools.partial(lambda block, x: block(x * memory), block), x, reentrant=True)
        return x.square().mean()

    return train(stack(depth=3), loss_of)


def scripted(on):
    source = "def gate(x, y):\n  return x * torch.sigmoid(1.7 * x) + y * y * x\n"
    gate = torch.jit.CompilationUnit(source).gate
    return train(stack(lambda: lambda x: gate(x, x.cos()), 1), lambda model: through(model, on))


def unreplayed_dropout(on):
    return stack_job(nn.Dropout, preserve_rng_state=False)(on)


def statistics(on):
    return stack_job(lambda: nn.BatchNorm1d(WIDTH), reentrant=True)(on)


def overwritten_input(on, reentrant=False):
    def loss_of(model):
        x = batch() * 1
        loss = call(on, lambda x: model(x + 1), x, reentrant=reentrant).square().mean()
        x.detach().mul_(2)
        return loss

    return train(stack(depth=1)[0], loss_of)


def overwritten_reentrant_input(on):
    return overwritten_input(on, reentrant=True)


def exhausted_iterator(on):
    gains = (1 + number / 4 for number in range(1000))
    return stack_job(lambda: lambda x: x * next(gains))(on)


REPAIRED = {
    no_input_with_grad: "[reentrant]",
    tensor_in_a_dict: "[reentrant]",
    autograd_grad: "[reentrant]",
    backward_to_weights: "[reentrant]",
    shared_activation: "[reentrant]",
    scripted: "[compile]",
    unreplayed_dropout: "[randomness]",
    statistics: "[repeated-side-effect]",
}


@pytest.mark.parametrize("job", REPAIRED)
def test_a_repair_gets_one_line(job, notices, capsys):
    """At exit, unless it undoes a repeat: a script that allows for that repeat goes wrong at once."""
    expected = reference(job)
    assert faults(job, expected) != []
    assert faults(job, expected, rematch.enabled()) == []
    at_once = capsys.readouterr().err
    assert ("--leave BatchNorm1d" in at_once) if job is statistics else not at_once
    lines = (at_once + heard(notices, capsys)).splitlines()
    assert len(lines) == 1 and f"rematch: repaired {REPAIRED[job]}" in lines[0], lines


@pytest.mark.parametrize(
    "job", [*REPAIRED, overwritten_input, overwritten_reentrant_input, exhausted_iterator]
)
def test_explain_knows_what_run_repairs(job):
    found = trial(job)
    assert found.stock != [] and found.report.errors, str(found.report)
    assert found.repaired == [] or "RecomputationError" in found.repaired[0], found.repaired
    assert all(one.repaired_by_run for one in found.report.errors) == (found.repaired == []), str(
        found.report
    )


def selective(block_of, cache_enabled=True):
    def policy(ctx, op, *args, **kwargs):
        policies = checkpointing.CheckpointPolicy
        return policies.MUST_SAVE if op is torch.ops.aten.addmm.default else policies.PREFER_RECOMPUTE

    def job(on):
        context_fn = functools.partial(checkpointing.create_selective_checkpoint_contexts, policy)

        def loss_of(model):
            x = batch()
            with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=cache_enabled):
                block = block_of(model)
                for _ in range(2):
                    x = call(on, block, x, context_fn=context_fn)
            return x.float().square().mean()

        return train(stack(depth=1)[0], loss_of)

    return job


def errors_of(job):
    with rematch.explain() as report:
        faults(job, {})
    return report.errors


@needs_torch("2.4")
def test_autocasts_cache_is_confirmed_where_it_is_the_cause():
    job = selective(lambda model: model)
    if not any("raises" in fault for fault in faults(job, reference(job))):
        pytest.skip("this torch's selective checkpoint does not mind the cache")
    assert not any("raises" in fault for fault in faults(selective(lambda model: model, False), {}))
    assert [(one.subject, one.confirmed) for one in errors_of(job)] == [("autocast cache", True)]


@needs_torch("2.4")
def test_autocasts_cache_is_not_confirmed_where_it_is_only_on():
    def block_of(model):
        def block(x):
            result = nn.functional.linear(x, model.up.weight * 1, model.up.bias * 1)
            return result.mul_(2).sin()  # overwrites what the policy keeps

        return block

    job = selective(block_of)
    assert any("raises" in fault for fault in faults(job, reference(job)))
    errors = errors_of(job)
    assert errors and not any(one.confirmed and "autocast" in one.subject for one in errors)

"""Faults that no comparison of two passes shows: another branch, an engine's own errors, and tangents."""

import functools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import rematch
from core.parts import BOTH_MODES, WIDTH, Block, batch, needs_torch
from trials import differences, outcome, train, trial


class Switched(nn.Module):
    """`passes_on` is what its checkpointed branch makes of the optional argument."""

    def __init__(self, on, reentrant, passes_on):
        super().__init__()
        self.use_checkpoint, self.reentrant, self.passes_on = on, reentrant, passes_on
        self.inner, self.norm, self.calls = Block(nn.Dropout(0.2)), nn.BatchNorm1d(WIDTH), 0

    def body(self, x, extra=None):
        return self.inner(x if extra is None else x + extra)

    def forward(self, x, extra=None):
        self.calls, x = self.calls + 1, self.norm(x.mul_(0.5))
        if self.use_checkpoint and self.training:
            return checkpoint(self.body, x, self.passes_on(extra), use_reentrant=self.reentrant)
        return self.body(x, extra)


def switched(on, reentrant, passes_on):
    model = Switched(on, reentrant, passes_on)
    result = train(model, lambda model: model(batch() + 1, extra=batch()).square().mean())
    return result | {"calls": torch.tensor(model.calls), "flag": torch.tensor(model.use_checkpoint == on)}


@BOTH_MODES
@pytest.mark.parametrize(
    "passes_on", [lambda extra: None, lambda extra: extra.flip(0)], ids=["dropped", "changed"]
)
def test_a_checkpointed_branch_that_computes_something_else(reentrant, passes_on):
    result = trial(functools.partial(switched, reentrant=reentrant, passes_on=passes_on))
    assert any("gradient" in name for name in result.stock) and result.diagnosed == result.stock
    (finding,) = result.report.findings
    assert (finding.cause, finding.gradients) == ("other-branch", "wrong") and "`extra`" in finding.fix


@BOTH_MODES
def test_comparing_equal_branches_leaves_no_trace(reentrant):
    trial(functools.partial(switched, reentrant=reentrant, passes_on=lambda extra: extra)).assert_healthy()


def test_a_large_buffer_is_never_written_for_the_comparison():
    class Queued(Switched):
        def forward(self, x, extra=None):
            self.queue += 1
            return super().forward(x, extra)

    def job(on):
        model = Queued(on, False, lambda extra: extra)
        model.register_buffer("queue", torch.zeros(1 << 22))
        return train(model, lambda model: model(batch() + 1).square().mean(), steps=1)

    assert differences(outcome(job), outcome(job, around=rematch.explain())) == []


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x, *others):
        ctx.function = function
        ctx.save_for_backward(x, *others)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x, *weights = ctx.saved_tensors
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            output = ctx.function(x)
        return None, *torch.autograd.grad(output, [x, *weights], gradient)


def frozen(is_mended):
    block = Block()
    block.up.requires_grad_(False)
    weights = [weight for weight in block.parameters() if weight.requires_grad or not is_mended]
    Recompute.apply(block, batch(), *weights).sum().backward()


def keywords(is_mended):
    checkpoint(Block(), x=batch(), use_reentrant=not is_mended).sum().backward()


FORWARD_AD = pytest.mark.cpu_only("the simulated device lacks the zero tensors of forward-mode AD")


def tangents(is_mended, reentrant=False):
    block, x = Block(), batch()
    with forward_ad.dual_level(), torch.set_grad_enabled(not is_mended):
        dual = forward_ad.make_dual(x, batch())
        y, _ = forward_ad.unpack_dual(
            block(dual) if is_mended else checkpoint(block, dual, use_reentrant=reentrant)
        )
    (checkpoint(block, x, use_reentrant=reentrant) if is_mended else y).sum().backward()


@pytest.mark.parametrize(
    ("job", "cause", "words"),
    [
        (frozen, "incompatible-op", "only the tensors that require grad"),
        (keywords, "incompatible-op", "use_reentrant=False"),
        pytest.param(tangents, "ambient-mode", "a pass of its own", marks=[FORWARD_AD, needs_torch("2.13")]),
        pytest.param(
            functools.partial(tangents, reentrant=True),
            "incompatible-op",
            "a pass of its own",
            marks=FORWARD_AD,
        ),
    ],
)
def test_an_error_of_the_engines_own_gets_a_fix_that_works(job, cause, words):
    with pytest.raises((RuntimeError, ValueError)):
        job(False)
    with pytest.raises((RuntimeError, ValueError)), rematch.explain() as report:
        job(False)
    assert report.findings[0].cause == cause and words in report.findings[0].fix, str(report)
    assert rematch.assert_consistent(lambda: job(True)).findings == []


@needs_torch("2.4")
@pytest.mark.parametrize("is_mended", [False, True])
def test_a_selective_policy_that_keeps_nothing(is_mended):
    from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

    def policy(context, op, *args, **kwargs):
        is_kept = op == (torch.ops.aten.addmm.default if is_mended else torch.ops.aten.addmm)
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    with rematch.explain() as report:
        checkpoint(Block(), batch(), use_reentrant=False, context_fn=contexts).sum().backward()
    assert ["keeps no result" in note.headline for note in report.findings] == [True] * (not is_mended)


@needs_torch("2.11")
@pytest.mark.parametrize(("every", "is_noted"), [(12, True), (2, False), (3, False)])
def test_a_switch_that_reaches_few_blocks(every, is_noted):
    blocks, x = nn.ModuleList(Block() for _ in range(12)), batch(256)
    with rematch.explain() as report:
        for at, block in enumerate(blocks):
            x = block(x) if at % every else checkpoint(block, x, use_reentrant=False)
        x.sum().backward()
    assert ["reaches 1 of 12 blocks" in note.headline for note in report.findings] == [True] * is_noted


def test_a_closure_over_all_layers_is_named_for_the_one_that_it_runs():
    layers, x = nn.ModuleList([Block(), Block(), Block(nn.BatchNorm1d(WIDTH))]), batch()
    listed = tuple(layers)
    with rematch.explain() as report:
        for at in range(3):
            x = checkpoint(lambda x, at: listed[at](x), x, at, use_reentrant=False)
        x.sum().backward()
    assert "recomputation of `ModuleList.2` changes `ModuleList.2.middle" in report.findings[0].headline

"""What an applied plan does to a model, and which models it refuses."""

import copy
import dataclasses
import gc
import pickle
import re
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import rematch
from plan_cases import llama
from rematch.planner.records import RecomputedModule

X = torch.randn(8, 128, 64, generator=torch.Generator().manual_seed(0))


def loss(model):
    return model(X).square().mean()


def flops(model):
    with FlopCounterMode(display=False) as counter:
        loss(model).backward()
    return counter.get_total_flops()


@pytest.fixture(scope="module")
def half_way(stack, squeezed):
    return squeezed(stack(), X)


def everywhere(plan, *regions):
    blocks = tuple(dataclasses.replace(block, recompute=regions) for block in plan.blocks)
    return dataclasses.replace(plan, blocks=blocks)


@pytest.mark.parametrize("share", [0, 0.3, 0.7])
def test_real_flops_are_those_predicted(stack, squeezed, share):
    plan = squeezed(stack(), X, share)
    assert flops(stack()) == plan.chosen.step_flops
    assert flops(plan.apply(stack())) == plan.chosen.step_flops + plan.chosen.recompute_flops
    assert share or plan.chosen.recompute_flops


def test_state_dict_keys_and_dropout_gradients_stay(stack, squeezed, assert_same_gradients):
    plain = stack(dropout=0.3)
    planned = squeezed(plain, X, 0.2).apply(stack(dropout=0.3))
    assert list(planned.state_dict()) == list(plain.state_dict())
    assert_same_gradients(plain, planned, loss)


def test_a_second_plan_replaces_the_first(stack, squeezed):
    model = squeezed(stack(), X, 0).apply(stack())
    assert flops(model) > flops(stack())
    assert flops(squeezed(model, X, 1).apply(model)) == flops(stack())


def test_a_copy_trains_its_own_weights_and_the_original_is_freed(squeezed, assert_same_gradients):
    plain = nn.Sequential(*(nn.TransformerEncoderLayer(64, 2, 128, batch_first=True) for _ in range(2)))
    model = squeezed(plain, X, 0.1).apply(copy.deepcopy(plain))
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    watch = weakref.ref(model[0])
    gc.disable()
    try:
        del model
        assert watch() is None
    finally:
        gc.enable()
    for each in copies:
        assert_same_gradients(copy.deepcopy(plain), each, loss)


def test_batch_norm_statistics_move_once(squeezed, assert_same_gradients):
    def block():
        return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1))

    images, plain = torch.randn(8, 8, 32, 32), nn.Sequential(block(), block(), block())
    plan = squeezed(plain, images, checkpointing="full")
    planned = plan.apply(copy.deepcopy(plain))
    assert_same_gradients(plain, planned, lambda model: model(images).square().mean())
    for (name, expected), found in zip(plain.named_buffers(), planned.buffers(), strict=True):
        assert torch.equal(expected, found), name
    assert planned[0][1].num_batches_tracked == 1


def test_a_buffer_that_the_forward_reads_and_writes(squeezed, assert_same_gradients):
    def block():
        return nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64)), nn.GELU(), nn.Linear(64, 64)
        )

    plain = nn.Sequential(block(), block(), block())
    plan = squeezed(plain, X, checkpointing="full", blocks=[nn.Sequential])
    assert_same_gradients(plain, plan.apply(copy.deepcopy(plain)), loss)


class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.qkv, self.out, self.dropout = nn.Linear(64, 192), nn.Linear(64, 64), dropout

    def forward(self, x):
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout)
        return x + F.dropout(self.out(mixed[:, 0]), 0.1)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_attention_is_kept_only_if_it_draws_no_random_numbers(squeezed, dropout):
    model = nn.Sequential(*(Attention(dropout) for _ in range(6)))
    plan = squeezed(model, torch.empty(1, 4096, 64), 0.5)
    kept = {name for block in plan.blocks for region in block.recompute for name in region.keep}
    assert ("attention.0" in kept) == (dropout == 0)


def test_a_module_whose_input_is_changed_in_place_is_not_checkpointed(stack, assert_same_gradients):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*stack(depth=2), nn.Sequential(nn.LeakyReLU(inplace=True), nn.Linear(64, 64)))

    plan = rematch.plan(build(), X, gpu="A100", precision="32-true", micro_batch=8, checkpointing="full")
    assert [bool(block.recompute) for block in plan.blocks] == [True, True, False]
    assert_same_gradients(build(), plan.apply(build()), loss)


def test_keyword_arguments_reach_the_block_whatever_their_names(stack, half_way):
    model = everywhere(half_way, RecomputedModule("", (), ())).apply(stack())
    assert torch.equal(model[0](x=X), stack()[0](X))
    with pytest.raises(TypeError, match="debug"):
        model[0](X, debug=True)


def test_under_torch_compile(stack, squeezed):
    plain, plan = stack(depth=2), squeezed(stack(depth=2), X)
    planned = everywhere(
        plan, RecomputedModule("mlp", ("mm.0",), ()), RecomputedModule("norm", (), ())
    ).apply(stack(depth=2))
    loss(plain).backward()
    loss(torch.compile(planned, backend="aot_eager", fullgraph=True)).backward()
    for expected, found in zip(plain.parameters(), planned.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad)


def test_under_rematch_itself(stack, squeezed, assert_same_gradients):
    plan = everywhere(squeezed(stack(dropout=0.2), X), RecomputedModule("mlp", ("mm.0",), ()))
    with rematch.explain() as report:
        loss(plan.apply(stack(dropout=0.2))).backward()
    assert (report.regions_checked, list(report.findings)) == (4, [])
    with rematch.enabled():
        assert_same_gradients(stack(dropout=0.2), plan.apply(stack(dropout=0.2)), loss)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda stack: stack(width=32), r"its `0` \(Layer, 8,416 parameters"),
        (lambda stack: stack(depth=3), "it has no module `3`"),
        (lambda stack: stack(depth=5), "outside the planned blocks"),
        (lambda stack: stack().requires_grad_(False), "0 trainable"),
        (lambda stack: nn.Linear(2, 2), "it has no module `0`"),
    ],
)
def test_another_model_is_refused_and_left_alone(stack, half_way, other, message):
    model = other(stack)
    with pytest.raises(ValueError, match=message):
        half_way.apply(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_model_that_is_already_checkpointed_is_refused(stack, half_way):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = stack()
    model[1] = checkpoint_wrapper(model[1])
    with pytest.raises(ValueError, match="`1` is already checkpointed"):
        half_way.apply(model)


def test_generation_keeps_its_cache(squeezed):
    pytest.importorskip("transformers", minversion="5")
    model, ids = llama(32, 2), torch.zeros(1, 64, dtype=torch.int64)
    squeezed(model, None, seq_len=64).apply(model)
    assert model(ids).past_key_values is None
    assert model.eval()(ids).past_key_values.get_seq_length() == 64


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_transformers_own_checkpointing_is_refused_with_a_cure_that_works():
    pytest.importorskip("transformers", minversion="5")
    model, job = llama(32, 1), {"seq_len": 8, "gpu": "A40", "micro_batch": 1}
    model.gradient_checkpointing_enable()
    with pytest.raises(ValueError, match="already checkpointed") as refusal:
        rematch.plan(model, **job)
    getattr(model, re.search(r"call model\.(\w+)", str(refusal.value))[1])()
    assert rematch.plan(model, **job).chosen.fits


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_forward_that_checkpoints_its_own_blocks_is_refused(stack, reentrant):
    class Checkpointing(nn.Sequential):
        def forward(self, x):
            for block in self:
                x = checkpoint(block, x.requires_grad_(), use_reentrant=reentrant)
            return x

    with pytest.raises(ValueError, match="already checkpointed"):
        rematch.plan(Checkpointing(*stack()), X, gpu="A40", micro_batch=8)


def test_a_cache_that_the_caller_filled_is_extended_once(squeezed, assert_same_gradients):
    pytest.importorskip("transformers", minversion="5")
    plain, ids = llama(32, 2), torch.arange(16)[None]
    planned = everywhere(squeezed(plain, None, seq_len=64), RecomputedModule("", (), ())).apply(
        copy.deepcopy(plain)
    )

    def continued(model):
        with torch.no_grad():
            cache = model(ids, use_cache=True).past_key_values
        return model(ids, labels=ids, past_key_values=cache).loss

    assert_same_gradients(plain, planned, continued)


def test_run_sees_the_keywords_of_a_planned_block(stack, half_way):
    def gradient(planned, context):
        model, options = stack(), {"gain": 1.0}
        model[0].forward = lambda x, options: (model[0].mlp(x) * options["gain"]).tanh()
        if planned:
            everywhere(half_way, RecomputedModule("", (), ())).apply(model)
        with context:
            output = model[0](X, options=options)
            options["gain"] = 2.0
            output.sum().backward()
        return model[0].mlp[0].weight.grad

    expected = gradient(False, torch.enable_grad())
    assert not torch.equal(gradient(True, torch.enable_grad()), expected)
    assert torch.equal(gradient(True, rematch.enabled()), expected)

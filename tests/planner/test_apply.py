"""What an applied plan does to a model, and which models it refuses."""

import copy
import dataclasses
import gc
import pickle
import re
import types
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import plan_scripts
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


def block_runs(model, ids):
    runs = []
    hook = model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: runs.append(0))
    model(ids, labels=ids).loss.backward()
    hook.remove()
    return len(runs)


@pytest.fixture(scope="module")
def for_llama():
    pytest.importorskip("transformers", minversion="5")
    job = {"seq_len": 16, "gpu": "A40", "micro_batch": 2, "precision": "32-true", "checkpointing": "none"}
    return rematch.plan(llama(32, 2), **job), torch.zeros(2, 16, dtype=torch.int64)


def test_the_plan_holds_under_trls_default_checkpointing(for_llama, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    import transformers

    (plan, ids), runs = for_llama, []
    plan_scripts.prepare(tmp_path)
    model = plan.apply(llama(32, 2))
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: runs.append(0))
    arguments = trl.SFTConfig(
        tmp_path / "out", max_steps=1, use_cpu=True, bf16=False, save_strategy="no", pad_to_multiple_of=None
    )
    data = datasets.Dataset.from_dict({"input_ids": (ids + 5).tolist()})
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    with pytest.warns(UserWarning, match="It stays off, and the plan holds"):
        trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()
    assert len(runs) == 1


def test_a_forward_that_a_library_replaces_is_checkpointed_again(for_llama):
    plan, ids = for_llama
    model = everywhere(plan, RecomputedModule("mlp", (), ())).apply(llama(32, 2))
    mlp = model.model.layers[0].mlp
    mlp.forward = types.MethodType(type(mlp).forward, mlp)
    assert block_runs(model, ids) == block_runs(copy.deepcopy(model).train(), ids) == 2


def test_what_was_planned_brings_no_warning(for_llama):
    plan, ids = for_llama
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "rematch")
        model = plan.apply(llama(32, 2))
        assert block_runs(model, ids) == block_runs(model, ids[:1]) == 1
        with torch.no_grad():
            model(ids.repeat(4, 1))


def test_another_attention_a_larger_batch_and_another_precision_are_warned_of(for_llama):
    plan, ids = for_llama
    with pytest.warns(UserWarning, match="made for sdpa attention and this model uses eager"):
        plan.apply(llama(32, 2, attn_implementation="eager"))
    model = plan.apply(llama(32, 2))
    with pytest.warns(UserWarning, match=r"3\.00 times the size"):
        model(ids.repeat(1, 3))
    model.set_attn_implementation("eager")
    with pytest.warns(UserWarning, match="this model uses eager"):
        model(ids)
    mixed = dataclasses.replace(plan, setup=dataclasses.replace(plan.setup, precision="bf16-mixed"))
    with pytest.warns(UserWarning, match="computes in float32"):
        mixed.apply(llama(32, 2))(ids)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_on_top_of_a_plan_is_warned_of(stack, half_way, reentrant):
    model = half_way.apply(stack())
    with pytest.warns(UserWarning, match="`2` is checkpointed again"):
        checkpoint(model[2], model[:2](X), use_reentrant=reentrant).sum().backward()


def test_offloaded_inputs_give_the_same_gradients(stack, half_way, assert_same_gradients):
    plan = everywhere(half_way, RecomputedModule("", (), ()))
    model = dataclasses.replace(plan, setup=dataclasses.replace(plan.setup, offload=("inputs",))).apply(
        stack()
    )
    inputs = []
    model[1].register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    held = loss(model)
    assert held.requires_grad and inputs[0]() is None  # The checkpoint holds a copy.
    assert_same_gradients(stack(), model, loss)

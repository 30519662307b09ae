"""LoRA, quantised weights, 8-bit state, a fused loss and the longest sequence."""

import copy
import sys
from importlib.machinery import PathFinder

import pytest
import torch
from torch import nn

import rematch
from plan_cases import gpt2, llama
from processes import ROOT, python
from rematch.planner import NothingFits
from rematch.planner.question.sources import plan_source

transformers = pytest.importorskip("transformers", minversion="5")
peft = pytest.importorskip("peft")
JOB = {"gpu": "L4", "seq_len": 128, "micro_batch": 2}


def test_bytes_and_peaks_are_those_of_real_bitsandbytes():
    if not PathFinder.find_spec("bitsandbytes", [*sys.path, f"{sys.prefix}/engines"]):
        pytest.skip("needs bitsandbytes")
    done = python(str(ROOT / "benchmarks/fine_tuning.py"), "bytes", "peaks")
    assert done.returncode == 0 and "int8 QLoRA's peak" in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("build", "targets"),
    [(llama, None), (llama, ["q_proj", "v_proj"]), (gpt2, None)],
    ids=["all", "named", "gpt2"],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_by_option_is_the_plan_for_pefts_model(build, targets):
    by_option = rematch.plan(build(), lora=4, lora_targets=targets, **JOB)
    adapted = peft.get_peft_model(build(), peft.LoraConfig(r=4, target_modules=targets or "all-linear"))
    assert by_option.candidates == rematch.plan(adapted, **JOB).candidates
    assert by_option.model.trainable == adapted.get_nb_trainable_parameters()[0]
    by_option.apply(adapted)


def test_the_options_leave_the_model_as_it_was():
    model = peft.get_peft_model(llama(64, 2, attention_bias=True), peft.LoraConfig(r=2))
    before, modules, random = copy.deepcopy(model), list(model.modules()), torch.get_rng_state()
    plan = rematch.plan(model, lora=8, quantize="nf4", loss="fused", optimizer="adamw-8bit", **JOB)
    assert list(model.modules()) == modules and model.peft_config == before.peft_config
    assert torch.equal(random, torch.get_rng_state())
    for old, new in zip(before.parameters(), model.parameters(), strict=True):
        assert torch.equal(old, new) and old.requires_grad == new.requires_grad
    assert plan.model.trainable == rematch.plan(llama(64, 2), lora=8, **JOB).model.trainable
    tokens = torch.arange(8)[None]
    assert torch.equal(before(tokens).logits, model(tokens).logits)


def test_any_module_takes_the_options_and_its_loss_gets_it_unwrapped(stack):
    model = nn.Sequential(*stack(), nn.Linear(64, 10))

    def loss(given, x):
        return given[-1](model[:-1](x)).sum()

    plan = rematch.plan(model, torch.ones(1, 64), loss=loss, lora=2, quantize="int8", gpu="L4", micro_batch=1)
    assert plan.model.trainable == 4 * 2 * 2 * (64 + 256)
    assert plan.model.parameters == plan.model.trainable + sum(each.numel() for each in model.parameters())
    assert plan.model.weight_dtype == "int8 and float32"


def test_a_configs_frozen_weights_have_its_dtype_and_the_plan_says_so(tmp_path):
    config = llama(64, 2).config
    config.dtype = torch.bfloat16
    config.save_pretrained(tmp_path)
    whole, adapted = (plan_source(str(tmp_path), JOB | extra) for extra in ({}, {"lora": 1}))
    assert (whole.model.weight_dtype, adapted.model.weight_dtype) == ("float32", "bfloat16 and float32")
    assert adapted.chosen.memory.weights == pytest.approx(whole.chosen.memory.weights / 2, rel=0.05)
    assert rematch.plan(llama(64, 2).bfloat16(), **JOB).model.weight_dtype == "bfloat16"


def test_a_config_quantised_in_another_way_is_refused(tmp_path):
    config = llama(64, 2).config
    config.quantization_config = {"quant_method": "gptq", "bits": 4}
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"quantised with gptq.*--quantize nf4"):
        plan_source(str(tmp_path), JOB)


def test_dora_on_quantised_weights_holds_more_than_lora():
    def peak(use_dora):
        model = peft.get_peft_model(llama(64, 2), peft.LoraConfig(use_dora=use_dora))
        return rematch.plan(model, quantize="nf4", **JOB).peak_bytes

    assert peak(True) > peak(False)


def test_no_product_of_a_quantised_model_is_kept_by_its_number(squeezed):
    def kept(**options):
        plan = squeezed(llama(), None, 0.6, seq_len=256, lora=4, tflops=0.001, **options)
        return {
            name.partition(".")[0] for block in plan.blocks for each in block.recompute for name in each.keep
        }

    assert "mm" in kept() - kept(quantize="nf4")


def test_a_fused_loss_never_holds_all_the_logits():
    with torch.device("meta"):
        model = llama(64, 2, vocabulary=8192)
    job = JOB | {"seq_len": 2048, "precision": "bf16-true", "optimizer": "sgd"}
    plain, fused = (rematch.plan(model, loss=loss, **job) for loss in (None, "fused"))
    logits = 2 * 2048 * 8192 * 2
    assert plain.chosen.memory.logits > 4 * logits and fused.chosen.memory.logits < logits / 4
    assert fused.chosen.step_flops == pytest.approx(plain.chosen.step_flops, rel=0.001)
    assert fused.notes == ()  # every weight got its gradient


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "nf4", "lora": 4},
        {"attention": "eager", "global_batch": 2},
        {"loss": "fused", "checkpointing": "none"},
    ],
    ids=["qlora", "quadratic", "fused"],
)
def test_the_longest_sequence_fits_and_one_token_more_does_not(options):
    options = {"gpu": "L4", "memory": "80MiB"} | options
    with torch.device("meta"):
        model = llama(
            64, 2, max_position_embeddings=1 << 20, attn_implementation=options.pop("attention", "sdpa")
        )
    plan = rematch.plan(model, seq_len="max", **options)
    assert (
        plan.setup.longest
        and plan.candidates == rematch.plan(model, seq_len=plan.setup.seq_len, **options).candidates
    )
    with pytest.raises(NothingFits):
        rematch.plan(model, seq_len=plan.setup.seq_len + 1, **options)


def test_the_longest_sequence_ends_with_the_models_positions():
    plan = rematch.plan(gpt2(), **JOB | {"seq_len": "max"})
    assert plan.setup.seq_len == 128 and "no more positions" in plan.notes[0]


def test_the_longest_sequence_of_a_batch_function_and_of_a_factory(stack, tmp_path, monkeypatch):
    job = {"gpu": "L4", "memory": "64MiB", "seq_len": "max"}
    by_function = rematch.plan(stack(), lambda size, seq_len: torch.ones(size, seq_len, 64), **job)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("builtins.make_stack", stack, raising=False)
    (tmp_path / "lengths.py").write_text(
        "import torch\ndef build(seq_len):\n    return {'model': make_stack(), 'batch': torch.ones(1, seq_len, 64)}"
    )
    assert plan_source(f"{tmp_path}/lengths.py:build", job).setup.seq_len == by_function.setup.seq_len > 1000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": 0}, "lora must be a positive whole number"),
        ({"lora_targets": ["q_proj"]}, "needs --lora"),
        (
            {"lora": 4, "lora_targets": ["q_proj", "query"]},
            "no layer query for --lora-targets: choose from q_proj",
        ),
        ({"quantize": "fp8"}, "choose from nf4"),
        ({"loss": "chunked"}, "choose from fused"),
        ({"loss": "fused", "lora": 4, "lora_targets": "lm_head"}, "ends in a linear head"),
        ({"seq_len": "longest"}, "seq-len must be"),
        ({"seq_len": "max", "batch": torch.ones(1, 8, dtype=torch.int64)}, "whose length it can set"),
        ({"image_size": 224}, "takes images"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        rematch.plan(llama(64, 1), **JOB | options)

"""Models that are easy to plan wrongly: each gets the right plan, a note or a refusal."""

import json

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import rematch
from plan_cases import llama, lora_llama
from rematch.planner.question.sources import plan_source

X = torch.ones(1, 256, 64)
JOB = {"gpu": "A100", "micro_batch": 2}
TEXT = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
WORDS = TEXT | {"num_key_value_heads": 2, "vocab_size": 512, "bos_token_id": 0, "eos_token_id": 0}
ROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 1e4}}


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers", minversion="5")


@pytest.mark.parametrize(
    ("kind", "text", "vision", "more", "tokens"),
    [
        ("Qwen2_5_VL", ROPE, {"depth": 2, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 64}, {}, 16),
        ("Llava", {}, TEXT | {"image_size": 112, "patch_size": 14}, {"vision_feature_layer": -1}, 64),
        ("Gemma3", {}, TEXT | {"image_size": 112, "patch_size": 14}, {"mm_tokens_per_image": 4}, 4),
    ],
)
def test_a_vision_tower_gets_an_image_or_a_note(transformers, tmp_path, kind, text, vision, more, tokens):
    config = getattr(transformers, f"{kind}Config")(text_config=WORDS | text, vision_config=vision, **more)
    config.image_token_id = 500
    config.save_pretrained(tmp_path)

    def plan(**options):
        return plan_source(str(tmp_path), JOB | {"seq_len": 128} | options)

    with pytest.raises(ValueError, match="give --image-size PIXELS"):
        plan()
    with pytest.raises(ValueError, match=f"takes {tokens} tokens"):
        plan(image_size=112, seq_len=4)
    text_alone, with_images = plan(image_size=0), plan(image_size=112)
    assert "2 of the 4 blocks never ran" in text_alone.doubts[0]
    assert not any("never ran" in each for each in with_images.doubts)
    assert with_images.chosen.memory.optimizer > text_alone.chosen.memory.optimizer


def test_blocks_and_weights_that_the_loss_leaves_out_are_named(stack):
    model = nn.ModuleDict({"used": stack(), "unused": stack(depth=3), "head": nn.Linear(64, 10)})
    plan = rematch.plan(model, X, loss=lambda model, x: model["used"](x).sum(), **JOB)
    assert "3 of the 7 blocks never ran on the planned batch: unused.0 to 2." in plan.doubts[0]
    assert "650 trainable parameters, such as head.weight, got no gradient" in plan.doubts[1]
    assert "The peak could be higher. 3 of the 7" in " ".join(str(plan).partition("\n\n")[0].split())
    assert rematch.plan(stack(), X, **JOB).doubts == ()


@pytest.mark.parametrize("untied", [False, True])
@pytest.mark.parametrize("kind", ["T5", "MT5"])
def test_the_parameters_are_those_that_loading_gives(transformers, tmp_path, kind, untied):
    config = getattr(transformers, f"{kind}Config")(vocab_size=512, d_model=32, d_ff=32, num_layers=1)
    config.decoder_start_token_id = 0
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if untied:
        model.lm_head.weight = nn.Parameter(torch.randn(512, 32))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path).num_parameters()
    assert loaded == model.num_parameters()
    assert plan_source(str(tmp_path), JOB | {"seq_len": 8}).model.parameters == loaded

    (tmp_path / "model.safetensors").unlink()  # the config alone, as the hub's flan-t5 has it
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tie_word_embeddings": not untied}))
    assert plan_source(str(tmp_path), JOB | {"seq_len": 8}).model.parameters == loaded


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("precision", ["bf16-mixed", "32-true"])
def test_a_checkpoint_inside_a_block_is_recomputed_with_the_cards_kernels(reentrant, precision):
    class Block(nn.Module):
        def __init__(self, inside):
            super().__init__()
            self.linear, self.inside = nn.Linear(64, 64), inside

        def attend(self, x):
            x = F.rms_norm(x, (64,))[:, None]
            return F.dropout(F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), 0.1)[:, 0].softmax(-1)

        def forward(self, x):
            x = self.linear(x)
            return checkpoint(self.attend, x, use_reentrant=reentrant) if self.inside else self.attend(x)

    def peak(inside):
        model = nn.Sequential(*(Block(inside) for _ in range(6)))
        return rematch.plan(model, torch.ones(1, 8192, 64), precision=precision, **JOB).peak_bytes

    assert peak(True) < peak(False) < 2 * 8192**2 * 2  # no scores were formed
    assert not torch.is_autocast_enabled("cuda")


@pytest.mark.parametrize("how", ["whole", "in place", "each block", "forward"])
def test_a_compiled_model_is_planned_as_eager_with_a_note(stack, squeezed, how):
    model, eager = stack(), squeezed(stack(), X)
    if how == "whole":
        model = torch.compile(model)
    elif how == "in place":
        model[0].compile()
    elif how == "each block":
        model = nn.Sequential(*map(torch.compile, model))
    else:
        model.forward = torch.compile(model.forward)
    plan = squeezed(model, X)
    assert (plan.candidates, plan.blocks) == (eager.candidates, eager.blocks)
    assert ["of eager code" in " ".join(each.notes) for each in (eager, plan)] == [False, True]


@pytest.fixture
def one_rank():
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_other_kinds_of_parallelism_are_refused(stack, one_rank):
    from torch.distributed.pipelining import PipelineStage
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    def exchanging(model, x):
        dist.all_to_all_single(torch.empty_like(x), x)
        return model(x).sum()

    # torch 2.5 needs an example of a stage's input.
    example = {} if torch.__version__ >= "2.6" else {"input_args": torch.randn(1, 8, 64)}
    mapped, split = stack(), stack()
    parallelize_module(split[0].mlp[0], one_rank, ColwiseParallel())
    mapped.hf_device_map = {"0": 0, "1": 1}
    for model, loss in (
        (split, None),
        (PipelineStage(stack(), 0, 1, torch.device("cpu"), **example), None),
        (mapped, None),
        (stack(), exchanging),
    ):
        with pytest.raises(ValueError, match="tensor, pipeline and context parallelism cannot be planned"):
            rematch.plan(model, X, loss=loss, **JOB)


@pytest.mark.parametrize(
    ("build", "expected"), [(llama, {"gate_proj"}), (lora_llama, {"q_proj.lora_A", "gate_proj"})]
)
def test_kept_results_have_the_users_names(transformers, squeezed, build, expected):
    model, names = build(), set()
    for share in 0.15, 0.4, 0.7:
        for region in (
            each
            for block in squeezed(model, None, share, seq_len=256, precision="bf16-true", tflops=0.01).blocks
            for each in block.recompute
        ):
            assert len(set(region.keep_names)) == len(region.keep)
            names |= set(region.keep_names)
    layers = {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    assert expected <= names and {name.partition(".")[0] for name in names} <= layers | {"attention"}


def test_a_kept_result_is_the_one_of_that_name(stack, squeezed):
    regions = [
        each
        for block in squeezed(stack(dropout=0.1), X, 0.6, tflops=0.001).blocks
        for each in block.recompute
    ]
    assert {pair for each in regions for pair in zip(each.keep, each.keep_names, strict=True)} >= {
        ("mm.0", "mlp.0")
    }

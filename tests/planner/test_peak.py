"""Predicted peaks against the allocator's events in real steps."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from plan_cases import CASES, Case, check, llama, measured_peak, tokens
from processes import ROOT, finish, start


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers", minversion="5")


def assert_sound(rows):
    assert rows
    for row in rows:
        assert row["checkpointed"]
        assert row["predicted"] == pytest.approx(row["measured"], rel=0.03)
        assert row["measured"] <= row["budget"]
        assert row["unequal"] == []


@pytest.mark.parametrize("name", ["Llama", "GPT-2", "ViT", "ResNet"])
def test_common_architectures(name, transformers):
    """benchmarks/plan_memory.py runs each at three budgets, and at twice this micro-batch."""
    case = dataclasses.replace(CASES[name], micro_batch=CASES[name].micro_batch // 2)
    assert_sound(check(case, (0.25, 0.75) if name == "Llama" else (0.5,)))


@pytest.mark.parametrize(
    "options", [{"precision": "bf16-mixed"}, {"precision": "bf16-true", "global_batch": 8}]
)
def test_precisions_and_accumulation(options, transformers):
    onednn = []

    def build():
        model = llama(64, 3, 128)  # narrow, because many CPUs multiply bfloat16 very slowly
        model.register_forward_hook(lambda *_: onednn.append(torch.backends.mkldnn.enabled))
        return model

    assert_sound(check(Case(build, tokens(64, 128), 4), (0.4,), **options))
    assert set(onednn) == {False}, "oneDNN's scratch memory would make the peak depend on the processor"
    assert torch.backends.mkldnn.enabled


def test_frozen_weights(transformers):
    pytest.importorskip("peft")
    assert_sound(check(dataclasses.replace(CASES["Llama, LoRA"], micro_batch=2), (0.4,)))


def mixtral(transformers):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_local_experts": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=128, **sizes, **heads))


def t5(transformers):
    sizes = {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=128, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.parametrize("build", [mixtral, t5])
def test_experts_and_encoder_decoder(build, transformers):
    if build is mixtral and not hasattr(torch.nn.functional, "grouped_mm"):
        pytest.skip("without grouped_mm, the experts' shapes depend on the data")
    assert_sound(check(Case(lambda: build(transformers), tokens(128, 128), 4), (0.4,)))


def test_a_peak_in_the_optimizer_step(transformers):
    case = Case(CASES["Llama"].build, tokens(4, 512), 1)
    plan = case.plan()
    assert plan.chosen.memory.activations < 0.01 * plan.peak_bytes
    assert plan.peak_bytes == pytest.approx(measured_peak(case, plan), rel=0.03)


RANKS = """
import json, os, pathlib, sys, torch.distributed as dist
from plan_cases import Case, Encoder, check, tokens

dist.init_process_group("gloo", pathlib.Path("store").resolve().as_uri(), rank=int(sys.argv[1]), world_size=2)
case, rows = Case(Encoder, tokens(64, 128), 4), []
for options in JOBS:
    rows += check(case, (0.4,), devices=2, **options)
pathlib.Path(f"rows{dist.get_rank()}.json").write_text(json.dumps(rows))
dist.barrier()
os._exit(0)  # After the profiler has run, gloo's threads sometimes abort an orderly exit.
"""


def test_two_real_ranks(tmp_path):
    jobs = [{"strategy": "fsdp", "global_batch": 16}, {"strategy": "fsdp", "precision": "bf16-mixed"}]
    jobs += [{"strategy": "fsdp2"}, {"strategy": "ddp"}]
    if torch.__version__ < "2.13":
        pytest.skip("FSDP's buffers on CPU ranks are modelled as torch 2.13 allocates them")
    (tmp_path / "ranks.py").write_text(RANKS.replace("JOBS", repr(jobs)))
    env = {"PYTHONPATH": f"{ROOT / 'src'}:{ROOT / 'benchmarks'}"}
    ranks = [start("ranks.py", rank, cwd=tmp_path, env=env) for rank in range(2)]
    with ThreadPoolExecutor() as pool:
        finished = list(pool.map(finish, ranks))
    for rank, done in enumerate(finished):
        assert done.returncode == 0, done.stdout
        rows = json.loads((tmp_path / f"rows{rank}.json").read_text())
        assert len(rows) == len(jobs)
        assert_sound(rows)

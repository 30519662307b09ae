"""Predictions for fine-tuning, against real bitsandbytes on a CPU and against published GPU figures.

    python benchmarks/fine_tuning.py [bytes] [peaks] [published] [longest]
    PYTHONPATH=build/litgpt python benchmarks/fine_tuning.py litgpt    (installed as plan_published.py says)

`bytes` and `peaks` need bitsandbytes, installed or in the folder that `make` puts it in. It exits 1 past these
errors: 1% in bytes, 5% in a CPU's peak, 10% in a published peak, or 60 s for the longest sequence.
"""

import gc
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

sys.path.append(str(Path(sys.prefix) / "engines"))
os.environ["HF_HUB_OFFLINE"] = "1"  # or bitsandbytes asks the hub for a kernel

import peft
import torch
import transformers
from torch import nn

import rematch
from harness import machine, peak_bytes
from plan_cases import llama, tokens
from rematch.planner.question.sources import plan_source

KINDS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nf4-dq": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}
BATCH = tokens(256, 512)
ON_CPU = {"gpu": "cpu", "micro_batch": 4, "memory": "1TiB", "headroom": 0}
#                 kind, layers, width, heads, key-value heads, MLP, vocabulary, positions
SIZES = {
    "Mistral 7B": ("Mistral", 32, 4096, 32, 8, 14336, 32000, 32768),
    "Llama 2 7B": ("Llama", 32, 4096, 32, 32, 11008, 32000, 4096),
    "Llama 3 8B": ("Llama", 32, 4096, 32, 8, 14336, 128256, 131072),
}


class Row(NamedTuple):
    name: str
    real: float
    predicted: float
    tolerance: float


def loaded(folder: str, kind: str) -> nn.Module:
    """QLoRA as peft's guide sets it up."""
    config = transformers.BitsAndBytesConfig(**KINDS[kind])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )
    model = peft.prepare_model_for_kbit_training(model, False)
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train()


def bytes_in(value: Any, seen: set[int]) -> int:
    """Of all the tensors in bitsandbytes' objects, each storage once."""
    if isinstance(value, dict | list):
        return sum(bytes_in(each, seen) for each in (value.values() if isinstance(value, dict) else value))
    own = 0
    if isinstance(value, torch.Tensor) and (storage := value.untyped_storage()).data_ptr() not in seen:
        seen.add(storage.data_ptr())
        own = storage.nbytes()
    if type(value).__module__.startswith("bitsandbytes"):
        own += bytes_in({name: each for name, each in vars(value).items() if name != "module"}, seen)
    return own


def weight_bytes(model: nn.Module) -> int:
    states = [vars(each).get("state") for each in model.modules()]
    return bytes_in([*model.parameters(), *model.buffers(), *states], set())


def exact_bytes() -> Iterator[Row]:
    import bitsandbytes

    plain = llama(256, 2)
    with tempfile.TemporaryDirectory() as folder:
        plain.save_pretrained(folder)
        for kind in KINDS:
            real = loaded(folder, kind)
            by_option = rematch.plan(plain, BATCH, quantize=kind, lora=8, **ON_CPU)
            yield Row(f"{kind} weights, by option", weight_bytes(real), by_option.chosen.memory.weights, 0.01)
            from_model = rematch.plan(real, BATCH, **ON_CPU)
            yield Row(
                f"{kind} weights, real model", weight_bytes(real), from_model.chosen.memory.weights, 0.01
            )
            real.config.save_pretrained(f"{folder}/{kind}")
            from_config = plan_source(f"{folder}/{kind}", ON_CPU | {"lora": 8, "seq_len": 256})
            yield Row(
                f"{kind} weights, saved config", weight_bytes(real), from_config.chosen.memory.weights, 0.01
            )
            for plan in by_option, from_model, from_config:
                plan.apply(real)  # which refuses another model than the planned one

    optimizer = bitsandbytes.optim.AdamW8bit(plain.parameters())
    plain(**BATCH(1)).loss.backward()
    optimizer.step()
    state = bytes_in(list(optimizer.state.values()), set())
    for name, maker in ("by option", "adamw-8bit"), ("real optimizer", bitsandbytes.optim.AdamW8bit):
        plan = rematch.plan(plain, BATCH, optimizer=maker, **ON_CPU)
        yield Row(f"8-bit AdamW's state, {name}", state, plan.chosen.memory.optimizer, 0.01)


def cpu_peaks() -> Iterator[Row]:
    """A plan made by option, for half way between no and full checkpointing, trains the real model."""
    plain = llama(256, 4)
    with tempfile.TemporaryDirectory() as folder:
        plain.save_pretrained(folder)
        for kind in "nf4", "int8":
            options = ON_CPU | {"quantize": kind, "lora": 8}
            none, full = (each.peak_bytes for each in rematch.plan(plain, BATCH, **options).stock)
            plan = rematch.plan(plain, BATCH, **options | {"memory": (none + full) // 2})
            model = plan.apply(loaded(folder, kind))
            gc.collect()
            measured = weight_bytes(model) + peak_bytes(two_steps(model))
            yield Row(f"{kind} QLoRA's peak under a plan", measured, plan.peak_bytes, 0.05)


def two_steps(model: nn.Module) -> Callable[[], None]:
    def train() -> None:
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
        for _ in range(2):
            model(**BATCH(4)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


def config(name: str) -> Any:
    kind, layers, width, heads, groups, inner, vocabulary, positions = SIZES[name]
    return getattr(transformers, f"{kind}Config")(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=heads,
        num_key_value_heads=groups,
        intermediate_size=inner,
        vocab_size=vocabulary,
        max_position_embeddings=positions,
        sliding_window=None,
        dtype="bfloat16",
    )


class InPlaceLoss(torch.autograd.Function):
    """A cross-entropy kernel that writes the gradient over the logits."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(logits)
        return logits.sum()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return ctx.saved_tensors[0].mul_(gradient)


def fms_loss(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """fms-acceleration's "fast loss": the logits are widened and shifted, and then go to such a kernel."""
    logits = model(input_ids=batch["input_ids"]).logits.float()
    return InPlaceLoss.apply(logits[:, :-1].contiguous())


def published() -> Iterator[Row]:
    """Peaks allocated on A100s. The last is litgpt's, from `tutorials/resource-tables.md`. The others are
    fms-acceleration's, from `scripts/benchmarks/refs/`."""
    fms = {"lora": 16, "lora_targets": ["q_proj", "k_proj", "v_proj", "o_proj"], "checkpointing": "full"}
    fms |= {"micro_batch": 4, "seq_len": 4096}
    half = fms | {"precision": "bf16-true"}
    litgpt = {"lora": 8, "lora_targets": ["q_proj", "v_proj"], "checkpointing": "none"}
    litgpt |= {"micro_batch": 1, "seq_len": 1304}
    for name, job, options, peak in (
        ("Mistral 7B", "QLoRA", fms | {"quantize": "nf4"}, 20.67e9),
        ("Llama 3 8B", "LoRA, in-place loss", half | {"loss": fms_loss}, 37.64e9),
        ("Llama 3 8B", "LoRA, fused loss", half | {"loss": "fused"}, 24.91e9),
        ("Llama 3 8B", "QLoRA, fused loss", half | {"loss": "fused", "quantize": "nf4"}, 14.41e9),
        ("Llama 2 7B", "QLoRA", litgpt | {"quantize": "nf4"}, 14.14e9),
    ):
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config(name))
        yield Row(f"{name}, {job}", peak, rematch.plan(model, gpu="A100-80GB", **options).peak_bytes, 0.1)


def litgpts_own_model() -> Iterator[Row]:
    """The last published row again, like for like. Its bitsandbytes, 0.41, held each 4-bit layer's input."""
    import litgpt.lora

    from plan_published import lora_loss

    def holding_inputs(model: nn.Module, tokens: torch.Tensor) -> tuple[Any, ...]:
        inputs = []
        for layer in (each for each in model.modules() if type(each).__name__ == "Linear4bit"):
            layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
        return *lora_loss(model, tokens), inputs

    with torch.device("meta"):
        adapters = {"lora_r": 8, "lora_dropout": 0.05, "lora_query": True, "lora_value": True}
        model = litgpt.lora.GPT.from_name("Llama-2-7b-hf", **adapters)
        litgpt.lora.mark_only_lora_as_trainable(model)
        model.max_seq_length = 1304
    job = {"gpu": "A100", "precision": "bf16-true", "checkpointing": "none", "quantize": "nf4"}
    for name, loss, tolerance in (
        ("today's bitsandbytes", lora_loss, math.inf),
        ("inputs held", holding_inputs, 0.1),
    ):
        plan = rematch.plan(model, loss=loss, seq_len=1304, micro_batch=1, global_batch=128, **job)
        yield Row(f"litgpt's model, {name}", 14.14e9, plan.peak_bytes, tolerance)


def longest_sequences() -> bool:
    """The whole command, imports included. Whether each answered in time."""
    flags, in_time = "--gpu L4 --quantize nf4 --lora 16 --seq-len max", True
    print(f"Llama 3.1 8B, {flags}; {machine()}")
    with tempfile.TemporaryDirectory() as folder:
        config("Llama 3 8B").save_pretrained(folder)
        command = [
            sys.executable,
            "-m",
            "rematch",
            "plan",
            "--model",
            folder,
            "--json",
            f"{folder}/plan.json",
        ]
        for more in "", "--precision bf16-true", "--loss fused", "--precision bf16-true --loss fused":
            process = subprocess.Popen([*command, *flags.split(), *more.split()], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise SystemExit("planning failed")
            seconds, length = usage.ru_utime + usage.ru_stime, rematch.Plan.load(command[-1]).setup.seq_len
            print(f"{more or 'as it is':40}{length:9,} tokens{seconds:7.1f} s of CPU", flush=True)
            in_time &= seconds < 60
    return in_time


def main(parts: list[str]) -> None:
    tables = {"bytes": exact_bytes, "peaks": cpu_peaks, "published": published, "litgpt": litgpts_own_model}
    parts = parts or ["bytes", "peaks", "published", "longest"]
    if not set(parts) <= {*tables, "longest"}:
        raise SystemExit(__doc__)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    passed = True
    print(f"{'bytes':40}{'real':>16}{'predicted':>16}")
    for row in (row for name, table in tables.items() if name in parts for row in table()):
        error = row.predicted / row.real - 1
        print(f"{row.name:40}{row.real:16,.0f}{row.predicted:16,.0f}{error:+8.2%}", flush=True)
        passed &= abs(error) <= row.tolerance
    if "longest" in parts:
        passed &= longest_sequences()
    if not passed:
        raise SystemExit("a figure is past its limit")


if __name__ == "__main__":
    main(sys.argv[1:])

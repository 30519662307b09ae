"""Each hint is the result of the command that it names."""

import argparse
import re

import pytest

from rematch import Plan
from rematch.cli import plan as command
from rematch.planner.display.text import size, speed_range


@pytest.fixture
def run(tmp_path, monkeypatch):
    from rematch.planner.answer import advice
    from rematch.planner.answer import flow as answer

    transformers = pytest.importorskip("transformers", minversion="5")
    pytest.importorskip("peft")
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "vocab_size": 4096}
    transformers.LlamaConfig(num_hidden_layers=3, dtype="bfloat16", **sizes).save_pretrained(tmp_path)

    def planned(flags, hints=False):
        monkeypatch.setattr(
            answer, "advise", advice.advise if hints else lambda *_: []
        )  # a hint's own are not needed
        parser, file = argparse.ArgumentParser(), tmp_path / "plan.json"
        command.add_arguments(parser)
        status = command.run(parser.parse_args(f"--model {tmp_path} --gpu L4 --json {file} {flags}".split()))
        assert status in (0, 1)
        return Plan.load(file)

    return planned


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--seq-len 2048 --micro-batch 2 --memory 1200MiB --checkpointing none",
            r"--checkpointing auto --optimizer \S+ .*fits",
        ),
        ("--seq-len 2048 --micro-batch 2 --memory 1600MiB --checkpointing none", r"--seq-len \d+ .*fits"),
        ("--seq-len 512 --devices 16 --global-batch 256 --memory 240MiB", r"^--sync-every-batch .*fits"),
        ("--seq-len 256 --memory 150MiB --global-batch 2", r"--lora 16 --quantize nf4 .*fits"),
        ("--seq-len max --memory 400MiB", r"--lora 16 would take"),
    ],
    ids=["no checkpointing", "shorter", "sharded", "adapters", "longest"],
)
def test_every_hint_is_what_its_options_give(run, flags, expected):
    refusal = run(flags, hints=True)
    assert not refusal.chosen.fits
    assert re.search(expected, "\n".join(refusal.notes), re.MULTILINE), refusal.notes
    for hint in (each for each in refusal.notes if each.startswith("--")):
        named, _, claim = hint.partition(" would ")
        plan = run(f"{flags} {named}")
        verdict = (
            f"fits. Predicted: {' to '.join(speed_range(plan, plan.chosen))} tokens/s"
            if plan.chosen.fits
            else "is still too much"
        )
        least = min(plan.peak_bytes, *(point.peak_bytes for point in plan.stock))
        if "none" in f"{flags} {named}".split() and "auto" not in named:
            least = min(row.peak_bytes for row in plan.candidates)
        assert claim == (
            f"take sequences of {plan.setup.seq_len:,} tokens."
            if plan.setup.longest
            else f"need {size(least if plan.chosen.fits else plan.peak_bytes)}, which {verdict}."
        )
    number, unit = re.search(r"needs a device with ([\d,.]+) (\w+)", "\n".join(refusal.notes)).groups()
    assert run(f"{flags} --memory {number.replace(',', '')}{unit}").chosen.fits

"""`--micro_batch_size auto` and `--activation_checkpointing auto` or `fit`."""

import re

import pytest
import torch
from forked import column, train

import rematch
from config import MODELS
from model import blueprint, job, tiny_llama_1b

SHOW_PASSES = """
import model, torch
def shown(forward):
    def wrapper(self, x, *others):
        if torch.is_grad_enabled() and type(x) is torch.Tensor and not x.is_meta:
            print(f"part of {len(x)}\\n", end="")
        return forward(self, x, *others)
    return wrapper
for part in (model.RMSNorm, model.Attention, model.SwiGLU):
    part.forward = shown(part.forward)
"""
PARTS = 9  # in one forward pass of micro: 5 norms, 2 attentions and 2 MLPs


def batch_sizes(printed):
    """The micro-batch of each call of a part in training, on all ranks, recomputations included."""
    return [
        int(size) for size in re.findall(r"^part of (\d+)$", printed.partition("Model: ")[2], re.MULTILINE)
    ]


@pytest.mark.parametrize("ranks", [1, 2])
def test_with_room_nothing_is_recomputed_and_the_planned_micro_batch_is_used(tmp_path, two_ranks, ranks):
    options = "--micro_batch_size=auto", "--activation_checkpointing=auto", "--memory=1GiB", "--max_steps=2"
    printed = train(tmp_path, *options, ranks=ranks, before=SHOW_PASSES)
    planned = int(re.search(r"Use micro-batch (\d+)", printed)[1])
    assert batch_sizes(printed) == [planned] * (2 * 8 // planned * PARTS)
    assert column(tmp_path) == pytest.approx(column(two_ranks)[:2], rel=1e-5)


def test_a_tight_budget_recomputes_and_changes_no_bit(tmp_path):
    sizes = {"gpu": "cpu", "devices": 2, "global_batch": 8, "micro_batch": 4, "precision": "32-true"}
    peaks = [
        rematch.plan(**job(blueprint(MODELS["micro"]), 128), checkpointing=choice, **sizes).peak_bytes
        for choice in ("none", "full")
    ]
    options = "--context=128", "--micro_batch_size=4", "--max_steps=2"
    budget = f"--memory={sum(peaks) / 2 / 0.9 / 2**20:.2f}MiB"
    printed = train(
        tmp_path / "auto", *options, "--activation_checkpointing=auto", budget, ranks=2, before=SHOW_PASSES
    )
    train(tmp_path / "none", *options, "--activation_checkpointing=none", ranks=2)
    assert len(batch_sizes(printed)) > 2 * 2 * PARTS
    assert column(tmp_path / "auto") == column(tmp_path / "none")


def test_fit_keeps_what_there_is_room_for_and_changes_no_bit(tmp_path, two_ranks):
    printed = train(tmp_path, "--activation_checkpointing=fit", "--max_steps=4", ranks=2)
    assert int(re.search(r"--memory had a peak .* kept (\d+)%", printed)[1]) >= 50
    assert column(tmp_path) == column(two_ranks)[:4]


def test_when_nothing_fits_the_run_stops_with_the_planners_advice(tmp_path):
    printed = train(tmp_path / "out", "--micro_batch_size=auto", "--memory=1MiB", ranks=2, status=1)
    assert printed.count("error: no plan") == 1 and "Traceback" not in printed
    assert not (tmp_path / "out").exists()


def test_the_factory_gives_the_planner_the_published_model():
    with torch.device("meta"):
        arguments = tiny_llama_1b()
    plan = rematch.plan(**arguments, gpu="A40", devices=8, micro_batch=8, checkpointing="full")
    assert plan.model.parameters == 1_100_048_384 and len(plan.blocks) == 22

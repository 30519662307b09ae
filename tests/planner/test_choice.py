"""Which micro-batch and checkpointing are chosen, and what is said when nothing fits."""

import itertools
import pickle
import random
import re
from dataclasses import replace

import pytest
import torch
from torch import nn

import rematch
from rematch.planner import NothingFits
from rematch.report.text import size

X = torch.empty(1, 2048, 1024, device="meta")


@pytest.fixture
def model(stack):
    with torch.device("meta"):
        return stack(width=1024)


def test_the_solver_matches_an_exhaustive_search(stack):
    from rematch.planner.choose import menus, search
    from rematch.planner.machine import hardware
    from rematch.planner.measure.driver import StepDriver
    from rematch.planner.measure.optimizers import Update
    from rematch.planner.model import steps
    from rematch.planner.predict.prediction import Prediction
    from rematch.planner.question import job
    from rematch.planner.question.options import Checkpointing

    model = nn.Sequential(*stack(depth=1), *stack(depth=2, dropout=0.1))
    device, setup = hardware.from_table("A40"), job.read_job(1, None, "32-true", True, None)
    batch = steps.batch_maker(model, torch.empty(1, 4096, 64), None)
    driver = StepDriver(model, dict(model.named_children()), batch, steps.default_loss, True)
    prediction = Prediction(driver.record(8, setup.dtypes), 8, setup, device, Update("none", 0, 0, 0.0))

    def outcome(choices):
        return int(prediction.total(choices).max()), prediction.candidate(choices, 0).recompute_seconds

    every = [outcome(each) for each in itertools.product(*menus.menus(prediction.activations, True))]
    peaks = sorted({peak for peak, _ in every})
    assert len(peaks) > 5
    for limit in peaks:
        peak, seconds = outcome(search.best_choices(prediction, Checkpointing.AUTO, limit + 4096))
        assert peak <= limit + 4096
        assert seconds <= 1.005 * min(cost for held, cost in every if held <= limit)


@pytest.mark.parametrize("seed", range(6))
def test_no_plan_is_slower_than_a_stock_choice_or_than_one_with_less_memory(stack, squeezed, seed):
    """Small batches on a fast card wait for the host, which keeping an op's result burdens."""
    rng = random.Random(seed)
    width, gpu = rng.choice([128, 512, 2048]), rng.choice(["H100", "A100", "L4"])
    with torch.device("meta"):
        model, batch = stack(width, rng.randint(3, 8), dropout=0.1), torch.empty(1, 4096 >> seed % 3, width)
    shares = sorted(rng.random() for _ in range(4))
    plans = [squeezed(model, batch, share, gpu=gpu, precision="bf16-mixed") for share in shares]
    for plan in plans:
        fitting = [point for point in plan.stock if point.peak_bytes <= plan.setup.limit_bytes]
        assert plan.step_seconds <= min(point.step_seconds for point in fitting)
    for smaller, larger in itertools.pairwise(plans):
        assert larger.step_seconds <= 1.002 * smaller.step_seconds  # the solver's gap


def test_the_answer_comes_first_and_a_float32_job_hears_of_faster_arithmetic(model):
    text = str(rematch.plan(model, X, gpu="A100", micro_batch=8, precision="32-true"))
    assert text.startswith("Use micro-batch 8.")
    assert (
        len(re.findall(r"(TF32|bfloat16).{0,80} would be \d+\.\d times as fast", " ".join(text.split()))) == 2
    )


def test_hints_show_their_margin_and_none_breaks_training(model):
    options = {"gpu": "RTX3090", "micro_batch": 16, "precision": "16-mixed", "headroom": 0}
    none, full = rematch.plan(model, X, **options).stock
    with pytest.raises(NothingFits) as refusal:
        rematch.plan(
            model, X, memory=(none.peak_bytes + full.peak_bytes) // 2, checkpointing="none", **options
        )
    assert f"--checkpointing auto would need {size(full.peak_bytes)}, which fits" in str(refusal.value)
    assert "--precision bf16-true" in str(refusal.value) and " 16-true" not in str(refusal.value)


def test_when_nothing_fits_the_smallest_peak_is_the_smallest(model):
    def least(**options):
        with pytest.raises(NothingFits) as refusal:
            rematch.plan(model, X[:, :64], gpu="A100", global_batch=4, memory="64MiB", **options)
        return refusal.value.plan.peak_bytes

    assert least() == min(least(micro_batch=size) for size in (1, 2, 4))


def test_less_memory_never_recomputes_less(model, squeezed):
    plans = [squeezed(model, X, share) for share in (0, 0.3, 0.6, 1)]
    assert all(plan.peak_bytes <= plan.setup.memory_bytes for plan in plans)
    seconds = [plan.chosen.recompute_seconds for plan in plans]
    assert seconds[0] > seconds[1] > seconds[2] > seconds[3] == 0
    whole = squeezed(model, X, 0.6, checkpointing="whole-blocks").chosen
    assert whole.blocks_partly_recomputed == 0 and whole.recompute_seconds > seconds[2]


def test_a_slow_interconnect_makes_checkpointing_worth_a_larger_micro_batch(model):
    job = {"gpu": "A40", "devices": 8, "global_batch": 128, "memory": "1GiB"}
    fast, slow = (rematch.plan(model, X, interconnect=link, **job) for link in ("nvlink", 0.5))
    assert slow.micro_batch > fast.micro_batch
    assert slow.chosen.recompute_seconds > fast.chosen.recompute_seconds
    for plan in fast, slow:
        assert plan.micro_batch * plan.accumulation * 8 == 128
        assert plan.step_seconds <= 1.04 * min(each.step_seconds for each in plan.candidates if each.fits)


def test_a_gain_within_the_error_is_not_worth_memory(model):
    plan = rematch.plan(model, X, gpu="A40", global_batch=64)
    fastest = min(plan.candidates, key=lambda each: each.step_seconds)
    assert fastest.fits and fastest.step_seconds < plan.step_seconds < 1.04 * fastest.step_seconds
    assert plan.peak_bytes < 0.5 * fastest.peak_bytes
    assert plan.micro_batch > 1, "the smallest is slower by more than the error"
    assert re.search(
        rf"Micro-batch {fastest.micro_batch}, at .* faster. That is within the model's error", str(plan)
    )


def test_of_equal_speeds_and_peaks_the_one_that_recomputes_least_is_taken(model):
    from rematch.planner.choose.preference import preferred

    plan = rematch.plan(model, X, gpu="A40", micro_batch=8, checkpointing="full")
    lighter = replace(plan.chosen, peak_bytes=plan.peak_bytes + 1000, recompute_seconds=0.0)
    assert preferred([plan.chosen, lighter], plan.peak_bytes + 1000) is lighter


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
def test_no_sync_keeps_whole_gradients_and_communicates_less(model, strategy):
    job = {"gpu": "A40", "devices": 8, "global_batch": 256, "micro_batch": 8, "interconnect": 0.1}
    waiting, syncing = (
        rematch.plan(model, X, strategy=strategy, precision="32-true", no_sync=no_sync, **job).chosen
        for no_sync in (True, False)
    )
    size = sum(each.nbytes for each in model.parameters())
    assert waiting.memory.weights == size / 8
    assert waiting.peak_bytes - syncing.peak_bytes == pytest.approx(size * 7 / 8, rel=0.01)
    assert waiting.communication_seconds < syncing.communication_seconds


def test_the_advice_when_nothing_fits_is_true(model):
    job = {"gpu": "A40", "memory": "560MiB", "headroom": 0, "global_batch": 8}
    with pytest.raises(NothingFits, match=r"Nothing fits.* MiB over the budget of 560.0 MiB") as raised:
        rematch.plan(model, X, **job)
    advice = str(pickle.loads(pickle.dumps(raised.value)))
    assert re.search(r"--precision bf16-true would need .* which fits", advice)
    assert rematch.plan(model, X, precision="bf16-true", **job).chosen.fits
    devices = int(re.search(r"--devices (\d+) --strategy fsdp --sync-every-batch", advice)[1])
    assert rematch.plan(model, X, devices=devices, no_sync=False, **job).chosen.fits
    with pytest.raises(ValueError, match="cannot be applied"):
        raised.value.plan.apply(model)


def test_overrides_replace_the_table(model):
    def seconds(**rates):
        return rematch.plan(model, X, gpu="nvidia rtx 4090", micro_batch=8, **rates).step_seconds

    assert seconds(tflops=1, bandwidth=10) == pytest.approx(2 * seconds(tflops=2, bandwidth=20), rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "B9000"}, "unknown GPU 'B9000': choose from A40"),
        ({"gpu": "cuda:99"}, "no cuda:99 device"),
        ({"memory": "44"}, "give bytes, or a unit"),
        ({"memory": "44 gigs"}, "write it like 44GiB"),
        ({"headroom": 10}, "such as 0.1 or 10%"),
        ({"devices": 0}, "devices must be a positive whole number"),
        ({"devices": 3, "global_batch": 8}, "cannot be split evenly over 3"),
        ({"global_batch": 8, "micro_batch": 3}, "does not divide"),
        ({"strategy": "fsdp"}, "does not go with 1 device"),
        ({"precision": "bf16"}, "choose from 32-true, bf16-mixed, bf16-true"),
        ({"optimizer": "lion"}, "unknown optimizer"),
        ({"interconnect": "wifi"}, "pcie, nvlink"),
        ({"tflops": float("nan")}, "tflops must be a positive number"),
        ({"blocks": ["Blok"]}, "holds no Blok; its commonest classes are Sequential, Layer"),
        ({"batch": None}, "cannot tell what the model takes"),
        ({"batch": torch.empty(1, 3)}, "The batch was torch.Size([1, 3])"),
        ({"loss": lambda model, x: model(x)}, "must return a scalar"),
    ],
)
def test_bad_settings_name_their_cause(model, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        rematch.plan(model, **{"batch": X, "gpu": "A40"} | options)

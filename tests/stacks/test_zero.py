"""ZeRO's three stages on two real ranks, with DeepSpeed's checkpointing and torch's. zero_jobs.py runs the jobs."""

import pytest

from stacks.engine_jobs import needs

pytestmark = needs("deepspeed")

# Under stage 3, DeepSpeed's `non_reentrant_checkpoint` fails by itself.
ENGINES = {1: ("deepspeed", "torch"), 2: ("deepspeed", "deepspeed hooks", "torch reentrant")}
ENGINES[3] = ("deepspeed", "torch", "torch reentrant")
LOOPS = [
    (stage, anneals, engine) for stage in ENGINES for anneals in (False, True) for engine in ENGINES[stage]
]
TRAINERS = [(2, "torch"), (3, "torch"), (3, "torch reentrant")]
BUDGETED = {
    (2, "torch"): "kept 50%",
    (2, "none"): "kept 50%",
    (2, "deepspeed"): "has nothing to keep",
    (3, "torch"): "has nothing to keep",
    (3, "none"): "adds no checkpoints",
}


@pytest.fixture(scope="module")
def results(results_of):
    return results_of("stacks.zero_jobs")


@pytest.mark.parametrize(("stage", "anneals", "engine"), LOOPS)
def test_a_loop(stage, anneals, engine, results):
    stock, repaired, more_gathered, told, report = results[stage, anneals, engine]
    assert (bool(stock), repaired) == (anneals, [])
    assert more_gathered <= 0
    assert [one.cause for one in report.findings] == ["module-state"] * anneals, str(report)
    assert report.regions_checked == 12 and ("scale" in told if anneals else told == "")


@pytest.mark.parametrize("case", BUDGETED, ids=str)
def test_a_memory_budget(case, results):
    faults, told = results[("memory", *case)]
    assert faults == [] and told.count(BUDGETED[case]) == 1, told


@pytest.mark.parametrize(("stage", "engine"), TRAINERS)
def test_a_trainer_with_lora(stage, engine, results):
    stock, repaired, more_gathered, told, report = results[stage, engine]
    assert (stock, repaired, told, report.errors) == ([], [], "", [])
    assert more_gathered <= 0 and report.regions_checked == 8

"""DDP, FSDP1, FSDP2, DTensors, accelerate and Lightning, each on two real ranks. ranks.py runs the jobs."""

import pytest

from stacks import ranks

REPAIRED = {
    "ddp unused": ("ready only once", "reentrant", "reentrant"),
    "ddp batch norm": ("running_mean", "repeated-side-effect", "running_mean"),
    "fsdp1 batch norm": ("running_mean", "repeated-side-effect", "running_mean"),
    "trainer ddp batch norm": ("running_mean", "repeated-side-effect", "running_mean"),
    "fsdp2 jittered": ("gradient", "randomness", "random"),
    "accelerate dropout": ("gradient", "randomness", "preserve_rng_state"),
    **{name: ("gradient", "module-state", "scale") for name in ranks.FAULTY if name.endswith("annealed")},
}


@pytest.fixture
def both(results_of, name):
    trials = results_of("stacks.ranks").get(name) or pytest.skip("its library is not installed")
    for trial in trials:
        assert not isinstance(trial, str), trial
    return trials


@pytest.mark.parametrize("name", ranks.HEALTHY)
def test_healthy_job(both):
    for trial in both:
        trial.assert_healthy()


@pytest.mark.parametrize("name", ranks.BUDGETED)
def test_a_memory_budget_changes_no_bit_even_where_only_one_rank_has_room(both):
    for ample, uneven, added in both:
        assert ample[0] == uneven[0] == added[0] == []
        assert ample[1] >= 25, ample[2]
    assert both[1][1][1] == 0


@pytest.mark.parametrize("name", REPAIRED)
def test_fault_is_repaired_and_named(both, name):
    for rank, trial in enumerate(both):
        assert trial.assert_repaired(*REPAIRED[name]).ranks == [rank]


@pytest.mark.parametrize("name", [name for name in ranks.FAULTY if name.endswith("one rank")])
def test_fault_on_one_rank_is_investigated_without_hanging_the_other(both, name):
    for trial in both:
        assert any("gradient" in fault for fault in trial.stock)
        assert trial.repaired == []
    assert both[0].report.findings == []
    [finding] = both[1].report.errors
    assert (finding.cause, finding.subject) == ("module-state", "Sequential.2.scale")
    assert finding.confirmed == name.startswith("fsdp")  # A collective cannot be rerun by one rank.


@pytest.mark.parametrize("name", ["accelerate dropout and cache"])
def test_two_faults_give_two_findings(both):
    for trial in both:
        assert trial.stock[0].startswith("raises") and trial.repaired == []
        assert {finding.cause for finding in trial.report.errors} == {"mutated-argument", "randomness"}


@pytest.mark.parametrize("name", ["collective with rounding"])
def test_rounding_stops_no_region_that_cannot_be_repeated(both):
    for trial in both:
        assert trial.repaired == trial.stock  # A bias before a norm has no gradient but rounding.
        assert all("bias" in name for name in trial.stock)
        assert [(found.severity, found.cause) for found in trial.report.findings] == [
            ("note", "nondeterministic-op")
        ]

"""bitsandbytes, Opacus and DeepSpeed's ZeRO-3. engine_jobs.py runs the jobs."""

import pytest

from stacks.engine_jobs import needs

pytestmark = needs("bitsandbytes", "opacus", "deepspeed")


@pytest.fixture(scope="module")
def results(results_of):
    return results_of("stacks.engine_jobs")


def test_four_bit_weights_in_two_staging_buffers_are_left_alone(results):
    _, changed, told = results["two buffers"]
    assert (changed, told) == ([], [])
    found = results["two buffers' trial"]
    assert (found.stock, found.repaired, found.diagnosed, found.report.errors) == ([], [], [], [])


def test_four_bit_weights_in_a_ring_do_not_train_on(results):
    found = results["ring"]
    assert any("gradient" in fault for fault in found.stock)
    assert found.repaired == [] or "RecomputationError" in found.repaired[0], found.repaired
    assert found.report.errors
    assert all(one.repaired_by_run for one in found.report.errors) == (found.repaired == []), str(
        found.report
    )


def test_opacus_counts_each_forward_once(results):
    found = results["opacus"]
    assert "Per sample gradient is not initialized" in found.stock[0]
    assert found.repaired == []
    assert {(one.cause, one.repaired_by_run) for one in found.report.errors} == {
        ("repeated-side-effect", True)
    }


def test_zero3_frees_its_weights_as_on_stock(results):
    stock, changed, told = results["zero3"]
    assert len(stock["gathered"]) == 4 and stock["gathered"].max() <= 2
    assert (changed, told) == ([], [])

"""A fault in rematch's own bookkeeping leaves the site to stock PyTorch, and says so."""

import itertools

import pytest

import rematch
from core.parts import BOTH_MODES, Scale, stack, through
from core.programs import program
from rematch.diagnosis import examiner, search, side_effects
from rematch.policies import conversion, regions
from rematch.policies.notices import own_faults
from rematch.recompute import fingerprint, region, saved
from rematch.state import capture, observer
from trials import faults, heard, outcome, reference, small_heap, train, unequal

STAGES = {
    "finding the site": (regions.RegionPolicy, "find"),
    "search": (regions, "_search"),
    "capture": (capture.State, "add"),
    "observing": (observer.Observation, "entered"),
    "recording a saved tensor": (saved.Recorder, "add"),
    "forward's end": (region.Region, "take_stock"),
    "fingerprint": (fingerprint, "take"),
    "before the recomputation": (examiner.Examiner, "lab"),
    "after the recomputation": (saved.Recorder, "of_recomputation"),
    "judging side effects": (side_effects.WriteJudge, "settle"),
    "taking a write back": (side_effects.WriteJudge, "_by_values"),
    "conversion": (conversion, "_must_stay"),
    "revoking a conversion": (conversion, "revokes"),
}
CONVERSION = ("conversion", "revoking a conversion")
CASES = [
    (stage, reentrant)
    for stage in STAGES
    for reentrant in (False, True)
    if reentrant or stage not in CONVERSION
]


@pytest.fixture(autouse=True)
def quick_scans():
    with small_heap():
        yield


def plant(monkeypatch, owner, name, after=0):
    sound, calls = getattr(owner, name), itertools.count()

    def broken(*args, **kwargs):
        if next(calls) >= after:
            raise ZeroDivisionError("planted")
        return sound(*args, **kwargs)

    monkeypatch.setattr(owner, name, broken)


def caught():
    found = list(own_faults)
    own_faults.clear()
    return bool(found) and all("planted" in fault for fault in found)


def healthy(reentrant, steps=4):
    """A second recomputation would find its queue empty."""
    return program([("replay by queues", reentrant)], steps=steps)


@pytest.mark.parametrize("after", [0, 3], ids=["at once", "later"])
@pytest.mark.parametrize(("stage", "reentrant"), CASES)
def test_run_ends_a_healthy_job_with_stocks_results(stage, reentrant, after, monkeypatch, notices, capsys):
    job = healthy(reentrant)
    stock = outcome(job)
    plant(monkeypatch, *STAGES[stage], after=min(after, 1) if stage == "conversion" else after)
    try:
        found = outcome(job, around=rematch.enabled())
    finally:
        was_caught = caught()
    assert was_caught
    assert unequal(stock, found) == []
    assert capsys.readouterr().err.count("because of a fault inside rematch") == 1
    (line,) = heard(notices, capsys).splitlines()
    assert line.startswith("rematch: not covered")


@pytest.mark.parametrize(("stage", "reentrant"), [case for case in CASES if case[0] not in CONVERSION])
def test_explain_gives_a_note(stage, reentrant, monkeypatch):
    job = healthy(reentrant, steps=1)
    stock = outcome(job)
    plant(monkeypatch, *STAGES[stage])
    try:
        with rematch.explain() as report:
            found = outcome(job)
    finally:
        was_caught = caught()
    assert was_caught
    assert unequal(stock, found) == []
    assert [(one.cause, one.severity) for one in report.findings] == [("uncovered", "note")], str(report)


@BOTH_MODES
@pytest.mark.parametrize(
    "place",
    [(search.Searcher, "search"), (search, "_blamed"), (examiner.Examiner, "_made")],
    ids=lambda one: one[1],
)
def test_a_real_mismatch_still_stops(place, reentrant, monkeypatch):
    def job(on):
        def loss_of(model):
            loss = through(model, on, reentrant=reentrant)
            model[0].middle.scale *= 0.5
            return loss

        return train(stack(Scale, 1), loss_of)

    expected = reference(job)
    plant(monkeypatch, *place, after=place[1] == "_made")
    found = faults(job, expected, rematch.enabled())
    assert caught()
    assert found == [] or "RecomputationError" in found[0], found


def test_other_sites_stay_covered(monkeypatch):
    def job(on):
        def loss_of(model):
            loss = through(model, on)
            model[1].middle.scale *= 0.5
            return loss

        return train(stack(Scale), loss_of, steps=4)

    expected, sound, calls = reference(job), capture.State.add, itertools.count()
    monkeypatch.setattr(capture.State, "add", lambda *args: sound(*args) if next(calls) else 1 / 0)
    assert faults(job, expected, rematch.enabled()) == []
    assert len(own_faults) == 1
    own_faults.clear()

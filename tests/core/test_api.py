"""The public functions."""

import gc
import json
import weakref

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import rematch
from core.parts import WIDTH, Scale, batch, stack, stack_job, through
from rematch._torch import checkpointing
from trials import faults, heard, reference, train, trial


def normalised():
    return nn.BatchNorm1d(WIDTH)


def internals():
    owners = [
        torch.utils.checkpoint,
        torch.utils.checkpoint.CheckpointFunction,
        nn.Module,
        torch.autograd.Variable,
    ]
    return [dict(vars(owner)) for owner in owners], list(gc.callbacks)


def test_enable_is_idempotent_and_disable_leaves_torch_as_it_was():
    job = stack_job(normalised)
    expected, before = reference(job), internals()
    rematch.enable()
    rematch.enable()
    assert faults(job, expected) == []
    rematch.disable()
    rematch.disable()
    assert internals()[0] == before[0]
    assert set(gc.callbacks) <= set(before[1])
    assert faults(job, expected) != []


def test_explain_leaves_torch_as_it_was():
    before = internals()[0]
    with rematch.explain():
        assert internals()[0] != before
    assert internals()[0] == before


def test_a_region_begun_while_enabled_stays_covered():
    model = stack(normalised)
    with rematch.enabled():
        loss = through(model, True)
    loss.backward()
    assert model[0].middle.num_batches_tracked == 1


@pytest.mark.parametrize("options", [{}, {"use_reentrant": True}])
def test_checkpoint_covers_its_own_call_site_alone(options):
    model = stack(normalised)
    x = rematch.checkpoint(model[0], batch(), **options)
    through(model[1:], True, x=x).backward()
    assert [block.middle.num_batches_tracked for block in model] == [1, 2]


def test_what_checkpoint_repairs_is_no_finding():
    model = stack(normalised)[0]
    assert (
        rematch.assert_consistent(lambda: rematch.checkpoint(model, batch()).sum().backward()).regions_checked
        == 1
    )


@pytest.mark.parametrize("rate", [-0.1, 2, float("nan"), "often"])
def test_a_bad_check_rate(rate):
    with pytest.raises(ValueError, match="0 to 1"):
        rematch.enable(check_rate=rate)


def test_an_unknown_torch_is_refused_before_anything_is_patched(monkeypatch):
    checkpointing.check_internals.cache_clear()
    monkeypatch.delattr(torch.utils.checkpoint, "_recomputation_hook")
    before = internals()
    with pytest.raises(RuntimeError, match="does not fit torch"):
        rematch.enable()
    assert internals() == before


def test_assert_consistent():
    with pytest.raises(AssertionError, match=r"error\[repeated-side-effect\]"):
        rematch.assert_consistent(lambda: through(stack(normalised), True).backward())
    with pytest.raises(AssertionError, match="nothing was checked"):
        rematch.assert_consistent(lambda: through(stack(), False).backward())
    with pytest.raises(ZeroDivisionError):
        rematch.assert_consistent(lambda: 1 / 0)
    assert rematch.assert_consistent(lambda: through(stack(), True).backward()).regions_checked == 2


def test_two_faults_give_two_findings_with_the_cause_of_wrong_gradients_first():
    model = stack(lambda: nn.Sequential(normalised(), Scale()))
    with rematch.explain() as report:
        loss = through(model, True)
        for block in model:
            block.middle[1].scale = 2.0
        loss.backward()
    data = json.loads(json.dumps(report.to_json()))
    assert (data["schema"], data["regions_checked"], data["regions_skipped"]) == (1, 2, 0)
    assert [found["cause"] for found in data["findings"]] == ["module-state", "repeated-side-effect"]
    assert data["findings"][0]["locations"][0].keys() >= {"file", "line", "label"}


@pytest.mark.parametrize("registered", [False, True])
def test_a_kind_of_state_that_the_user_registers(registered, tmp_path):
    register = tmp_path / "register"  # stands for state inside an extension

    def job(on):
        def loss_of(model):
            register.write_text("2")
            loss = through(model, on)
            register.write_text("3")
            return loss

        register.write_text("1")
        return train(stack(lambda: lambda x: x * int(register.read_text())), loss_of)

    if registered:
        remove = rematch.register_state("kernel register", register.read_text, register.write_text)
        try:
            trial(job).assert_repaired("gradient", "ambient-mode", "kernel register")
        finally:
            remove()
    else:
        assert "[unknown]" in trial(job).repaired[0]


@pytest.mark.parametrize(("excluded", "entries"), [(False, 2), (True, 4)])
def test_an_excluded_object_is_not_rolled_back(excluded, entries):
    passes = rematch.exclude([]) if excluded else []
    model = stack(lambda: lambda x: passes.append(1) or x)
    with rematch.enabled(check_rate=0):
        for _ in range(3):
            passes.clear()
            through(model, True).backward()
    assert len(passes) == entries


@pytest.mark.parametrize("context", [rematch.enabled, rematch.explain])
def test_activations_are_freed_after_the_forward_and_the_model_after_its_use(context):
    activations = rematch.exclude([])

    def remember(x):
        activations.append(weakref.ref(x))
        return x.sin()

    def train_briefly():
        model = stack(lambda: remember)
        loss = through(model, True)
        assert [reference() for reference in activations] == [None, None]
        loss.backward()
        assert all(reference() is None for reference in activations)
        return weakref.ref(model[0].up.weight)

    with context():
        weight = train_briefly()
        gc.collect()
        assert weight() is None


def test_one_line_per_repaired_cause_and_none_for_a_healthy_run(notices, capsys):
    for make_middle, lines in ((nn.GELU, 0), (normalised, 1)):
        with rematch.enabled():
            stack_job(make_middle)(True)
        printed = heard(notices, capsys)
        assert printed.count("\n") == printed.count("rematch: repaired [repeated-side-effect]") == lines

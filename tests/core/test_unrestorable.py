"""What cannot be restored is caught by comparing values, before the optimizer steps."""

import itertools

import pytest
import torch

import rematch
from core.parts import stack, stack_job, through
from trials import trial


def drifting(change, start=0):
    """A part that depends on an iterator, whose position no snapshot sees. It drifts from call `start` on."""
    calls = itertools.count()
    return lambda x: change(x, max(next(calls) - start, 0))


CHANGES = {
    "scale": lambda x, n: x * (1 + 0.01 * n),
    "permutation": lambda x, n: x.roll(n, 0),
    "sign": lambda x, n: x * (-1) ** n,
}


@pytest.mark.parametrize("change", CHANGES)
def test_hidden_state_stops_the_run_and_is_called_unknown(change):
    result = trial(stack_job(lambda: drifting(CHANGES[change])))
    assert any(fault.startswith("gradient") for fault in result.stock)
    assert "RecomputationError" in result.repaired[0]
    (finding,) = result.report.errors
    assert (finding.cause, finding.confirmed, finding.repaired_by_run) == ("unknown", False, False)


def test_the_optimizer_refuses_to_step_after_a_swallowed_stop():
    class Descent(torch.optim.SGD):  # In torch 2.1, `torch.compile` takes the hooks off torch's own classes.
        def step(self):
            super().step()

    model = stack(lambda: drifting(CHANGES["scale"]))
    optimizer = Descent(model.parameters(), lr=1)
    with rematch.enabled():
        with pytest.raises(rematch.RecomputationError):
            through(model, True).backward()
        with pytest.raises(rematch.RecomputationError):
            optimizer.step()
    optimizer.step()


@pytest.mark.parametrize("rate", [1, 0])
def test_a_late_fault_is_caught_at_its_first_step(rate):
    model = stack(lambda: drifting(CHANGES["scale"], start=10), depth=1)
    with rematch.enabled(check_rate=rate):
        for _ in range(5):
            through(model, True).backward()
        with pytest.raises(rematch.RecomputationError):
            through(model, True).backward()


def test_a_fault_that_the_script_switches_on_is_caught_at_once():
    model = stack(depth=1)
    with rematch.enabled(check_rate=0):
        for _ in range(5):
            through(model, True).backward()
        del model[0].middle
        model[0].middle = drifting(CHANGES["scale"])
        with pytest.raises(rematch.RecomputationError):
            through(model, True).backward()


def test_an_op_that_varies_by_itself():
    library, calls = torch.library.Library("net_test", "FRAGMENT"), itertools.count()
    library.define("racy_pick(Tensor x) -> Tensor")
    library.impl("racy_pick", lambda x: x.roll(next(calls), 1), "CompositeExplicitAutograd")
    result = trial(stack_job(lambda: lambda x: x * torch.ops.net_test.racy_pick(x.detach())))
    assert "[nondeterministic-op]" in result.repaired[0]
    (finding,) = result.report.errors
    assert (finding.cause, finding.confirmed) == ("nondeterministic-op", True)
    assert "racy_pick" in finding.subject


def test_rounding_is_a_note_and_stops_nothing():
    result = trial(stack_job(lambda: drifting(lambda x, n: x * (1 + 2e-7 * (n % 2)))))
    assert result.repaired == []
    assert [(found.severity, found.cause) for found in result.report.findings] == [
        ("note", "nondeterministic-op")
    ]

"""Training one job four ways: without checkpointing, on stock PyTorch, repaired and diagnosed.

A job is a function of one flag, whether to checkpoint. It returns its losses, gradients and buffers by name.
"""

import gc
import io
import random
import re
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass
from unittest.mock import patch

import numpy
import torch
from torch.utils.checkpoint import CheckpointFunction

import rematch
from simulated.placement import device

WRAPPER_NAMES = re.compile(r"(_checkpoint_wrapped_module|_fsdp_wrapped_module|_forward_module)\.")


def seed(number=0):
    random.seed(number)
    numpy.random.seed(number)
    torch.manual_seed(number)


def snapshot(model, step):
    found = {f"gradient {name}": weight.grad for name, weight in model.named_parameters()}
    found |= {f"buffer {name}": buffer for name, buffer in model.named_buffers()}
    return {
        f"{WRAPPER_NAMES.sub('', name)} in step {step}": _local(tensor).detach().clone()
        for name, tensor in found.items()
        if tensor is not None
    }


def _local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def train(model, loss_of, optimizer=None, backward=torch.Tensor.backward, steps=4):
    """Each step shows what the last left behind. rematch checks the first two in full, and not the others."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    model.train()
    result = {}
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model)
        backward(loss)
        result |= {f"loss in step {step}": loss.detach(), **snapshot(model, step)}
        optimizer.step()
    draws = [torch.rand(()), torch.rand((), device=device()).item(), random.random(), numpy.random.rand()]
    return result | {"next random numbers": torch.tensor(draws)}


def differences(expected, found):
    """Each tensor is held to its own scale: a tiny model's gradients can lie below any fixed tolerance."""
    names = [f"{name} is missing" for name in expected if name not in found]
    names += [f"{name} is extra" for name in found if name not in expected]
    return names + [name for name in expected if name in found and not _agree(expected[name], found[name])]


def _agree(expected, found):
    if expected.shape != found.shape or not expected.is_floating_point() or not expected.numel():
        return torch.equal(expected, found)
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(found, expected, rtol=0, atol=1e-5 * scale + 1e-10)


def outcome(job, on=True, around=None):
    seed()
    with around or nullcontext():
        return job(on)


def unequal(expected, found):
    """The names of the results that differ in any bit."""
    both = [name for name in expected if name in found]
    return [*(expected.keys() ^ found.keys()), *(one for one in both if not expected[one].equal(found[one]))]


@contextmanager
def small_heap():
    """Naming a module or finding a closure scans the heap, which here holds all of pytest."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def heard(notices, capsys):
    """All that `run` has printed, and would print at exit."""
    notices.flush()
    return capsys.readouterr().err


def reference(job):
    expected = outcome(job, on=False)
    gradients = [tensor for name, tensor in expected.items() if name.startswith("gradient")]
    assert any(gradient.any() for gradient in gradients), "the job trains nothing"
    assert all(gradient.isfinite().all() for gradient in gradients), "the job diverges"
    return expected


def faults(job, expected, around=None):
    """What the checkpointed job gets wrong: the names of tensors, or the exception that it raises."""
    try:
        return differences(expected, outcome(job, around=around))
    except Exception as error:
        return [f"raises {type(error).__name__}: {error}"]


@dataclass
class Trial:
    stock: list[str]
    repaired: list[str]
    diagnosed: list[str]
    report: rematch.Report

    def assert_healthy(self):
        assert self.stock == []
        assert self.repaired == []
        assert self.diagnosed == []
        assert self.report.findings == [], str(self.report)
        assert self.report.regions_checked > 0

    def assert_repaired(self, symptom, cause, subject, explain_cures=True):
        """Stock PyTorch shows `symptom`, rematch does not, and its only error has this cause.

        A diagnosis goes on with the remedy too, unless that would have had to start before the forward.
        """
        assert any(symptom in fault for fault in self.stock), self.stock
        assert self.repaired == []
        assert (self.diagnosed == []) == (explain_cures and cause != "reentrant"), self.diagnosed
        assert [finding.cause for finding in self.report.errors] == [cause], str(self.report)
        finding = self.report.errors[0]
        assert subject in finding.subject, str(finding)
        assert finding.confirmed and finding.repaired_by_run, str(finding)
        return finding


@contextmanager
def shallow_backward():
    """Stock PyTorch can enter a reentrant backward from itself until memory runs out. Raise instead."""
    stock, running = CheckpointFunction.backward, []

    def backward(ctx, *gradients):
        if running.count(ctx) > 1:
            raise RuntimeError("backward never ends")
        running.append(ctx)
        try:
            return stock(ctx, *gradients)
        finally:
            running.pop()

    with patch.object(CheckpointFunction, "backward", staticmethod(backward)):
        yield


def trial(job, check_rate=None):
    expected = reference(job)
    stock = faults(job, expected)
    repaired = faults(job, expected, rematch.enabled(check_rate=check_rate))
    with rematch.explain() as report:
        diagnosed = faults(job, expected)
    # A diagnosis may let the exception through that stock PyTorch raises, but must add none.
    assert _raises(stock) or not _raises(diagnosed), diagnosed
    return Trial(stock, repaired, diagnosed, report)


AMPLE, NO_ROOM = "1000GiB", "1MiB"


def under_budgets(job, *cases):
    """For each (on, memory): what differs in any bit from no checkpointing, the share of calls kept, and the output."""
    expected, found = reference(job), []
    for on, memory in cases:
        with redirect_stderr(io.StringIO()) as told:
            results = outcome(job, on, rematch.enabled(memory=memory))
        kept = re.search(r"kept (\d+)%", told.getvalue())
        found.append((unequal(expected, results), kept and int(kept[1]), told.getvalue()))
    return found


def _raises(faults):
    return any(fault.startswith("raises") for fault in faults)

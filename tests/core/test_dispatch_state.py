"""A backward node that unpacks while it holds a guard starts the recomputation under that guard."""

import pytest
import torch

from core.parts import WIDTH, batch, call, source_of
from trials import train, trial

GUARDS = {
    "below autograd": torch._C._AutoDispatchBelowAutograd,
    "inference mode": torch.inference_mode,
    "one key": lambda: torch._C._ExcludeDispatchKeyGuard(
        torch._C.DispatchKeySet(torch._C.DispatchKey.AutogradCPU)  # A thread's key sets ignore the backend.
    ),
}


def job_under(guard, unpacks_inside):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, gradient):
            early = None if unpacks_inside else ctx.saved_tensors
            with guard():
                (x,) = early or ctx.saved_tensors
                result = 3 * x * x * gradient
            return result.clone()

    def job(on):
        return train(
            torch.nn.Linear(WIDTH, WIDTH),
            lambda model: call(on, lambda x: Cube.apply(model(x).sin()), batch()).sum(),
        )

    return job


@pytest.mark.parametrize("guard", GUARDS)
def test_a_guard_around_the_unpack(guard):
    finding = trial(job_under(GUARDS[guard], True)).assert_repaired(
        "raises", "dispatch-state", "CubeBackward"
    )
    assert source_of(finding, "unpacks here") == "(x,) = early or ctx.saved_tensors"


@pytest.mark.parametrize("guard", GUARDS)
def test_the_printed_fix_of_unpacking_first(guard):
    trial(job_under(GUARDS[guard], False)).assert_healthy()

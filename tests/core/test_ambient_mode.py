"""Modes and settings that surround only the forward."""

import contextlib
import contextvars
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import rematch
from core.parts import BOTH_MODES, backward_in_another_thread, source_of, stack, stack_job, through
from trials import trial


class CoarseLinear(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result * 0.5 if func is F.linear else result


class ShiftedTanh(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result * 0.5 if func is torch.ops.aten.tanh.default else result


@BOTH_MODES
@pytest.mark.parametrize("mode", [CoarseLinear, ShiftedTanh])
def test_a_mode(mode, reentrant):
    job = stack_job(around=lambda _: mode(), reentrant=reentrant)
    trial(job).assert_repaired("gradient", "ambient-mode", mode.__name__)


def test_a_mode_around_backward_alone():
    def backward(loss):
        with ShiftedTanh():
            loss.backward()

    trial(stack_job(backward=backward)).assert_repaired("gradient", "ambient-mode", "ShiftedTanh")


@contextlib.contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def test_the_attention_backend():
    def attend(x):
        heads = x.view(1, 1, *x.shape)
        return F.scaled_dot_product_attention(heads, heads, heads)[0, 0]

    @contextlib.contextmanager
    def unfused(_):
        cuda = torch.backends.cuda
        with (
            setting(cuda.flash_sdp_enabled, cuda.enable_flash_sdp, False),
            setting(cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp, False),
        ):
            yield

    job = stack_job(lambda: attend, unfused)
    trial(job).assert_repaired("raises", "ambient-mode", "SDPA")


def test_the_default_dtype():
    def weigh(x):
        return (x * torch.linspace(0, 1, 8)).float()

    job = stack_job(
        lambda: weigh, lambda _: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64)
    )
    trial(job).assert_repaired("raises", "ambient-mode", "default dtype")


@pytest.mark.parametrize(
    ("read", "write", "value", "subject"),
    [
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "high", "matmul precision"),
        (
            torch.are_deterministic_algorithms_enabled,
            torch.use_deterministic_algorithms,
            True,
            "deterministic",
        ),
        (torch._C._get_cudnn_benchmark, torch._C._set_cudnn_benchmark, True, "cudnn.benchmark"),
    ],
)
def test_a_backend_flag(read, write, value, subject):
    def kernel(x):  # On a CPU these flags change no built-in kernel.
        return x * (2 if read() == value else 1)

    trial(stack_job(lambda: kernel, lambda _: setting(read, write, value))).assert_repaired(
        "gradient", "ambient-mode", subject
    )
    assert read() != value


GAIN = contextvars.ContextVar("volume", default=1.0)
LOCAL = threading.local()


def test_a_context_variable():
    @contextlib.contextmanager
    def louder(_):
        token = GAIN.set(2.0)
        yield
        GAIN.reset(token)

    def amplify(x):
        return x * GAIN.get()

    finding = trial(stack_job(lambda: amplify, louder)).assert_repaired(
        "gradient", "ambient-mode", "volume (GAIN)"
    )
    assert source_of(finding, "read here") == "return x * GAIN.get()"


def test_a_thread_local_that_backward_cannot_see(device):
    def amplify(x):
        return x * getattr(LOCAL, "gain", 1.0)

    LOCAL.gain = 2.0
    job = stack_job(lambda: amplify)
    if device == "cpu":  # Only there does backward run in the caller's thread.
        trial(job).assert_healthy()
        job = stack_job(lambda: amplify, backward=backward_in_another_thread)
    trial(job).assert_repaired("gradient", "ambient-mode", "gain")


def test_autocast_is_torchs_own_business(device):
    trial(
        stack_job(nn.GELU, lambda _: torch.autocast(device, torch.bfloat16, cache_enabled=False))
    ).assert_healthy()


def test_an_observer_of_the_forward_is_not_entered_again():
    with rematch.enabled():
        with FlopCounterMode(display=False) as counter:
            loss = through(stack(), True)
        counted = counter.get_total_flops()
        loss.backward()
    assert counter.get_total_flops() == counted > 0

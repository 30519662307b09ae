"""What an accelerator's kernels and libraries do, imitated so that it runs on any device."""

import itertools
import secrets

import pytest
import torch
from torch import nn

import rematch
from core.parts import WIDTH, Block, Scale, batch, call, needs_torch, stack, stack_job, through
from rematch import api
from rematch.diagnosis.experiments import Lab
from trials import faults, heard, reference, train, trial


def in_backward():
    return torch._C._current_graph_task_id() >= 0


class Fused(torch.autograd.Function):
    """Like FlashAttention without dropout, it saves a seed that it never writes."""

    @staticmethod
    def forward(ctx, x):
        out = x.tanh()
        ctx.save_for_backward(out, torch.tensor([secrets.randbits(32), secrets.randbits(32)]))
        return out

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0] ** 2)


def test_a_stale_seed_is_no_fault_even_where_the_kernel_is_checkpointed_alone():
    def job(on):
        return train(
            stack(), lambda model: model[1](call(on, Fused.apply, model[0](batch()))).square().mean()
        )

    trial(job).assert_healthy()


def test_a_stale_seed_is_learned_once_for_all_blocks(monkeypatch):
    passes, stock = rematch.exclude([]), Lab.attempt
    model = stack(lambda: Fused.apply, 6)
    with rematch.enabled(check_rate=1):
        through(model[:1], True).backward()
        monkeypatch.setattr(
            Lab, "attempt", lambda *args, **options: passes.append(1) or stock(*args, **options)
        )
        through(model, True).backward()
    assert len(passes) == 6


def test_a_stale_seed_hides_no_fault():
    class Attention(Scale):
        def forward(self, x):
            return Fused.apply(x) * self.scale

    def job(on):
        def loss_of(model):
            loss = through(model, on)
            model[0].middle.scale *= 0.5
            return loss

        return train(stack(Attention), loss_of)

    trial(job).assert_repaired("gradient", "module-state", "scale")


@pytest.mark.parametrize(
    ("shape", "dtype"), [((), torch.int64), ((WIDTH,), torch.uint8)], ids=["count", "packed mask"]
)
def test_small_integers_are_compared(shape, dtype):
    """Only backward uses this one, so nothing else shows that it differs."""

    class Masked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, value):
            ctx.save_for_backward(torch.full(shape, value, dtype=dtype))
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0], None

    def job(on):
        options = {"bits": 1}

        def loss_of(model):
            loss = through(model, on)
            options["bits"] += 1
            return loss

        return train(stack(lambda: lambda x: Masked.apply(x, options["bits"])), loss_of)

    trial(job).assert_repaired("gradient", "outer-variable", "bits")


def test_the_replicas_of_data_parallel_are_one_site():
    def replicate(module):
        replica = module._replicate_for_data_parallel()
        replica._modules = {name: replicate(child) for name, child in module._modules.items()}
        vars(replica).update({name: weight * 1 for name, weight in module._parameters.items()})
        return replica

    model = Block()
    with rematch.enabled(check_rate=0):
        for _ in range(10):
            call(True, replicate(model), batch()).sum().backward()
        assert [(one.calls, one.checks) for one, _ in api._shared.sites._known.values()] == [(10, 2)]


@pytest.mark.parametrize("allow_tf32", [True, False])
def test_convolutions_in_tf32_may_differ_by_more_than_float32(allow_tf32):
    class Convolution(nn.Conv1d):
        def forward(self, x):
            x = super().forward(x.T[None] * (1 + 2.5e-4 * in_backward()))
            return nn.functional.max_pool1d(x, 3, 1, 1)[0].T

    job = stack_job(lambda: Convolution(WIDTH, WIDTH, 1, bias=False))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allow_tf32):
        found = faults(job, reference(job), rematch.enabled())
    assert any("RecomputationError" in fault for fault in found) != allow_tf32


def test_the_indices_of_pooling_may_follow_the_last_bit():
    def pool(x):
        ties = x[None, :, :1].expand(-1, -1, 2 * WIDTH) + torch.arange(2 * WIDTH) % 2 * (
            1e-6 if in_backward() else -1e-6
        )
        return nn.functional.max_pool1d(ties, 2)[0]

    found = trial(stack_job(lambda: pool))
    assert (found.stock, found.repaired, found.report.errors) == ([], [], [])


@needs_torch("2.9")
@pytest.mark.cpu_only("the simulated device has no kernels for these types")
@pytest.mark.parametrize("name", ["float4_e2m1fn_x2", "float8_e4m3fn", "float8_e8m0fnu"])
@pytest.mark.parametrize("size", [8, 1 << 15])
def test_a_saved_tensor_of_a_narrow_float(name, size):
    class Quantised(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward((torch.arange(size) % 100).to(torch.uint8).view(getattr(torch, name)))
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    trial(stack_job(lambda: Quantised.apply)).assert_healthy()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("drifts", [False, True])
def test_hooks_that_store_the_inputs_in_half_precision(dtype, drifts, notices, capsys):
    def job(on):
        calls = itertools.count()
        model = stack(lambda: lambda x: x * (1 + drifts * (next(calls) % 3)))

        def loss_of(model):
            with torch.autograd.graph.saved_tensors_hooks(lambda x: x.to(dtype), lambda x: x.float()):
                return through(model, on)

        return train(model, loss_of)

    stock = reference(lambda _: job(True))
    found = faults(job, stock, rematch.enabled())
    assert "RecomputationError" in found[0] if drifts else (found, heard(notices, capsys)) == ([], "")

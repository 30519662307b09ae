"""Jobs that reach a GPU's own kernels under `--device cuda`: cuDNN, fused attention, atomic adds and TF32."""

import contextlib

import pytest
import torch
from torch import nn

from core.parts import call, needs_torch
from simulated.placement import device
from trials import train, trial

F = nn.functional


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(64, 64, 2, dropout=0.2, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0].tanh()


class Attention(nn.Linear):
    def forward(self, x):
        heads = super().forward(x).unflatten(-1, (2, 32)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1, is_causal=True)
        return x + mixed.transpose(1, 2).flatten(2).tanh()


class Scatter(nn.Linear):
    def forward(self, x):
        rows = super().forward(x).flatten(0, 1)
        return torch.zeros_like(rows).index_add(0, torch.arange(len(rows)) % 5, rows).view_as(x).tanh()


BLOCKS = {
    "convolution": lambda: nn.Sequential(nn.Conv1d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU()),
    "lstm with dropout": Recurrent,
    "attention with dropout": lambda: Attention(64, 64),
    "atomic adds": lambda: Scatter(64, 64),
}


def job_of(make_block, around=contextlib.nullcontext, **options):
    def job(on):
        def loss_of(model):
            x = torch.randn(4, 16, 64)
            with around():
                for block in model:
                    x = call(on, block, x)
            return x.float().square().mean()

        return train(nn.ModuleList(make_block() for _ in range(2)), loss_of, **options)

    return job


@pytest.mark.parametrize("name", BLOCKS)
def test_a_correct_job_is_not_stopped(name):
    if device() == "sim" and "lstm" in name:
        pytest.skip("the simulated device has no LSTM cell")
    for _ in range(
        6 if "lstm" in name else 1
    ):  # Whether its workspace differs depends on what was freed before.
        result = trial(job_of(BLOCKS[name]))
        assert result.repaired == result.stock and result.report.errors == [], str(result.report)


@needs_torch("2.3")
def test_a_scaled_loss_whose_gradients_overflow_is_no_fault():
    def job(on):
        model, scaler = Attention(64, 64), torch.amp.GradScaler(device(), 2.0**30, backoff_factor=2.0**-8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            optimizer.zero_grad()
            with torch.autocast(device(), torch.float16):
                loss = call(on, model, torch.randn(4, 16, 64)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2.0**30
        return {"gradient": model.weight.grad, "weight": model.weight.detach()}

    if device() == "sim":
        pytest.skip("GradScaler knows only the CPU and CUDA")
    trial(job).assert_healthy()


@pytest.mark.gpu
def test_tf32_around_the_forward_alone_is_repaired(device):
    @contextlib.contextmanager
    def tf32():
        torch.set_float32_matmul_precision("high")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision("highest")

    if device != "cuda" or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs --device cuda, on a card with TF32")
    job = job_of(lambda: nn.Sequential(nn.Linear(64, 64), nn.Tanh()), tf32)
    trial(job).assert_repaired("gradient", "ambient-mode", "precision")

"""Random programs with a fault that looks like rounding, and correct ones whose kernels really round differently."""

import ctypes
import itertools
import math
import random
import secrets
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import rematch
from core.home_made import Plain
from core.parts import call
from trials import faults, heard, outcome, reference, small_heap, train, unequal

if torch.__version__ < "2.4":
    pytest.skip("needs torch 2.4, for custom ops", allow_module_level=True)

WIDTH, ROWS, START = 48, 64, 4


def in_backward():
    return torch._C._current_graph_task_id() >= 0


@torch.library.custom_op("random_faults::atomic_adds", mutates_args=())
def atomic_adds(x: torch.Tensor, terms: int, is_crowded: bool) -> torch.Tensor:
    """`x`, as the sum of parts that are added in any order."""
    parts = torch.randn(terms, *x.shape, device="cpu", generator=torch.Generator("cpu").manual_seed(0))
    parts = ((parts - parts.mean(0)) * x.cpu().float().std() / terms**0.5 + x.cpu().float() / terms).to(
        x.dtype
    )
    order = secrets.SystemRandom().sample(range(terms), terms) if is_crowded else range(terms)
    return sum(parts[at] for at in order).to(x.device)


@torch.library.custom_op("random_faults::tuned", mutates_args=())
def tuned(x: torch.Tensor, terms: int, is_crowded: bool) -> torch.Tensor:
    """Its algorithm is chosen for each thread, as cuDNN's is."""
    return x / 3 * 3 if is_crowded and in_backward() else x.clone()


for op in atomic_adds, tuned:
    op.register_autograd(lambda ctx, gradient: (gradient, None, None))


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() < 1)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.strength, None


def hooked(h, strength):
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient * strength)
    return h


@dataclass
class Program:
    middle: str
    tail: str
    dtype: torch.dtype
    engine: str
    start: int
    terms: int = 0


MIDDLES = {
    "none": lambda self, h: h,
    "small": lambda self, h: h * self.gain,
    "wiped out": lambda self, h: Sign.apply(h * self.gain),
    "backward only": lambda self, h: Reverse.apply(h, self.gain),
    "hook": lambda self, h: hooked(h, self.gain),
    "sparse": lambda self, h: (h @ self.table.T.clone())[:, :WIDTH],
    "hidden": lambda self, h: h * self.outside.value,
    "iterator": lambda self, h: h * (1 + self.is_active * (next(self.calls) % 2) / 64),
    "dropout": lambda self, h: nn.functional.dropout(h, 0.3 * self.is_active),
    "atomic adds": lambda self, h: atomic_adds(h, self.program.terms, self.is_active),
    "noise, then dropout": lambda self, h: nn.functional.dropout(atomic_adds(h, 50, self.is_active), 0.1),
    "noise, read back": lambda self, h: h / atomic_adds(h, 50, self.is_active).abs().max().item(),
    "tuned": lambda self, h: tuned(h, 0, self.is_active),
}
TAILS = {
    "plain": lambda self, x, h: x + h,
    "layer scale": lambda self, x, h: x + self.scale * h,
    "-inf": lambda self, x, h: h.masked_fill(self.mask, -math.inf).log_softmax(-1),
    "-1e9": lambda self, x, h: h.masked_fill(self.mask, -1e9).log_softmax(-1),
}


class Block(nn.Module):
    def __init__(self, program, middle):
        super().__init__()
        self.program, self.middle, self.tail = program, MIDDLES[middle], TAILS[program.tail]
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.scale = nn.Parameter(torch.full((WIDTH,), 1e-2))
        self.gain, self.is_active, self.outside = (
            1.0,
            False,
            ctypes.c_double(1.0),
        )  # No search sees into the last.
        self.calls = itertools.count() if middle == "iterator" else None
        self.register_buffer("table", torch.randn(1 << 14 if middle == "sparse" else 1, WIDTH) / 7, False)
        self.register_buffer("mask", (torch.arange(WIDTH) % 3 == 0).expand(ROWS, -1).clone())

    def forward(self, x):
        return self.tail(self, x, self.down(self.middle(self, self.up(x)).tanh()))

    def change(self):
        """What a faulty script does between the forward and the backward."""
        self.gain *= 1.02 if self.program.middle == "small" else 1.5
        # On an accelerator, 2% in bfloat16 behind a product could be cuBLAS's doing, and rematch lets it pass.
        self.outside.value *= 1.02 if self.table.is_cpu or self.program.dtype is torch.float32 else 2
        self.table[:2] *= -1


def job_of(program, is_faulty):
    def checkpointed(on, block, x):
        if on and program.engine == "home-made":
            return Plain.apply(block, x)
        options = {"preserve_rng_state": False} if program.middle == "dropout" else {}
        return call(on, block, x, reentrant=program.engine == "reentrant", **options)

    def job(on):
        model, steps = (
            nn.ModuleList(Block(program, name) for name in ("none", program.middle)),
            itertools.count(),
        )

        def loss_of(model):
            x = torch.randn(ROWS, WIDTH).to(program.dtype).requires_grad_()
            model[1].is_active = next(steps) >= program.start
            for block in model:
                x = checkpointed(on, block, x)
                x = x.masked_fill(block.mask, 0)
            if is_faulty and model[1].is_active:
                model[1].change()
            return (x.float() - 1).square().mean()

        return train(model.to(program.dtype), loss_of, steps=program.start + 3)

    return job


def draw(number, middle):
    chooser = random.Random(f"{number} {middle}")
    engines = ["plain", "reentrant", "home-made"]
    if middle in ("backward only", "hook"):
        engines = ["home-made"]
    elif "noise" in middle:  # The home-made engine rewinds no generator.
        engines = ["plain", "reentrant"]
    return Program(
        middle,
        chooser.choice(list(TAILS)),
        [torch.float32, torch.bfloat16][number % 2],
        chooser.choice(engines),
        [0, START][number // 2 % 2],
        chooser.choice([4, 50, 500]),
    )


PROGRAMS = 8  # for each kind


@pytest.mark.parametrize("number", range(PROGRAMS))
@pytest.mark.parametrize(
    "middle", ["small", "wiped out", "backward only", "hook", "sparse", "hidden", "iterator", "dropout"]
)
@small_heap()
def test_no_fault_ends_in_a_wrong_gradient(middle, number):
    program = draw(number, middle)
    job = job_of(program, is_faulty=True)
    expected = reference(job)
    assert unequal(expected, outcome(job)), program
    try:
        found = outcome(job, around=rematch.enabled(check_rate=0))
    except rematch.RecomputationError:
        assert middle in ("sparse", "hidden", "iterator"), program
    else:
        assert unequal(expected, found) == [], program


@pytest.mark.parametrize("number", range(PROGRAMS))
@pytest.mark.parametrize("middle", ["atomic adds", "noise, then dropout", "noise, read back", "tuned"])
@small_heap()
def test_no_noisy_kernel_stops_a_correct_program(middle, number, notices, capsys):
    program = draw(number, middle)
    job = job_of(program, is_faulty=False)
    assert not [fault for fault in faults(job, {}, rematch.enabled(check_rate=0)) if "raises" in fault], (
        program
    )
    assert "repaired" not in heard(notices, capsys)
    with rematch.explain() as report:
        outcome(job)
    assert report.errors == [], program
    # The control: the passes did differ. One number that is read back often comes out the same.
    if program.engine == "plain" and middle != "noise, read back":
        assert [note.subject for note in report.findings] == ["tuned" if middle == "tuned" else "atomic_adds"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("start", [0, START])
@small_heap()
def test_noise_excuses_nothing_upstream_and_no_change_that_was_seen(dtype, start):
    class Noisy(Block):
        def forward(self, x):
            return x + atomic_adds(self.down((self.up(x) * self.gain).tanh()), 50, True).tanh()

    def job(on):
        model, steps, program = None, itertools.count(), Program("small", "plain", dtype, "plain", start)

        def loss_of(model):
            loss = call(on, model, torch.randn(ROWS, WIDTH).to(dtype)).float().square().mean()
            model.gain *= 1.02 if next(steps) >= start else 1
            return loss

        model = Noisy(program, "none").to(dtype)
        return train(model, loss_of, steps=start + 2)

    with rematch.explain() as report:
        outcome(job)
    assert [(found.cause, found.subject) for found in report.errors] == [("module-state", "Noisy.gain")]

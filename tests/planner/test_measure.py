"""Measuring on fake tensors: what CUDA would save, values that are not there, and the model left as it was."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rematch


def saved_bytes(function, shape, precision, gpu="A100"):
    """What `function` adds to the memory held between forward and backward, in bytes an element of its input."""

    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(()))

        def forward(self, x):
            x = (x * self.weight).to(torch.float32 if precision == "32-true" else torch.bfloat16)
            for _ in range(self.times):
                x = function(x)
            # A huge temporary puts the peak here, when all is saved and nothing else is held.
            return x.flatten()[0] + torch.zeros(1 << 36).sum() + x.flatten()[0]

    def peak(times):
        model = Twice()
        model.times = times
        options = {"gpu": gpu, "precision": precision, "micro_batch": shape[0], "memory": "100TiB"}
        return rematch.plan(model, torch.empty(shape, device="meta"), **options).peak_bytes

    return (peak(3) - peak(2)) / torch.Size(shape).numel()


def attend(x, **options):
    return F.scaled_dot_product_attention(x, x, x, **options)


HEADS = (4, 16, 4096, 64)


@pytest.mark.parametrize(
    ("function", "precision", "cuda", "cpu"),
    [
        # A mask of bytes against a tensor of noise.
        (lambda x: F.dropout(x, 0.1), "32-true", 1, 4),
        # The output and a float32 for each row, against 64 scores an element, three times.
        (lambda x: attend(x, dropout_p=0.1), "32-true", 4 + 4 / 64, 3 * 4 * 64 + 3 * 4),
        # CUDA's autocast widens, the CPU's does not.
        (lambda x: x.softmax(-1).bfloat16(), "bf16-mixed", 4, 2),
        (lambda x: F.layer_norm(x, (64,)).bfloat16(), "bf16-mixed", 4 + 8 / 64, 2 + 4 / 64),
        (lambda x: x**2 if x.dtype != torch.float32 else x.bfloat16() ** 2, "bf16-mixed", 4, 2),
    ],
    ids=["dropout", "attention", "softmax", "layer_norm", "pow"],
)
def test_cuda_and_the_cpu_save_different_tensors(function, precision, cuda, cpu):
    assert saved_bytes(function, HEADS, precision) == pytest.approx(cuda, rel=0.02)
    assert saved_bytes(function, HEADS, precision, "cpu") == pytest.approx(cpu, rel=0.04)


@pytest.mark.parametrize(
    ("dtype", "gpu", "grouped", "width", "fused"),
    [
        (torch.float16, "A100", True, 64, True),
        (torch.float32, "A100", True, 64, False),
        (torch.float16, "T4", True, 64, False),
        (torch.float16, "T4", False, 64, True),
        (torch.bfloat16, "V100", False, 64, False),
        (torch.bfloat16, "MI300X", True, 64, True),
        (torch.bfloat16, "A100", True, 208, True),
        (torch.bfloat16, "L4", True, 208, False),
    ],
)
def test_which_attention_is_fused_on_which_card(dtype, gpu, grouped, width, fused):
    def attend_in_groups(x):
        x = x.to(dtype)
        shared = x[:, :2] if grouped else x
        with torch.autocast("cpu", enabled=False):
            return F.scaled_dot_product_attention(x, shared, shared, enable_gqa=grouped)

    scores = HEADS[2] / width  # for each element of the input
    assert (saved_bytes(attend_in_groups, (*HEADS[:3], width), "32-true", gpu) < scores) == fused


def test_attention_without_a_fused_kernel_gets_a_note():
    def notes(gpu):
        layer = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
        return " ".join(
            rematch.plan(layer, torch.empty(1, 8, 64), gpu=gpu, precision="bf16-true", micro_batch=1).notes
        )

    assert "T4 has no fused kernel for this attention (bfloat16" in notes("T4")
    assert "no bfloat16 arithmetic" in notes("T4")
    assert "bfloat16" not in notes("L4")


def test_a_boolean_mask_is_saved_as_floats_by_each_attention():
    def masked(x):
        return attend(x, attn_mask=torch.ones(4, 1, 4096, 4096, dtype=torch.bool))

    assert saved_bytes(masked, HEADS, "bf16-true") == pytest.approx(
        2 + 4 / 64 + 2 * 4096 / (16 * 64), rel=1e-3
    )


@pytest.mark.skipif(torch.__version__ < "2.9", reason="CUDA's fused RMS norm came with torch 2.9")
def test_rms_norm_saves_only_its_input_on_cuda():
    assert saved_bytes(lambda x: F.rms_norm(x, (64,)), HEADS, "bf16-true") == pytest.approx(2 + 4 / 64)


def test_attention_inside_torchs_own_layers_is_not_quadratic_on_cuda():
    def peak(length):
        layer = nn.TransformerEncoderLayer(64, 2, 64, dropout=0.1, batch_first=True)
        return rematch.plan(
            layer, torch.empty(1, length, 64), gpu="H100", micro_batch=8
        ).chosen.memory.activations

    assert peak(8192) == pytest.approx(2 * peak(4096), rel=0.02)


def test_the_default_optimizer_borrows_a_copy_of_the_weights_on_cuda(stack):
    model = stack(width=512)
    size = sum(each.nbytes for each in model.parameters())
    held = {
        name: rematch.plan(
            model, torch.empty(1, 512), gpu="A40", micro_batch=1, precision="32-true", optimizer=name
        )
        for name in ("adamw", "adamw-fused", "sgd-momentum", "sgd")
    }
    assert [round(plan.chosen.memory.optimizer / size, 1) for plan in held.values()] == [3, 2, 1, 0]


class Experts(nn.Module):
    def __init__(self, pick):
        super().__init__()
        self.router, self.pick = nn.Linear(64, 4), pick
        self.experts = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))

    def forward(self, x):
        scores = self.router(x).softmax(-1)
        output = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = self.pick(scores.argmax(-1) == number)
            output[rows] += expert(x[rows]) * scores[rows][:, :1]
        return output


@pytest.mark.parametrize("pick", [lambda mask: mask.nonzero()[:, 0], lambda mask: mask], ids=["rows", "mask"])
def test_data_dependent_shapes_get_a_stated_bound(pick):
    from harness import peak_bytes

    x, model = torch.randn(4096, 64), nn.Sequential(Experts(pick), Experts(pick))
    plan = rematch.plan(model, x, gpu="cpu", micro_batch=4096, optimizer="sgd")
    assert "test_measure.py" in plan.notes[0] and "upper bounds" in plan.notes[0]
    measured = peak_bytes(lambda: model(x).square().mean().backward())
    assert measured < plan.peak_bytes < 4 * measured


def test_a_branch_on_computed_values_is_a_clear_error():
    model = Experts(lambda mask: mask if mask.any() else mask[:0])
    with pytest.raises(ValueError, match=r"test_measure.py:\d+ needs the values in a tensor"):
        rematch.plan(model, torch.randn(8, 64), gpu="A40")


class Untidy(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        self.table, self.history, self.by_name = None, [], {}

    def forward(self, x):
        self.steps += 1
        self.table = torch.rand(8)
        self.history.append(x)
        self.by_name["x"] = x
        if self.fail:
            raise KeyError("oops")
        return self.norm(self.linear(x)) * self.table


@pytest.mark.parametrize("fail", [False, True])
def test_planning_leaves_the_model_and_the_random_state_alone(fail):
    model, x = Untidy().eval(), torch.ones(2, 8)
    model.fail = fail
    parameters, random = list(model.parameters()), torch.get_rng_state()
    values = {name: each.clone() for name, each in model.state_dict().items()}
    if fail:
        with pytest.raises(ValueError, match=r"test_measure.py:\d+: KeyError: 'oops'"):
            rematch.plan(model, x, gpu="A40", global_batch=4)
    else:
        with torch.no_grad():
            assert "batch norm needs more" in rematch.plan(model, x, gpu="A40", global_batch=4).notes[0]
    assert (model.table, model.history, model.by_name, model.training) == (None, [], {}, False)
    assert all(a is b and a.grad is None for a, b in zip(parameters, model.parameters(), strict=True))
    assert all(torch.equal(each, values[name]) for name, each in model.state_dict().items())
    assert torch.equal(random, torch.get_rng_state())


def test_a_block_that_runs_several_times(stack, squeezed):
    from harness import peak_bytes

    x, model = torch.randn(8, 256, 64), nn.Sequential(*[stack(depth=1)[0]] * 5)
    plan = squeezed(model, x, 0.1, gpu="cpu", optimizer="sgd")
    assert len(plan.blocks) == 1
    plan.apply(model)
    measured = peak_bytes(lambda: model(x.clone()).square().mean().backward()) + plan.chosen.memory.weights
    assert plan.peak_bytes == pytest.approx(measured, rel=0.03)


@pytest.mark.parametrize("start", [0, 1 << 13], ids=["computed", "fake"])
def test_ops_that_reshape_their_argument(stack, start):
    def peak(factor):
        def loss(model, x):
            return (model(x) * factor(x)).sum()

        return rematch.plan(
            stack(depth=1), torch.empty(1, 1024, 64), loss=loss, gpu="A40", micro_batch=8
        ).peak_bytes

    def in_place(x):
        out = torch.empty(start)
        torch.mul(x.flatten(0, 1).t(), 2, out=out)
        return out.t_().unflatten(0, x.shape[:2])

    assert peak(in_place) == peak(lambda x: x * 2)


def test_what_the_loss_returns_is_held_through_the_backward(stack):
    def peak(loss):
        return rematch.plan(stack(), torch.empty(1, 1024, 64), loss=loss, gpu="A40", micro_batch=8).peak_bytes

    def keeping(model, x):
        return (output := model(x)).sum(), output

    assert peak(keeping) - peak(lambda model, x: model(x).sum()) == pytest.approx(8 * 1024 * 64 * 4, rel=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_on_a_real_gpu(precision):
    model = nn.Sequential(*(nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(8)))
    x = torch.randn(16, 1024, 512)
    plan = rematch.plan(model, x, gpu="cuda", micro_batch=16, precision=precision, memory="3GiB")
    before = torch.cuda.memory_allocated()
    optimizer = torch.optim.AdamW(plan.apply(model).cuda().parameters())
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16-mixed"):
            loss = model(x.cuda()).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert plan.peak_bytes == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.1)

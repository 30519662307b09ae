"""What `gpu_check.py` measures. It starts this file once for each: `gpu_measurements.py NAME DEVICE`.

Each imports what it needs, so that `card` can refuse an old torch before anything fails on it.
"""

import contextlib
import gc
import math
import re
import statistics
import sys
import time

import torch

from gpu_check import tell


def card(device):
    from harness import machine

    if device != "cuda":
        return tell("card", True, "simulated accelerator on " * (device == "sim") + machine())
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device. DEVICE=sim runs on a simulated one")
    if torch.__version__ < "2.11":
        sys.exit(f"the check needs torch 2.11 or newer, and this is {torch.__version__}")
    found = torch.cuda.get_device_properties(0)
    tell("card", True, f"{found.name}, {found.total_memory / 2**30:.0f} GiB, torch {torch.__version__}")


def recipe_model(name, device, **options):
    from config import MODELS
    from model import blueprint, materialize

    return materialize(blueprint(MODELS[name], **options), device)


def checkpointed(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

    from model import Block

    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, Block))
    return model


def half_precision(device):
    if device != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def backward_pass(model, size, device):
    """A function that adds the gradients of one fixed batch, in the recipe's precision."""
    shape, half = (size, model.config.context + 1), half_precision(device)
    tokens = torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    tokens = tokens.to(device)

    def go():
        with torch.autocast(device, half, enabled=half is not None):
            loss = model(tokens[:, :-1], tokens[:, 1:])
        loss.backward()

    return go


def seconds_of(work, device):
    module = getattr(torch, device)
    module.synchronize()
    start = time.perf_counter()
    work()
    module.synchronize()
    return time.perf_counter() - start


def peak_of(work, device):
    """The most that `work` holds at once, above what was held before."""
    from harness import peak_bytes

    gc.collect()
    if device == "cpu":
        return peak_bytes(work)
    module = getattr(torch, device)
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    work()
    return module.max_memory_allocated() - before


def gibibytes(device):
    return torch.cuda.get_device_properties(0).total_memory / 2**30 if device == "cuda" else 0


def failure(device):
    """TinyLlama's 27 saved tensors against 8. FSDP's part in it is to put w1 and w2 side by side."""
    from torch.utils.checkpoint import CheckpointError

    import rematch
    from legacy_swiglu import LEGACY

    def gradients(wrap):
        model = recipe_model("micro", device, kernels=LEGACY)
        for block in model.transformer.h:
            w1, w2 = block.mlp.swiglu.w1.weight, block.mlp.swiglu.w2.weight
            w1.data, w2.data = torch.stack([w1.data, w2.data])
        go = backward_pass(wrap(model), 2, device)
        for _ in range(4):  # past the calls that are checked in full
            go()
        return [weight.grad for weight in model.parameters()]

    counts = []
    try:
        gradients(checkpointed)
    except CheckpointError as error:
        counts = re.findall(r"saved during \w+: (\d+)", str(error))
    detail = f"CheckpointError, {' against '.join(counts)} saved tensors" if counts else "no such error"
    tell("TinyLlama's failure: stock", counts == ["27", "8"], detail)

    with rematch.explain() as report, contextlib.suppress(CheckpointError):
        gradients(checkpointed)
    causes = [finding.cause for finding in report.errors]
    tell(
        "TinyLlama's failure: explain",
        causes == ["dispatch-state"],
        f"finds {', '.join(causes) or 'nothing'}",
    )

    expected = gradients(lambda model: model)
    with rematch.enabled():
        found = gradients(checkpointed)
    off = torch.stack([(a - b).norm() / a.norm() for a, b in zip(expected, found, strict=True)]).max().item()
    tell("TinyLlama's failure: run", off < 1e-3, f"gradients within {off:.0e} of those without checkpointing")


def overhead(device):
    """Forward and backward with every block checkpointed. An optimizer would only dilute the ratios."""
    import rematch
    import simulated

    name, size = ("tiny_LLaMA_1b" if device == "cuda" else "micro"), (8 if gibibytes(device) > 38 else 2)
    model = checkpointed(recipe_model(name, device))
    go = backward_pass(model, size, device)

    def step():
        go()
        model.zero_grad()

    def cost():
        step()
        peak = peak_of(step, device)
        return statistics.median(seconds_of(step, device) for _ in range(3)), peak

    def counted():
        if device != "sim":
            return ""
        launches, waits = simulated.launches(), simulated.waits()
        step()
        return f", {simulated.launches() - launches} launches, {simulated.waits() - waits} waits"

    seconds, peak = cost()
    job = f"{name}, {size} × {model.config.context} tokens"
    tell("step: stock", "measured", f"{seconds * 1e3:.0f} ms, {peak / 2**20:.0f} MiB{counted()} ({job})")
    for label, context in {
        "run": rematch.enabled(check_rate=0),
        "run, checked in full": rematch.enabled(check_rate=1),
        "explain": rematch.explain(),
    }.items():
        with context as report:
            ours, our_peak = cost()
            tell(
                f"step: {label}",
                "measured",
                f"{ours / seconds:.2f}× time, {our_peak / peak:.2f}× memory{counted()}",
            )
    causes = ", ".join(finding.cause for finding in report.errors)
    tell("step: findings", not causes and report.regions_checked > 0, causes or "no error in a healthy model")


def planner(device):
    """A peak must be predicted within the default headroom. The planner knows no `sim`: there the CPU stands in."""
    import rematch
    from config import MODELS
    from model import blueprint, job

    device = "cpu" if device == "sim" else device
    name = "micro" if device == "cpu" else "tiny_LLaMA_1b" if gibibytes(device) > 38 else "tiny_LLaMA_120M"
    config, size = MODELS[name], 4 if device == "cpu" else 2
    precision = {None: "32-true", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}[
        half_precision(device)
    ]

    def plan(**options):
        options |= {"gpu": device, "micro_batch": size, "precision": precision, "headroom": 0}
        return rematch.plan(**job(blueprint(config), config.context), **options)

    def compare(label, plan):
        times = []

        def train():
            model = plan.apply(recipe_model(name, device))
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            go = backward_pass(model, size, device)

            def step():
                go()
                optimizer.step()
                optimizer.zero_grad()

            times[:] = [seconds_of(step, device) for _ in range(4)]

        peak = peak_of(train, device)
        if device == "cpu":  # The profiler that reads the CPU's peak slows the steps.
            train()
        for quantity, predicted, measured, unit, verdict in (
            ("peak", plan.peak_bytes / 2**20, peak / 2**20, "MiB", abs(plan.peak_bytes / peak - 1) < 0.1),
            ("step", plan.step_seconds * 1e3, statistics.median(times[1:]) * 1e3, "ms", "measured"),
        ):
            detail = (
                f"predicted {predicted:.1f} {unit}, measured {measured:.1f} ({predicted / measured - 1:+.1%})"
            )
            tell(f"plan, {label}: {quantity}", verdict, f"{detail}, {name}")

    none, full = plan(checkpointing="none"), plan(checkpointing="full")
    compare("no block", none)
    compare("every block", full)
    compare("halfway", plan(memory=math.ceil((none.peak_bytes + full.peak_bytes) / 2)))


def memory(device):
    """The four cases of `memory.py`. Its budgets must hold, and its speeds are only reported."""
    from memory import Job, cases

    if device == "cpu":
        return tell("--memory", "skipped", "needs an accelerator's counters")
    for name, has_held, figures in cases(Job(device), rounds=4):
        tell(f"--memory, {name}", has_held and "measured", figures)


def full(device):
    """With the card nearly filled, a job runs out of memory. `explain` must say why, and its advice must work."""
    import rematch
    import simulated

    if device == "cpu":
        return tell("out of memory", "skipped", "needs an accelerator's counters")
    backend, (rows, room) = (
        getattr(torch, device),
        (1 << 15, 2 << 30) if device == "cuda" else (1 << 9, 96 << 20),
    )

    def train():
        layers = (torch.nn.TransformerEncoderLayer(128, 2, 2048, 0.0, batch_first=True) for _ in range(12))
        model = torch.nn.Sequential(*layers).to(device)
        for share in 1, 2, 4, 1, 3, 1:
            model(
                torch.randn(rows // 64 // share * 2, 32 * (1 + (device == "sim")), 128).to(device)
            ).sum().backward()
            model.zero_grad()

    with simulated.capacity(room + (32 << 20)) if device == "sim" else contextlib.nullcontext():
        ballast = torch.empty(
            backend.mem_get_info()[0] - room if device == "cuda" else 0, dtype=torch.uint8, device=device
        )
        with contextlib.suppress(torch.OutOfMemoryError), rematch.explain() as report:
            train()
        causes, account = [finding.cause for finding in report.errors], report.memory
        counted = (account.total() - ballast.nbytes) / (account.allocated_bytes - ballast.nbytes)
        is_told = causes == ["out-of-memory"] and "--memory auto" in report.errors[0].fix
        tell(
            "out of memory: explain",
            is_told,
            f"finds {causes}, and accounts for {counted:.0%} of what is allocated",
        )
        gc.collect()
        with rematch.enabled(memory="auto"):
            train()
        tell("out of memory: --memory auto", True, "the same job trains")


if __name__ == "__main__":
    name, device = sys.argv[1:]
    if device == "sim":
        import simulated

        simulated.load()
    {function.__name__: function for function in (card, failure, overhead, planner, memory, full)}[name](
        device
    )

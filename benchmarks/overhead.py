"""What `rematch run` and `rematch explain` cost, beside stock checkpointing, on a transformers Llama.

python benchmarks/overhead.py [--device cuda] [--only time functions batch-norm memory ...]
python benchmarks/overhead.py --only launches   # on the simulated accelerator, which needs a process of its own
"""

import argparse
import contextlib
import gc
import os
import statistics
import sys
import time
import timeit
import tracemalloc

import psutil
import torch
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM, MixtralConfig, MixtralForCausalLM

import rematch
from harness import machine, peak_bytes, steady_allocator
from rematch.policies import active

SAMPLING_PERIOD = 100  # At the default rate each region is checked in full once in this many calls.


def llama(width, layers, device):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=width * 43 // 16,
        num_hidden_layers=layers,
        num_attention_heads=4,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to(device).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def trainer(width, batch, length, device, layers=6, engine=None, waits=True):
    model = llama(width, layers, device)
    if engine is not None:
        model._set_gradient_checkpointing(True, engine)
    tokens = torch.randint(256, (batch, length), device=device)

    def step():  # No optimizer: it would only dilute the ratios.
        model(input_ids=tokens, labels=tokens).loss.backward()
        model.zero_grad()
        if device != "cpu" and waits:
            torch.accelerator.synchronize()

    return step


def under(context, step, times=1):
    def run():
        with context():
            for _ in range(times):
                step()

    return run


def at_rate(rate):
    return lambda: rematch.enabled(check_rate=rate)


def past_first_calls(step):
    under(rematch.enabled, step, 4)()
    return step


def paired(step, contexts, rounds, inner, warm_up=1):
    """Median ratio to stock over rounds. Each contender warms its caches before its steps are timed."""
    clock = time.process_time if not torch.cuda.is_initialized() else time.perf_counter
    ratios = {name: [] for name in contexts}
    extra = {name: [] for name in contexts}
    for _ in range(rounds):
        seconds = {}
        for name, context in {"stock": contextlib.nullcontext, **contexts}.items():
            with context():
                for _ in range(warm_up):
                    step()
                start = clock()
                for _ in range(inner):
                    step()
                seconds[name] = (clock() - start) / inner
        for name in contexts:
            ratios[name].append(seconds[name] / seconds["stock"])
            extra[name].append(seconds[name] - seconds["stock"])
    return {name: (statistics.median(ratios[name]), statistics.median(extra[name])) for name in contexts}


def step_time(device):
    small = past_first_calls(trainer(32, 1, 8, device))
    result = paired(small, {"run": rematch.enabled}, 15, SAMPLING_PERIOD)
    print(f"step time, width 32, 1 x 8 tokens: run {result['run'][0]:.3f}x")
    large = past_first_calls(trainer(256, 4, 256, device))
    print(f"step time, width 256, 4 x 256 tokens: run {sampled(large)}")
    for steps, warm_up in (("its second step", 1), ("later steps", 8)):
        explain = paired(large, {"explain": rematch.explain}, 7, 1, warm_up)["explain"][0]
        print(f"step time, width 256, 4 x 256 tokens: explain {explain:.3f}x in {steps}")


def sampled(step):
    """At the default rate: a step that is checked in full, weighed against 99 that have witnesses."""
    result = paired(step, {"witnessed": at_rate(0), "in full": at_rate(1)}, 21, 1, warm_up=2)
    witnessed, in_full = result["witnessed"][0], result["in full"][0]
    mean = witnessed + (in_full - witnessed) / SAMPLING_PERIOD
    return f"{mean:.3f}x ({witnessed:.3f}x with witnesses, {in_full:.3f}x in full)"


def functions(device):
    """How much of rematch one settled call of a Llama layer runs, comprehensions and generated methods included."""
    model, codes, home = llama(32, 1, device).model, set(), os.path.dirname(rematch.__file__)
    hidden, positions = (
        torch.randn(1, 8, 32, device=device, requires_grad=True),
        torch.arange(8, device=device)[None],
    )

    def step():
        rotary = model.rotary_emb(hidden, positions)
        model.layers[0](hidden, position_embeddings=rotary, position_ids=positions).sum().backward()

    def on_event(frame, event, _):
        if event == "call" and str(frame.f_globals.get("__name__")).startswith("rematch."):
            codes.add(frame.f_code)

    with rematch.enabled(check_rate=0):
        for _ in range(5):
            step()
        gc.disable()  # The collector calls back into rematch, whatever runs.
        sys.setprofile(on_event)
        step()
        sys.setprofile(None)
        gc.enable()
    files = {code.co_filename for code in codes if code.co_filename.startswith(home)}
    print(f"a settled call of a Llama layer runs {len(codes)} of rematch's functions, in {len(files)} files")
    return codes


def batch_norm(device):
    blocks = [torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.BatchNorm1d(256)) for _ in range(48)]
    model, batch = torch.nn.ModuleList(blocks).to(device), torch.randn(256, 256, device=device)

    def step():
        x = batch
        for block in model:
            x = checkpoint(block, x, use_reentrant=False)
        x.square().mean().backward()
        model.zero_grad()

    print(f"step time, 48 regions of a linear layer and a BatchNorm: run {sampled(past_first_calls(step))}")


def memory(device):
    step = past_first_calls(trainer(256, 4, 256, device))

    def peak(context):
        with context():
            step()
            if device == "cpu":
                return peak_bytes(step)
            torch.cuda.reset_peak_memory_stats()
            step()
            return torch.cuda.max_memory_allocated()

    stock = peak(contextlib.nullcontext)
    for name, context in {
        "run, with witnesses": at_rate(0),
        "run, in full": at_rate(1),
        "explain": rematch.explain,
    }.items():
        print(f"peak memory, width 256, 4 x 256 tokens: {name} {peak(context) / stock:.3f}x")


def depth(device):
    for layers in (6, 60):
        step = past_first_calls(trainer(32, 1, 8, device, layers))
        ratio, extra = paired(step, {"run": at_rate(0)}, 21, 120 // layers)["run"]
        print(
            f"cost per region with witnesses, {layers} layers: {extra / layers * 1e6:.0f} us ({ratio:.3f}x)"
        )


def drift(device):
    step, readings = trainer(32, 1, 8, device), []
    with rematch.enabled():
        for steps in (200, 2000):
            for _ in range(steps):
                step()
            gc.collect()
            readings.append((psutil.Process().memory_info().rss, len(gc.get_objects())))
    (rss, objects), (later_rss, later_objects) = readings
    grown = (later_rss - rss) / 2**20
    print(f"over 2,000 steps: resident memory {grown:+.1f} MiB, Python objects {later_objects - objects:+d}")


def scale(device):
    """The first step is the dearest: it searches for each region's state, and checks every call."""

    def first_step(context, regions):
        blocks = [torch.nn.Linear(32, 32, device=device) for _ in range(regions)]
        x = torch.ones(8, 32, device=device, requires_grad=True)
        with context():
            tracemalloc.start()
            start = time.process_time()
            for block in blocks:
                x = checkpoint(block, x, use_reentrant=False)
            x.sum().backward()
            seconds, peak = time.process_time() - start, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return seconds / regions, peak / regions

    for name, context in {"run": rematch.enabled, "explain": rematch.explain}.items():
        first_step(context, 10)
        (seconds, peak), (more_seconds, more_peak) = first_step(context, 100), first_step(context, 1000)
        print(
            f"{name}, per region, 1,000 regions against 100: time {more_seconds / seconds:.2f}x, "
            f"Python's peak memory {more_peak / peak:.2f}x"
        )


class LastBits(torch.nn.Module):
    """Stands for atomic adds: each pass adds noise of its own to the last bits of the router's input."""

    def __init__(self, router):
        super().__init__()
        self.router, self.noise = router, rematch.exclude(torch.Generator().manual_seed(0))
        self.is_noisy = rematch.exclude([True])

    def forward(self, x):
        is_recomputing = torch._C._current_graph_task_id() >= 0 and self.is_noisy[0]
        return self.router(x * (1 + 1e-6 * is_recomputing * torch.randn(x.shape, generator=self.noise)))


def routing(device):
    """A Mixtral whose experts start as near copies, as in upcycling, so that many tokens lie on a tie."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = MixtralConfig(vocab_size=256, num_key_value_heads=4, use_cache=False, **sizes)
    model, tokens = MixtralForCausalLM(config).train(), torch.randint(256, (4, 128))
    for layer in model.model.layers:
        weight = layer.mlp.gate.weight.data
        weight.copy_(weight[0] + 1e-4 * weight)
        layer.mlp.gate = LastBits(layer.mlp.gate)

    def step(is_noisy=True):
        for layer in model.model.layers:
            layer.mlp.gate.is_noisy[0] = is_noisy
        model.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        return [one.grad for one in model.parameters()]

    def error(found):
        return max(((a - b).norm() / b.norm()).item() for a, b in zip(found, expected, strict=True))

    def peak_of(step):
        model.zero_grad()
        return peak_bytes(lambda: (step(), model.zero_grad()))

    expected = step()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    try:
        print(f"Mixtral with noise: stock's gradients are off by {error(step()):.1e}")
    except torch.utils.checkpoint.CheckpointError:
        print("Mixtral with noise: stock raises CheckpointError")
    with rematch.enabled():
        print(f"Mixtral with noise: run's gradients are off by {max(error(step()) for _ in range(5)):.1e}")
        peak = peak_of(step)

    def either():  # Stock may raise on a flip, so it is timed without one.
        step(is_noisy=active.current() is not None)

    ratio = paired(either, {"run": rematch.enabled}, 15, 3)["run"][0]
    print(
        f"Mixtral with noise, against stock without: time {ratio:.3f}x, peak memory {peak / peak_of(either):.3f}x"
    )


def engines(device):
    """The same Llama, each layer under DeepSpeed's or Megatron's checkpoint."""
    sys.path.append(os.path.join(sys.prefix, "engines"))
    os.environ.setdefault("DS_ACCELERATOR", device)
    import deepspeed
    from megatron.core.tensor_parallel import random as megatron

    if device == "cpu":  # Megatron reads and writes the GPU's generator.
        megatron._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
        megatron._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    for name, engine in {
        "DeepSpeed": lambda function, *args: deepspeed.checkpointing.checkpoint(function, *args),
        "Megatron": lambda function, *args: megatron.checkpoint(function, False, *args),
    }.items():
        step = past_first_calls(trainer(256, 4, 256, device, engine=engine))
        print(f"step time under {name}'s checkpoint, width 256, 4 x 256 tokens: run {sampled(step)}")
    for name, context in {"stock": contextlib.nullcontext, "run": rematch.enabled}.items():
        with context():
            x = torch.ones(1, requires_grad=True)
            seconds = min(
                timeit.repeat(lambda x=x: Double.apply(x), number=5000, repeat=15, timer=time.process_time)
            )
        print(f"an ordinary Function, {name}: {seconds / 5000 * 1e6:.2f} us")


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def launches(_):
    sys.path.insert(0, os.path.join(os.path.dirname(__file__), "..", "tests"))
    import simulated

    simulated.load()
    for width, length in ((32, 8), (256, 256)):
        forward_and_backward = trainer(width, 1, length, "sim", waits=False)
        optimizer = torch.optim.SGD(
            [torch.zeros(1, requires_grad=True)]
        )  # `run` reads its verdicts at its step.
        counts = {}
        for name, context in {
            "stock": contextlib.nullcontext,
            "run": at_rate(0),
            "run, in full": at_rate(1),
            "explain": rematch.explain,
        }.items():
            with context():
                for _ in range(5):
                    before = simulated.launches(), simulated.waits()
                    forward_and_backward()
                    optimizer.step()
                counts[name] = simulated.launches() - before[0], simulated.waits() - before[1]
        stock = counts.pop("stock")
        print(f"width {width}: stock launches {stock[0]} kernels a step and waits {stock[1]} times")
        for name, (launched, waited) in counts.items():
            each = (launched - stock[0]) / 6
            print(f"    {name} adds {each:.1f} launches a region, and {waited - stock[1]} waits a step")


def main():
    parts = {"time": step_time, "functions": functions, "batch-norm": batch_norm}
    parts |= {"memory": memory, "depth": depth, "drift": drift, "scale": scale}
    parts |= {"routing": routing, "engines": engines, "launches": launches}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts)[:-1])
    args = parser.parse_args()
    steady_allocator()
    torch.set_num_threads(1)
    print(machine() if args.device == "cpu" else torch.cuda.get_device_name())
    for name in args.only:
        parts[name](args.device)


if __name__ == "__main__":
    main()

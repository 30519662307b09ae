"""`rematch run --memory` on a transformers Llama, side by side with the static settings that fit the same budget.

python benchmarks/memory.py [--device cuda|sim] [--plot docs/images/memory.png]

The simulated accelerator runs the CPU's kernels, and counts bytes as a GPU's allocator does.
"""

import argparse
import contextlib
import copy
import io
import random
import statistics
import sys
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import rematch
from harness import machine, steady_allocator
from rematch.budget.keeper import Keeper
from rematch.policies.notices import Notices
from rematch.policies.short_path import Run

LAYERS, WARM_UP = 12, 5
# The width, the vocabulary, the sequences in a batch and their longest length.
SIZES = {"sim": (256, 512, 4, 256), "cuda": (1024, 8192, 8, 2048)}


class Job:
    def __init__(self, device):
        width, self.words, self.sequences, self.longest = SIZES[device]
        config = LlamaConfig(
            vocab_size=self.words,
            hidden_size=width,
            intermediate_size=width * 43 // 16,
            num_hidden_layers=LAYERS,
            num_attention_heads=width // 64,
            use_cache=False,
        )
        torch.manual_seed(0)
        self.device, self.backend = device, getattr(torch, device)
        self.model = LlamaForCausalLM(config).to(device, torch.bfloat16 if device == "cuda" else None).train()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4)
        self.none = self.measured(self.every(None))
        self.every_nth = {n: self.measured(self.every(n)) for n in (1, 2, 3, 4, 6, 12)}

    def twin(self):
        """Other modules around the same weights, so that a setting costs no memory."""
        shared = (*self.model.parameters(), *self.model.buffers())
        return copy.deepcopy(self.model, {id(tensor): tensor for tensor in shared})

    def every(self, n):
        """The setting that checkpoints every n-th layer."""
        model = self.twin()
        turn_on = (
            getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        )
        turn_on({"use_reentrant": False})
        for at, layer in enumerate(model.model.layers):
            layer.gradient_checkpointing = n is not None and at % n == 0
        return Setting(self, model)

    def measured(self, setting):
        setting.step(self.longest)
        return setting

    def best_nth(self, budget):
        return max(n for n, setting in self.every_nth.items() if setting.peak <= budget)

    def planned(self, budget):
        model, gpu = self.twin(), "cuda:0" if self.device == "cuda" else "cpu"
        options = {
            "seq_len": self.longest,
            "micro_batch": self.sequences,
            "optimizer": "sgd",
            "headroom": "1%",
        }
        precision = "bf16-true" if self.device == "cuda" else "32-true"
        return Setting(
            self, rematch.plan(model, gpu=gpu, memory=budget, precision=precision, **options).apply(model)
        )

    def fitted(self, budget):
        return Setting(self, self.every(1).model, Keeper(budget, Run(0.01, Notices())))


class Setting:
    def __init__(self, job, model, keeper=None):
        self.job, self.model, self.keeper, self.peak = job, model, keeper, 0

    def step(self, length):
        """Seconds. The device's peak counter is first put to where this setting's own process would have it."""
        job, backend = self.job, self.job.backend
        tokens = torch.randint(job.words, (job.sequences, length)).to(job.device)
        backend.reset_peak_memory_stats()
        torch.empty(
            max(self.peak - backend.memory_allocated() - 512, 0), dtype=torch.uint8, device=job.device
        )
        clock = time.perf_counter if job.device == "cuda" else time.process_time
        with contextlib.redirect_stderr(io.StringIO()), contextlib.ExitStack() as stack:
            if self.keeper:
                self.keeper.policy.install(stack)
                self.keeper.install(stack)
            backend.synchronize()
            start = clock()
            self.model(input_ids=tokens, labels=tokens).loss.backward()
            job.optimizer.step()
            job.optimizer.zero_grad()
            backend.synchronize()
            seconds = clock() - start
        self.peak = max(self.peak, backend.max_memory_allocated())
        return seconds


def race(settings, lengths):
    """Each setting's seconds for each batch after the warm-up. They take turns, so that drift hits all alike."""
    names, seconds = list(settings), {name: [] for name in settings}
    for turn, length in enumerate(lengths):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            seconds[name].append(settings[name].step(length))
    return {name: each[WARM_UP:] for name, each in seconds.items()}


def ratio(seconds, name, other):
    return statistics.median(a / b for a, b in zip(seconds[name], seconds[other], strict=True))


def cases(job, rounds):
    """For each case its name, whether the budget held, and the figures."""
    stock, none, fixed = job.every_nth[1], job.none, [job.longest] * (WARM_UP + rounds)

    fit = job.fitted(budget := 2 * none.peak)
    seconds = race({"fit": fit, "none": none, "stock": stock}, fixed)
    times = f"{ratio(seconds, 'fit', 'none'):.3f}x the time of no checkpointing (goal 1.03x)"
    yield (
        "ample memory",
        fit.peak <= budget,
        f"{times}; stock checkpointing {ratio(seconds, 'stock', 'none'):.3f}x",
    )

    fit, n = job.fitted(budget := (stock.peak + none.peak) // 2), job.best_nth(budget)
    seconds = race({"fit": fit, "nth": job.every_nth[n], "plan": (plan := job.planned(budget))}, fixed)
    yield (
        "half way",
        fit.peak <= budget,
        f"{ratio(seconds, 'fit', 'nth'):.3f}x the time of the best every-n-th, n = {n} (goal 1.02x), "
        f"{ratio(seconds, 'fit', 'plan'):.3f}x of a plan at {plan.peak / budget:.0%} of the budget; uses "
        f"{fit.peak / budget:.0%} of the budget and {(fit.peak - stock.peak) / (budget - stock.peak):.0%} of the room",
    )

    rng = random.Random(0)
    lengths = [
        min(max(int(job.longest * rng.lognormvariate(-1.5, 0.7)), 8), job.longest) for _ in range(5 * rounds)
    ]
    lengths[len(lengths) // 2] = job.longest
    fit, n = job.fitted(budget := int(1.1 * stock.peak)), job.best_nth(budget)
    settings = {"fit": fit, "stock": stock, "plan": job.planned(budget)}
    settings |= {"nth": job.every_nth[n]} if n > 1 else {}
    total = {name: sum(each) for name, each in race(settings, lengths).items()}
    speeds = {name: total["stock"] / total.get(name, total["stock"]) for name in ("fit", "nth", "plan")}
    yield (
        "log-normal lengths",
        fit.peak <= budget,
        f"{speeds['fit']:.3f}x the tokens/s of stock checkpointing (goal 1.15x); the best every-n-th, n = {n}, "
        f"{speeds['nth']:.3f}x; a plan {speeds['plan']:.3f}x",
    )

    fit = job.fitted(budget := int(1.01 * stock.peak))
    seconds = race({"fit": fit, "stock": stock}, fixed)
    yield (
        "no room",
        fit.peak <= budget,
        f"{ratio(seconds, 'fit', 'stock'):.3f}x the time of stock (goal 1.03x)",
    )


def plot(job, rounds, path, title):
    import matplotlib.pyplot as plt

    stock, none = job.every_nth[1], job.none
    budgets = [
        int(stock.peak + share * (none.peak - stock.peak)) for share in (0.02, 0.2, 0.4, 0.6, 0.8, 1.03)
    ]
    static = {f"every {n}": job.every_nth[n] for n in (1, 2, 3, 6)} | {"none": none}
    seconds = race(
        static | {budget: job.fitted(budget) for budget in budgets}, [job.longest] * (WARM_UP + rounds)
    )
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    speeds = [ratio(seconds, "every 1", budget) for budget in budgets]
    axes.plot([budget / 2**20 for budget in budgets], speeds, "o-", label="rematch run --memory")
    points = [(setting.peak / 2**20, ratio(seconds, "every 1", name)) for name, setting in static.items()]
    points.append((budgets[-1] / 2**20, points[-1][1]))
    axes.step(
        *zip(*points, strict=True), where="post", color="grey", label="the best every-n-th-layer setting"
    )
    axes.set(xlabel="memory budget, MiB", ylabel="speed against checkpointing all layers")
    axes.set_title(title, fontsize=9)
    axes.legend(loc="upper left", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--device", choices=list(SIZES), default="cuda" if torch.cuda.is_available() else "sim"
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--plot", type=Path, help="draw speed against budget, in place of the four cases")
    args = parser.parse_args()
    if args.device == "sim":
        steady_allocator()
        sys.path.append(str(Path(__file__).parent.parent / "tests"))
        import simulated

        simulated.load()
    job = Job(args.device)
    where = (
        torch.cuda.get_device_name() if args.device == "cuda" else f"a simulated accelerator on {machine()}"
    )
    print(f"{where}\npeak {job.every_nth[1].peak >> 20} MiB checkpointed, {job.none.peak >> 20} MiB not")
    if args.plot:
        return plot(job, args.rounds, args.plot, f"{LAYERS}-layer Llama, fixed lengths\n{where}")
    for name, has_held, figures in cases(job, args.rounds):
        print(f"{name}: {figures}{'; OVER ITS BUDGET' * (not has_held)}", flush=True)


if __name__ == "__main__":
    main()

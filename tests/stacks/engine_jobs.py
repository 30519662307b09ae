"""Trials with bitsandbytes, Opacus and DeepSpeed, written to the file named by the first argument.

They have processes of their own, because other libraries behave differently once they can see these.
"""

import contextlib
import gc
import io
import os
import pickle
import sys
import traceback
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rematch
from core.parts import call
from rematch import api
from rematch.policies.notices import own_faults
from trials import outcome, train, trial, unequal

# The development environment keeps these libraries here, out of the others' sight.
SIDE_FOLDER = Path(sys.prefix, "engines")


def needs(*names):
    is_there = all(PathFinder.find_spec(name, [*sys.path, str(SIDE_FOLDER)]) for name in names)
    return pytest.mark.skipif(not is_there, reason=f"needs {', '.join(names)}, installed or in {SIDE_FOLDER}")


def four_bit(on, rotates):
    import bitsandbytes as bnb

    stored = [bnb.functional.quantize_4bit(torch.randn(64, 64) / 8, quant_type="nf4") for _ in range(4)]
    staging = [torch.empty_like(stored[0][0]) for _ in range(2)]

    def layer(adapter, x, index):
        packed, scales = stored[index]
        if on and rotates:
            staging.reverse()
        if on:
            packed = staging[0 if rotates else index % 2].copy_(packed)
        return torch.tanh(bnb.matmul_4bit(x, packed.t(), scales) + adapter(x))

    def loss_of(model):
        x = torch.randn(8, 64)
        for index, adapter in enumerate(model):
            x = call(on, layer, adapter, x, index)
        return x.square().mean()

    return train(nn.ModuleList(nn.Linear(64, 64) for _ in stored), loss_of, steps=4)


class Classifier(nn.Module):
    def __init__(self, on, reentrant=False):
        super().__init__()
        self.on, self.reentrant, self.stem, self.on_backward = on, reentrant, nn.Linear(8, 8), None
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))

    def forward(self, x):
        x = self.stem(x)
        if self.on_backward:
            x.register_hook(self.on_backward)
        for block in self.blocks:
            x = call(self.on, block, x, reentrant=self.reentrant)
        return x.square().mean()


def private(on):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    model = GradSampleModule(Classifier(on))
    sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = DPOptimizer(sgd, noise_multiplier=0.1, max_grad_norm=1.0, expected_batch_size=4)
    return train(model, lambda model: model(torch.randn(4, 8)), optimizer, steps=4)


def zero3(on):
    import deepspeed

    model, gathered, result = Classifier(on, reentrant=True), [], {}
    model.on_backward = lambda _: gathered.append(
        sum(weight.ds_status.name != "NOT_AVAILABLE" for weight in model.blocks.parameters())
    )
    zero = {"stage": 3, "reduce_bucket_size": 10000, "stage3_param_persistence_threshold": 0}
    zero |= {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero,
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step in range(4):
        loss = engine(torch.randn(4, 8) + dist.get_rank())
        engine.backward(loss)
        engine.step()
        result[f"loss in step {step}"] = loss.detach()
    return result | {"gathered": torch.tensor(gathered)}


def beside_stock(job):
    """Stock's results, the names of those that `run` changes, and the lines that it has for the user."""
    stock = outcome(job)
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        changed = unequal(stock, outcome(job, around=rematch.enabled()))
        api._shared.reporter.flush()
    return stock, changed, [line for line in printed.getvalue().splitlines() if line.startswith("rematch")]


def on_two_ranks(work, store):
    """What `work()` returns on the first rank. The second shares that one's imports."""
    sys.path.append(str(SIDE_FOLDER))
    os.environ.update(
        DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", HF_HUB_OFFLINE="1"
    )
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # skips a C++ build

    def as_rank(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        deepspeed.init_distributed("gloo")
        gc.freeze()  # DeepSpeed collects at every start, and the imports have made a million objects.
        result = work()
        assert not own_faults, own_faults[-1]
        dist.barrier()
        return result

    if (child := os.fork()) == 0:
        try:
            as_rank(1)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(2)
    result = as_rank(0)
    assert os.waitpid(child, 0)[1] == 0
    dist.destroy_process_group()
    return result


if __name__ == "__main__":
    results = {"zero3": on_two_ranks(partial(beside_stock, zero3), f"{sys.argv[1]}.store")}
    results["two buffers"] = beside_stock(partial(four_bit, rotates=False))
    results["two buffers' trial"] = trial(partial(four_bit, rotates=False))
    results["opacus"] = trial(private)
    results["ring"] = trial(partial(four_bit, rotates=True))
    assert not own_faults, own_faults[-1]
    Path(sys.argv[1]).write_bytes(pickle.dumps(results))

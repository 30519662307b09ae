"""The parts of a small training job, for the scripts that the command's tests write."""

import atexit
import gc
import multiprocessing
import os
import random
import signal
import sys
from pathlib import Path

gc.disable()  # Collecting garbage is a quarter of the time that these short scripts take.
# Python collects at exit all the same, but not what is frozen. Triton would print that as leaks.
atexit.register(lambda: "triton" in sys.modules or gc.freeze())

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(4, 4)
        self.scale = 1.0
        self.is_noisy = False  # Nothing can replay this noise.

    def forward(self, x):
        h = self.up(x).relu()
        h = h + random.SystemRandom().random() if self.is_noisy else h
        return x + (h * self.scale).tanh()


class Model(nn.Module):
    def __init__(self, checkpointed=True):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.checkpointed = nn.ModuleList([Block(), Block()]), checkpointed

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return x.square().mean()


def backward(model, faulty=False):
    """One forward and backward. A faulty one changes `scale` between the two."""
    loss = model(torch.linspace(-2, 2, 12).view(3, 4))
    for block in model.modules():
        if faulty and isinstance(block, Block):
            block.scale += 0.5
    loss.backward()


def has_right_gradients():
    """Whether a faulty step gives the gradients that it gives without checkpointing."""
    ours, plain = Model(), Model(checkpointed=False)
    backward(ours, faulty=True)
    backward(plain, faulty=True)
    return all(
        torch.equal(a.grad, b.grad) for a, b in zip(ours.parameters(), plain.parameters(), strict=True)
    )


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def train(model, steps=100, faulty=False):
    optimizer = sgd(model)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        backward(model, faulty)
        optimizer.step()
        say(f"stepped {step}")


def say(words):
    os.write(1, f"{words}\n".encode())


def set_handlers():
    """Each leaves a file called handler-* if it runs."""
    atexit.register(Path("handler-atexit").touch)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, lambda number, _: Path(f"handler-{number}").touch())


def join(model, rank=None, ranks=2):
    """Join the other ranks: torchrun's, or else those in this folder."""
    if rank is None:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.FileStore("store", ranks), rank=rank, world_size=ranks)
    return nn.parallel.DistributedDataParallel(model)


def fork(work, ranks=2):
    """Run `work(rank)` in processes that need not import torch again, and ignore how they end."""
    sgd(Model())  # The first optimizer loads much of torch.
    workers = [multiprocessing.get_context("fork").Process(target=work, args=(n,)) for n in range(ranks)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()

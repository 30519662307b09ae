"""Trials with other libraries' checkpointing in one process, written to the file named by the first argument."""

import os
import pickle
import sys
from functools import partial
from pathlib import Path

import torch
from torch import nn

from core.parts import WIDTH, Scale, batch, stack
from rematch.policies.notices import own_faults
from stacks.engine_jobs import SIDE_FOLDER
from trials import train, trial

sys.path.append(str(SIDE_FOLDER))
os.environ.update(DS_ACCELERATOR="cpu")

import deepspeed
import torch_remat
from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledMLP
from fairscale.nn import checkpoint_wrapper
from megatron.core.tensor_parallel import random as megatron

# Megatron reads and writes the GPU's generator. These two lines let it use the CPU's.
megatron._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
megatron._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)


def without_output(block, x):
    checkpoint = megatron.CheckpointWithoutOutput(fp8=None)
    output = checkpoint.checkpoint(block, x).sin()
    checkpoint.discard_output_and_register_recompute(output)
    return output


def fairscale(block, x):
    return (block if "forward" in vars(block) else checkpoint_wrapper(block))(x)


def remat(block, x):
    def body(x):
        wide = torch_remat.region(block.up, "up", recompute=False)(x)
        torch_remat.recompute_needs_tensor(wide)
        return x + block.down(block.middle(wide).tanh())

    return torch_remat.checkpoint()(body)(x)


def tiled(block, x):
    return TiledMLP.apply(
        type(block).forward, block, x.view(2, -1, WIDTH), 3, list(block.parameters())
    ).view_as(x)


ENGINES = {
    "deepspeed": lambda block, x: deepspeed.checkpointing.checkpoint(block, x),
    "deepspeed hooks": lambda block, x: deepspeed.checkpointing.non_reentrant_checkpoint(block, x),
    "deepspeed tiles": tiled,
    "megatron": lambda block, x: megatron.checkpoint(block, False, x),
    "megatron without output": without_output,
    "fairscale": fairscale,
    "remat": remat,
    "torch": partial(torch.utils.checkpoint.checkpoint, use_reentrant=False),
}


class Forked(nn.Module):
    """Dropout from the stream that a tensor-parallel library keeps."""

    def __init__(self, library):
        super().__init__()
        self.library = library
        library.get_cuda_rng_tracker().set_states({"model-parallel-rng": torch.Generator().get_state()})

    def forward(self, x):
        with self.library.get_cuda_rng_tracker().fork():
            return nn.functional.dropout(x, 0.3)


MIDDLES = {
    "plain": nn.Identity,
    "dropout": lambda: nn.Dropout(0.3),
    "attribute": Scale,
    "statistics": lambda: nn.BatchNorm1d(WIDTH),
    "autocast": nn.Identity,
    "tracker of deepspeed": lambda: Forked(deepspeed.checkpointing),
    "tracker of megatron": lambda: Forked(megatron),
    "tracker and attribute": lambda: nn.Sequential(Forked(megatron), Scale()),
}


def job(engine, middle, on):
    def loss_of(model):
        x = batch()
        with torch.autocast("cpu", torch.bfloat16, enabled=middle == "autocast"):
            for block in model:
                x = ENGINES[engine](block, x) if on else block(x).sin() if "output" in engine else block(x)
        for one in model.modules():
            if isinstance(one, Scale):
                one.scale *= 0.9
        return x.square().mean()

    return train(stack(MIDDLES[middle]), loss_of)


if __name__ == "__main__":
    from stacks.test_checkpointers import CASES

    megatron.get_cuda_rng_tracker()
    results = {(engine, middle): trial(partial(job, engine, middle)) for engine, middle, _ in CASES}
    assert not own_faults, own_faults[-1]
    Path(sys.argv[1]).write_bytes(pickle.dumps(results))

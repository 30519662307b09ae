"""Runs every distributed trial on two gloo ranks, and writes the results to the file in the first argument.

The libraries are imported once. After a hang or a crash, new ranks are forked for the remaining trials.
"""

import gc
import multiprocessing
import os
import pickle
import sys
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from processes import free_port
from stacks.blocks import GradAware, Jittered, Normalised, annealed
from stacks.torch_jobs import (
    Averaged,
    Exchanging,
    Overlapping,
    Unsteady,
    annealed_on_rank_1,
    ddp,
    first_attention_call,
    fsdp1,
    fsdp2,
    pipeline,
    ring_uncounted,
    tensor_parallel,
)
from trials import AMPLE, NO_ROOM, trial, under_budgets

PATIENCE = 90  # seconds, after which a rank counts as hung

HEALTHY = {
    "ddp": ddp,
    "ddp reentrant": partial(ddp, reentrant=True),
    "ddp collective": partial(ddp, kind=Averaged),
    "ddp collective left running": partial(ddp, kind=Overlapping),
    "ddp first attention call": first_attention_call,
    "fsdp1": fsdp1,
    "fsdp1 original bf16": partial(fsdp1, use_orig_params=True, precision=torch.bfloat16),
    "fsdp1 inside": partial(fsdp1, gathers_inside=True),
    "fsdp1 inside reentrant": partial(fsdp1, gathers_inside=True, reentrant=True, use_orig_params=True),
    "fsdp2": fsdp2,
    "fsdp2 reentrant": partial(fsdp2, reentrant=True),
    "fsdp2 inside": partial(fsdp2, gathers_inside=True),
    "fsdp2 inside bf16": partial(fsdp2, gathers_inside=True, precision=torch.bfloat16),
    "ddp grad mode": partial(ddp, kind=GradAware, reentrant=True),
    "fsdp2 inside grad mode": partial(fsdp2, kind=GradAware, gathers_inside=True, reentrant=True),
    "dtensor": tensor_parallel,
}
FAULTY = {
    "ddp unused": partial(ddp, reentrant=True, find_unused_parameters=True),
    "ddp batch norm": partial(ddp, kind=Normalised),
    "fsdp1 annealed": partial(fsdp1, loss_of=annealed),
    "fsdp1 batch norm": partial(fsdp1, kind=Normalised, use_orig_params=True),
    "fsdp2 annealed": partial(fsdp2, loss_of=annealed),
    "fsdp2 jittered": partial(fsdp2, kind=Jittered),
    "dtensor annealed": partial(tensor_parallel, anneal=True),
    "collective one rank": partial(ddp, kind=Averaged, loss_of=annealed_on_rank_1),
    "exchange one rank": partial(ddp, kind=Exchanging, loss_of=annealed_on_rank_1),
    "collective with rounding": partial(ddp, kind=Unsteady),
    "ring one rank": ring_uncounted,
    "fsdp1 one rank": partial(fsdp1, loss_of=annealed_on_rank_1, gathers_inside=True),
    "fsdp2 one rank": partial(fsdp2, loss_of=annealed_on_rank_1, gathers_inside=True),
}

BUDGETED = {
    f"memory: {name}": HEALTHY[name]
    for name in HEALTHY
    if not name.endswith(("running", "attention call", "grad mode"))
} | {"memory: pipeline": pipeline}

with suppress(ModuleNotFoundError):
    from stacks.accelerate_jobs import with_accelerate

    HEALTHY["accelerate"] = partial(with_accelerate, use_cache=False, attention_dropout=0.0)
    FAULTY["accelerate dropout"] = partial(with_accelerate, use_cache=False)
    FAULTY["accelerate dropout and cache"] = with_accelerate

with suppress(ModuleNotFoundError):
    from stacks.lightning_jobs import with_fabric_fsdp, with_trainer

    HEALTHY["fabric fsdp"] = partial(with_fabric_fsdp, devices=2, precision="bf16-mixed")
    HEALTHY["trainer ddp"] = partial(with_trainer, devices=2, strategy="ddp")
    FAULTY["fabric fsdp annealed"] = partial(with_fabric_fsdp, devices=2, loss_of=annealed)
    FAULTY["trainer ddp batch norm"] = partial(with_trainer, devices=2, strategy="ddp", kind=Normalised)


def be_rank(rank, port, names, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    try:
        dist.init_process_group("gloo")
        for name in names:
            if name in BUDGETED:
                uneven = (AMPLE, NO_ROOM)[rank]
                result = under_budgets(BUDGETED[name], (True, AMPLE), (True, uneven), (False, uneven))
            else:
                result = trial(HEALTHY[name], check_rate=1) if name in HEALTHY else trial(FAULTY[name])
            dist.barrier()
            pipe.send(result)
    except Exception:
        pipe.send(traceback.format_exc())


def receive(pipe):
    try:
        return pipe.recv() if pipe.poll(PATIENCE) else "the rank hung"
    except EOFError:
        return "the rank died"


def on_two_ranks(names):
    """Both ranks' trials by name, up to the first for which a rank has only a text that says why not."""
    context, port, ranks, results = multiprocessing.get_context("fork"), free_port(), [], {}
    for rank in range(2):
        ours, theirs = context.Pipe(duplex=False)
        ranks.append((context.Process(target=be_rank, args=(rank, port, names, theirs)), ours))
        ranks[-1][0].start()
        theirs.close()
    for name in names:
        results[name] = [receive(pipe) for _, pipe in ranks]
        if any(isinstance(result, str) for result in results[name]):
            break
    for process, _ in ranks:
        process.kill()
        process.join()
    return results


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)]).step()  # Makes torch's late imports now, not once in each rank.
    gc.freeze()
    results = {}
    while waiting := [name for name in sys.argv[2:] or [*HEALTHY, *FAULTY, *BUDGETED] if name not in results]:
        results |= on_two_ranks(waiting)
    Path(sys.argv[1]).write_bytes(pickle.dumps(results))

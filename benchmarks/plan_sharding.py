"""Predicted peaks against the CPU allocator's events under real DeepSpeed and real hybrid sharding.

    torchrun --nproc-per-node 2 benchmarks/plan_sharding.py     ZeRO's stages, and LoRA under FSDP1
    torchrun --nproc-per-node 4 benchmarks/plan_sharding.py     hybrid sharding, as two nodes of two

The measured peak is that of the rank that holds most. It fails if a prediction is off by more than 5%.
"""

import functools
import gc
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import rematch
from harness import machine
from plan_cases import CASES, Case, llama, measured_peak, rank_peak_bytes, tokens, without_onednn

Job = tuple[str, Case, dict[str, Any]]

SMALL_BUCKETS = {
    "reduce_bucket_size": 100_000,
    "stage3_prefetch_bucket_size": 50_000,
    "stage3_param_persistence_threshold": 1_000,
    "stage3_max_live_parameters": 300_000,
    "stage3_max_reuse_distance": 300_000,
}


def zero(stage: int, **settings: Any) -> dict[str, Any]:
    return {"zero_optimization": {"stage": stage, **settings}}


def settled(collective: Callable[..., Any]) -> Callable[..., Any]:
    """The profiler misses what gloo's own thread frees, so that thread is given time to let go first."""

    @functools.wraps(collective)
    def call(*args: Any, **kwargs: Any) -> Any:
        work = collective(*args, **kwargs)
        if work is not None:
            work.wait()
        time.sleep(0.004)
        return work

    return call


@functools.cache
def import_deepspeed() -> Any:
    for name in "all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "broadcast":
        setattr(dist, name, settled(getattr(dist, name)))
    sys.path.append(str(Path(sys.prefix, "engines")))  # where the development environment keeps it
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    sys.path.pop()  # or peft would find bitsandbytes there
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # skips a C++ build
    deepspeed.init_distributed("gloo")
    return deepspeed


def deepspeed_peak(case: Case, plan: rematch.Plan, config: dict[str, Any]) -> int:
    """Over three steps, because stage 3 prefetches only once it has traced one."""
    deepspeed = import_deepspeed()
    config = config | {
        "train_micro_batch_size_per_gpu": plan.micro_batch,
        "gradient_accumulation_steps": plan.accumulation,
        "bf16": {"enabled": "bf16" in plan.setup.precision},
    }

    def train() -> None:
        model = plan.apply(case.model())
        optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for _ in range(3 * plan.accumulation):
            engine.backward(engine(**case.batch(plan.micro_batch))["loss"])
            engine.step()
        engine.destroy()

    gc.collect()
    return rank_peak_bytes(train)


def compare(case: Case, **options: Any) -> tuple[int, int]:
    """The predicted peak, and the largest that a rank measures. Every rank calls it."""
    plan, strategy = case.plan(devices=dist.get_world_size(), **options), options["strategy"]
    with without_onednn():
        peak = (
            deepspeed_peak(case, plan, strategy) if isinstance(strategy, dict) else measured_peak(case, plan)
        )
    largest = torch.tensor(peak)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return plan.peak_bytes, int(largest)


def two_rank_jobs() -> Iterator[Job]:
    """Short samples put the peak in the weights' state, and long ones in the activations."""
    long, short = replace(CASES["Llama"], micro_batch=4), Case(llama, tokens(16, 512), 1)
    lora, full = replace(CASES["Llama, LoRA"], micro_batch=2), {"checkpointing": "full"}
    yield (
        "fsdp, LoRA",
        lora,
        {"strategy": "fsdp"} | full,
    )  # first, because stage 3 replaces `F.linear` for good
    for stage in 1, 2, 3:
        small = {"strategy": zero(stage, **SMALL_BUCKETS)}
        yield f"zero{stage}, default buckets", long, {"strategy": zero(stage)}
        yield f"zero{stage}", long, small
        yield f"zero{stage}, checkpointed", long, small | full
        yield f"zero{stage}, accumulating", long, small | full | {"global_batch": 24}
        yield f"zero{stage}, short samples", short, small
        yield (
            f"zero{stage}, short, one bucket",
            short,
            {"strategy": zero(stage, reduce_bucket_size=2_000_000)},
        )
        yield f"zero{stage}, short, many buckets", short, {"strategy": zero(stage, reduce_bucket_size=20_000)}
        yield f"zero{stage}, short, bf16", short, small | {"precision": "bf16-mixed", "global_batch": 4}
        overlapping = {"strategy": zero(stage, overlap_comm=stage < 3, **SMALL_BUCKETS)} | full
        yield f"zero{stage}, overlap_comm flipped", long, overlapping
        yield f"zero{stage}, the same, accumulating", long, overlapping | {"global_batch": 16}
        yield f"zero{stage}, LoRA", lora, small


def four_rank_jobs() -> Iterator[Job]:
    long, short = replace(CASES["Llama"], micro_batch=4), Case(llama, tokens(16, 512), 1)
    for strategy in "hsdp", "hsdp2":
        job = {"strategy": strategy, "node_devices": 2}
        yield strategy, long, job
        yield f"{strategy}, checkpointed", long, job | {"checkpointing": "full"}
        yield f"{strategy}, no_sync", long, job | {"checkpointing": "full", "global_batch": 32}
        yield f"{strategy}, short samples", short, job


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    lines, worst = [machine(), f"{'MiB':32}{'predicted':>10}{'measured':>10}{'error':>8}"], 0.0
    for name, case, options in two_rank_jobs() if dist.get_world_size() == 2 else four_rank_jobs():
        predicted, measured = compare(case, **options)
        worst = max(worst, abs(predicted / measured - 1))
        lines.append(
            f"{name:32}{predicted / 2**20:10.2f}{measured / 2**20:10.2f}{predicted / measured - 1:+8.1%}"
        )
    if dist.get_rank() == 0:
        print("\n".join(lines), flush=True)
    dist.barrier()
    os._exit(worst > 0.05)  # after the profiler has run, gloo's threads sometimes abort an orderly exit


if __name__ == "__main__":
    main()

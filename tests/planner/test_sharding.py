"""ZeRO, hybrid sharding and offloading. benchmarks/plan_sharding.py measures many more jobs."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import PathFinder

import pytest
import torch

import rematch
from processes import ROOT, finish, start
from stacks.engine_jobs import SIDE_FOLDER

X = torch.empty(1, 2048, 1024, device="meta")
RANKS = """
import json, os, pathlib, sys, torch.distributed as dist
from plan_cases import Case, Encoder, tokens
from plan_sharding import compare

rank, ranks, jobs = int(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3])
os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
dist.init_process_group("gloo", pathlib.Path("store").resolve().as_uri(), rank=rank, world_size=ranks)
rows = [compare(Case(Encoder, tokens(16, 128), 2), **job) for job in jobs]
pathlib.Path(f"rows{rank}.json").write_text(json.dumps(rows))
dist.barrier()
os._exit(0)  # After the profiler has run, gloo's threads sometimes abort an orderly exit.
"""


def assert_measured_as_predicted(folder, ranks, jobs):
    if torch.__version__ < "2.13":
        pytest.skip("buffers on CPU ranks are modelled as torch 2.13 allocates them")
    (folder / "ranks.py").write_text(RANKS)
    env = {"PYTHONPATH": f"{ROOT / 'src'}:{ROOT / 'benchmarks'}", "GLOO_SOCKET_IFNAME": "lo"}
    started = [start("ranks.py", rank, ranks, json.dumps(jobs), cwd=folder, env=env) for rank in range(ranks)]
    with ThreadPoolExecutor() as pool:
        for done in list(pool.map(finish, started)):
            assert done.returncode == 0, done.stdout
    predicted, measured = zip(*json.loads((folder / "rows0.json").read_text()), strict=True)
    assert len(set(measured)) == len(jobs)
    assert predicted == pytest.approx(measured, rel=0.05)


def test_each_zero_stage_on_two_real_ranks(tmp_path):
    if not PathFinder.find_spec("deepspeed", [*sys.path, str(SIDE_FOLDER)]):
        pytest.skip(f"needs deepspeed, installed or in {SIDE_FOLDER}")
    buckets = {"reduce_bucket_size": 20_000, "stage3_param_persistence_threshold": 1000}
    configs = [{"zero_optimization": {"stage": stage, **buckets}} for stage in (1, 2, 3)]
    assert_measured_as_predicted(tmp_path, 2, [{"strategy": each, "global_batch": 8} for each in configs])


def test_hybrid_sharding_on_four_real_ranks(tmp_path):
    jobs = [{"strategy": name, "node_devices": 2} for name in ("hsdp", "hsdp2")]
    assert_measured_as_predicted(tmp_path, 4, jobs)


@pytest.fixture
def model(stack):
    with torch.device("meta"):
        return stack(width=1024)


@pytest.fixture
def plan(model):
    return lambda **job: rematch.plan(model, X, **{"gpu": "A40", "micro_batch": 1} | job)


def test_hybrid_sharding_trades_memory_for_traffic_between_nodes(plan):
    job = {"gpu": "A100", "devices": 32, "interconnect": "ethernet", "global_batch": 256}
    full, hybrid = (plan(strategy=name, **job).chosen for name in ("fsdp", "hsdp"))
    assert hybrid.memory.weights == 4 * full.memory.weights
    assert hybrid.communication_seconds < 0.3 * full.communication_seconds


@pytest.mark.parametrize(
    ("strategy", "offload", "host_bytes_a_weight"),
    [
        ("zero2", "optimizer", 20),
        ("zero3", "optimizer", 18),
        ("zero3", "weights", 2),
        ("fsdp2", "weights", 16),
    ],
)
def test_offloading_moves_state_to_main_memory_and_takes_time(
    model, plan, strategy, offload, host_bytes_a_weight
):
    here, there = (plan(devices=2, strategy=strategy, offload=each) for each in ([], [offload]))
    weights = sum(each.numel() for each in model.parameters())
    assert (here.chosen.host_bytes, getattr(there.chosen.memory, offload)) == (0, 0)
    assert there.chosen.host_bytes == pytest.approx(weights / 2 * host_bytes_a_weight, rel=0.001)
    assert there.peak_bytes < here.peak_bytes
    assert there.chosen.communication_seconds > here.chosen.communication_seconds
    assert "of main memory for each device" in str(there) and "main memory" not in str(here)


def test_offloaded_inputs_leave_the_device_until_their_block_is_recomputed(plan):
    job = {"checkpointing": "full", "precision": "bf16-true", "micro_batch": 32}
    here, there = (plan(offload=each, **job).chosen for each in ([], ["inputs"]))
    one = 32 * X.numel() * 2
    assert there.host_bytes == 4 * one
    assert 1.5 * one < here.peak_bytes - there.peak_bytes <= 2 * one  # the batch stays, and one input is back
    assert there.step_seconds - here.step_seconds == pytest.approx(2 * 4 * one / 24e9)


def test_offloading_picks_a_strategy_that_can_and_is_left_out_on_a_cpu(plan):
    assert [plan(offload=[each]).setup.strategy for each in ("inputs", "optimizer", "weights")] == [
        "single",
        "zero2",
        "zero3",
    ]
    on_cpu = plan(gpu="cpu", memory="1TiB", offload=["optimizer"])
    assert on_cpu.peak_bytes == plan(gpu="cpu", memory="1TiB", strategy="zero2").peak_bytes
    assert "Offloading changes nothing on a CPU" in str(on_cpu)


def test_a_deepspeed_configuration_is_read(plan):
    zero = {
        "stage": 2,
        "offload_optimizer": {"device": "cpu"},
        "reduce_bucket_size": 2e8,
        "sub_group_size": "auto",
    }
    read, named = plan(strategy={"zero_optimization": zero}), plan(strategy="zero2", offload=["optimizer"])
    assert (read.setup.strategy, read.setup.offload) == ("zero2", ("optimizer",))
    assert named.peak_bytes - read.peak_bytes == pytest.approx(2 * 3e8, rel=0.001)


def test_sharding_leaves_more_headroom(plan):
    assert [plan(devices=2, strategy=each).setup.headroom for each in ("ddp", "fsdp", "zero2")] == [
        0.1,
        0.15,
        0.15,
    ]


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"strategy": "tp"}, "tensor, pipeline and context parallelism cannot be planned"),
        (
            {"strategy": {"tensor_parallel": {"autotp_size": 2}}},
            "`tensor_parallel`: tensor, pipeline and context",
        ),
        ({"strategy": {"zero_optimization": {"stage": 4}}}, "stage 4 cannot be planned"),
        ({"strategy": {"zero_optimization": 3}}, "`zero_optimization` must be a mapping"),
        ({"strategy": {"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}}, "to 'nvme'"),
        ({"strategy": {"zero_optimization": {"stage": 2, "reduce_bucket_size": "big"}}}, "must be a number"),
        ({"strategy": "hsdp", "devices": 12}, "12 devices are not whole nodes of 8"),
        ({"strategy": "ddp", "offload": ["optimizer"]}, "ddp can offload only inputs"),
        ({"strategy": "zero2", "offload": ["weights"]}, "zero2 cannot offload weights"),
        ({"strategy": "fsdp", "offload": ["optimizer"]}, "only together with the weights"),
        ({"offload": ["activations"]}, "choose from optimizer, weights, inputs"),
    ],
)
def test_what_cannot_be_planned_is_refused(plan, job, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        plan(**{"devices": 2} | job)

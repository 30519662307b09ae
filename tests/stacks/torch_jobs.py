"""Jobs for two ranks under torch's own DDP, FSDP1, FSDP2 and tensor parallelism."""

import ctypes
import secrets
import socket
import time
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.nn.functional import all_reduce
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from stacks.blocks import WIDTH, Block, annealed, blocks_of, regression, stack
from trials import seed, train


class Averaged(Block):
    """Communicates before its last saved tensor, so every recomputation does too."""

    def forward(self, x):
        return super().forward(x - all_reduce(x.mean(0)) / dist.get_world_size())


class Ring(Block):
    """Passes its input on to the other rank, as ring attention does."""

    def forward(self, x):
        other, sent, received = 1 - dist.get_rank(), x.detach().clone(), torch.empty_like(x)
        for work in (dist.isend(sent, other), dist.irecv(received, other)):
            work.wait()
        return super().forward(x + received)


class Exchanging(Block):
    """Exchanges a byte with the other rank past c10d, as DeepEP's kernels do. An extra pass would wait for ever."""

    def __init__(self):
        super().__init__()
        self.line = LINES[dist.get_rank()].makefile("rwb", buffering=0)

    def forward(self, x):
        self.line.write(b"x")
        self.line.read(1)
        return super().forward(x)


LINES = socket.socketpair()


class Overlapping(Block):
    """Leaves a collective running on a tensor that it has saved. The other rank joins late in the forward."""

    def forward(self, x):
        in_backward, total = torch._C._current_graph_task_id() >= 0, torch.ones(WIDTH)
        time.sleep(0.05 * dist.get_rank() * (not in_backward))
        self.work = dist.all_reduce(total, async_op=True)
        if in_backward:
            self.work.wait()
        return super().forward(UsesLater.apply(x, total))


class UsesLater(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.save_for_backward(total)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        dist.barrier()
        return gradient * ctx.saved_tensors[0], None


class Unsteady(Averaged):
    """It communicates, and its last bits differ in the recomputation."""

    def forward(self, x):
        return super().forward(x / 3 * 3 if torch._C._current_graph_task_id() >= 0 else x * 1 * 1)


class Reordering(Averaged):
    """Like the first attention call on an H100, its first call moves a backend to the front, and saves a stale seed."""

    def forward(self, x):
        if not REORDERED.value:
            REORDERED.value = True
            torch._C._set_sdp_priority_order([3, 1, 2, 0, 4])
        return super().forward(StaleSeed.apply(x * torch._C._get_sdp_priority_order()[0]))


class StaleSeed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(torch.tensor([secrets.randbits(32), 0]))
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        assert len(ctx.saved_tensors) == 1
        return gradient


REORDERED = ctypes.c_bool()


def first_attention_call(checkpointed):
    order, REORDERED.value = torch._C._get_sdp_priority_order(), False
    try:
        return ddp(checkpointed, kind=Reordering)
    finally:
        torch._C._set_sdp_priority_order(order)


def ring_uncounted(checkpointed):
    """NCCL's sequence number, unlike gloo's, leaves out sends and receives."""
    with patch.object(dist.ProcessGroup, "_get_sequence_number_for_group", lambda _: 0):
        return ddp(checkpointed, kind=Ring, loss_of=annealed_on_rank_1)


def annealed_on_rank_1(model):
    return annealed(model) if dist.get_rank() == 1 else regression(model)


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def wrapper(checkpointed, reentrant=False):
    mode = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
    return partial(checkpoint_wrapper, checkpoint_impl=mode) if checkpointed else lambda block: block


def wrapped_stack(kind, *wrappers):
    model = stack(kind)
    for index in (1, 2):
        for wrap in wrappers:
            model[index] = wrap(model[index])
    return model


def train_on_own_data(model, loss_of):
    seed(1 + dist.get_rank())
    return train(model, loss_of)


def ddp(checkpointed, kind=Block, loss_of=regression, reentrant=False, **options):
    model = wrapped_stack(kind, wrapper(checkpointed, reentrant))
    return train_on_own_data(DistributedDataParallel(model, **options), loss_of)


def sharded(shard, checkpointed, kind=Block, loss_of=regression, reentrant=False, gathers_inside=False):
    """With `gathers_inside` the checkpoint surrounds the FSDP unit, whose hooks then run in both passes."""
    wrappers = [wrapper(checkpointed, reentrant), shard]
    model = wrapped_stack(kind, *(reversed(wrappers) if gathers_inside else wrappers))
    return train_on_own_data(shard(model), loss_of)


def fsdp1(checkpointed, use_orig_params=False, precision=None, **options):
    shard = partial(
        FullyShardedDataParallel,
        device_id=torch.device("cpu"),
        use_orig_params=use_orig_params,
        mixed_precision=precision
        and torch.distributed.fsdp.MixedPrecision(precision, cast_forward_inputs=True),
    )
    return sharded(shard, checkpointed, **options)


def fsdp2(checkpointed, precision=None, **options):
    policy = torch.distributed.fsdp.MixedPrecisionPolicy(precision)
    return sharded(partial(fully_shard, mesh=mesh(), mp_policy=policy), checkpointed, **options)


def pipeline(checkpointed):
    """One stage on each rank, which runs further forwards while earlier ones wait for their backward."""
    model = torch.nn.Sequential(*(wrapper(checkpointed)(Block()) for _ in range(2)))
    example = torch.zeros(2, WIDTH, requires_grad=dist.get_rank() == 1)
    stage = PipelineStage(
        model, dist.get_rank(), 2, torch.device("cpu"), example, example.detach().requires_grad_()
    )
    schedule = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss)

    def step(_):
        x = torch.randn(8, WIDTH)
        schedule.step(target=x) if dist.get_rank() else schedule.step(x)
        return torch.zeros(())

    return train(model, step, backward=lambda _: None)


def tensor_parallel(checkpointed, anneal=False):
    """Each block takes, saves and returns DTensors, and its row-wise layer reduces over the ranks."""
    devices, wrap = mesh(), wrapper(checkpointed)
    layout = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel(use_local_output=False)}
    blocks = [parallelize_module(Block(), devices, layout) for _ in range(2)]
    for block in blocks:
        block.drop.p = 0.0  # DTensor has no random ops on a CPU mesh.

    def loss_of(model):
        x = DTensor.from_local(torch.randn(8, WIDTH), devices, [Replicate()])
        loss = model(x).full_tensor().square().mean()
        for block in blocks_of(model) if anneal else ():
            block.scale *= 0.5
        return loss

    return train(torch.nn.Sequential(*map(wrap, blocks)), loss_of)

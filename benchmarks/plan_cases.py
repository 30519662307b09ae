"""Small real models, and real training steps of them, for the planner's benchmarks and tests."""

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import rematch
from harness import peak_bytes

COLLECTIVES = ("c10d::_reduce_scatter", "FSDP::all_gather")
_DDP_START = "aten::flatten_dense_tensors"  # flattens the weights that DDP broadcasts


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    batch: Callable[[int], dict[str, torch.Tensor]]
    micro_batch: int

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build()

    def plan(self, **options: Any) -> rematch.Plan:
        with torch.device("meta"):
            model = self.build()
        defaults = {"gpu": "cpu", "micro_batch": self.micro_batch, "headroom": 0, "memory": "1TiB"}
        return rematch.plan(model, self.batch, **defaults | options)

    def budgets(self, shares: tuple[float, ...], **options: Any) -> list[int]:
        """Shares of the way from the predicted peak with every block recomputed to that with none."""
        peaks = {each.checkpointing: each.peak_bytes for each in self.plan(**options).stock}
        return [int(peaks["full"] + share * (peaks["none"] - peaks["full"])) for share in shares]


def tokens(length: int, vocabulary: int) -> Callable[[int], dict[str, torch.Tensor]]:
    return lambda size: dict.fromkeys(("input_ids", "labels"), torch.randint(vocabulary, (size, length)))


def images(side: int) -> Callable[[int], dict[str, torch.Tensor]]:
    return lambda size: {
        "pixel_values": torch.randn(size, 3, side, side),
        "labels": torch.randint(10, (size,)),
    }


class Encoder(nn.Module):
    """For tests on several ranks, where importing transformers' models would take longer than the test."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(128, 64), nn.Linear(64, 128)
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(64, 2, 256, 0.0, batch_first=True) for _ in range(3))
        )

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.head(self.layers(self.embed(input_ids)))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def llama(width: int = 128, layers: int = 6, vocabulary: int = 512, **changes: Any) -> nn.Module:
    import transformers

    sizes = {"intermediate_size": width * 11 // 4, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=vocabulary, hidden_size=width, num_hidden_layers=layers, **sizes | changes
    )
    return transformers.LlamaForCausalLM(config)


def lora_llama() -> nn.Module:
    import peft

    return peft.get_peft_model(llama(), peft.LoraConfig(r=8, lora_dropout=0.05, task_type="CAUSAL_LM"))


def gpt2() -> nn.Module:
    import transformers

    config = transformers.GPT2Config(
        vocab_size=512, n_positions=128, n_embd=128, n_layer=6, n_head=4, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def vit() -> nn.Module:
    import transformers

    sizes = {"hidden_size": 128, "num_hidden_layers": 6, "num_attention_heads": 4, "intermediate_size": 512}
    return transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=64, patch_size=8, num_labels=10, **sizes)
    )


def resnet() -> nn.Module:
    import transformers

    config = transformers.ResNetConfig(
        embedding_size=32, hidden_sizes=[64, 128, 256], depths=[3, 3, 2], num_labels=10
    )
    return transformers.ResNetForImageClassification(config)


CASES = {
    "Llama": Case(llama, tokens(128, 512), 8),
    "GPT-2": Case(gpt2, tokens(128, 512), 4),
    "ViT": Case(vit, images(64), 16),
    "ResNet": Case(resnet, images(96), 16),
    "Llama, LoRA": Case(lora_llama, tokens(128, 512), 8),
}


def distribute(model: nn.Module, plan: rematch.Plan) -> nn.Module:
    """Convert and wrap `model` as the plan assumes: with FSDP, one unit for each block and one for the rest."""
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    setup = plan.setup
    half = torch.bfloat16 if setup.precision == "bf16-mixed" else None
    if setup.precision == "bf16-true":
        model.bfloat16()
    blocks = [model.get_submodule(block.name) for block in plan.blocks]
    if setup.strategy == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    hybrid = setup.strategy.startswith("hsdp")
    shape = (setup.devices // setup.node_devices, setup.node_devices) if hybrid else (setup.devices,)
    if setup.strategy in ("fsdp", "hsdp"):
        by_block = fsdp.wrap.ModuleWrapPolicy({type(block) for block in blocks})
        groups = init_device_mesh("cpu", shape).get_all_groups()[::-1] if hybrid else None
        return fsdp.FullyShardedDataParallel(
            model,
            process_group=groups and tuple(groups),
            sharding_strategy=fsdp.ShardingStrategy["HYBRID_SHARD" if hybrid else "FULL_SHARD"],
            auto_wrap_policy=peft_policy(model) if hasattr(model, "peft_config") else by_block,
            mixed_precision=fsdp.MixedPrecision(half, half),
            device_id=torch.device("cpu"),
            use_orig_params=True,
        )
    if setup.strategy in ("fsdp2", "hsdp2"):
        policy = fsdp.MixedPrecisionPolicy(half, half)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        for module in (*blocks, model):
            fsdp.fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def peft_policy(model: nn.Module) -> Callable[..., bool]:
    from peft.utils.other import fsdp_auto_wrap_policy

    return fsdp_auto_wrap_policy(model)


def accumulate(model: Any, case: Case, plan: rematch.Plan) -> None:
    """The forward and backward passes of one optimizer step."""
    setup = plan.setup
    for left in reversed(range(plan.accumulation)):
        waits = bool(left) and setup.no_sync
        if setup.strategy in ("fsdp2", "hsdp2"):
            model.set_requires_gradient_sync(not waits)
        batch = case.batch(plan.micro_batch)
        if setup.precision == "bf16-true":
            batch = {
                name: each.bfloat16() if each.is_floating_point() else each for name, each in batch.items()
            }
        with model.no_sync() if waits and setup.strategy in ("ddp", "fsdp", "hsdp") else nullcontext():
            with torch.autocast("cpu", torch.bfloat16, enabled=setup.precision == "bf16-mixed"):
                loss = model(**batch)["loss"]
            loss.backward()


@contextmanager
def without_onednn() -> Iterator[None]:
    """Run torch's own CPU kernels, in every thread of this process."""
    before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = before


def check(case: Case, shares: tuple[float, ...] = (0.25, 0.5, 0.75), **options: Any) -> list[dict[str, Any]]:
    """Plan for each budget, with 1% of headroom, and measure real steps under the plan.

    16-bit jobs run without oneDNN. torch gives it their matrix products on some processors only, and the
    scratch memory that it then takes depends on the processor and is not predicted.
    """
    with without_onednn() if "16" in options.get("precision", "") else nullcontext():
        budgets = case.budgets(shares, **options)
        plans = [case.plan(memory=budget, headroom=0.01, **options) for budget in budgets]
        plain = gradients(case, plans[0], None)
        orders = ("before", "after") if plans[0].setup.devices > 1 else ("before",)
        return [
            {
                "budget": budget,
                "predicted": plan.peak_bytes,
                "measured": measured_peak(case, plan),
                "checkpointed": sum(bool(block.recompute) for block in plan.blocks),
                "unequal": [name for at in orders for name in unequal(plain, gradients(case, plan, at))],
            }
            for budget, plan in zip(budgets, plans, strict=True)
        ]


def measured_peak(case: Case, plan: rematch.Plan) -> int:
    """The allocator's peak over building the model and two AdamW steps under the plan."""

    def train() -> None:
        model = plan.apply(distribute(case.model(), plan))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            accumulate(model, case, plan)
            optimizer.step()
            optimizer.zero_grad()

    gc.collect()  # or an earlier run's garbage is freed during this one, and counted against it
    return (
        peak_bytes(train) if plan.setup.devices == 1 else rank_peak_bytes(train, (*COLLECTIVES, _DDP_START))
    )


def rank_peak_bytes(step: Callable[[], object], collectives: tuple[str, ...] = COLLECTIVES) -> int:
    """`peak_bytes` for a gloo rank.

    Sometimes gloo's worker thread is the last to let go of a collective's buffer, and the profiler does not
    see it freed. Such a buffer, whose release is never reported, is counted only while it is made.
    """
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events, nodes = [], [(each, False) for each in profiler.profiler.kineto_results.experimental_event_tree()]
    while nodes:
        node, inside = nodes.pop()
        collective = node.name.startswith(collectives) and "copy_out" not in node.name
        nodes += [(child, inside or collective) for child in node.children]
        if node.name == "[memory]":
            events.append((node.start_time_ns, node.extra_fields.ptr, node.extra_fields.alloc_size, inside))
    events.sort()
    next_size: dict[int, int] = {}
    unreported = set()
    for event in reversed(events):
        _, address, size, inside = event
        if inside and size > 0 and next_size.get(address, 1) > 0:
            unreported.add(event)
        next_size[address] = size
    held = peak = 0
    made = {}  # what an earlier run made, and this one frees, does not count
    for event in (each for each in events if made.setdefault(each[1], each) is not each or each[2] > 0):
        peak = max(peak, held + event[2])
        held += 0 if event in unreported else event[2]
    return peak


def gradients(case: Case, plan: rematch.Plan, apply: str | None) -> dict[str, torch.Tensor]:
    """This rank's gradients from one step, with the plan applied "before" or "after" wrapping, or not at all."""
    model = case.model()
    model = distribute(plan.apply(model) if apply == "before" else model, plan)
    accumulate(plan.apply(model) if apply == "after" else model, case, plan)
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {
        name: getattr(each, "to_local", functools.partial(torch.clone, each))()
        for name, each in found.items()
    }


def unequal(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> list[str]:
    """Names of the tensors that are not the same, bit for bit."""
    assert first and first.keys() == second.keys()
    return [name for name, each in first.items() if not torch.equal(each, second[name])]

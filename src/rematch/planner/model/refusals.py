"""Models that cannot be planned for, and why."""

from typing import Any

from torch import nn

from rematch._torch.modules import is_sharded
from rematch._torch.wrappers import holds_fsdp
from rematch.planner.model import identity

ONLY_DATA_PARALLEL = (
    "tensor, pipeline and context parallelism cannot be planned for, only data parallelism: plan the whole "
    "model with --devices and --strategy"
)


def refuse_unplannable(model: Any) -> None:
    if type(model).__module__.startswith(("torch.distributed.pipelining", "deepspeed.runtime.pipe")):
        raise ValueError(f"this {type(model).__name__} is part of a pipeline, and {ONLY_DATA_PARALLEL}")
    if not isinstance(model, nn.Module):
        raise ValueError(f"`model` must be an nn.Module, not {type(model).__name__}")
    for name, module in model.named_modules():
        if how := _how_split(module):
            raise ValueError(f"`{name or 'the model'}` {how}, and {ONLY_DATA_PARALLEL}")
    if holds_fsdp(model):
        raise ValueError("plan before FSDP wraps the model, or on a copy built on the meta device")
    identity.refuse_other_checkpointing(model)
    if any(isinstance(parameter, nn.UninitializedParameter) for parameter in model.parameters()):
        raise ValueError("the model has lazy modules without shapes yet: run one batch through it first")
    if (
        len(
            cards := {
                parameter.device
                for parameter in model.parameters()
                if parameter.device.type not in ("cpu", "meta")
            }
        )
        > 1
    ):
        raise ValueError(f"the model's layers lie on {len(cards)} devices, and {ONLY_DATA_PARALLEL}")


def _how_split(module: nn.Module) -> str | None:
    cards = set(map(str, vars(module).get("hf_device_map", {}).values())) - {"cpu", "disk", "meta"}
    if len(cards) > 1:
        return f"has a device_map over {len(cards)} devices"
    for weight in module.parameters(recurse=False):
        # FSDP2 makes DTensors too, and has a refusal of its own.
        if getattr(weight, "tensor_model_parallel", False) or (
            hasattr(weight, "device_mesh") and not is_sharded(module)
        ):
            return "has a weight that is split across devices"
    return None

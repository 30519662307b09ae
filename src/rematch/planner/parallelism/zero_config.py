"""The settings of a DeepSpeed configuration that decide memory and traffic."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from rematch.planner.question.options import not_data_parallel


@dataclass(frozen=True)
class ZeroSettings:
    """Named as in `zero_optimization`, less the prefix `stage3_`, with DeepSpeed's defaults. Sizes are elements."""

    overlap_comm: bool | None = None  # by default, in stage 3 only
    reduce_bucket_size: int = 500_000_000
    sub_group_size: int = 1_000_000_000
    prefetch_bucket_size: int = 50_000_000
    param_persistence_threshold: int = 100_000
    max_live_parameters: int = 1_000_000_000
    max_reuse_distance: int = 1_000_000_000


@dataclass(frozen=True)
class ZeroConfig:
    stage: int
    offload: frozenset[str]
    settings: ZeroSettings


# Settings that change memory in ways that are not modelled, with the values that leave it as predicted.
_UNMODELLED: dict[str, tuple[object, ...]] = {
    "contiguous_gradients": (True,),
    "zero_hpz_partition_size": (0, 1),
    "mics_shard_size": (-1,),
    "zero_quantized_weights": (False,),
    "zero_quantized_nontrainable_weights": (False,),
    "zero_quantized_gradients": (False,),
}


def read_zero_config(config: Mapping[str, Any]) -> ZeroConfig:
    """A value of "auto" counts as DeepSpeed's default."""
    tensor = _section(config, "tensor_parallel")
    if max(_count(tensor, "autotp_size", 1), _count(tensor, "tp_size", 1)) > 1:
        raise not_data_parallel("DeepSpeed's `tensor_parallel`")
    if _count(_section(config, "pipeline"), "stages", 1) > 1:
        raise not_data_parallel("DeepSpeed's `pipeline`")
    if _count(config, "sequence_parallel_size", 1) > 1:
        raise not_data_parallel("DeepSpeed's `sequence_parallel_size`")

    zero = {
        key.removeprefix("stage3_"): value for key, value in _section(config, "zero_optimization").items()
    }
    stage = _count(zero, "stage", 0)
    if stage not in (1, 2, 3):
        raise ValueError(f"DeepSpeed's ZeRO stage {stage} cannot be planned: set `stage` to 1, 2 or 3")
    for key, harmless in _UNMODELLED.items():
        if zero.get(key, harmless[0]) not in harmless:
            raise ValueError(f"DeepSpeed's `{key}: {zero[key]}` cannot be planned")

    offload = {"optimizer"} if zero.get("cpu_offload") else set()
    for key, what in ("offload_optimizer", "optimizer"), ("offload_param", "weights"):
        device = _section(zero, key).get("device", "none")
        if device not in ("none", "cpu"):
            raise ValueError(f'DeepSpeed\'s `{key}` to {device!r} cannot be planned: only "cpu" can')
        if device == "cpu" and (stage == 3 or what == "optimizer"):  # the other stages ignore offload_param
            offload.add(what)
    overlap, *sizes = fields(ZeroSettings)
    counts = {size.name: _count(zero, size.name, getattr(ZeroSettings, size.name)) for size in sizes}
    return ZeroConfig(stage, frozenset(offload), ZeroSettings(zero.get(overlap.name), **counts))


def _section(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, Mapping):
        raise ValueError(f"DeepSpeed's `{key}` must be a mapping, not {section!r}")
    return {name: value for name, value in section.items() if value not in ("auto", None)}


def _count(section: Mapping[str, Any], key: str, default: int) -> int:
    value = section.get(key, default)
    if not isinstance(value, int | float) or not 0 <= value < 1e19:
        raise ValueError(f"DeepSpeed's `{key}` must be a number of 0 or more, not {value!r}")
    return int(value)

"""Telling whether a model is the one that a plan was made for."""

import hashlib
import math
from collections.abc import Collection
from typing import Any

from torch import nn

from rematch._torch.modules import class_name
from rematch._torch.planning_modules import is_batch_norm, plain_parameters
from rematch._torch.wrappers import is_checkpoint_wrapper, plain_modules
from rematch.planner.records import PlanRecord


def fingerprints(model: nn.Module, blocks: Collection[str]) -> dict[str, str]:
    """A digest for each block, and under "" one for the rest: of classes, shapes and what is frozen.

    It is the same on any device, in any precision and under any wrapper.
    """
    parameters = plain_parameters(model)
    digests = {name: hashlib.sha256() for name in ("", *blocks)}
    owner = ""
    for name, module in plain_modules(model):
        if name in digests:
            owner = name
        elif not name.startswith(f"{owner}."):
            owner = ""
        kind = _kind(module) if name else ""
        digests[owner].update(
            repr((name.removeprefix(owner), kind, sorted(parameters[module].items()))).encode()
        )
    return {name: digest.hexdigest()[:16] for name, digest in digests.items()}


def mismatch(model: nn.Module, plan: PlanRecord) -> str:
    """Why `plan` is not for `model`; "" if it is."""
    expected = {block.name: block.fingerprint for block in plan.blocks} | {"": plan.model.fingerprint}
    found = fingerprints(model, [block.name for block in plan.blocks])
    for name, fingerprint in expected.items():
        if found[name] != fingerprint:
            return (
                f"this plan was made for {plan.model.name} ({plan.model.parameters:,} parameters, "
                f"{plan.model.trainable:,} trainable), not for this model: "
                f"{_describe_difference(model, name)}. Make a plan for this one"
            )
    return ""


def has_modules(model: nn.Module, names: Collection[str]) -> bool:
    return set(names) <= {name for name, _ in plain_modules(model)}


def _describe_difference(model: nn.Module, block: str) -> str:
    """What the model has where a fingerprint differs."""
    parameters, modules = plain_parameters(model), dict(plain_modules(model))
    if block not in modules:
        return f"it has no module `{block}`"
    if not block:
        return "it differs outside the planned blocks, in its layers, their shapes or what is frozen"
    own = [value for _, module in plain_modules(modules[block]) for value in parameters[module].values()]
    total, trainable = (sum(math.prod(shape) for shape, trains in own if trains or every) for every in (1, 0))
    return (
        f"its `{block}` ({_kind(modules[block])}, {total:,} parameters, {trainable:,} trainable) "
        "differs in its layers, their shapes or what is frozen"
    )


def attention_kind(model: nn.Module) -> str:
    """What transformers' `attn_implementation` is for the outermost model that has one; else ""."""
    configs: Any = (vars(module).get("config") for module in model.modules())
    # Asking the class spares a dict whose `__getattr__` raises `KeyError`.
    kinds = (
        config._attn_implementation for config in configs if hasattr(type(config), "_attn_implementation")
    )
    return next((kind for kind in kinds if isinstance(kind, str)), "")


def refuse_other_checkpointing(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if is_checkpoint_wrapper(module):
            cure = "remove the checkpoint wrapper, or the strategy's activation_checkpointing_policy"
        elif vars(module).get("gradient_checkpointing") is True:
            renamed = any(hasattr(module, "activation_checkpointing_disable") for module in model.modules())
            cure = f"call model.{'activation' if renamed else 'gradient'}_checkpointing_disable()"
        else:
            continue
        raise ValueError(f"`{name or 'the model'}` is already checkpointed, and a plan replaces that: {cure}")


def _kind(module: nn.Module) -> str:
    """All batch norms are one kind, so that a plan survives conversion to SyncBatchNorm."""
    return "BatchNorm" if is_batch_norm(module) else class_name(module)

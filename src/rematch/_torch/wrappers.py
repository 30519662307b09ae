"""Looking through torch's wrappers at the model inside."""

from collections.abc import Iterator

from torch import nn

from rematch._torch.modules import CHECKPOINT_WRAPPED, FSDP_WRAPPED, WRAPPED, children, is_fsdp2


def unwrap(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(module.module)
    held = children(module)
    inner = next((held[name] for name in WRAPPED if name in held), None)
    return module if inner is None else unwrap(inner)


def plain_modules(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """`named_modules` as it was before any wrapping. A shared module comes once for each of its names."""
    model = unwrap(model)
    yield prefix, model
    for name, child in children(model).items():
        if child is not None:
            yield from plain_modules(child, f"{prefix}.{name}" if prefix else name)


def holds_fsdp(model: nn.Module) -> bool:
    return any(FSDP_WRAPPED in children(module) or is_fsdp2(module) for module in model.modules())


def is_checkpoint_wrapper(module: nn.Module) -> bool:
    return CHECKPOINT_WRAPPED in children(module)

"""Finding the blocks of a model: the units that are checkpointed, and that FSDP shards."""

from collections import Counter
from collections.abc import Iterable, Iterator

from torch import nn

_MOST_BLOCKS = 2000
_LISTS = (nn.ModuleList, nn.Sequential)


def find_blocks(model: nn.Module, classes: Iterable[type | str] | type | str | None) -> dict[str, nn.Module]:
    """The outermost modules of the given classes; by default, the members of the model's lists of layers."""
    if classes is None:
        found = list(_listed(model, "")) or list(_repeated(model, ""))
    else:
        wanted = [classes] if isinstance(classes, type | str) else list(classes)
        names = {item if isinstance(item, str) else item.__name__ for item in wanted}
        present = {name for module in model.modules() if module is not model for name in _ancestry(module)}
        if missing := names - present:
            common = Counter(type(module).__name__ for module in model.modules() if _is_layer(module))
            raise ValueError(
                f"the model holds no {', '.join(sorted(missing))}; "
                f"its commonest classes are {', '.join(name for name, _ in common.most_common(6)) or 'built in'}"
            )
        found = list(_of_classes(model, "", names))
    if len(found) > _MOST_BLOCKS:
        raise ValueError(
            f"{len(found):,} blocks are over the limit of {_MOST_BLOCKS:,}: name larger ones with --blocks"
        )
    first_names = {module: name for name, module in reversed(found)}
    return {name: module for name, module in found if first_names[module] == name}


def parts_of(block: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The children of a block, which can be checkpointed one by one."""
    for name, child in block.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from parts_of(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def _listed(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(module, _LISTS) and _is_layer(child) and not _is_stage(child):
            yield prefix + name, child
        else:
            yield from _listed(child, f"{prefix}{name}.")


def _repeated(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    counts = Counter(type(child) for child in module.children())
    for name, child in module.named_children():
        if counts[type(child)] > 1 and _is_layer(child):
            yield prefix + name, child
        else:
            yield from _repeated(child, f"{prefix}{name}.")


def _of_classes(module: nn.Module, prefix: str, names: set[str]) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if names & _ancestry(child):
            yield prefix + name, child
        else:
            yield from _of_classes(child, f"{prefix}{name}.", names)


def _ancestry(module: nn.Module) -> set[str]:
    return {kind.__name__ for kind in type(module).__mro__}


def _is_layer(module: nn.Module) -> bool:
    """It has weights, and is more than one of torch's single operations."""
    built_in = any(kind.__module__.startswith("torch.nn.") for kind in type(module).__mro__[:-2])
    single = built_in and next(module.children(), None) is None
    return not single and next(module.parameters(), None) is not None


def _is_stage(module: nn.Module) -> bool:
    """It only strings together layers, which make finer blocks than it does."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return True
    if "GradientCheckpointingLayer" in _ancestry(module):
        return False
    weighted = [child for child in module.children() if next(child.parameters(), None) is not None]
    if isinstance(module, nn.Sequential):
        return all(map(_is_layer, weighted))
    lists = [child for child in weighted if isinstance(child, _LISTS) and all(map(_is_layer, child))]
    alone = len(list(module.children())) == 1
    return bool(lists) and (alone or type(module).__name__.endswith("Stage"))

"""The names by which a plan refers to dispatcher ops, both when it is made and when it is applied."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from rematch._torch.planning_ops import Operator, argument_names

# Ops whose results a plan may keep. A family is counted alike on every device, whichever kernel serves it.
_FAMILIES = {
    "mm": "mm",
    "addmm": "mm",
    "bmm": "bmm",
    "baddbmm": "bmm",
    "_grouped_mm": "grouped_mm",
    "convolution": "convolution",
    "_scaled_dot_product_flash_attention": "attention",
    "_scaled_dot_product_flash_attention_for_cpu": "attention",
    "_scaled_dot_product_efficient_attention": "attention",
    "_scaled_dot_product_cudnn_attention": "attention",
}
FAMILIES = frozenset(_FAMILIES.values())


@functools.cache
def name_of(op: Operator) -> str:
    return str(op.name()).removeprefix("aten::").partition(".")[0]


@functools.cache
def family_of(op: Operator) -> str | None:
    return _FAMILIES.get(name_of(op))


def arguments(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that were passed, by name. Those left at their default are absent."""
    return {**dict(zip(argument_names(op), args, strict=False)), **kwargs}


def draws_random_numbers(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Skipping such an op in a recomputation would shift every dropout mask after it."""
    return family_of(op) == "attention" and arguments(op, args, kwargs).get("dropout_p", 0.0) > 0

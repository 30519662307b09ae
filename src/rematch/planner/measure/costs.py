"""What one dispatcher op costs: its FLOPs, the bytes it moves, and the memory it borrows while it runs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rematch._torch.planning_ops import Operator, convolves_with_onednn
from rematch.planner.measure.ops import arguments, draws_random_numbers, family_of, name_of
from rematch.planner.measure.tape import OpCost

_LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}
_UNWRITTEN = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


def cost_of(
    op: Operator,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    result: Any,
    read: Sequence[torch.Tensor],
    written: Sequence[torch.Tensor],
    cuda: bool,
) -> OpCost:
    flops = _flops(op, args, kwargs, result)
    return OpCost(
        name=name_of(op),
        flops=flops,
        moved=_moved_bytes(op, read, written),
        scratch=(_cuda_scratch if cuda else _cpu_scratch)(op, args, kwargs, result),
        half=bool(read) and read[0].element_size() == 2,
        family=family_of(op),
        random=draws_random_numbers(op, args, kwargs),
        shape=_shape(op, args, kwargs),
        irregular=not flops and _irregular(op, [*read, *written]),
        bfloat16=bool(read) and read[0].dtype == torch.bfloat16,
    )


def _shape(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[int, int, int, int] | None:
    if name_of(op).startswith("_scaled_dot_product"):
        given = arguments(op, args, kwargs)
        *heads, queries, width = given["query"].shape
        return math.prod(heads), queries, given["key"].shape[-2], width
    if family_of(op) in ("mm", "bmm"):
        left, right = args[-2:]
        return math.prod(left.shape[:-2]), left.shape[-2], right.shape[-1], left.shape[-1]
    return None


def _irregular(op: Operator, operands: Sequence[torch.Tensor]) -> bool:
    """CUDA streams an op at full width only if it goes through operands of one layout, once."""
    name = name_of(op)
    if name.startswith(("_foreach_", "_fused_adam", "_fused_sgd")):
        return False
    layouts = {(tensor.shape, tensor.stride(), tensor.dtype) for tensor in operands if tensor.dim()}
    return len(layouts) > 1 or "softmax" in name


def _flops(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> float:
    from torch.utils.flop_counter import flop_registry

    name = name_of(op)
    if name.startswith("_scaled_dot_product"):
        given = arguments(op, args, kwargs)
        query, value = given["query"], given["value"]
        scores = query.numel() // query.shape[-1] * value.shape[-2] * (0.5 if given.get("is_causal") else 1)
        # The backward kernel forms the scores again, then four products to the forward's two.
        return float(2 * scores * (query.shape[-1] + value.shape[-1]) * (2.5 if "backward" in name else 1))
    if name == "_grouped_mm":
        left, right = args[:2]
        return 2.0 * (
            left.numel() * right.shape[-1] if left.dim() == 2 else left[0].numel() * right.shape[-1]
        )
    formula = flop_registry.get(op.overloadpacket)
    return float(formula(*args, **kwargs, out_val=result)) if formula else 0.0


def _moved_bytes(op: Operator, read: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> int:
    name = name_of(op)
    if not written or name in _UNWRITTEN:
        return 0
    if name in _LOOKUPS:
        read = written
    elif name.endswith("_like") or name.startswith("new_"):
        read = ()
    return sum(map(_size, (*read, *written)))


def _cuda_scratch(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int:
    name = name_of(op)
    if name.startswith("_scaled_dot_product") and "backward" in name:
        given = arguments(op, args, kwargs)
        query, key = given["query"], given["key"]
        # The query's gradient is summed in float32; grouped keys and values get one gradient per head first.
        groups = query.shape[1] // key.shape[1]
        return int(4 * query.numel() + (2 * groups * _size(key) if groups > 1 else 0))
    if name == "convolution_backward":
        return _reordered(args[0])
    return 0


def _cpu_scratch(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int:
    name = name_of(op)
    if name in ("convolution", "convolution_backward"):
        return _convolution_scratch(arguments(op, args, kwargs), result)
    if name == "native_batch_norm_backward":
        return _size(args[1])
    if name == "_scaled_dot_product_flash_attention_for_cpu_backward":
        return _reordered(args[0].transpose(1, 2))
    if name == "mean" and result.element_size() < 4:
        return int(4 * args[0].numel())
    if torch.Tag.pointwise in op.tags and isinstance(result, torch.Tensor) and name not in ("clone", "where"):
        # CPU kernels copy each operand into the common type; CUDA kernels convert as they read.
        floats = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.is_floating_point()]
        common = max((tensor.element_size() for tensor in floats if tensor.dim()), default=0)
        return sum(tensor.numel() * common for tensor in floats if tensor.element_size() < common)
    return 0


def _convolution_scratch(given: Mapping[str, Any], result: Any) -> int:
    """oneDNN copies its operands into a blocked layout, and its results out of one."""
    image, weight, gradient = given["input"], given["weight"], given.get("grad_output")
    geometry = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    output = result if gradient is None else gradient
    if not convolves_with_onednn(image, weight, [given[key] for key in geometry]):
        unfolded = output.numel() // output.shape[1] * weight[0].numel() * image.element_size()
        return int(unfolded) if weight[0, 0].numel() > 1 else 0
    if not image.is_contiguous():  # channels last, which oneDNN reads as it is
        return _size(weight)
    x, w, y = _size(image), _size(weight), _size(output)
    if gradient is None:
        return max(x + w, y)
    strided = max(given["stride"]) > 1 and given["output_mask"][0]
    return max(x + y, w, 2 * x if strided else 0)


def _size(tensor: torch.Tensor) -> int:
    """Bytes that are really read: a broadcast dimension counts once."""
    size = tensor.element_size()
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        size *= length if stride else min(length, 1)
    return size


def _reordered(tensor: torch.Tensor) -> int:
    dense = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    return 0 if dense else tensor.numel() * tensor.element_size()

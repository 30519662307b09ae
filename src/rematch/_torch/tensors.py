"""Tensor internals: version counters, the plain tensor inside a wrapper, and who manages a weight."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

version = attrgetter("_version")
base = attrgetter("_base")
_set_version: Any = torch._C._autograd._unsafe_set_version_counter
_fix_weakref: Any = getattr(Tensor, "_fix_weakref", id)
_PLAIN_DISPATCH = Tensor.__torch_dispatch__
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def set_version(tensor: Tensor, value: int) -> None:
    try:
        _set_version([tensor], [value])
    except TypeError:
        _set_version(tensor, value)


def follow(reference: Callable[[], Tensor | None]) -> Tensor | None:
    """Follow a weak reference, in a way that keeps the tensor whole once autograd lets go of it."""
    tensor = reference()
    if tensor is not None:
        _fix_weakref(tensor)
    return tensor


def is_dense(tensor: Tensor) -> bool:
    """Whether this is an ordinary tensor with memory of its own."""
    return (
        type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    )


def local(tensor: Tensor) -> Tensor | None:
    """The readable dense tensor behind `tensor` (a DTensor's shard, say), or None if there is none."""
    while not is_dense(tensor):
        if tensor.is_sparse:
            tensor = tensor._values()
        elif isinstance(inner := vars(tensor).get("_local_tensor"), Tensor):
            tensor = inner
        elif hasattr(tensor, "__tensor_flatten__") and type(tensor).__name__ != "AsyncCollectiveTensor":
            tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
        else:
            return None
    if tensor._is_zerotensor() or (tensor.numel() and not tensor.untyped_storage().nbytes()):
        return None
    return tensor


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers. As floats, NaN would differ from itself."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).view(_INTEGERS[tensor.element_size()])


def storage_id(tensor: Tensor) -> int:
    dense = tensor if is_dense(tensor) and not tensor._is_zerotensor() else local(tensor)
    return (dense is not None and dense.untyped_storage().data_ptr()) or id(tensor)


def is_sharded(value: object) -> bool:
    """Whether FSDP1 or DeepSpeed ZeRO-3 swaps this weight between the passes, as it should."""
    if not isinstance(value, Tensor):
        return False
    marks = vars(value if value._base is None else value._base)
    return "_is_flat_param" in marks or "_fsdp_flattened" in marks or is_zero3(value)


def is_zero3(tensor: Tensor) -> bool:
    return "ds_id" in vars(tensor)


def gathered_shape(tensor: Tensor) -> torch.Size:
    """ZeRO-3 empties a weight as soon as its layer has run."""
    return torch.Size(vars(tensor).get("ds_shape", tensor.shape))


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def gradient_hooks(tensor: Tensor) -> list[dict[int, Any]]:
    """Those that see the gradient before it is accumulated, and those that see the tensor afterwards."""
    return list(filter(None, (tensor._backward_hooks, getattr(tensor, "_post_accumulate_grad_hooks", None))))

"""What the planner asks the dispatcher about ops, and the kernels that it calls by their private names."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload as Operator
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode

__all__ = ["DispatchMode", "Operator"]

without_function_modes = torch._C.DisableTorchFunction
_aten = torch.ops.aten
HAS_FUSED_RMS_NORM = hasattr(_aten, "_fused_rms_norm_backward")


def argument_names(op: Operator) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


@functools.cache
def autocasts(name: str, device: str) -> bool:
    """Whether autocast on `device`, "CPU" or "CUDA", has a rule for the aten op called `name`."""
    packet = None if name.startswith("__") else getattr(_aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return False
    names = (getattr(packet, overload).name() for overload in packet.overloads())
    return any(
        torch._C._dispatch_has_kernel(name)
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, f"Autocast{device}")
        for name in names
    )


def convolves_with_onednn(image: Tensor, weight: Tensor, geometry: Sequence[Any]) -> bool:
    """`geometry` is the arguments of `aten.convolution` from `stride` to `groups`."""
    return torch._C._select_conv_backend(image, weight, None, *geometry).name == "Mkldnn"


def flash_attention(*args: Any) -> Tensor:
    return _aten._scaled_dot_product_flash_attention(*args)[0]


def efficient_attention(*args: Any) -> Tensor:
    return _aten._scaled_dot_product_efficient_attention(*args)[0]


def cudnn_attention(*args: Any) -> Tensor:
    return _aten._scaled_dot_product_cudnn_attention(*args)[0]


def math_attention(*args: Any, **kwargs: Any) -> Tensor:
    return _aten._scaled_dot_product_attention_math(*args, **kwargs)[0]


def widening_softmax(input: Tensor, dim: int, log: bool) -> Tensor:
    """The kernel that reads float16 and writes float32."""
    return (_aten._log_softmax if log else _aten._softmax)(input, dim, True)

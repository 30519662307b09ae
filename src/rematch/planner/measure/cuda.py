"""Making fake CPU tensors save what CUDA tensors would.

torch picks kernels by device above the dispatcher's fake layer, and a CPU-only build cannot differentiate
fake CUDA tensors. So the calls for which CUDA picks otherwise are redirected here: attention, dropout,
RMS norm, softmax, and the ops that only one of the two devices' autocast handles.
"""

import functools
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from rematch._torch import planning_ops as kernels
from rematch.planner.machine.kernels import AttentionKernels
from rematch.planner.measure.nested import map_tensors, tensors_in

_HALVES = (torch.float16, torch.bfloat16)

# CUDA's autocast policies, from ATen/autocast_mode.h.
_TO_FLOAT32 = frozenset(
    """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus layer_norm
    native_layer_norm rms_norm group_norm cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss
    hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss dist pdist cdist renorm
    binary_cross_entropy_with_logits logsumexp""".split()  # noqa: SIM905
)
_RESULT_IN_FLOAT32 = frozenset(
    ["prod", "softmax", "log_softmax", "cumprod", "cumsum", "sum", "norm", "linalg_vector_norm"]
)
_ALIASES = {"__pow__": "pow", "__rpow__": "pow", "interpolate": "upsample_nearest2d"}
# Written in Python on top of the calls above, which a mode does not see unless it steps inside.
# A backward is one too, since it may recompute.
_COMPOSITES = (
    F.multi_head_attention_forward,
    F.normalize,
    torch.Tensor.backward,
    torch.autograd.backward,
    torch.autograd.grad,
)


class AsOnCuda(TorchFunctionMode):
    """Only shapes, dtypes and what is saved are right under it: the values of its results mean nothing."""

    def __init__(self, card: AttentionKernels) -> None:
        super().__init__()
        self.card = card
        self.quadratic = ""  # the last kind of attention that found no fused kernel

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return func(*args, **kwargs)
        if func in _COMPOSITES:
            with self:
                return _without_overrides(func)(*args, **kwargs)
        name = _ALIASES.get(name, name)
        autocast = torch.is_autocast_enabled("cpu")
        if autocast != torch.is_autocast_enabled(
            "cuda"
        ):  # which is the one that libraries such as peft ask about
            torch.set_autocast_enabled("cuda", autocast)
            torch.set_autocast_dtype("cuda", torch.get_autocast_dtype("cpu"))
        if autocast:
            if name in _RESULT_IN_FLOAT32 and _is_half(args) and not _names_dtype(args, kwargs):
                kwargs = {**kwargs, "dtype": torch.float32}
            elif (name in _TO_FLOAT32 or name.startswith("upsample_")) and _cuda_autocasts(name):
                args, kwargs = _cast((args, kwargs), torch.float32)
            elif name == "cross_entropy":
                return _cross_entropy(*args, **kwargs)
            elif name == "einsum":
                args = _cast(args, torch.get_autocast_dtype("cpu"))
            elif _only_cpu_autocasts(name):
                with torch.autocast("cpu", enabled=False):
                    return func(*args, **kwargs)
        if name in ("softmax", "log_softmax") and args and args[0].dtype == torch.float16:
            return _softmax_of_float16(name, func, args, kwargs)
        if func is F.scaled_dot_product_attention:
            return _attention(self, *args, **kwargs)
        return _KERNELS.get(func, func)(*args, **kwargs)


@contextmanager
def cuda_autocast_kept() -> Iterator[None]:
    """`AsOnCuda` makes this thread's CUDA autocast follow the CPU's. Put it back afterwards."""
    enabled, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", enabled)
        torch.set_autocast_dtype("cuda", dtype)


def _attention(
    mode: AsOnCuda,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Flash attention where it applies, else the memory-efficient kernel, else the quadratic fallback."""
    if torch.is_autocast_enabled("cpu"):
        query, key, value, attn_mask = _cast((query, key, value, attn_mask), torch.get_autocast_dtype("cpu"))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(attn_mask, -torch.inf)
    card = mode.card
    width, half = query.shape[-1], query.dtype in _HALVES
    fused = all(tensor.dim() == 4 and tensor.stride(-1) == 1 for tensor in (query, key, value))
    square, flash = query.shape[-2] == key.shape[-2], fused and card.flash(query.dtype, width, dropout_p)
    if flash and attn_mask is None and width == value.shape[-1] and (square or not is_causal):
        if width % 8:
            query, key, value = (F.pad(tensor, (0, -width % 8)) for tensor in (query, key, value))
        output = kernels.flash_attention(query, key, value, dropout_p, is_causal)
        return output[..., :width] if width % 8 else output
    aligned = not any(tensor.shape[-1] % (8 if half else 4) for tensor in (query, value))
    if fused and aligned and query.shape[1] == key.shape[1] and card.efficient(query.dtype):
        if attn_mask is not None:
            length = attn_mask.shape[-1]
            if length % 8:
                attn_mask = F.pad(attn_mask, (0, -length % 8))[..., :length]
            attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
        return kernels.efficient_attention(query, key, value, attn_mask, True, dropout_p, is_causal)
    if fused and half and aligned and card is AttentionKernels.CUDNN and max(width, value.shape[-1]) <= 128:
        return kernels.cudnn_attention(query, key, value, attn_mask, True, dropout_p, is_causal)
    grouped = query.dim() == 4 and query.shape[1] != key.shape[1]
    mode.quadratic = (
        f"{str(query.dtype).removeprefix('torch.')}, heads of width {width}"
        + f", {query.dim()} dimensions" * (query.dim() != 4)
        + ", grouped keys" * grouped
        + ", a mask" * (attn_mask is not None)
    )
    with torch.autocast("cpu", enabled=False):
        return kernels.math_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )


def _dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """CUDA keeps a mask of one byte an element; the CPU keeps a tensor of noise."""
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return F.dropout(input, p, training, inplace)


class _FusedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, weight: torch.Tensor | None, dims: int) -> torch.Tensor:
        ctx.save_for_backward(input, weight, input.new_empty(input.shape[:-dims], dtype=torch.float32))
        return input.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        input, weight, _ = ctx.saved_tensors
        return gradient * input, torch.empty_like(weight) if ctx.needs_input_grad[1] else None, None


def _rms_norm(input: torch.Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    if kernels.HAS_FUSED_RMS_NORM and (weight is None or weight.dtype == input.dtype):
        return _FusedRmsNorm.apply(input, weight, len(normalized_shape))
    return torch.rms_norm(input, normalized_shape, weight, eps)


def _cross_entropy(input: torch.Tensor, target: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Under CUDA's autocast the log-softmax stays in 16 bits and only its result is widened."""
    if input.dtype not in _HALVES or args or target.is_floating_point():
        return F.cross_entropy(input, target, *args, **kwargs)
    kwargs.pop("label_smoothing", None)
    return F.nll_loss(input.log_softmax(min(1, input.dim() - 1)).float(), target, **kwargs)


def _softmax_of_float16(name: str, func: Any, args: Any, kwargs: Any) -> Any:
    """CUDA reads float16 and writes float32 in one kernel, without a widened copy of the input."""
    dim = args[1] if len(args) > 1 else kwargs.get("dim")
    if kwargs.get("dtype") == torch.float32 and dim is not None:
        return kernels.widening_softmax(args[0], dim, log=name == "log_softmax")
    return func(*args, **kwargs)


_KERNELS: dict[Any, Any] = {
    F.dropout: _dropout,
    torch.dropout: lambda input, p, train: _dropout(input, p, train),
    F.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
}


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda t: t.to(dtype) if t.dtype in (*_HALVES, torch.float32) else t, value)


def _is_half(args: Any) -> bool:
    return any(tensor.dtype in _HALVES for tensor in tensors_in(args[:1]))


def _names_dtype(args: Any, kwargs: Any) -> bool:
    return any(isinstance(item, torch.dtype) for item in (*args, *kwargs.values()))


def _cuda_autocasts(name: str) -> bool:
    """The lists change between releases; the dispatcher knows this one's."""
    return kernels.autocasts(name, "CUDA")


def _only_cpu_autocasts(name: str) -> bool:
    return kernels.autocasts(name, "CPU") and not _cuda_autocasts(name)


@functools.cache
def _without_overrides(func: Any) -> Any:
    """A copy of a Python function of torch that runs its body and does not hand the call to a mode."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    scope = {**func.__globals__, **dict.fromkeys(checks, lambda *_: False)}
    copy = types.FunctionType(func.__code__, scope, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy

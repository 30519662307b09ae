"""The switches that change which kernel an op runs, each with the way to read and to set it."""

import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

_C: Any = torch._C


class Setting(NamedTuple):
    subject: str  # what the user knows it as; several switches may share one
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]


_SDPA = "SDPA backend (sdpa_kernel)"
SDPA_PRIORITY = "order of SDPA backends (sdpa_kernel)"
_PRECISION = "float32 matmul precision"
_SWITCHES = [
    (_SDPA, "flash", "_get_flash_sdp_enabled", "_set_sdp_use_flash"),
    (_SDPA, "efficient", "_get_mem_efficient_sdp_enabled", "_set_sdp_use_mem_efficient"),
    (_SDPA, "math", "_get_math_sdp_enabled", "_set_sdp_use_math"),
    (_SDPA, "cudnn", "_get_cudnn_sdp_enabled", "_set_sdp_use_cudnn"),
    (_SDPA, "overrideable", "_get_overrideable_sdp_enabled", "_set_sdp_use_overrideable"),
    (SDPA_PRIORITY, "", "_get_sdp_priority_order", "_set_sdp_priority_order"),
    (
        _SDPA,
        "reduction",
        "_get_math_sdp_allow_fp16_bf16_reduction",
        "_set_math_sdp_allow_fp16_bf16_reduction",
    ),
    ("torch.backends.cudnn.enabled", "", "_get_cudnn_enabled", "_set_cudnn_enabled"),
    ("torch.backends.cudnn.benchmark", "", "_get_cudnn_benchmark", "_set_cudnn_benchmark"),
    ("torch.backends.cudnn.deterministic", "", "_get_cudnn_deterministic", "_set_cudnn_deterministic"),
    ("torch.backends.mkldnn.enabled", "", "_get_mkldnn_enabled", "_set_mkldnn_enabled"),
    ("torch.backends.nnpack", "", "_get_nnpack_enabled", "_set_nnpack_enabled"),
    (
        "torch.backends.cuda.matmul.allow_fp16_accumulation",
        "",
        "_get_cublas_allow_fp16_accumulation",
        "_set_cublas_allow_fp16_accumulation",
    ),
]
_PRECISIONS = [("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn")]
_PRECISIONS += [("mkldnn", "matmul"), ("mkldnn", "conv"), ("mkldnn", "rnn")]


def _spread(write: Callable[..., object], value: Any) -> object:
    return write(*value) if isinstance(value, tuple) else write(value)


def _unless_mixed(read: Callable[[], Any]) -> Any:
    """The older precision getters raise once a program has also used the per-backend setters."""
    try:
        return read()
    except RuntimeError:
        return None


def _older_precision(name: str, read: Callable[[], Any], write: Callable[[Any], object]) -> Setting:
    return Setting(_PRECISION, name, partial(_unless_mixed, read), lambda v: v is None or write(v))


def _stance() -> str:
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return getattr(getattr(frames, "_stance", None), "stance", "default")


def _settings() -> Iterator[Setting]:
    yield Setting("default dtype", "", torch.get_default_dtype, torch.set_default_dtype)
    for subject, name, read, write in _SWITCHES:
        if hasattr(_C, read):
            yield Setting(subject, name, getattr(_C, read), getattr(_C, write))
    for kind in ("fp16", "bf16"):
        name = f"allow_{kind}_reduced_precision_reduction"
        spread = partial(_spread, getattr(_C, f"_set_cublas_{name}"))
        yield Setting(f"torch.backends.cuda.matmul.{name}", "", getattr(_C, f"_get_cublas_{name}"), spread)
    yield _older_precision("matmul", _C._get_float32_matmul_precision, _C._set_float32_matmul_precision)
    yield _older_precision("cudnn.allow_tf32", _C._get_cudnn_allow_tf32, _C._set_cudnn_allow_tf32)
    if hasattr(_C, "_get_fp32_precision_getter"):
        for pair in _PRECISIONS:
            get, put = (
                partial(_C._get_fp32_precision_getter, *pair),
                partial(_C._set_fp32_precision_setter, *pair),
            )
            yield Setting(_PRECISION, ".".join(pair), get, put)
    yield Setting(
        "torch.use_deterministic_algorithms",
        "",
        _C._get_deterministic_algorithms,
        lambda on: _C._set_deterministic_algorithms(
            on, warn_only=_C._get_deterministic_algorithms_warn_only()
        ),
    )
    if set_stance := getattr(torch.compiler, "set_stance", None):
        yield Setting("torch.compiler.set_stance", "", _stance, set_stance)
    if mha := getattr(torch.backends, "mha", None):
        yield Setting("torch.backends.mha fast path", "", mha.get_fastpath_enabled, mha.set_fastpath_enabled)


SETTINGS = list(_settings())
_call = getattr(operator, "call", lambda read: read())  # Python 3.10 lacks it.
_READERS = [setting.read for setting in SETTINGS]


def read_settings() -> list[Any]:
    return list(map(_call, _READERS))

"""`from_pretrained` of transformers from the config alone: no weight is downloaded or read."""

import copy
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from rematch._support.patching import replace
from rematch.planner.model.huggingface import untie_as_loaded
from rematch.planner.model.quantized import QuantizedLinear, quantize_as
from rematch.planner.question.options import not_data_parallel
from rematch.planner.script.reading import Ending, Seen
from rematch.planner.script.weightless import has_weightless, leave_meta

_FOR_THE_HUB = (
    "cache_dir",
    "force_download",
    "proxies",
    "local_files_only",
    "token",
    "revision",
    "subfolder",
)
_FOR_LOADING = (
    *(
        "device_map",
        "max_memory",
        "offload_folder",
        "offload_buffers",
        "offload_state_dict",
        "low_cpu_mem_usage",
    ),
    *("use_safetensors", "weights_only", "ignore_mismatched_sizes", "variant", "state_dict", "key_mapping"),
    *(
        "trust_remote_code",
        "use_kernels",
        "kernel_config",
        "kernels_mode",
        "allow_all_kernels",
        "disable_mmap",
    ),
    *("adapter_name", "generation_config", "tqdm_class", "fusion_config", "device_mesh", "name_or_path"),
    *("_from_auto", "_from_pipeline", "_commit_hash", "_fast_init"),
)


def follow_pretrained(undo: ExitStack, seen: Seen, ending: Ending) -> None:
    library: Any = sys.modules["transformers.modeling_utils"]
    base = library.PreTrainedModel
    stock_config = vars(base)["_from_config"].__func__

    def from_pretrained(kind: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        try:
            return _load(seen, kind, pretrained_model_name_or_path, args, options)
        except _Unplannable as error:
            ending.refuse(error.args[0])

    def _from_config(kind: Any, config: Any, **options: Any) -> Any:
        if asked := options.get("attn_implementation"):
            options["attn_implementation"] = _attention(seen, asked)
        return stock_config(kind, config, **options)

    def save_pretrained(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        """Only the config, which is all that `from_pretrained` now reads."""
        model.config.architectures, model.config.dtype = [type(model).__name__], model.dtype
        model.config.save_pretrained(save_directory)

    replace(undo, base, "from_pretrained", classmethod(from_pretrained))
    replace(undo, base, "_from_config", classmethod(_from_config))
    replace(undo, base, "save_pretrained", save_pretrained)
    replace(undo, base, "push_to_hub", lambda *args, **kwargs: None)


def skip_generation(undo: ExitStack) -> None:
    """A model without weights would never produce the token that ends a sample."""
    kind = sys.modules["transformers.generation.utils"].GenerationMixin
    stock = kind.generate

    def generate(model: Any, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        prompt = kwargs.get("input_ids", inputs)
        return (
            prompt if has_weightless(model) and prompt is not None else stock(model, inputs, *args, **kwargs)
        )

    replace(undo, kind, "generate", generate)


class _Unplannable(Exception):
    pass


def _load(seen: Seen, kind: Any, name: Any, args: Any, options: dict[str, Any]) -> Any:
    spread = options.pop("distributed_config", None)
    if (
        options.pop("tp_plan", None)
        or (getattr(spread, "tp_size", None) or 1) * (getattr(spread, "pp_size", None) or 1) > 1
    ):
        raise _Unplannable(not_data_parallel("`from_pretrained` splits the model's layers"))
    if spread is not None and (getattr(spread, "fsdp_size", None) or 1) > 1:
        seen.strategy = "fsdp2"
    if (options.pop("adapter_kwargs", None) or {}).get("_adapter_model_path") or options.get("gguf_file"):
        raise _Unplannable(
            ValueError(
                f"{name} is an adapter or a GGUF file: load the base model, then peft.PeftModel.from_pretrained"
            )
        )
    if options.get("device_map") in ("auto", "balanced", "sequential") and seen.on_gpu:
        seen.assume("The model lies whole on each device, though the script's device_map may split it.")
    hub = {key: options.pop(key) for key in _FOR_THE_HUB if key in options}
    for key in _FOR_LOADING:
        options.pop(key, None)
    config, quantization = options.pop("config", None), options.pop("quantization_config", None)
    dtype, older = options.pop("dtype", None), options.pop("torch_dtype", None)
    wants_info = options.pop("output_loading_info", False)
    attention = options.pop("attn_implementation", None)
    if config is None or isinstance(config, str | Path):
        config, options = kind.config_class.from_pretrained(
            config or name, return_unused_kwargs=True, **hub, **options
        )
    config = copy.deepcopy(config)
    saved, _ = kind.config_class.get_config_dict(name, **hub) if name is not None else ({}, None)
    quantization = getattr(config, "quantization_config", None) or quantization
    if attention := attention or getattr(config, "_attn_implementation", None):
        options["attn_implementation"] = attention
    options = {key: value for key, value in options.items() if key not in (*_FOR_THE_HUB, *_FOR_LOADING)}
    dtype = _dtype(seen, dtype or older, saved, name)
    config.name_or_path = name
    with torch.device("meta"):
        model = kind._from_config(config, **options, **{"dtype" if _is_version_5() else "torch_dtype": dtype})
        untie_as_loaded(model, saved, Path(name) if name and Path(name).is_dir() else None)
    for path, module in model.named_modules():
        strict, loose = (getattr(model, f"_keep_in_fp32_modules{end}", None) or () for end in ("_strict", ""))
        if set(path.split(".")) & {*strict, *(loose if dtype == torch.float16 else ())}:
            module.float()
    if quantization is not None:
        _quantize(model, quantization)
    leave_meta(model)
    model.eval()
    info: dict[str, Any] = {
        key: [] for key in ("missing_keys", "unexpected_keys", "mismatched_keys", "error_msgs")
    }
    return (model, info) if wants_info else model


def _quantize(model: Any, quantization: Any) -> None:
    try:
        quantize_as(model, quantization)
    except ValueError as error:
        raise _Unplannable(error) from None
    kinds = {linear.kind for linear in model.modules() if isinstance(linear, QuantizedLinear)}
    # peft and TRL read these, to convert the other weights and the adapters.
    model.is_loaded_in_8bit, model.is_loaded_in_4bit = "int8" in kinds, "int8" not in kinds


def _attention(seen: Seen, asked: Any) -> Any:
    if not isinstance(asked, str) or "flash" not in asked:
        return asked
    seen.attention = asked
    seen.assume(
        f"{asked} holds what torch's fused attention does. That needs a mask for padding, so the peak of a padded "
        "batch is an upper bound."
    )
    return "sdpa"


def _dtype(seen: Seen, asked: Any, saved: dict[str, Any], name: Any) -> torch.dtype:
    if asked == "auto" or (asked is None and _is_version_5()):
        asked = saved.get("dtype") or saved.get("torch_dtype")
        if asked is None:
            seen.assume(
                f"The weights of {name} are float32: its config names no dtype, and they were not read."
            )
    return getattr(torch, asked) if isinstance(asked, str) else asked or torch.get_default_dtype()


def _is_version_5() -> bool:
    return int(sys.modules["transformers"].__version__.partition(".")[0]) >= 5

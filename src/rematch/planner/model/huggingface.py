"""Building a Hugging Face model from its config alone, and the batch that it trains on."""

import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

_AUTO_CLASSES = (
    "CausalLM",
    "Seq2SeqLM",
    "SpeechSeq2Seq",
    "ImageTextToText",
    "MaskedLM",
    "ImageClassification",
)
_ONE_LABEL_A_SAMPLE = ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification")
_ONE_LABEL_A_TOKEN = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "Generation", "ForTokenClassification")
_DEFAULT_IMAGE_SIZE = 224


def build(name: str) -> tuple[Any, torch.dtype | None]:
    """The model that `name`'s config describes, in float32 on the meta device, and its checkpoint's dtype.

    No code from the hub is run.
    """
    try:
        import transformers
    except ImportError:
        raise ImportError(
            f"reading {name!r} as a Hugging Face model needs transformers: pip install transformers, "
            "or give --model FILE.py:FACTORY"
        ) from None
    if name.startswith((".", "/", "~")) and not Path(name).expanduser().exists():
        raise ValueError(f"there is no folder {name}")
    if Path(name).is_dir() and not (Path(name) / "config.json").exists():
        raise ValueError(f"{name} holds no config.json")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        saved, _ = transformers.PretrainedConfig.get_config_dict(name)
    except Exception as error:
        raise ValueError(f"cannot read the config of {name!r}: {error}") from error
    dtype = getattr(torch, str(saved.get("dtype") or saved.get("torch_dtype")), None)

    named = [getattr(transformers, architecture, None) for architecture in config.architectures or ()]
    autos = [getattr(transformers, f"AutoModelFor{task}") for task in _AUTO_CLASSES]
    if config.is_encoder_decoder:
        autos = autos[1:]
    autos.append(transformers.AutoModel)
    makers = [item._from_config for item in named if item] + [auto.from_config for auto in autos]
    failures = []
    for make in makers:
        try:
            with torch.device("meta"):
                model: nn.Module = make(config)
        except Exception as error:
            if "Unrecognized configuration class" not in str(error):
                raise ValueError(f"cannot build {name!r}: {type(error).__name__}: {error}") from error
            failures.append(error)
        else:
            untie_as_loaded(model, saved, Path(name).expanduser())
            return model.float(), dtype if isinstance(dtype, torch.dtype) else None
    raise ValueError(f"transformers has no model for the config of {name!r}") from failures[-1]


def untie_as_loaded(model: Any, saved: Mapping[str, Any], folder: Path | None = None) -> None:
    """Give a tied head a weight of its own, as loading does when the checkpoint has two that differ.

    Some configs, T5's among them, tie the head whatever their file says. The checkpoint in `folder` decides if
    there is one, else `saved`, the config's file as a dict.
    """
    weight = getattr(head := model.get_output_embeddings(), "weight", None)
    names = [name for name, item in model.named_parameters(remove_duplicate=False) if item is weight]
    if weight is None or len(names) < 2:
        return
    if folder and (files := sorted(folder.glob("model*.safetensors"))):
        untied = _differ(files, names)
    else:  # transformers 5 saves T5's "not tied" as "not scaled"
        untied = False in (saved.get("tie_word_embeddings"), saved.get("scale_decoder_outputs"))
    if untied:
        head.weight = nn.Parameter(torch.empty_like(weight))


def _differ(files: list[Path], names: list[str]) -> bool:
    """Whether the checkpoint holds different weights under these names. Only their last rows are read."""
    from safetensors import SafetensorError, safe_open

    rows = []
    for file in files:
        try:
            with safe_open(file, "pt") as checkpoint:
                rows += [checkpoint.get_slice(name)[-1:] for name in {*names} & {*checkpoint.keys()}]
        except SafetensorError as error:
            raise ValueError(
                f"cannot read {file}: {error}. To plan without it, name the config.json"
            ) from error
    return any(not torch.equal(row, rows[0]) for row in rows)


def kept_in_float32(model: nn.Module) -> list[str]:
    """Names of the modules that transformers never quantises."""
    return list(getattr(pretrained_inside(model), "_keep_in_fp32_modules", None) or ())


def positions(model: nn.Module) -> int | None:
    """The most tokens that a transformers model is made for."""
    inner = pretrained_inside(model)
    config = inner and inner.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    if not isinstance(limit, int) or limit <= 0:
        return None
    tables = [item for name, item in inner.named_modules() if name.endswith("position_embeddings")]
    # RoBERTa counts positions from one past its padding token.
    return limit - max(
        (table.padding_idx + 1 for table in tables if getattr(table, "padding_idx", 0)), default=0
    )


def has_length(model: Any) -> bool:
    return model.main_input_name in ("input_ids", "input_values") or model.config.is_encoder_decoder


def pretrained_inside(model: nn.Module) -> Any:
    """The outermost transformers model in `model`, which PEFT or Lightning may have wrapped."""
    library = sys.modules.get("transformers.modeling_utils")
    return library and next((m for m in model.modules() if isinstance(m, library.PreTrainedModel)), None)


def batch_maker(
    model: Any, seq_len: int | None, image_size: int | None = None
) -> Callable[[int], dict[str, torch.Tensor]]:
    """Full-length samples without padding. An encoder-decoder gets `seq_len` tokens on each side."""
    config, kind, main = model.config, type(model).__name__, model.main_input_name
    if seq_len is None and has_length(model):
        raise ValueError(f"{kind} needs --seq-len, the length of a sample")
    length = seq_len or 0
    shape: tuple[int, ...]
    if main in ("input_ids", "input_values"):
        shape = (length,)
        _check_length(model, length)
    elif main == "pixel_values":
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        side = image_size or getattr(vision, "image_size", None) or _DEFAULT_IMAGE_SIZE
        shape = (getattr(vision, "num_channels", 3), *((side, side) if isinstance(side, int) else side))
    elif main == "input_features" and hasattr(config, "max_source_positions"):
        shape = (config.num_mel_bins, 2 * config.max_source_positions)
    else:
        raise ValueError(f'cannot make up `{main}` for {kind}: use a factory that returns a "batch" too')
    takes = inspect.signature(model.forward).parameters

    def batch(size: int) -> dict[str, torch.Tensor]:
        inputs = {main: _tokens(size, *shape) if main == "input_ids" else torch.zeros(size, *shape)}
        if "labels" not in takes:
            extra = {"decoder_input_ids": _tokens(size, length)} if config.is_encoder_decoder else {}
            return inputs | extra
        if kind.endswith(_ONE_LABEL_A_SAMPLE):
            if main == "input_ids" and isinstance(getattr(config, "eos_token_id", None), int):
                inputs[main][:, -1] = config.eos_token_id
            inputs["labels"] = torch.zeros(size, dtype=torch.int64 if config.num_labels > 1 else None)
        elif config.is_encoder_decoder or kind.endswith(_ONE_LABEL_A_TOKEN):
            inputs["labels"] = _tokens(size, length)
        return inputs

    return batch


def _tokens(*shape: int) -> torch.Tensor:
    return torch.full(shape, 7)  # the first few ids are usually padding and other special tokens


def _check_length(model: Any, length: int) -> None:
    """Fake tensors would read past the end of a table of positions without an error."""
    limit = positions(model) if hasattr(model.config, "max_position_embeddings") else None
    for name, module in model.named_modules():
        learned = isinstance(module, nn.Embedding) and ("position" in name or name.endswith("wpe"))
        if learned and limit and length > limit:
            raise ValueError(f"{type(model).__name__} has {limit} positions, fewer than --seq-len {length}")

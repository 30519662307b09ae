"""Turning `--model` into a model: a function in the user's file, or a Hugging Face config."""

import functools
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rematch.planner.answer.entry import check_requirements, plan
from rematch.planner.model import huggingface
from rematch.planner.model.quantized import quantize_as
from rematch.planner.result import Plan


def plan_source(source: str, options: dict[str, Any]) -> Plan:
    """Plan for what `source` names. The command line's `options` outrank those that a factory returns."""
    check_requirements()
    from rematch.planner.answer.flow import answer, read_arguments
    from rematch.planner.answer.longest import FIRST_TRY
    from rematch.planner.question.request import LONGEST, Request
    from rematch.planner.question.subject import Given

    file, _, function = source.rpartition(":")
    if source.endswith(".py") and not file.endswith(".py"):
        raise ValueError(f"name the function that builds the model, as in {source}:build")
    if not file.endswith(".py"):
        request = Request(**options)
        model, dtype = huggingface.build(source)
        if quantization := getattr(model.config, "quantization_config", None):
            quantize_as(model, quantization)
        from_config = Given(model, name=source, saved_dtype=dtype)
        return answer(lambda _: from_config, request)

    factory, asked = _find_factory(Path(file), function), options.get("seq_len")
    varies = asked is not None and "seq_len" in inspect.signature(factory).parameters

    @functools.lru_cache(maxsize=1)
    def made_for(length: int | None) -> tuple[Given, Request]:
        arguments = _call_factory(factory, function, length)
        own = arguments.pop("loss") if callable(arguments.get("loss")) else None
        given, request = read_arguments(arguments | options)
        return replace(given, loss=own, name=source, length_varies=varies), request

    first = None if not varies else FIRST_TRY if asked == LONGEST else asked
    return answer(lambda length: made_for(length if varies else None)[0], made_for(first)[1])


def _find_factory(file: Path, name: str) -> Callable[..., Any]:
    if not file.is_file():
        raise ValueError(f"there is no file {file}")
    sys.path.insert(0, str(file.resolve().parent))  # as `python FILE` would, for its own imports
    spec = importlib.util.spec_from_file_location(file.stem, file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(file.stem, module)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ValueError(f"importing {file} failed:\n{_user_traceback(error)}") from error
    factory = getattr(module, name, None)
    if not callable(factory):
        raise ValueError(f"{file} has no function `{name}`")
    return factory


def _call_factory(factory: Callable[..., Any], name: str, seq_len: int | None) -> dict[str, Any]:
    parameter = inspect.signature(factory).parameters.get("seq_len")
    if parameter and parameter.default is parameter.empty and seq_len is None:
        raise ValueError(f"`{name}` takes seq_len, so it needs --seq-len")
    try:
        with torch.device("meta"):
            made = factory(seq_len=seq_len) if parameter and seq_len else factory()
            arguments = dict(made) if isinstance(made, Mapping) else {"model": made}
            if hasattr(arguments.get("model"), "configure_model"):  # Lightning's place to build layers
                arguments["model"].configure_model()
    except Exception as error:
        raise ValueError(
            f"`{name}` failed. It runs on the meta device, where tensors have no values, so build the model "
            f"from its config and load no weights:\n{_user_traceback(error)}"
        ) from error
    if not isinstance(arguments.get("model"), nn.Module):
        raise ValueError(
            f'`{name}` must return an nn.Module, or a dict with one as "model", not {made!r:.60}'
        )
    if unknown := arguments.keys() - inspect.signature(plan).parameters.keys():
        raise ValueError(f"`{name}` returned {sorted(unknown)}, which rematch.plan does not take")
    return arguments


def _user_traceback(error: BaseException) -> str:
    start = error.__traceback__.tb_next if error.__traceback__ else None
    return "".join(traceback.format_exception(type(error), error, start, limit=-4)).rstrip()

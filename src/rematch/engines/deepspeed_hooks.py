"""DeepSpeed's `non_reentrant_checkpoint`. It uses saved-tensor hooks and no Function, so it needs an entry here."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from rematch._support.patching import after_import, replace
from rematch._torch import compiler, functions
from rematch.engines import dialects, safety_net
from rematch.engines.base import Current, Policy, raise_if_stopped, run_forward
from rematch.engines.foreign import ForeignCall
from rematch.recompute.region import Region

_MODULE, _ENTRY = "deepspeed.runtime.activation_checkpointing.checkpointing", "non_reentrant_checkpoint"


def install(undo: ExitStack, current: Current) -> None:
    def patch() -> None:
        module = sys.modules[_MODULE]
        if (stock := getattr(module, _ENTRY, None)) is None:
            return

        @functools.wraps(stock)
        def entry(function: Any, *args: Any) -> Any:
            policy = current() if not compiler.is_dynamo_tracing() and torch.is_grad_enabled() else None
            return stock(function if policy is None else _followed(policy, function), *args)

        replace(undo, module, _ENTRY, entry)

    after_import(undo, _MODULE, patch)


def _followed(policy: Policy, function: Any) -> Callable[..., Any]:
    region: Region | None = None
    is_first = True

    def run(*args: Any) -> Any:
        nonlocal is_first
        hooks, was_first, is_first = functions.saving_hooks(), is_first, False
        if hooks is not None and was_first:
            return forward(args, *hooks)
        if hooks is None or region is None:
            return function(*args)
        safety_net.note_covered()
        if (attempt := raise_if_stopped(policy.recompute(region, args))) is None:
            return function(*args)
        for box in attempt.boxes:
            hooks[0](box[0])
        return attempt.output

    def forward(args: Sequence[Any], pack: Any, unpack: Any) -> Any:
        nonlocal region
        call = ForeignCall(function, args, {}, dialects.DEEPSPEED_HOOKS, True, None)
        region = policy.begin(call)
        if region is None:
            return function(*args)
        recorder = region.recorder

        def recording_pack(tensor: Tensor) -> Any:
            recorder.try_add(tensor)
            return pack(tensor)

        def recorded() -> Any:
            with torch.autograd.graph.saved_tensors_hooks(recording_pack, unpack):
                return call.run(args, None)

        return run_forward(policy, region, recorded)

    return run

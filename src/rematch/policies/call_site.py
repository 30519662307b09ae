"""The `Repair` that the public functions share, and `rematch.checkpoint`, which applies it to one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch.utils.checkpoint

from rematch._support.session import DEFAULT_CHECK_RATE
from rematch._torch import compiler
from rematch.policies import active
from rematch.policies.notices import Notices
from rematch.policies.repair import Repair

T = TypeVar("T")

shared = Repair(DEFAULT_CHECK_RATE, Notices())


def adopt(repair: Repair) -> None:
    """Let the `rematch run` command's settings serve the public functions too."""
    global shared
    shared = repair


def checkpoint(
    function: Callable[..., T], *args: Any, use_reentrant: bool | None = False, **kwargs: Any
) -> T:
    """`torch.utils.checkpoint.checkpoint`, with this call and those inside it kept consistent."""
    stock: Callable[..., T] = torch.utils.checkpoint.checkpoint
    if compiler.is_dynamo_tracing():
        return stock(function, *args, use_reentrant=use_reentrant, **kwargs)
    with active.using((active.current() or shared.guarded).for_call_site):
        return stock(function, *args, use_reentrant=use_reentrant, **kwargs)

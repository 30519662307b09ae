"""torch's reentrant checkpoint: an autograd Function whose backward runs the function again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch

from rematch._torch import autograd, checkpointing, devices, side_tensors
from rematch.engines import torch_frame
from rematch.engines.base import Current, Policy, Recomputed, Returned, raise_if_stopped, run_forward
from rematch.recompute.call import Call, Traits
from rematch.recompute.region import Region


def install(undo: ExitStack, current: Current) -> None:
    def on_call(apply: Callable[..., Any], fn: Any, preserve_rng: bool, *args: Any) -> Any:
        policy = current() if torch.is_grad_enabled() else None
        if policy is None:
            return apply(fn, preserve_rng, *args)
        call = _ReentrantCall(fn, args, {}, Traits(False, preserve_rng))
        if checkpointing.checkpoint and policy.converts(call) and (output := _converted(policy, call, args)):
            return output[0]
        return _as_written(policy, apply, call, args)

    checkpointing.intercept_reentrant(undo, on_call)


def region_of(node: Any) -> Region | None:
    """The region behind a backward node of this engine."""
    return getattr(getattr(node, "run_function", None), "region", None)


class _ReentrantCall(Call):
    def run(self, args: Sequence[Any], context: AbstractContextManager[Any] | None) -> Any:
        with devices.own_randomness() if self.traits.replays_rng else nullcontext(), context or nullcontext():
            return self.fn(*args)

    def when_done(self, action: Callable[[], object]) -> None:
        """The engine's node goes on to run backward through the recomputation."""
        node = autograd.current_node()
        if node is None:
            action()
            return
        waiting = [action]

        def once(*_: object) -> None:
            while waiting:
                waiting.pop()()

        node.register_hook(once)


def _converted(policy: Policy, call: Call, args: Sequence[Any]) -> tuple[Any] | None:
    """The output of a run as non-reentrant, which loses no gradient and serves every kind of backward."""
    regions: list[Region] = []
    side_tensors.note_given_grad()
    rewind = devices.generator_rewinder()
    try:
        output = torch_frame.run_converted(call, args, regions)
    except RuntimeError as error:
        if not (regions and policy.revokes(regions[0], None, error)):
            raise
    else:
        if not (regions and policy.revokes(regions[0], output, None)):
            for region in regions:
                raise_if_stopped(policy.on_region_event(region, Returned(args, output, args)))
            return (output,)
    rewind()
    return None


def _as_written(policy: Policy, apply: Callable[..., Any], call: Call, args: Sequence[Any]) -> Any:
    region, is_first = None, True

    def run(*inputs: Any) -> Any:
        nonlocal is_first
        if is_first:
            is_first = False
            return forward(inputs)
        attempt = None if region is None else raise_if_stopped(policy.recompute(region, inputs))
        if region is None or attempt is None:
            return call.fn(*inputs)
        raise_if_stopped(policy.on_region_event(region, Recomputed(attempt.output)))
        return attempt.output

    def forward(inputs: Sequence[Any]) -> Any:
        nonlocal region
        region = policy.begin(call)
        return run_forward(policy, region, partial(call.fn, *inputs))

    output = apply(run, call.traits.replays_rng, *args)
    run.region = region  # type: ignore[attr-defined]
    if region is not None:
        raise_if_stopped(policy.on_region_event(region, Returned(args, output, args)))
    return output

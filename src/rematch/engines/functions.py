"""Any autograd Function that runs a callable in its forward and again in its backward.

That is DeepSpeed's, Megatron's and fairscale's checkpoint, offloaders, home-made ones and reversible networks.
Functions among its arguments get stand-ins, and modules get traps. `passes.py` pairs the calls that these catch.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rematch._torch import functions
from rematch._torch.functions import Apply
from rematch.engines import candidates, safety_net
from rematch.engines.base import Current, Policy, Returned, raise_if_stopped
from rematch.engines.candidates import FunctionKind
from rematch.engines.passes import Passes
from rematch.engines.stand_ins import is_replaceable, stand_in
from rematch.engines.traps import EntryPoint, Traps
from rematch.state.containers import attributes_of

_NO_PAIR = "its backward builds a graph, but makes none of the calls that its forward made"


def install(undo: ExitStack, current: Current) -> None:
    def on_apply(apply: Apply, cls: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            candidate = candidates.known[cls]
        except KeyError:
            candidate = candidates.judge(cls, args)
        if candidate is None or not torch.is_grad_enabled():
            return apply(*args, **kwargs)
        is_given_code = any(map(is_replaceable, args)) or bool(candidates.modules_among(args))
        policy = current() if is_given_code else None
        if policy is None:
            return apply(*args, **kwargs)
        return _Application(policy, cls, candidate, args).run(apply, args, kwargs)

    functions.intercept_apply(undo, on_apply)


class _Application:
    """Catches the calls of one `apply`, in its forward and in its node's backward. That node owns it."""

    def __init__(self, policy: Policy, cls: type, candidate: FunctionKind, args: Sequence[Any]) -> None:
        self.cls, self.candidate = cls, candidate
        self.passes = Passes(policy, candidate.dialect, args, sys._getframe(1))
        self.entry_points: dict[Hashable, EntryPoint] = {}  # those through which the forward made a region
        self.given: set[int] = set()
        self.traps: Traps | None = None  # while the engine's code runs

    def run(self, apply: Apply, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        passes, modules = self.passes, candidates.modules_among(args)
        given = [self._stand_in(at, item) if is_replaceable(item) else item for at, item in enumerate(args)]
        self.given = set(map(id, modules))
        try:
            with self._trapping(passes.policy.shield(self.candidate.entry_points, modules) or ()):
                output = apply(*given, **kwargs)
            region, first_args = passes.only_region, passes.first_args
        finally:
            passes.end_forward()
        if (node := functions.node_behind(output, self.cls)) is not None:
            functions.surround_backward(node, self._backward)
            passes.policy.shield(self._follow_keepers, node, args)
        if region is not None and self.candidate.turns_grad_on:
            raise_if_stopped(passes.policy.on_region_event(region, Returned(first_args, output, args)))
        return output

    def _stand_in(self, key: Hashable, fn: Any) -> Any:
        def on_call(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            enter = self.passes.forward if self.passes.in_forward else self.passes.again
            if self.traps is None:
                return enter(key, fn, args, kwargs)
            with self.traps.only(()):
                return enter(key, fn, args, kwargs)

        return stand_in(fn, on_call)

    def _follow_keepers(self, node: Any, args: Sequence[Any]) -> None:
        """An argument that keeps the node and the callable recomputes by itself, as `CheckpointWithoutOutput` does."""
        for scope in (attributes_of(arg) for arg in args if not isinstance(arg, Tensor | nn.Module)):
            if any(value is node for value in scope.values()):
                for at, fn in enumerate(args):
                    key = EntryPoint(fn).key if isinstance(fn, nn.Module) else at
                    if key in self.passes.regions:
                        names = [name for name, value in scope.items() if value is fn]
                        scope.update(dict.fromkeys(names, self._stand_in(key, fn)))

    @contextmanager
    def _trapping(self, entry_points: Sequence[EntryPoint]) -> Iterator[None]:
        if not entry_points:
            yield
            return
        self.traps = Traps(self._intercept)
        try:
            with self.traps.only(entry_points):
                yield
        finally:
            self.traps = None

    def _intercept(self, entry_point: EntryPoint, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        traps, passes, module = self.traps, self.passes, entry_point.module
        assert traps is not None
        if not passes.in_forward:
            with traps.only(
                entry_point for entry_point in self.entry_points.values() if entry_point.module is not module
            ):
                return passes.again(entry_point.key, entry_point.function, args, kwargs)
        is_flagged = id(module) not in self.given and any(
            type(item) is bool for item in (*args, *kwargs.values())
        )
        with traps.only(passes.policy.shield(self.candidate.parts, module, is_flagged) or ()):
            if module in self.candidate.idle:
                return entry_point.function(*args, **kwargs)
            self.entry_points[entry_point.key] = entry_point
            return passes.forward(entry_point.key, entry_point.function, args, kwargs)

    @contextmanager
    def _backward(self) -> Iterator[None]:
        passes, candidate, graphs = self.passes, self.candidate, list[None]()
        outer, safety_net.thread.on_graph = safety_net.thread.on_graph, partial(graphs.append, None)
        try:
            with passes.backward(), self._trapping(list(self.entry_points.values())):
                yield
        finally:
            safety_net.thread.on_graph = outer
        if passes.paired:
            for key in self.entry_points.keys() - passes.paired:
                candidate.idle[self.entry_points[key].module] = True
        elif graphs:
            candidate.idle.clear()
            passes.tell_unchecked(_NO_PAIR)

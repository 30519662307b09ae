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
from rematch.engines.base import Current, Policy, Returned, go_on
from rematch.engines.candidates import FunctionKind
from rematch.engines.passes import Passes
from rematch.engines.stand_ins import is_replaceable, stand_in
from rematch.engines.traps import Door, Traps
from rematch.state.search.walk import attributes_of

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
        self.doors: dict[Hashable, Door] = {}  # those through which the forward made a region
        self.given: set[int] = set()
        self.traps: Traps | None = None  # while the engine's code runs

    def run(self, apply: Apply, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        passes, modules = self.passes, candidates.modules_among(args)
        given = [self._stand_in(at, one) if is_replaceable(one) else one for at, one in enumerate(args)]
        self.given = set(map(id, modules))
        try:
            with self._trapping(passes.policy.shield(self.candidate.doors, modules) or ()):
                output = apply(*given, **kwargs)
            region, first_args = passes.only_region, passes.first_args
        finally:
            passes.end_forward()
        if (node := functions.node_behind(output, self.cls)) is not None:
            functions.surround_backward(node, self._backward)
            passes.policy.shield(self._follow_keepers, node, args)
        if region is not None and self.candidate.turns_grad_on:
            go_on(passes.policy.note(region, Returned(first_args, output, args)))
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
        for scope in (attributes_of(one) for one in args if not isinstance(one, Tensor | nn.Module)):
            if any(value is node for value in scope.values()):
                for at, fn in enumerate(args):
                    key = Door(fn).key if isinstance(fn, nn.Module) else at
                    if key in self.passes.regions:
                        names = [name for name, value in scope.items() if value is fn]
                        scope.update(dict.fromkeys(names, self._stand_in(key, fn)))

    @contextmanager
    def _trapping(self, doors: Sequence[Door]) -> Iterator[None]:
        if not doors:
            yield
            return
        self.traps = Traps(self._sprung)
        try:
            with self.traps.only(doors):
                yield
        finally:
            self.traps = None

    def _sprung(self, door: Door, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        traps, passes, module = self.traps, self.passes, door.module
        assert traps is not None
        if not passes.in_forward:
            with traps.only(one for one in self.doors.values() if one.module is not module):
                return passes.again(door.key, door.function, args, kwargs)
        is_flagged = id(module) not in self.given and any(
            type(one) is bool for one in (*args, *kwargs.values())
        )
        with traps.only(passes.policy.shield(self.candidate.parts, module, is_flagged) or ()):
            if module in self.candidate.idle:
                return door.function(*args, **kwargs)
            self.doors[door.key] = door
            return passes.forward(door.key, door.function, args, kwargs)

    @contextmanager
    def _backward(self) -> Iterator[None]:
        passes, candidate, graphs = self.passes, self.candidate, list[None]()
        outer, safety_net.thread.on_graph = safety_net.thread.on_graph, partial(graphs.append, None)
        try:
            with passes.backward(), self._trapping(list(self.doors.values())):
                yield
        finally:
            safety_net.thread.on_graph = outer
        if passes.paired:
            for key in self.doors.keys() - passes.paired:
                candidate.idle[self.doors[key].module] = True
        elif graphs:
            candidate.idle.clear()
            passes.tell_unchecked(_NO_PAIR)

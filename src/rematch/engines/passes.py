"""Pairing the calls that a Function's backward makes with those that its forward made."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, cast

import torch
from torch import Tensor

from rematch._torch import autograd, threadstate
from rematch._torch.tensors import storage_id
from rematch.engines import safety_net
from rematch.engines.base import Policy, Stop, Unchecked, raise_if_stopped, run_forward
from rematch.engines.foreign import ForeignCall
from rematch.engines.traps import without_traps
from rematch.recompute import frames
from rematch.recompute.attempt import Attempt
from rematch.recompute.call import Dialect
from rematch.recompute.region import MOST_INPUT_NOISE, Region
from rematch.recompute.site import Fact
from rematch.state.change import Aspect, Change, Label

_OTHER_INPUTS = "its backward calls the function with other inputs than its forward did"
_OTHER_PIECES = (
    "its backward cuts the input into other pieces than its forward did, so no values are compared"
)
_NOT_ENGINES = (Aspect.STREAM, Aspect.MODE, Aspect.SETTING)  # An engine that sets these may set them wrongly.


class Passes:
    """One application of a Function. Each call that its forward makes of a given callable is a region.

    A later call is that region's recomputation only if it has the same options and, to rounding, the same inputs.
    Any other call is left as it is: a solver or a surrogate gradient calls its function again, and recomputes nothing.
    The Function's node owns this, and it lets go of the regions when that node's backward frees the graph.
    """

    def __init__(self, policy: Policy, dialect: Dialect, inputs: Sequence[Any], caller: FrameType) -> None:
        self.policy, self.dialect = policy, dialect
        self.in_forward = True
        self.regions: dict[Hashable, list[Region]] = {}
        self.paired: set[Hashable] = set()
        self.first_args: Sequence[Any] = ()  # during the forward
        self._inputs = inputs
        self._caller: FrameType | None = caller
        self._iterated: set[Hashable] = set()
        self._actions: list[Callable[[], object]] = []
        self._at_node: dict[Label, Change] | None = None
        self._stack = frames.Stack()
        self._has_sliced = self._is_told = False

    @property
    def only_region(self) -> Region | None:
        found = list(self.regions.values())
        return found[0][0] if len(found) == 1 and len(found[0]) == 1 else None

    def forward(self, key: Hashable, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call = self.policy.shield(self._new_call, key, fn, args, kwargs)
        if call is None:
            return fn(*args, **kwargs)
        call.actions, inputs = self._actions, call.args
        region, call.caller = self.policy.begin(call), None
        output = run_forward(self.policy, region, partial(call.run, inputs, None))
        if region is not None:
            self.first_args, self._stack = inputs if not self.regions else (), region.stack
            self.regions.setdefault(key, []).append(region)
        return output

    def _new_call(
        self, key: Hashable, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> ForeignCall | None:
        if key in self.regions and not self._is_piece([*args, *kwargs.values()]):
            del self.regions[key]  # It is fed its own results, as a solver's function is.
            self._iterated.add(key)
        return (
            None
            if key in self._iterated
            else ForeignCall(fn, args, kwargs, self.dialect, False, self._caller)
        )

    def _is_piece(self, args: Sequence[Any]) -> bool:
        with threadstate.Unobserved():
            given = {storage_id(tensor) for tensor in self._inputs if isinstance(tensor, Tensor)}
            return all(
                storage_id(arg) in given
                for arg in args
                if isinstance(arg, Tensor) and arg.is_floating_point()
            )

    def end_forward(self) -> None:
        """Note state that changed after the callable returned as the engine's own, and drop the forward's inputs."""
        if (region := self.only_region) is not None and region.checked:
            changes = self._changes(region).items()
            self._note_engines(region, [change for key, change in changes if key not in region.writes])
        if not self.regions:
            self._stack = frames.stack(False, self._caller)
        self.in_forward, self.first_args, self._inputs, self._caller = False, (), (), None

    @contextmanager
    def backward(self) -> Iterator[None]:
        region, is_last = self.only_region, not autograd.keeps_graph()
        self._at_node = self._changes(region) if region is not None and region.checked else None
        try:
            yield
        finally:
            while self._actions:  # The latest first: each finds the state as its own pass left it.
                without_traps(self._actions.pop())
            if is_last:
                self.regions, self._at_node = {}, None

    def again(self, key: Hashable, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_open = key in self.regions and autograd.backward_id() >= 0 and not threadstate.is_tracing()
        ask = self.policy.shield(self._pair, key, args, kwargs) if is_open else None
        if (
            key not in self.regions
            and autograd.backward_id() >= 0
            and not (torch.is_grad_enabled() or kwargs)
        ):
            ask = self.policy.shield(self._as_inverse, fn, args)
        if ask is not None and (attempt := raise_if_stopped(ask())) is not None:
            return attempt.output
        covered = safety_net.count()
        output = fn(*args, **kwargs)  # The modules inside it may still be paired.
        if is_open and ask is None and covered == safety_net.count():
            self.tell_unchecked(_OTHER_INPUTS)
        return output

    def _pair(
        self, key: Hashable, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Callable[[], Attempt | Stop | None] | None:
        """How to ask the policy for this call, if it is a recomputation."""
        regions = self.regions[key]
        alike = [
            (region, inputs)
            for region in regions
            if (inputs := _call(region).flatten(args, kwargs)) is not None
        ]
        shaped = [pair for pair in alike if _call(pair[0]).has_shapes_of(pair[1])]
        if pair := self._nearest(shaped, is_alone=len(regions) == 1):
            regions.append(regions.pop(regions.index(pair[0])))  # Equal pieces take turns.
            self._prepare(key, pair[0], kwargs)
            return partial(self.policy.recompute, *pair)
        if shaped or not alike or not _call(alike[0][0]).has_widths_of(alike[0][1]):
            return None
        region, inputs = alike[0]
        self._prepare(key, region, kwargs)
        own, self._has_sliced = None if self._has_sliced else _call(region).own_inputs(), True
        self.tell_unchecked(_OTHER_PIECES)
        return partial(self.policy.recompute_slice, region, inputs, own)

    def _as_inverse(self, fn: Any, args: Sequence[Any]) -> Callable[[], Attempt | Stop | None] | None:
        """A function that gets the forward's outputs, without grad, is taken to compute its inputs back."""
        region = self.only_region
        if region is None or region.output_gap(args) > MOST_INPUT_NOISE:
            return None
        call = _call(region)

        def ask() -> Attempt | Stop | None:
            call.inverse = fn
            try:
                return self.policy.recompute_slice(region, args, None)
            finally:
                call.inverse = None

        return ask

    def _nearest(
        self, pairs: list[tuple[Region, list[Any]]], is_alone: bool
    ) -> tuple[Region, list[Any]] | None:
        """Reading the inputs' values is a wait on an accelerator, so it is done only where they could tell."""
        if not pairs:
            return None
        region, site = pairs[0][0], pairs[0][0].site
        if is_alone and not (region.checked or site.input_noise or Fact.GETS_OTHER_INPUTS in site.facts):
            return pairs[0]
        gaps = []
        for region, inputs in pairs:
            gaps.append(region.input_gap(inputs))
            if not gaps[-1]:
                break
        if min(gaps) > MOST_INPUT_NOISE:
            site.learn(Fact.GETS_OTHER_INPUTS)
            return None
        pair = pairs[gaps.index(min(gaps))]
        pair[0].learn_input_noise(min(gaps))
        return pair

    def _prepare(self, key: Hashable, region: Region, kwargs: dict[str, Any]) -> None:
        """Pair a call with `region`. Note state that changed since the node's backward began as the engine's own."""
        call = _call(region)
        call.is_without_grad = not torch.is_grad_enabled()
        call.kwargs = {name: kwargs[name] for name in call.kwargs}
        self.paired.add(key)
        safety_net.note_covered()
        earlier, self._at_node = self._at_node, None
        if earlier is not None:
            now = self._changes(region)
            moved = [
                change
                for key, change in now.items()
                if key not in earlier or not change.now_is(earlier[key].now)
            ]
            self._note_engines(region, moved + [change for key, change in earlier.items() if key not in now])

    def _changes(self, region: Region) -> dict[Label, Change]:
        return {item.path.key: item for item in self.policy.shield(without_traps, region.state.changes) or ()}

    def _note_engines(self, region: Region, changes: list[Change]) -> None:
        region.site.engine_owned.update(
            change.path.pattern for change in changes if change.path.aspect not in _NOT_ENGINES
        )

    def tell_unchecked(self, why: str) -> None:
        """Report that the passes are not compared, at most once for each application of the Function."""
        if self._is_told:
            return
        self._is_told = True
        self.policy.on_engine_event(
            Unchecked(self.dialect.name, why, frames.places(self._stack, "applied here"))
        )


def _call(region: Region) -> ForeignCall:
    return cast(ForeignCall, region.call)

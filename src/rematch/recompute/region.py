"""One checkpointed call, from its forward until backward has no more use for it."""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rematch._torch import autograd, distributed, threadstate
from rematch._torch.tensors import is_weight, local, storage_id
from rematch.recompute import decisions, fingerprint, frames, rounding
from rematch.recompute.call import Call
from rematch.recompute.decisions import Playback
from rematch.recompute.difference import Comparison
from rematch.recompute.digest import Digest, digest
from rematch.recompute.fingerprint import Fingerprint
from rematch.recompute.saved import PassRecord, Recorder, may_be_unfilled
from rematch.recompute.site import Conditions, Fact, Site
from rematch.recompute.writes import Write
from rematch.state import observer
from rematch.state.capture import State
from rematch.state.change import MISSING, Change, Label, Path, Root
from rematch.state.containers import leaves
from rematch.state.kinds import detached
from rematch.state.kinds.copies import SMALL
from rematch.state.search import bounds
from rematch.state.search.walk import Feature
from rematch.state.watchlist import Depth

MOST_INPUT_NOISE = 0.05  # about what 8 bits cost; more is no longer rounding
SPENT_FOR = 8
_EMPTY: Any = MappingProxyType({})
_NOISE_GAIN = 16  # how much a region's ops may magnify the rounding of its inputs


class _Thread(threading.local):
    recomputing: Region | None = None
    forward: Region | None = None  # the innermost whose forward is running

    def __init__(self) -> None:
        self.signal_holds: list[Callable[[], None]] = []  # released when the policy has answered


running = _Thread()


def is_recomputing() -> bool:
    """Whether this thread is inside the recomputation of a region that rematch covers."""
    return running.recomputing is not None


_clock = itertools.count()


def started() -> int:
    """When the outermost region that this thread is inside of began; outside any, the present."""
    outer = running.recomputing or running.forward
    return next(_clock) if outer is None else outer.started


def now() -> int:
    return next(_clock)


class CtxTensor(NamedTuple):
    """A tensor that the forward wrote and that a Function keeps on `ctx`, with what the forward left in it."""

    tensor: Tensor
    path: Path
    values: Digest


class Region:
    """One call, the state that its forward found, and what that forward saved and wrote.

    - `expected` is None until the forward ends, or asks for a recomputation itself.
    - From then on a region holds no activation and none of its positional inputs.
    - The engine's backward node owns it, so it lives exactly as long as the call's graph.
    - Most attributes keep their class's default in a healthy call, so making a region costs little.
    """

    # Set before the forward.
    state: State
    checked = False  # all of its saved tensors are compared, and not just the witnesses
    located = False  # the source line of each saved tensor is noted
    is_short = False  # it is still on `policies/short_path.py`
    reseeds_rnns = autocast_cache = False
    in_forward_mode = False  # of automatic differentiation
    collectives: distributed.Counts = ()  # those issued before it
    input_prints: Sequence[Fingerprint | None] = ()
    input_attributes: detached.Attributes = (
        _EMPTY  # an engine whose forward has no grad drops these with `detach`
    )
    _strides: Sequence[tuple[int, ...]] = ()
    _autocast_dtypes: Sequence[torch.dtype] = ()
    _observation: observer.Observation | None = None
    _pinned: ExitStack | None = None

    # Set when the forward ends.
    in_forward = True
    expected: PassRecord | None = None
    writes: Mapping[Label, Write] = _EMPTY  # the forward's, by their path's key
    ctx_tensors: Sequence[CtxTensor] = ()
    keeps_activations_on_ctx = False
    modules_run: set[int] | None = None  # None if the forward was not observed

    # Set in backward, by the engine and by the diagnosis.
    unpacking = -1  # which saved tensor backward asked for
    on_unpack: Mapping[int, Callable[[], Any]] = _EMPTY  # what to do if backward takes these saved tensors
    refusal: Exception | None = None  # what the engine raised about an overwritten input,
    refused_inputs: Sequence[Change] = ()  # and which inputs those are
    recomputed: PassRecord | None = None  # of the latest recomputation, if that overwrote a saved tensor,
    recomputed_from: Sequence[Any] = ()  # and its inputs, which the engine holds too
    changed_at: Mapping[Label, tuple[frames.Line, frames.Line | None]] = (
        _EMPTY  # by a user's and a library's line
    )

    def __init__(
        self, call: Call, site: Site, module_ref: weakref.ref[nn.Module] | None, recorder: Recorder
    ) -> None:
        self.call, self.site, self.module_ref, self.recorder = call, site, module_ref, recorder
        self.tape, self.first_node = decisions.DecisionTape(call), autograd.nodes_made()
        self.stack, self._outer = site.stack, running.forward
        outer = running.recomputing or running.forward
        self.outermost_stack: frames.Stack = self.stack if outer is None else outer.outermost_stack
        # Nested regions share the outermost one's, so that all their passes agree on what is converted.
        self.started: int = next(_clock) if outer is None else outer.started
        self._threads = threading.get_ident(), torch.get_num_threads()

    @classmethod
    def of_state(
        cls, call: Call, site: Site, state: State, module: nn.Module | None, checked: bool, located: bool
    ) -> Region:
        has_grad = call.traits.forward_has_grad
        is_quick = has_grad and not (checked or located or Fact.RECOMPUTES_IN_FORWARD in site.facts)
        is_early = may_be_unfilled if checked and has_grad else None
        recorder = Recorder(checked, located, is_early, site.witnesses.routine if is_quick else None)
        if located:
            site.stack = call.stack()
        region = cls(call, site, None if module is None else weakref.ref(module), recorder)
        region.state, region.checked, region.located = state, checked, located
        region.collectives, region.autocast_cache = (
            distributed.collectives_issued(),
            threadstate.autocast_cache_in_use(),
        )
        region.in_forward_mode = autograd.is_forward_mode_on()
        region._strides = _strides(call.args) if checked else ()
        if not has_grad:
            region.input_attributes = detached.attributes(call.args)
            # Only the outputs will be seen, and those may be float32 although the products were not.
            region._autocast_dtypes = [dtype for dtype, _ in threadstate.autocast_by_device().values()]
        return region

    @property
    def module(self) -> nn.Module | None:
        return self.stack.module if self.module_ref is None else self.module_ref()

    @property
    def is_pinned(self) -> bool:
        return self._pinned is not None

    def pin_scripts(self) -> None:
        """Keep TorchScript from optimising anything in any of the region's passes."""
        self._pinned = ExitStack()
        self._pinned.enter_context(torch.jit.optimized_execution(False))

    def open_forward(self) -> None:
        if self.checked or self.call.traits.rebuilds_inputs:
            self.input_prints = fingerprint.fingerprints(_floats(self.call.args))
        running.forward = self
        decisions.thread.tapes += (self.tape,)

    def _end_taping(self) -> None:
        decisions.thread.tapes = tuple(tape for tape in decisions.thread.tapes if tape is not self.tape)

    def observe(self, is_narrow: bool) -> None:
        observation = observer.Observation(self.state, is_narrow)
        self._observation = observation if observer.start(observation) else None

    def close_forward(self) -> None:
        """Let go of what the forward needed, whether or not it completed."""
        self.in_forward = False
        # An older torch ends a forward that raised only when its error is freed, which may be inside another.
        while running.forward is not None and not running.forward.in_forward:
            running.forward = running.forward._outer
        self._outer = None
        self._end_taping()
        self.recorder.clear()
        if self._pinned is not None:
            self._pinned.close()
        if self._observation is not None:
            observer.stop(self._observation)
            self._observation = None

    def take_stock(self, output: Any, needs_digest: Callable[[Change], bool]) -> None:
        """Note what the forward has saved and written: at its end, or so far."""
        observation = self._observation
        if not self.in_forward:
            self._end_taping()
            if observation is not None:
                observer.stop(observation)
        if self.tape.fault is not None:
            raise self.tape.fault
        if distributed.collectives_issued() != self.collectives:
            self.site.learn(Fact.FORWARD_COMMUNICATES)
        if not self.in_forward:
            self.state.end_forward()
        changes = self.state.changes(with_ambient=self.checked)
        self.writes = {change.path.key: Write.of(change, needs_digest(change)) for change in changes}
        if not self.in_forward and observation is not None:
            self._learn(observation, changes)
        elif not self.in_forward and any(
            change.in_tensor and change.path.pattern not in self.site.tried for change in changes
        ):
            nodes = autograd.nodes_from(
                [tensor.grad_fn for tensor in self.recorder.unwritten()], self.first_node
            )
            self._note_contexts(
                [node for node in nodes if isinstance(node, autograd.FunctionContext)], changes
            )
        has_grad = self.call.traits.forward_has_grad
        if not has_grad:
            record_output(self.recorder, output)
            self.recorder.waits_for_device = Feature.SIDE_STREAM in self.state.features
        self.expected = self.recorder.of_forward(
            self.site.witnesses if has_grad else None,
            {id(change.now) for change in changes if change.unannounced},
            self.state.tensor_paths() if self.checked else {},
        )
        if self.checked:
            paths = {at: saved.path for at, saved in self.expected.details.items() if saved.path}
            read = (
                at
                for at, path in paths.items()
                if path.root is not Root.ARGUMENT and path.key not in self.writes
            )
            self.expected.given = frozenset(read)

    def _learn(self, observation: observer.Observation, changes: list[Change]) -> None:
        if observation.fault is not None:
            raise observation.fault
        if observation.is_complete:
            self.modules_run = self.site.modules_run = observation.modules
            # A closure over a list of layers reaches them all. The region is named for the one that it runs.
            if self.module_ref is not None and id(self.module_ref()) not in observation.modules:
                self.module_ref = observation.first_called or self.module_ref
            if not observation.is_narrow:
                reached = sum(map(len, self.state.modules))
                is_wide = reached > max(bounds.MANY_MODULES, 4 * len(observation.modules))
                self.site.watchlist.idle_modules = reached - len(observation.modules) if is_wide else 0
        self._note_contexts(observation.take_contexts(), changes)

    def _note_contexts(self, contexts: Iterable[Any], changes: list[Change]) -> None:
        """Tensors that Functions keep as plain attributes of `ctx` are replaced by no recomputation."""
        values = [value for context in contexts for value in vars(context).values()]
        values += [item for value in values if type(value) in (tuple, list) for item in value]
        if kept := [value for value in values if isinstance(value, Tensor)]:
            with threadstate.Unobserved():
                storages = set(map(storage_id, kept))
                known = set(map(storage_id, self.state.tensors()))
                self.keeps_activations_on_ctx = any(
                    map(_is_large, (t for t in kept if storage_id(t) not in known))
                )
                refilled = [
                    change for change in changes if change.in_tensor and storage_id(change.now) in storages
                ]
            self.ctx_tensors = [CtxTensor(change.now, change.path, digest(change.now)) for change in refilled]
            if self.ctx_tensors:
                self.site.learn(Fact.REFILLS_CTX)

    def kernel_rounding(self) -> Callable[[], float]:
        """A function for the distance that another kernel, or rounded inputs, could give. It holds no state."""
        forms, site, casts = self.expected.forms if self.expected else [], self.site, self._autocast_dtypes
        convolves = Feature.CONVOLUTION in self.state.features
        return lambda: max(
            rounding.of_a_kernel({*casts, *(form[1] for form in forms)}, convolves),
            _NOISE_GAIN * site.input_noise,
        )

    def comparison(
        self, saves: PassRecord, conditions: Conditions, playback: Playback | None = None
    ) -> Comparison:
        expected, call = self.expected or PassRecord(), self.call
        cut_short = not conditions.to_end and call.stops_after is not None
        ignored = self.site.witnesses.scratch(expected.forms)
        return Comparison(expected, saves, ignored, cut_short, self.site.rounding, playback, call.is_unused)

    def runs_elsewhere(self, args: Sequence[Any]) -> bool:
        """Whether this pass has another thread, other helpers or inputs laid out otherwise than the forward had."""
        is_moved = self._threads != (threading.get_ident(), torch.get_num_threads())
        return is_moved or (bool(self._strides) and self._strides != _strides(args))

    def input_gap(self, args: Sequence[Any]) -> float:
        """How far these inputs are from the forward's, apart from those in the very same memory."""
        given = _floats(args)
        if len(given) != len(self.input_prints) or self.refused_inputs:
            return 0.0
        with threadstate.Unobserved(), threadstate.without_autocast():
            stored = {_memory(arg) for arg in self.call.args if isinstance(arg, Tensor)}
            prints = [
                found
                for tensor, first in zip(given, self.input_prints, strict=True)
                if first is not None and _memory(tensor) not in stored
                for found in (first, fingerprint.take(tensor, first))
            ]
        return _widest(prints)

    def output_gap(self, values: Sequence[Any]) -> float:
        """How far these are from the outputs of a forward without grad."""
        saves, given = (
            self.expected or PassRecord(),
            [tensor for tensor in values if isinstance(tensor, Tensor)],
        )
        if not saves.prints or saves.forms != [(tensor.shape, tensor.dtype) for tensor in given]:
            return math.inf
        with threadstate.Unobserved(), threadstate.without_autocast():
            prints = [
                each
                for at, found in saves.prints.items()
                for each in (found, fingerprint.take(given[at], found))
            ]
        return _widest(prints)

    def learn_input_noise(self, gap: float) -> bool:
        """A hook or an engine may hand back the inputs rounded. Return whether they are more so than was known."""
        if not self.site.input_noise < gap <= MOST_INPUT_NOISE:
            return False
        self.site.input_noise = gap
        earned = rounding.Rounding(
            "the rounding of its inputs", 0, _NOISE_GAIN * gap, math.inf, _NOISE_GAIN * gap
        )
        self.site.tolerate(earned)
        return True

    def counterpart(self, change: Change) -> Write | None:
        """The forward's write to the same place, or to the container or object that holds it."""
        key = change.path.key
        if (found := self.writes.get(key)) is None and change.path.is_item and change.then is MISSING:
            added = (
                write for other, write in self.writes.items() if other[:-1] == key[:-1] and write.is_first_use
            )
            found = next(added, None)
        owners = (self.writes.get(key[:length]) for length in range(len(key) - 1, 0, -1))
        return found or next((write for write in owners if write is not None and write.is_first_use), None)

    def note_refusal(self, error: Exception) -> bool:
        """Note which positional tensors the engine refused. False if none of them has changed."""
        inputs = set(map(id, self.call.args))
        self.refused_inputs = [
            change for change in self.state.changes() if change.in_tensor and id(change.now) in inputs
        ]
        self.refusal = error.with_traceback(None) if self.refused_inputs else None
        return self.refusal is not None

    def forget_state(self) -> None:
        """From now on it is recomputed as the engine would, and still compared."""
        self.state, self.writes, self.ctx_tensors = State(self.site.watchlist, Depth.QUICK), {}, []
        self.is_short = False
        self.tape.decisions.clear()


class Recomputations:
    """Counts each site's backward passes, and ends the state of regions that backward is done with.

    A region whose graph was only partly used by backward stays alive, and may keep itself alive through the state
    that it holds. So it gives that state up, `SPENT_FOR` backward passes after the one that freed its graph.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._backward, self._backwards = -1, 0
        self._spent: deque[tuple[int, weakref.ref[Region]]] = deque()

    def count(self, region: Region) -> None:
        if region.in_forward:
            return
        site, backward = region.site, autograd.backward_id()
        if backward != site.last_backward or backward < 0:
            site.last_backward, site.backwards = backward, site.backwards + 1
        if not region.call.traits.forward_has_grad:
            return
        with self._lock:
            if backward != self._backward:
                self._backward, self._backwards = backward, self._backwards + 1
                while self._spent and self._spent[0][0] + SPENT_FOR < self._backwards:
                    if (old := self._spent.popleft()[1]()) is not None:
                        old.forget_state()
            if backward >= 0 and not autograd.keeps_graph():
                self._spent.append((self._backwards, weakref.ref(region)))


def record_output(recorder: Recorder, output: Any) -> None:
    """A forward without grad saves nothing, so its outputs stand for what it computed."""
    for value in leaves(output):
        if isinstance(value, Tensor) and not value.is_inference():
            recorder.add(value)


def _widest(pairs: list[Fingerprint | None]) -> float:
    """The largest distance between a fingerprint at an even place and the next."""
    fetched = fingerprint.fetch(pairs)
    return max((gap.size for gap in map(fingerprint.gap, fetched[::2], fetched[1::2])), default=0.0)


def _strides(args: Sequence[Any]) -> list[tuple[int, ...]]:
    with threadstate.Unobserved():
        return [dense.stride() for dense in map(local, _floats(args)) if dense is not None]


def _memory(tensor: Tensor) -> tuple[int, int]:
    dense = local(tensor)
    return storage_id(tensor), 0 if dense is None else int(dense.storage_offset())


def _floats(args: Sequence[Any]) -> list[Tensor]:
    return [arg for arg in args if isinstance(arg, Tensor) and arg.is_floating_point()]


def _is_large(tensor: Tensor) -> bool:
    dense = local(tensor)
    return dense is not None and not is_weight(tensor) and dense.nbytes > SMALL

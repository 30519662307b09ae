"""One checkpointed call, from its forward until backward has no more use for it."""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rematch._torch import autograd, compiler, devices, distributed, threadstate
from rematch._torch.tensors import is_weight, local, storage_id
from rematch.recompute import decisions, fingerprint, frames, rounding
from rematch.recompute.call import Call
from rematch.recompute.digest import Digest, digest
from rematch.recompute.fingerprint import Fingerprint
from rematch.recompute.saved import Recorder, Saves, may_be_unfilled
from rematch.recompute.site import Habit, Site
from rematch.recompute.writes import Write
from rematch.state import observer
from rematch.state.capture import State
from rematch.state.change import MISSING, Change, Label, Path, Root
from rematch.state.kinds import detached
from rematch.state.kinds.copies import SMALL
from rematch.state.search import bounds
from rematch.state.search.walk import Sighting
from rematch.state.watchlist import Depth

MOST_INPUT_NOISE = 0.05  # about what 8 bits cost; more is no longer rounding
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


class Kept(NamedTuple):
    """A tensor that the forward wrote and that a Function keeps on `ctx`, with what the forward left in it."""

    tensor: Tensor
    path: Path
    values: Digest


class Region:
    """A call, the state that its forward found, and what that forward saved and wrote.

    `expected` is None until the forward ends, or asks for a recomputation itself. From then on a region holds
    no activation. The engine's backward node owns it, so it lives as long as the call's graph.
    """

    def __init__(
        self, call: Call, site: Site, state: State, module: nn.Module | None, checked: bool, located: bool
    ) -> None:
        """A `checked` call has all of its saved tensors compared. A `located` one notes the line of each."""
        self.call, self.site, self.state, self.checked, self.located = call, site, state, checked, located
        self._module = None if module is None else weakref.ref(module)
        self.in_forward = True
        self.expected: Saves | None = None
        self.writes: dict[Label, Write] = {}  # the forward's, by their path's key
        self.recomputed: Saves | None = None  # of the latest recomputation, if that overwrote a saved tensor
        self.recomputed_from: Sequence[Any] = ()  # and its inputs then, which the engine holds too
        self.kept: list[Kept] = []
        self.tape = decisions.DecisionTape(partial(_inputs, call))
        self.input_prints: list[Fingerprint | None] = []  # in a checked call
        # An engine whose forward has no grad detaches the inputs, which drops what Python has hung on them.
        self.input_attributes = {} if call.traits.forward_has_grad else detached.attributes(call.args)
        self.keeps_activations_on_ctx = self.reseeds_rnns = False
        self.modules_run: set[int] | None = None  # None if the forward was not observed
        self.changed_at: dict[Hashable, frames.Line] = {}  # the user's line that changed each suspect
        self.changed_by: dict[
            Hashable, frames.Line
        ] = {}  # or a library's, inside the call that ran the forward
        self.unpacking = -1  # which saved tensor backward asked for
        self.on_unpack: dict[int, Callable[[], Any]] = {}  # what to do if backward takes these saved tensors
        self.refused_inputs: list[Change] = []  # positional tensors that the engine found overwritten
        self.refusal: Exception | None = None  # and what it raised
        has_grad = call.traits.forward_has_grad
        is_quick = has_grad and not (checked or located or Habit.RECOMPUTES_IN_FORWARD in site.habits)
        is_early = may_be_unfilled if checked and has_grad else None
        self.recorder = Recorder(checked, located, is_early, site.witnesses.routine if is_quick else None)
        if located:
            site.stack = call.stack()
        self.stack, outer = site.stack, running.recomputing or running.forward
        self.outermost_stack: frames.Stack = self.stack if outer is None else outer.outermost_stack
        self.autocast_cache = threadstate.autocast_cache_in_use()
        # Nested regions share the outermost one's, so that all their passes go by the same decisions.
        self.started = started()
        self.first_node = autograd.nodes_made()
        self.collectives = distributed.collectives_issued()
        self._observation: observer.Observation | None = None
        self.graphs = 0  # how many dynamo had compiled when the forward ended
        self._threads, self._strides = _threads(), _strides(call.args) if checked else []
        # Without grad only the outputs are seen, and those may be float32 although the products were not.
        self._autocast_dtypes = (
            [] if has_grad else [dtype for dtype, _ in threadstate.autocast_by_device().values()]
        )
        self._outer = running.forward
        self._pinned: ExitStack | None = None

    @property
    def module(self) -> nn.Module | None:
        return self.stack.module if self._module is None else self._module()

    @property
    def is_pinned(self) -> bool:
        return self._pinned is not None

    def open_forward(self, pin_scripts: bool, reseeds_rnns: bool) -> None:
        """With `pin_scripts`, TorchScript optimises nothing in any of the region's passes."""
        if self.checked or self.call.traits.rebuilds_inputs:
            self.input_prints = fingerprint.fingerprints(_floats(self.call.args))
        self.reseeds_rnns = reseeds_rnns
        if reseeds_rnns and Sighting.RNN_DROPOUT in self.state.sighted:
            devices.reseed_rnn_dropout()
        running.forward = self
        decisions.begin_taping(self.tape)
        if pin_scripts:
            self._pinned = ExitStack()
            self._pinned.enter_context(torch.jit.optimized_execution(False))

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
        decisions.end_taping(self.tape)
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
            decisions.end_taping(self.tape)
            if observation is not None:
                observer.stop(observation)
        if self.tape.fault is not None:
            raise self.tape.fault
        if distributed.collectives_issued() != self.collectives:
            self.site.habits.add(Habit.FORWARD_COMMUNICATES)
        if not self.in_forward:
            self.state.end_forward()
        if Sighting.COMPILED in self.state.sighted:
            self.graphs = compiler.graphs_made()
        changes = self.state.changes(ambient=self.checked)
        self.writes = {one.path.key: Write.of(one, needs_digest(one)) for one in changes}
        if not self.in_forward and observation is not None:
            self._learn(observation, changes)
        elif not self.in_forward and any(
            one.in_tensor and one.path.pattern not in self.site.tried for one in changes
        ):
            nodes = autograd.nodes_from([one.grad_fn for one in self.recorder.unwritten()], self.first_node)
            self._note_contexts(
                [node for node in nodes if isinstance(node, autograd.FunctionContext)], changes
            )
        has_grad = self.call.traits.forward_has_grad
        if not has_grad:
            record_output(self.recorder, output)
            self.recorder.waits_for_device = Sighting.SIDE_STREAM in self.state.sighted
        self.expected = self.recorder.of_forward(
            self.site.witnesses if has_grad else None,
            {id(one.now) for one in changes if one.unannounced},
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
                refilled = [one for one in changes if one.in_tensor and storage_id(one.now) in storages]
            self.kept = [Kept(one.now, one.path, digest(one.now)) for one in refilled]
            if self.kept:
                self.site.habits.add(Habit.REFILLS_CTX)

    def kernel_rounding(self) -> Callable[[], float]:
        """A function for the distance that another kernel, or rounded inputs, could give. It holds no state."""
        forms, site, casts = self.expected.forms if self.expected else [], self.site, self._autocast_dtypes
        convolves = Sighting.CONVOLUTION in self.state.sighted
        return lambda: max(
            rounding.of_a_kernel({*casts, *(form[1] for form in forms)}, convolves),
            _NOISE_GAIN * site.input_noise,
        )

    def runs_elsewhere(self, args: Sequence[Any]) -> bool:
        """Whether this pass has another thread, other helpers or inputs laid out otherwise than the forward had."""
        return self._threads != _threads() or self._strides not in ([], _strides(args))

    def input_gap(self, args: Sequence[Any]) -> float:
        """How far these inputs are from the forward's, apart from those in the very same memory."""
        given = _floats(args)
        if len(given) != len(self.input_prints) or self.refused_inputs:
            return 0.0
        with threadstate.Unobserved(), threadstate.without_autocast():
            stored = {_memory(one) for one in self.call.args if isinstance(one, Tensor)}
            prints = [
                each
                for one, first in zip(given, self.input_prints, strict=True)
                if first is not None and _memory(one) not in stored
                for each in (first, fingerprint.take(one, first))
            ]
        return _widest(prints)

    def output_gap(self, values: Sequence[Any]) -> float:
        """How far these are from the outputs of a forward without grad."""
        saves, given = self.expected or Saves(), [one for one in values if isinstance(one, Tensor)]
        if not saves.prints or saves.forms != [(one.shape, one.dtype) for one in given]:
            return math.inf
        with threadstate.Unobserved(), threadstate.without_autocast():
            prints = [
                each for at, one in saves.prints.items() for each in (one, fingerprint.take(given[at], one))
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
        self.site.rounding = earned.widened(self.site.rounding)
        return True

    def counterpart(self, change: Change) -> Write | None:
        """The forward's write to the same place, or to the container or object that holds it."""
        key = change.path.key
        if (found := self.writes.get(key)) is None and change.path.is_item and change.then is MISSING:
            added = (one for other, one in self.writes.items() if other[:-1] == key[:-1] and one.is_first_use)
            found = next(added, None)
        owners = (self.writes.get(key[:length]) for length in range(len(key) - 1, 0, -1))
        return found or next((one for one in owners if one is not None and one.is_first_use), None)

    def note_refusal(self, error: Exception) -> bool:
        """Note which positional tensors the engine refused. False if none of them has changed."""
        inputs = set(map(id, self.call.args))
        self.refused_inputs = [one for one in self.state.changes() if one.in_tensor and id(one.now) in inputs]
        self.refusal = error.with_traceback(None) if self.refused_inputs else None
        return self.refusal is not None

    def forget_state(self) -> None:
        """From now on it is recomputed as the engine would, and still compared."""
        self.state, self.writes, self.kept = State(self.site.watchlist, Depth.QUICK), {}, []
        self.state.parts = []
        self.tape.decisions.clear()


def record_output(recorder: Recorder, output: Any) -> None:
    """A forward without grad saves nothing, so its outputs stand for what it computed."""
    if isinstance(output, tuple | list | dict):
        for value in dict.values(output) if isinstance(output, dict) else output:
            record_output(recorder, value)
    elif isinstance(output, Tensor) and not output.is_inference():
        recorder.add(output)


def _widest(pairs: list[Fingerprint | None]) -> float:
    """The largest distance between a fingerprint at an even place and the next."""
    fetched = fingerprint.fetch(pairs)
    return max((gap.size for gap in map(fingerprint.gap, fetched[::2], fetched[1::2])), default=0.0)


def _threads() -> tuple[int, int]:
    return threading.get_ident(), torch.get_num_threads()


def _strides(args: Sequence[Any]) -> list[tuple[int, ...]]:
    with threadstate.Unobserved():
        return [dense.stride() for dense in map(local, _floats(args)) if dense is not None]


def _memory(tensor: Tensor) -> tuple[int, int]:
    dense = local(tensor)
    return storage_id(tensor), 0 if dense is None else int(dense.storage_offset())


def _inputs(call: Call) -> list[Any]:
    return [*call.args, *call.kwargs.values()]


def _floats(args: Sequence[Any]) -> list[Tensor]:
    return [one for one in args if isinstance(one, Tensor) and one.is_floating_point()]


def _is_large(tensor: Tensor) -> bool:
    dense = local(tensor)
    return dense is not None and not is_weight(tensor) and dense.nbytes > SMALL

"""All kinds of state for one call, captured together. A new kind joins the list in `State.__init__`."""

from __future__ import annotations

import functools
import gc
import threading
import types
import weakref
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from rematch._torch.checkpointing import Call
from rematch._torch.modules import children
from rematch._torch.threadstate import FUNCTION_MODES, Unobserved, is_observer
from rematch.state.change import Change, Path, Root, Snapshot
from rematch.state.kinds import patches, streams, values
from rematch.state.kinds.context import ContextVariables, ThreadLocals
from rematch.state.kinds.dispatch import Dispatch
from rematch.state.kinds.modes import Modes
from rematch.state.kinds.references import Detached, References
from rematch.state.kinds.settings import Settings
from rematch.state.kinds.tensors import Inputs, Tensors
from rematch.state.search import bounds, walk
from rematch.state.search.reach import Reach

MOST_CACHED = 8192

# A search from the same roots finds the same places, so its result is reused while nothing there changes.
# An entry ends with its roots. One that holds a root itself ends with the user's `gc.collect()`, or once
# it has gone unused between two full collections: a dropped model is never kept alive from here.
_cache: dict[Hashable, tuple[Reach, list[Any]]] = {}
_restless: set[Hashable] = set()


def forget() -> None:
    for known in (_cache, _restless, walk.visitor_names):
        known.clear()
    if _before_collection in gc.callbacks:
        gc.callbacks.remove(_before_collection)


def _before_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "start" and info["generation"] == 2:
        is_automatic = gc.isenabled() and gc.get_count()[0] > gc.get_threshold()[0]
        for key, (reach, _) in list(_cache.items()):
            if not (is_automatic and reach.is_used):
                _cache.pop(key, None)
            reach.is_used = False
        walk.visitor_names.clear()


def _lasting(root: Any) -> Any:
    """Functions are often made anew for each call, but their code is not."""
    return root.__code__ if type(root) is types.FunctionType and not walk.is_decorated(root) else root


def _reach(roots: list[tuple[Any, Path]], thorough: bool) -> Reach:
    key = tuple([id(_lasting(root)) for root, _ in roots])
    known = _cache.get(key)
    if known and known[0].references.is_current() and (not thorough or known[0].definitions.is_current()):
        known[0].is_used = True
        return known[0]
    if len(_cache) >= MOST_CACHED or len(_restless) >= MOST_CACHED * 16:
        forget()
    if known:
        _restless.update(known[0].references.stale())
    if _before_collection not in gc.callbacks:
        gc.callbacks.append(_before_collection)
    reach, evict = Reach(roots, _restless), functools.partial(_cache.pop, key)
    reach.follows_change = known is not None
    _cache[key] = (reach, [weakref.ref(_lasting(root), evict) for root, _ in roots])
    return reach


def _search(handed: Handed, thorough: bool) -> Reach:
    """Go on from the call's roots. A place that changes between calls may lead to more of them."""
    done: set[Any] = set()
    while True:
        roots = len(handed.roots)
        reach = _reach(handed.roots, thorough)
        for mark, visit in reach.each_call.items():
            if mark not in done:
                done.add(mark)
                visit(handed)
        handed.finish()
        if len(handed.roots) == roots:
            return reach


class Handed(walk.Walk):
    """What one call was handed, and through that the place in the program that made the call."""

    def __init__(self, call: Call, args: list[Any] | None = None) -> None:
        super().__init__()
        self.call = call
        with Unobserved():
            self.add_call(call.fn, call.args if args is None else args, call.kwargs)
            for mode in FUNCTION_MODES.read() if FUNCTION_MODES.size() else ():
                if not is_observer(mode):
                    self.push(mode, Path(Root.AMBIENT, type(mode).__name__))
            self.finish()

    def first_module(self) -> nn.Module | None:
        return next((root for root, _ in self.roots if isinstance(root, nn.Module)), None)

    def anchors(self) -> list[Any]:
        """The lasting objects that tell this call's site from others: its first code and first module."""
        anchors: list[Any] = [root.__code__ for root, _ in self.roots if type(root) is types.FunctionType][:2]
        module = self.first_module()
        while type(module) in (nn.Sequential, nn.ModuleList) and module:  # Slicing makes these anew.
            module = next(iter(children(module).values()))
        return anchors if module is None else [*anchors, module]


class State:
    """A thorough snapshot also compares contents, library functions and the global random streams."""

    def __init__(self, handed: Handed, thorough: bool, known_streams: list[streams.Stream]) -> None:
        call, self.dispatch = handed.call, Dispatch()
        with Unobserved():
            reach = _search(handed, thorough)
            parts: list[Snapshot] = [Settings(), Modes(), ContextVariables(), reach.references]
            if handed.references.is_needed():
                parts.append(handed.references)
            parts += [Tensors(found.tensors, thorough) for found in (reach, handed) if found.tensors.all]
            if found_values := values.REGISTERED + reach.arrays + handed.arrays:
                parts.append(values.Values(found_values))
            if handed.locals:
                parts.append(ThreadLocals(handed.locals))
            if handed.inputs:
                parts.append(Inputs(handed.inputs))
            self.definitions = (reach.definitions, patches.functional()) if thorough else ()
            parts += self.definitions
            sources = reach.streams + handed.streams + known_streams
            sources += streams.torch_streams(call.preserves_rng, lambda: _has_gpu_argument(call))
            # With no other thread about, a global stream that moves during the forward was drawn from by it.
            if thorough and threading.active_count() == 1:
                sources += streams.global_streams()
            sources = [one for one in sources if id(one.source) not in bounds.excluded]
            self.streams = streams.Streams(sources) if sources else None
        self.parts = parts if self.streams is None else [*parts, self.streams]
        self.compiled, self.zero3 = reach.compiled or handed.compiled, reach.zero3 or handed.zero3
        self.is_reconfigured, reach.follows_change = reach.follows_change, False
        self.scripted = reach.scripted or handed.scripted
        self.reads_grad_mode, self.sharded = reach.reads_grad_mode, reach.sharded
        self.consumables = reach.consumables + handed.consumables
        self.variables = handed.variables
        self.indexes = (reach.tensors, handed.tensors)

    def end_forward(self) -> list[streams.Stream]:
        """Return the random streams that the forward drew from. Only those are watched from now on."""
        if self.streams is None:
            return []
        with Unobserved():
            self.streams.keep_drawn()
        return [one for one, _ in self.streams.positions]

    def changes(self) -> list[Change]:
        return self.survey(keep_present=False)[0]

    def survey(self, keep_present: bool = True) -> tuple[list[Change], list[Snapshot]]:
        """How the present differs, and snapshots from which the present can be put back.

        A part that has not changed serves as its own present.
        """
        changes, present = self.dispatch.changes(), []
        with Unobserved():
            for part in self.parts:
                found = part.changes()
                if found and part in self.definitions:
                    for change in found:
                        change.unannounced = True
                changes += found
                now = part.again() if keep_present and (found or type(part) in _SCOPED) else part
                if now is not None:
                    present.append(now)
        return changes, present

    def reaches_graph(self) -> bool:
        """Whether the function reads an activation that is not one of its positional inputs."""
        held = (
            value
            for part in self.parts
            if type(part) is References
            for value in part.values + part.cell_values
        )
        return any(type(value) is Detached for value in held) or any(
            not t.is_leaf for i in self.indexes for t in i.all
        )

    def tensor_paths(self) -> dict[int, Path]:
        """Where the region reaches each tensor of its state, by the tensor's id."""
        return {id(t): path for index in self.indexes for t, path in zip(index.all, index.paths, strict=True)}


_SCOPED = (Modes, ContextVariables, Inputs)


def _has_gpu_argument(call: Call) -> bool:
    return any(isinstance(arg, Tensor) and arg.is_cuda for arg in call.args)

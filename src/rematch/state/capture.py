"""All kinds of state for one call, captured together. A new kind joins `State.capture` or `State.add`."""

from __future__ import annotations

import threading
from collections.abc import Container, Iterable, Sequence
from typing import Any

from torch import Tensor

from rematch._torch.settings import read_settings
from rematch._torch.tensors import follow
from rematch._torch.threadstate import DispatchKeys, Unobserved, dispatch_keys
from rematch.state.change import ATOMS, MISSING, Change, Path, Root, Scoped, Snapshot
from rematch.state.kinds import ambient, streams, values
from rematch.state.kinds.ambient import Dispatch, Modes, Settings
from rematch.state.kinds.context import ContextVariables, ThreadLocals
from rematch.state.kinds.references import Detached, References
from rematch.state.kinds.tensors import Inputs, TensorIndex, Tensors
from rematch.state.search import bounds
from rematch.state.search.arguments import ArgumentWalk
from rematch.state.search.cache import Search, search
from rematch.state.search.code import Names
from rematch.state.search.reach import Reach
from rematch.state.search.walk import Feature
from rematch.state.watchlist import Depth, Watchlist

_LEAVES = ATOMS | {type(MISSING), streams.Position, DispatchKeys}


class State:
    """What one call's places held when its forward began, or when the forward first reached them.

    It holds no activation and no copy beyond the budget of `kinds/copies.py`. Taking it changes nothing.
    """

    def __init__(self, watchlist: Watchlist, depth: Depth) -> None:
        self.watchlist, self.depth, self.features = watchlist, depth, Feature.NOTHING
        self.search: Search | None = None  # kept to release its large tensors if the program replaces them
        self.names: list[Names] = []
        self.modules: list[set[int]] = []
        self.indexes: list[TensorIndex] = []
        self.consumables: list[tuple[str, Path]] = []
        self.scripts: list[Any] = []
        self.variables: dict[str, Path] = {}
        self._rarely_watched: list[Snapshot] = []
        self._streams = streams.Streams([])
        self._ambient: list[Snapshot] = []  # dispatch keys, settings and modes
        self._context: ContextVariables | None = None  # joins `parts` once `add` has a reason to compare it
        self.parts: list[Snapshot] = []  # all other kinds

    @classmethod
    def capture(
        cls,
        found: Search,
        watchlist: Watchlist,
        depth: Depth,
        own_streams: Sequence[streams.Stream],
        engine_sets_device: bool,
        engine_sets_autocast: bool,
    ) -> State:
        """Take the snapshot. Call this inside `Unobserved`, which hides rematch's ops from the program's modes."""
        state = cls(watchlist, depth)
        state._ambient = [Dispatch(dispatch_keys()), Settings(read_settings()), Modes(not engine_sets_device)]
        state._context = ContextVariables()
        if values.REGISTERED:
            state.parts.append(values.Values(values.REGISTERED))
        sources = [*own_streams, *watchlist.streams, *streams.trackers()]
        if depth:
            state._add_rarely_watched(ambient.functional())
            # Watch global random streams only if no other thread exists: then any draw is the forward's.
            sources += streams.global_streams() if threading.active_count() == 1 else []
        state._add_streams(sources)
        if not engine_sets_autocast:
            state.parts.append(ambient.Autocast())
        state.add(found)
        return state

    @classmethod
    def of_guards(
        cls,
        watchlist: Watchlist,
        reach: Reach,
        features: Feature,
        switches: tuple[Any, Any],
        guards: list[Snapshot],
    ) -> State:
        """The state of a call that began on the short path, where no mode was active."""
        state = cls(watchlist, Depth.QUICK)
        state._ambient = [Dispatch(switches[0]), Settings(switches[1]), Modes(False, are_empty=True)]
        state.parts, state.names, state.modules, state.features = (
            guards[:],
            [reach.names],
            [reach.modules],
            features,
        )
        state.indexes = [guard.index for guard in guards if isinstance(guard, Tensors)]
        return state

    @property
    def is_plain(self) -> bool:
        """Whether this state has only references and tensors, which the short path's guards can watch."""
        has_more = self.depth or self.consumables or self.scripts or self.variables
        return not has_more and all(isinstance(part, References | Tensors | Inputs) for part in self.parts)

    def lasting_parts(self) -> list[Snapshot]:
        return [part for part in (*self._ambient, *self.parts) if not isinstance(part, Scoped)]

    def add(self, found: Search) -> None:
        """Capture the places that a search found. Call this inside `Unobserved`."""
        arguments, reach, _ = found
        arguments.close()
        self.names.append(reach.names)
        self.modules.append(reach.modules)
        for walk in (reach, arguments):
            if walk.features:
                self.features |= walk.features
            if walk.references.is_needed():
                self.parts.append(walk.references)
            if walk.tensors.all:
                self.indexes.append(walk.tensors)
                self.parts.append(Tensors(walk.tensors, self.depth, self.watchlist))
            if walk.arrays:
                self.parts.append(values.Values(walk.arrays))
            if walk.tables and self.depth:
                self._add_rarely_watched(References.of_plain(walk.tables, bounds.MOST_PLAIN_ITEMS))
            self._add_streams(walk.streams)
            self.consumables += walk.consumables
            self.scripts += walk.scripts
        if arguments.locals:
            self.parts.append(ThreadLocals(arguments.locals))
        if arguments.inputs:
            self.parts.append(Inputs(arguments.inputs))
        if self.depth:
            self._add_rarely_watched(reach.definitions)
        self.variables |= arguments.variables
        # Libraries keep many context variables of their own, so a quick snapshot needs a reason to compare them.
        if self._context is not None and (self.depth or self.variables or self.watchlist.needed):
            self.parts.insert(0, self._context)
            self._context = None

    def add_behind(self, found: Iterable[tuple[Any, Path]], is_deep: bool = True) -> None:
        """Capture the state reachable from values that the first search missed."""
        arguments = ArgumentWalk()
        with Unobserved():
            for value, path in found:
                arguments.push(value, path)
            arguments.finish()
            self.add(search(arguments, bool(self.depth), is_deep, next(iter(self.names), None)))

    def _add_rarely_watched(self, part: Snapshot) -> None:
        self._rarely_watched.append(part)
        self.parts.append(part)

    def _add_streams(self, sources: list[streams.Stream]) -> None:
        if sources:
            self.parts += [self._streams] * (self._streams not in self.parts)
            self._streams.add([stream for stream in sources if id(stream.source) not in bounds.excluded])

    def end_forward(self) -> None:
        """From now on, watch only the random streams that the forward drew from."""
        if self._streams.positions:
            with Unobserved():
                self._streams.keep_drawn()
            known = [stream.source for stream in self.watchlist.streams]
            drawn = [stream for stream, _ in self._streams.positions if streams.is_global(stream.source)]
            self.watchlist.streams += [stream for stream in drawn if stream.source not in known]

    def changes(self, with_ambient: bool = True) -> list[Change]:
        """Unless `with_ambient`, dispatch keys, settings and modes are not looked at."""
        return self.since(self._ambient + self.parts if with_ambient else self.parts)

    def survey(self, wanted: Container[int] = ()) -> tuple[list[Change], list[Snapshot]]:
        """Return the changes since the capture, and snapshots that can restore the current state after a pass.

        An unchanged part is reused as its own current snapshot. `wanted` is for `Tensors.again`.
        """
        with Unobserved():
            found = [(part, changes) for part in self._ambient + self.parts if (changes := part.changes())]
            fresh = {
                part: part.again(wanted) if isinstance(part, Tensors) else part.again() for part, _ in found
            }
        return self._told(found), [fresh.get(part, part) for part in self.lasting_parts()]

    def present_behind(self, changes: Sequence[Change]) -> list[Snapshot]:
        """Snapshot the objects that have replaced the forward's, so that a pass's writes to them can be undone."""
        new = []
        for change in changes:
            if change.is_container:
                old = set(map(id, change.then))
                items = (
                    (item, change.path.item(at)) for at, item in enumerate(change.now) if id(item) not in old
                )
                new += [pair for pair in items if not (type(pair[0]) in ATOMS or isinstance(pair[0], Tensor))]
            elif not (change.in_tensor or type(change.now) in _LEAVES or self.is_output(change.path)):
                new.append((change.now, change.path))
        if not new:
            return []
        beyond = State(self.watchlist, Depth.QUICK)
        beyond.names = self.names[:1]
        beyond.add_behind(new)
        return beyond.lasting_parts()

    def since(self, present: list[Snapshot]) -> list[Change]:
        with Unobserved():
            found = [(part, changes) for part in present if (changes := part.changes())]
        return self._told(found) if found else []

    def _told(self, found: list[tuple[Snapshot, list[Change]]]) -> list[Change]:
        """List each changed place once, except attributes that only a training engine uses.

        Changes that a quick snapshot would miss are noted on the watchlist, so that later calls look for them.
        """
        told: dict[Any, Change] = {}
        for part, changes in found:
            for change in changes:
                if part in self._rarely_watched:
                    self.watchlist.least_depth = Depth.THOROUGH
                elif change.unannounced:
                    self.watchlist.unannounced.add(change.path.pattern)
                if not (change.path.root is Root.MODULE and self._is_engines(change.path)):
                    told.setdefault(change.place or id(change), change)
        return list(told.values())

    def _is_engines(self, path: Path) -> bool:
        name = path.pattern[2]
        return name in self.watchlist.engine_names and not any(
            name in names.mentioned for names in self.names
        )

    def is_output(self, path: Path) -> bool:
        """Whether the region's code writes this place and never reads it."""
        name = (path.parent or path).step if path.is_item else path.step
        return any(names.is_output(path) for names in self.names) and not any(
            name in names.read for names in self.names
        )

    def reads(self, name: object) -> bool:
        return any(name in names.read for names in self.names)

    def assigns(self, name: object) -> bool:
        return any(name in names.assigned for names in self.names)

    def mentions(self, name: object) -> bool:
        return any(name in names.mentioned or name in names.read for names in self.names)

    def activations(self) -> list[Tensor]:
        """The tensors with a graph that the function can read, other than its positional inputs."""
        held = (v for part in self.parts if type(part) is References for v in part.values + part.cell_values)
        found = [follow(value.original) for value in held if type(value) is Detached] + self.tensors()
        return [tensor for tensor in found if tensor is not None and tensor.grad_fn is not None]

    def tensors(self) -> list[Tensor]:
        return [tensor for index in self.indexes for tensor in index.all]

    def tensor_paths(self) -> dict[int, Path]:
        """Where the region reaches each tensor of its state, by the tensor's id."""
        return {id(t): path for index in self.indexes for t, path in zip(index.all, index.paths, strict=True)}

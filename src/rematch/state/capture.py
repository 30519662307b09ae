"""All kinds of state for one call, captured together. A new kind joins the list in `State.__init__`."""

from __future__ import annotations

import threading
from collections.abc import Container, Iterable, Sequence
from typing import Any

from torch import Tensor

from rematch._torch.tensors import follow
from rematch._torch.threadstate import DispatchKeys, Unobserved
from rematch.state.change import ATOMS, MISSING, Change, Path, Root, Snapshot
from rematch.state.kinds import patches, streams, values
from rematch.state.kinds.autocast import Autocast
from rematch.state.kinds.context import ContextVariables, ThreadLocals
from rematch.state.kinds.dispatch import Dispatch
from rematch.state.kinds.modes import Modes
from rematch.state.kinds.references import Detached, References
from rematch.state.kinds.settings import Settings
from rematch.state.kinds.tensors import Inputs, TensorIndex, Tensors
from rematch.state.search import bounds
from rematch.state.search.cache import Search, search
from rematch.state.search.handed import Handed
from rematch.state.search.names import Names
from rematch.state.search.walk import Sighting
from rematch.state.watchlist import Depth, Watchlist

# Leaving the stack of `restore` resets these, or nothing can: they have no present to put back.
_SCOPED = (Autocast, Dispatch, Modes, ContextVariables, Inputs)
_AMBIENT = 3  # the parts that every state starts with
_LEAVES = ATOMS | {type(MISSING), streams.Position, DispatchKeys}


class State:
    """What one call's places held when its forward began, or when the forward first came to them.

    It holds no activation and no copy beyond the budget of `kinds/copies.py`. Taking it changes nothing.
    """

    def __init__(
        self,
        watchlist: Watchlist,
        depth: Depth,
        own_streams: Sequence[streams.Stream] = (),
        watches_device: bool = True,
    ) -> None:
        """Capture what surrounds every call. `add` captures what a search has found."""
        self.watchlist, self.depth, self.sighted = watchlist, depth, Sighting.NOTHING
        self.search: Search | None = None  # kept if it holds large tensors, which it may have to let go of
        self.names: list[Names] = []
        self.modules: list[set[int]] = []
        self.indexes: list[TensorIndex] = []
        self.consumables: list[tuple[str, Path]] = []
        self.scripts: list[Any] = []
        self.variables: dict[str, Path] = {}
        self._rarely_watched: list[Snapshot] = []
        self._streams = streams.Streams([])
        self.parts: list[Snapshot] = [Dispatch(), Settings(), Modes(watches_device)]
        self._context: ContextVariables | None = ContextVariables()
        if values.REGISTERED:
            self.parts.append(values.Values(values.REGISTERED))
        sources = [*own_streams, *watchlist.streams, *streams.trackers()]
        if depth:
            self._add_rarely_watched(patches.functional())
            # With no other thread about, a global stream that moves during the forward was drawn from by it.
            sources += streams.global_streams() if threading.active_count() == 1 else []
        self._add_streams(sources)

    def watch_autocast(self) -> None:
        self.parts.append(Autocast())

    def add(self, found: Search) -> None:
        """Call it inside `Unobserved`."""
        handed, reach, _ = found
        handed.close()
        self.names.append(reach.names)
        self.modules.append(reach.modules)
        for walk in (reach, handed):
            if walk.sighted:
                self.sighted |= walk.sighted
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
        if handed.locals:
            self.parts.append(ThreadLocals(handed.locals))
        if handed.inputs:
            self.parts.append(Inputs(handed.inputs))
        if self.depth:
            self._add_rarely_watched(reach.definitions)
        self.variables |= handed.variables
        # Libraries keep many context variables of their own, so a quick snapshot needs a reason to compare them.
        if self._context is not None and (self.depth or self.variables or self.watchlist.needed):
            self.parts.insert(_AMBIENT, self._context)
            self._context = None

    def add_behind(self, found: Iterable[tuple[Any, Path]], is_deep: bool = True) -> None:
        """Capture what lies behind values that the first search did not come to."""
        handed = Handed()
        with Unobserved():
            for value, path in found:
                handed.push(value, path)
            handed.finish()
            self.add(search(handed, bool(self.depth), is_deep, next(iter(self.names), None)))

    def _add_rarely_watched(self, part: Snapshot) -> None:
        self._rarely_watched.append(part)
        self.parts.append(part)

    def _add_streams(self, sources: list[streams.Stream]) -> None:
        if sources:
            self.parts += [self._streams] * (self._streams not in self.parts)
            self._streams.add([one for one in sources if id(one.source) not in bounds.excluded])

    def end_forward(self) -> None:
        """From now on, watch only the random streams that the forward drew from."""
        if self._streams.positions:
            with Unobserved():
                self._streams.keep_drawn()
            known = [one.source for one in self.watchlist.streams]
            drawn = [one for one, _ in self._streams.positions if streams.is_global(one.source)]
            self.watchlist.streams += [one for one in drawn if one.source not in known]

    def changes(self, ambient: bool = True) -> list[Change]:
        """Without `ambient`, dispatch keys, settings and modes are not looked at."""
        return self.since(self.parts if ambient else self.parts[_AMBIENT:])

    def survey(self, wanted: Container[int] = ()) -> tuple[list[Change], list[Snapshot]]:
        """How the present differs, and snapshots from which the present can be put back.

        A part that has not changed serves as its own present. `wanted` is for `Tensors.again`.
        """
        with Unobserved():
            found = [(part, changes) for part in self.parts if (changes := part.changes())]
            if not found:
                return [], [part for part in self.parts if type(part) not in _SCOPED]
            fresh = {
                id(part): part.again(wanted) if isinstance(part, Tensors) else part.again()
                for part, _ in found
            }
        present = [fresh.get(id(part), part) for part in self.parts if type(part) not in _SCOPED]
        return self._told(found), [part for part in present if part is not None]

    def present_behind(self, changes: Sequence[Change]) -> list[Snapshot]:
        """Snapshots of the objects that have taken the place of those that the forward found."""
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
        beyond.parts, beyond.names, beyond._context = [], self.names[:1], None
        beyond.add_behind(new)
        return [part for part in beyond.parts if type(part) not in _SCOPED]

    def since(self, present: list[Snapshot]) -> list[Change]:
        with Unobserved():
            found = [(part, changes) for part in present if (changes := part.changes())]
        return self._told(found) if found else []

    def _told(self, found: list[tuple[Snapshot, list[Change]]]) -> list[Change]:
        """Each changed place once, without a training engine's own. The watchlist learns of hidden ones."""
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
        return name in self.watchlist.engine_names and not any(name in one.mentioned for one in self.names)

    def is_output(self, path: Path) -> bool:
        """Whether the region's code writes this place and never reads it."""
        name = (path.parent or path).step if path.is_item else path.step
        return any(one.is_output(path) for one in self.names) and not any(
            name in one.read for one in self.names
        )

    def reads(self, name: object) -> bool:
        return any(name in names.read for names in self.names)

    def assigns(self, name: object) -> bool:
        return any(name in one.assigned for one in self.names)

    def mentions(self, name: object) -> bool:
        return any(name in one.mentioned or name in one.read for one in self.names)

    def activations(self) -> list[Tensor]:
        """The tensors with a graph that the function can read, other than its positional inputs."""
        held = (v for part in self.parts if type(part) is References for v in part.values + part.cell_values)
        found = [follow(value.original) for value in held if type(value) is Detached] + self.tensors()
        return [one for one in found if one is not None and one.grad_fn is not None]

    def tensors(self) -> list[Tensor]:
        return [tensor for index in self.indexes for tensor in index.all]

    def tensor_paths(self) -> dict[int, Path]:
        """Where the region reaches each tensor of its state, by the tensor's id."""
        return {id(t): path for index in self.indexes for t, path in zip(index.all, index.paths, strict=True)}

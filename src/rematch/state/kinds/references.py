"""State held by reference: attributes, globals, class attributes, and the items of containers.

A region can reach hundreds of these, and nearly always none has changed. They are therefore kept in
parallel lists, which `map` compares by identity without running a line of Python.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from functools import partial
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not
from types import CellType
from typing import Any, NamedTuple

import torch

from rematch._torch.modules import hooks_made
from rematch._torch.tensors import follow, is_dense, storage_id
from rematch._torch.threadstate import Unobserved
from rematch.state.change import ATOMS, MISSING, Aspect, Change, Path, Root, Snapshot, same
from rematch.state.kinds import copies

_NO_DEFAULT = repeat(MISSING)
_cell_contents = attrgetter("cell_contents")


class Detached:
    """Stands in for a tensor that a snapshot must not simply hold.

    Holding one with a graph would chain each step's graph to the next. Holding a large one costs nothing while
    the program holds it too. After that, its values stay only if they fit the budget or are known to be needed.
    """

    __slots__ = ("__weakref__", "had_grad", "held", "is_needed", "is_released", "original", "values")

    def __init__(self, tensor: torch.Tensor, is_needed: bool) -> None:
        self.original = weakref.ref(tensor, partial(_orphaned, weakref.ref(self)))
        self.values, self.had_grad, self.is_needed = tensor.detach(), tensor.requires_grad, is_needed
        self.held: copies.Reservation | None = None
        self.is_released = False

    @classmethod
    def of(cls, tensor: torch.Tensor, is_needed: bool) -> Detached:
        """Share one stand-in among all regions that read this tensor, so that the budget counts it once."""
        known = _stand_ins.get(id(tensor))
        if known is None or known.original() is not tensor or storage_id(known.values) != storage_id(tensor):
            known = _stand_ins[id(tensor)] = cls(tensor, is_needed)
        known.is_needed |= is_needed
        return known

    def revive(self) -> torch.Tensor:
        if (tensor := follow(self.original)) is not None:
            return tensor
        with torch.enable_grad():
            return self.values.detach().requires_grad_().clone() if self.had_grad else self.values


_stand_ins: weakref.WeakValueDictionary[int, Detached] = weakref.WeakValueDictionary()


def _orphaned(reference: weakref.ref[Detached], _: object) -> None:
    stand_in = reference()
    if stand_in is not None and not stand_in.is_needed:
        with Unobserved():
            if is_dense(stand_in.values) and stand_in.values.nbytes > copies.SMALL:
                stand_in.held = copies.REPLACED.hold(stand_in.values, copy=False)
                stand_in.is_released = stand_in.held is None
                if stand_in.is_released:
                    copies.release(stand_in.values)


class Unkept:
    """Stands in for a tensor's earlier contents, of which no copy was made. The tensor may be freed as usual."""

    __slots__ = ("original",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.original = weakref.ref(tensor)

    def __repr__(self) -> str:
        return "its earlier contents (not kept)"


def _revive(value: Any) -> Any:
    return value.revive() if type(value) is Detached else value


def _is_lost(value: Any) -> bool:
    return type(value) is Unkept or (type(value) is Detached and value.is_released)


def _unchanged(then: Any, now: Any) -> bool:
    return then.original() is now is not None if type(then) in (Detached, Unkept) else same(then, now)


def _change(
    path: Path, then: Any, now: Any, write: Callable[[Any], object], place: Hashable, peek: Callable[[], Any]
) -> Change:
    restore = None if _is_lost(then) else lambda _: write(_revive(then))
    return Change(path, then, now, restore, place, peek)


class Scope(NamedTuple):
    """A dict in which a new key is a change too."""

    mapping: dict[Any, Any]
    keys: tuple[Any, ...]
    path_of: Callable[[Any, Any], Path | None]  # for a key and its value; None if that is not watched
    owner: type | None


class Place(NamedTuple):
    """A reference outside any dict: a slot, or an environment variable."""

    read: Callable[[], Any]
    write: Callable[[Any], object]
    path: Path


class References(Snapshot):
    """What some dict entries, container items, cells and slots referred to. Once a walk has filled it, it is fixed."""

    def __init__(self) -> None:
        self.mappings: list[dict[Any, Any]] = []
        self.keys: list[Any] = []
        self.values: list[Any] = []
        self.where: list[tuple[Path | Scope, type | None]] = []
        self.scopes: list[Scope] = []
        self.hookless: list[Any] = []  # empty tables of hooks
        self.hooks_made = hooks_made()  # how many hooks the process had when those were last seen empty
        self.sized: list[Any] = []
        self.sizes: list[int] = []
        self.sequences: list[Any] = []
        self.contents: list[tuple[Any, ...]] = []
        self.sequence_paths: list[Path] = []
        self.cells: list[CellType] = []
        self.cell_values: list[Any] = []
        self.cell_names: list[str] = []
        self.places: list[tuple[Place, Any]] = []
        self.logs: list[tuple[list[Any], int, list[Any], Path]] = []

    @classmethod
    def of_plain(cls, containers: list[tuple[Any, Path]], most_items: int) -> References:
        """A snapshot of those long containers that hold only numbers and strings."""
        found = cls()
        for container, path in containers:
            is_mapping = isinstance(container, dict)
            items = dict.values(container) if is_mapping else container
            if len(container) <= most_items and ATOMS.issuperset(map(type, items)):
                if is_mapping:
                    found.add_plain_items(container, path)
                else:
                    found.add_sequence(container, tuple(container), path)
        return found

    def add_entry(
        self, mapping: dict[Any, Any], key: Any, value: Any, path: Path, owner: type | None = None
    ) -> None:
        self.mappings.append(mapping)
        self.keys.append(key)
        self.values.append(value)
        self.where.append((path, owner))

    def add_scope(
        self, mapping: dict[Any, Any], path_of: Callable[[Any, Any], Path | None], owner: type | None = None
    ) -> None:
        self.scopes.append(Scope(mapping, tuple(_plain(mapping).keys(mapping)), path_of, owner))
        self._add_size(mapping)

    def add_hookless(self, hooks: dict[int, Any], path_of: Callable[[Any, Any], Path | None]) -> None:
        """Most tables of hooks are empty, and need no look until a hook has been registered somewhere."""
        self.scopes.append(Scope(hooks, (), path_of, None))
        self.hookless.append(hooks)

    def add_plain_items(self, mapping: dict[Any, Any], path: Path) -> None:
        """Watch a dict of numbers and strings, without running Python for each of them."""
        self.add_scope(mapping, lambda key, _: path.item(key))
        scope = self.scopes[-1]
        self.mappings += repeat(mapping, len(scope.keys))
        self.keys += scope.keys
        self.values += map(dict.get, repeat(mapping), scope.keys, _NO_DEFAULT)
        self.where += repeat((scope, None), len(scope.keys))

    def add_sequence(self, sequence: Any, contents: tuple[Any, ...], path: Path) -> None:
        self.sequences.append(sequence)
        self.contents.append(contents)
        self.sequence_paths.append(path)
        self._add_size(sequence)

    def add_log(self, log: list[Any], start: int, path: Path) -> None:
        """Watch only what follows the first `start` items of a very long list."""
        self.logs.append((log, start, log[start:], path))
        self._add_size(log)

    def add_cell(self, cell: CellType, name: str, value: Any) -> None:
        self.cells.append(cell)
        self.cell_names.append(name)
        self.cell_values.append(value)

    def add_place(self, place: Place, value: Any) -> None:
        self.places.append((place, value))

    def _add_size(self, container: Any) -> None:
        self.sized.append(container)
        self.sizes.append(len(container))

    def is_needed(self) -> bool:
        return bool(self.cells or self.keys or self.sized or self.places)

    def has_only_cells(self) -> bool:
        return not (self.keys or self.sized or self.places)

    def is_current(self) -> bool:
        if self.hookless and (count := hooks_made()) != self.hooks_made:
            if any(self.hookless):
                return False
            self.hooks_made = count
        try:
            return (
                all(map(is_, map(_cell_contents, self.cells), self.cell_values))
                and list(map(len, self.sized)) == self.sizes
                and all(map(is_, map(dict.get, self.mappings, self.keys, _NO_DEFAULT), self.values))
                and all(map(is_, chain.from_iterable(self.sequences), chain.from_iterable(self.contents)))
                and (not self.places or all(same(place.read(), value) for place, value in self.places))
            )
        except ValueError:  # an empty cell
            return False

    def stale(self) -> Iterator[Hashable]:
        """Marks for what has changed: `(id(dict), key)` for an entry, `id` for a container or cell."""
        for mapping, key, value in zip(self.mappings, self.keys, self.values, strict=True):
            if dict.get(mapping, key, MISSING) is not value:
                yield id(mapping), key
        yield from (id(item) for item, size in zip(self.sized, self.sizes, strict=True) if len(item) != size)
        pairs = zip(self.sequences, self.contents, strict=True)
        yield from (id(sequence) for sequence, then in pairs if not all(map(is_, sequence, then)))
        yield from (
            id(c) for c, value in zip(self.cells, self.cell_values, strict=True) if contents(c) is not value
        )

    def rewrap_replaced(self, wrap: Callable[[Any], Any]) -> None:
        """Hold `wrap(value)` for each value that has left its place."""
        present = map(dict.get, self.mappings, self.keys, _NO_DEFAULT)
        self.values = [
            item if item is now else wrap(item) for item, now in zip(self.values, present, strict=True)
        ]
        inside = map(contents, self.cells)
        self.cell_values = [
            item if item is now else wrap(item) for item, now in zip(self.cell_values, inside, strict=True)
        ]
        for at, sequence in enumerate(self.sequences):
            there = set(map(id, sequence))
            self.contents[at] = tuple(
                content if id(content) in there else wrap(content) for content in self.contents[at]
            )

    def changes(self) -> list[Change]:
        return [] if self.is_current() else [*self._entry_changes(), *self._other_changes()]

    def _entry_changes(self) -> Iterator[Change]:
        def entry(
            mapping: dict[Any, Any], key: Any, then: Any, now: Any, path: Path, owner: type | None
        ) -> Change:
            write, peek = partial(self._write, mapping, key, owner), partial(dict.get, mapping, key, MISSING)
            return _change(
                path, then, now, write, (id(mapping), key if type(key) in ATOMS else id(key)), peek
            )

        present = list(map(dict.get, self.mappings, self.keys, _NO_DEFAULT))
        for at in compress(range(len(present)), map(is_not, present, self.values)):
            key, then, (where, owner) = self.keys[at], self.values[at], self.where[at]
            path = where.path_of(key, then) if isinstance(where, Scope) else where
            if path is not None and not _unchanged(then, present[at]):
                yield entry(self.mappings[at], key, then, present[at], path, owner)
        for scope in self.scopes:
            for key, value, path in _additions(scope):
                yield entry(scope.mapping, key, MISSING, value, path, scope.owner)

    def _other_changes(self) -> Iterator[Change]:
        for sequence, then, path in zip(self.sequences, self.contents, self.sequence_paths, strict=True):
            now = tuple(sequence)
            if len(now) != len(then) or not all(map(_unchanged, then, now)):
                refill = None if any(map(_is_lost, then)) else partial(_refill, sequence, then)
                yield Change(
                    path, list(then), list(now), refill, id(sequence), partial(tuple, sequence), True
                )
        for log, start, tail, path in self.logs:
            if len(log) != start + len(tail):
                restore = partial(_replace_tail, log, start, tail) if len(log) >= start else None
                yield Change(path, tail, log[start:], restore, id(log), log.__len__, True)
        for cell, name, value in zip(self.cells, self.cell_names, self.cell_values, strict=True):
            if not _unchanged(value, inside := contents(cell)):
                path = Path(Root.OUTER, name)
                yield _change(path, value, inside, partial(_fill, cell), id(cell), partial(contents, cell))
        for place, value in self.places:
            if not _unchanged(value, inside := place.read()):
                yield _change(place.path, value, inside, place.write, None, place.read)

    def again(self) -> References:
        present = References()
        present.mappings, present.keys, present.where = list(self.mappings), list(self.keys), list(self.where)
        present.values = list(map(dict.get, self.mappings, self.keys, _NO_DEFAULT))
        for scope in self.scopes:
            present.add_scope(scope.mapping, scope.path_of, scope.owner)
            for key, value, path in _additions(scope):
                present.add_entry(scope.mapping, key, value, path, scope.owner)
        for sequence, path in zip(self.sequences, self.sequence_paths, strict=True):
            present.add_sequence(sequence, tuple(sequence), path)
        for log, start, _, path in self.logs:
            present.add_log(log, min(start, len(log)), path)
        present.cells, present.cell_names = self.cells, self.cell_names
        present.cell_values = list(map(contents, self.cells))
        present.places = [(place, place.read()) for place, _ in self.places]
        return present

    def _write(self, mapping: dict[Any, Any], key: Any, owner: type | None, value: Any) -> None:
        plain = _plain(mapping)
        if owner is not None:
            if value is not MISSING:
                type.__setattr__(owner, key, value)
            elif key in mapping:
                type.__delattr__(owner, key)
        elif value is MISSING:
            plain.pop(mapping, key, None)
        else:
            was_absent = not plain.__contains__(mapping, key)
            plain.__setitem__(mapping, key, value)
            if was_absent:
                self._reorder(mapping, key)

    def _reorder(self, mapping: dict[Any, Any], key: Any) -> None:
        """Return a re-inserted `key` to its old position, since hooks run and children are listed in dict order."""
        plain = _plain(mapping)
        keys = next((scope.keys for scope in self.scopes if scope.mapping is mapping), ())
        # Found by hash, since comparing keys would run their `__eq__`, which for tensors gives no answer.
        at = {item: at for at, item in enumerate(keys)}.get(key, len(keys))
        for later in keys[at + 1 :]:
            if plain.__contains__(mapping, later):
                value = dict.get(mapping, later)
                plain.__delitem__(mapping, later)
                plain.__setitem__(mapping, later, value)


def named(path: Path, names: Container[str] | None) -> Callable[[Any, Any], Path | None]:
    """A `Scope.path_of` for an object's attributes: all of them, or only those in `names`."""
    return lambda key, _: path.attribute(key) if names is None or key in names else None


def hook_path(path: Path, name: str, is_ignored: Callable[[Any], bool]) -> Callable[[Any, Any], Path | None]:
    hooks = path.attribute(name, Aspect.HOOK)
    return lambda _, hook: None if is_ignored(hook) else hooks


def _plain(mapping: dict[Any, Any]) -> Any:
    """The built-in class through which to write, so that a subclass's own rules stay out of it."""
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


def _additions(scope: Scope) -> Iterable[tuple[Any, Any, Path]]:
    if not scope.mapping or not (new := dict.keys(scope.mapping) - scope.keys):
        return ()
    items = [(key, value) for key, value in list(dict.items(scope.mapping)) if key in new]
    return [(key, value, path) for key, value in items if (path := scope.path_of(key, value)) is not None]


def _refill(sequence: Any, contents: tuple[Any, ...], _: object) -> None:
    plain: Any = next(kind for kind in (list, deque, set) if isinstance(sequence, kind))
    plain.clear(sequence)
    (set.update if plain is set else plain.extend)(sequence, map(_revive, contents))


def _replace_tail(log: list[Any], start: int, tail: list[Any], _: object) -> None:
    log[start:] = tail


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _fill(cell: CellType, value: Any) -> None:
    if value is MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = value

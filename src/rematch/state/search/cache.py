"""Reusing the search behind a call's roots for as long as nothing there changes.

An entry ends with its roots. One that holds a root itself ends with the user's `gc.collect()`, or once it
has gone unused between two full collections: a dropped model is never kept alive from here.
"""

from __future__ import annotations

import gc
import types
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from rematch.state.change import Path
from rematch.state.search import walk
from rematch.state.search.arguments import ArgumentWalk
from rematch.state.search.code import Names
from rematch.state.search.reach import Reach

MOST_CACHED = 8192


@dataclass(slots=True)
class _Entry:
    found: Any  # a `Reach`, or what the short path remembers with one
    evictors: list[weakref.ref[Any]]
    is_used: bool = True


class Search(NamedTuple):
    """Everything that is watched behind some values."""

    arguments: ArgumentWalk
    reach: Reach
    is_reconfigured: bool  # something behind the same roots has changed since the last search


entries: dict[Hashable, _Entry] = {}
_volatile: set[Hashable] = set()


def forget() -> None:
    for known in (entries, _volatile, walk.visitor_names, walk.replaced):
        known.clear()
    if _before_collection in gc.callbacks:
        gc.callbacks.remove(_before_collection)


def let_go(found: Search) -> None:
    """Release large tensors that the program has replaced. Later searches leave changed places to each call."""
    found.arguments.let_go()
    if found.reach.large and not found.reach.references.is_current():
        _volatile.update(found.reach.references.stale())
        found.reach.let_go()


def search(arguments: ArgumentWalk, is_thorough: bool, is_deep: bool, outer: Names | None = None) -> Search:
    """Go on from the roots. A place that changes between calls may lead to more of them.

    `outer` has the names of other code that can get at the same roots.
    """
    is_reconfigured = False
    while True:
        count = len(arguments.roots)
        reach, was_stale = _reach(arguments.roots, is_thorough, is_deep, outer)
        is_reconfigured |= was_stale
        arguments.learn(reach.names)
        for mark, visit in reach.each_call.items():
            if mark not in arguments.visited:
                arguments.visited.add(mark)
                visit(arguments)
        if reach.each_call:
            arguments.learn(reach.names)
        if len(arguments.roots) == count:
            return Search(arguments, reach, is_reconfigured)


def _reach(
    roots: list[tuple[Any, Path]], is_thorough: bool, is_deep: bool, outer: Names | None
) -> tuple[Reach, bool]:
    key = (is_deep, outer and outer.signature(), *[id(_lasting(root)) for root, _ in roots])
    known = entries.get(key)
    if (
        known
        and known.found.references.is_current()
        and (not is_thorough or known.found.definitions.is_current())
    ):
        known.is_used = True
        return known.found, False
    if len(entries) >= MOST_CACHED or len(_volatile) >= MOST_CACHED * 16:
        forget()
    if known:
        _volatile.update(known.found.references.stale())
    if _before_collection not in gc.callbacks:
        gc.callbacks.append(_before_collection)
    reach = Reach(roots, _volatile, Names(outer), is_deep)
    # Only the finished search can tell which large tensors are never read, and so need not be held.
    if any(map(reach.names.is_output, reach.large.values())):
        reach = Reach(roots, _volatile, reach.names, is_deep)
    remember(key, reach, [_lasting(root) for root, _ in roots])
    return reach, known is not None


def remember(key: Hashable, found: Any, roots: list[Any]) -> None:
    """`key` has the ids of `roots`, so the entry ends when one of them does."""
    evict = partial(entries.pop, key)
    entries[key] = _Entry(found, [weakref.ref(root, evict) for root in roots])


def _lasting(root: Any) -> Any:
    """Functions are often made anew for each call, but their code is not."""
    return root.__code__ if type(root) is types.FunctionType and not walk.is_decorated(root) else root


def _before_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "start" and info["generation"] == 2:
        is_automatic = gc.isenabled() and gc.get_count()[0] > gc.get_threshold()[0]
        for key, entry in list(entries.items()):
            if not (is_automatic and entry.is_used):
                entries.pop(key, None)
            entry.is_used = False
        walk.visitor_names.clear()

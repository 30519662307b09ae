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
from rematch.state.search.handed import Handed
from rematch.state.search.names import Names
from rematch.state.search.reach import Reach

MOST_CACHED = 8192


@dataclass(slots=True)
class _Entry:
    reach: Reach
    evictors: list[weakref.ref[Any]]
    is_used: bool = True


class Search(NamedTuple):
    """Everything that is watched behind some values."""

    handed: Handed
    reach: Reach
    is_reconfigured: bool  # something behind the same roots has changed since the last search


_entries: dict[Hashable, _Entry] = {}
_restless: set[Hashable] = set()


def forget() -> None:
    for known in (_entries, _restless, walk.visitor_names, walk.replaced):
        known.clear()
    if _before_collection in gc.callbacks:
        gc.callbacks.remove(_before_collection)


def let_go(found: Search) -> None:
    """Later searches leave to each call what has changed behind this one."""
    found.handed.let_go()
    if found.reach.large and not found.reach.references.is_current():
        _restless.update(found.reach.references.stale())
        found.reach.let_go()


def search(handed: Handed, is_thorough: bool, is_deep: bool, outer: Names | None = None) -> Search:
    """Go on from the roots. A place that changes between calls may lead to more of them.

    `outer` has the names of other code that can get at the same roots.
    """
    is_reconfigured = False
    while True:
        count = len(handed.roots)
        reach, was_stale = _reach(handed.roots, is_thorough, is_deep, outer)
        is_reconfigured |= was_stale
        handed.learn(reach.names)
        for mark, visit in reach.each_call.items():
            if mark not in handed.visited:
                handed.visited.add(mark)
                visit(handed)
        if reach.each_call:
            handed.learn(reach.names)
        if len(handed.roots) == count:
            return Search(handed, reach, is_reconfigured)


def _reach(
    roots: list[tuple[Any, Path]], is_thorough: bool, is_deep: bool, outer: Names | None
) -> tuple[Reach, bool]:
    key = (is_deep, outer and outer.signature(), *[id(_lasting(root)) for root, _ in roots])
    known = _entries.get(key)
    if (
        known
        and known.reach.references.is_current()
        and (not is_thorough or known.reach.definitions.is_current())
    ):
        known.is_used = True
        return known.reach, False
    if len(_entries) >= MOST_CACHED or len(_restless) >= MOST_CACHED * 16:
        forget()
    if known:
        _restless.update(known.reach.references.stale())
    if _before_collection not in gc.callbacks:
        gc.callbacks.append(_before_collection)
    reach = Reach(roots, _restless, Names(outer), is_deep)
    if any(
        map(reach.names.is_output, reach.large.values())
    ):  # Only the finished search could tell what not to hold.
        reach = Reach(roots, _restless, reach.names, is_deep)
    evict = partial(_entries.pop, key)
    _entries[key] = _Entry(reach, [weakref.ref(_lasting(root), evict) for root, _ in roots])
    return reach, known is not None


def _lasting(root: Any) -> Any:
    """Functions are often made anew for each call, but their code is not."""
    return root.__code__ if type(root) is types.FunctionType and not walk.is_decorated(root) else root


def _before_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "start" and info["generation"] == 2:
        is_automatic = gc.isenabled() and gc.get_count()[0] > gc.get_threshold()[0]
        for key, entry in list(_entries.items()):
            if not (is_automatic and entry.is_used):
                _entries.pop(key, None)
            entry.is_used = False
        walk.visitor_names.clear()

"""Choosing the few lines of source that a finding shows."""

from __future__ import annotations

import linecache
import os
import re
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import nn

from rematch._support.origin import Origin
from rematch.diagnosis.describe.naming import module_path
from rematch.recompute.frames import Line, Stack, location
from rematch.report.finding import Location
from rematch.state.search.code import by_line

MOST_LOCATIONS = 4
_LONGEST_CALL = 20  # lines

Labelled = tuple[Line | None, str]

# The lines that turned checkpointing on for a module, by the module's id.
switched_on: dict[int, tuple[weakref.ref[nn.Module], Stack]] = {}


class CallPlace(NamedTuple):
    """Enough of a region to point at it, and nothing that keeps memory alive."""

    stack: Stack
    module_ref: weakref.ref[nn.Module] | None

    @classmethod
    def of(cls, stack: Stack, module: nn.Module | None) -> CallPlace:
        return cls(stack, None if module is None else weakref.ref(module))

    @property
    def module(self) -> nn.Module | None:
        return None if self.module_ref is None else self.module_ref()

    @property
    def name(self) -> str:
        return module_path(self.module)

    def switch(self) -> Stack:
        for module in (self.stack.module, self.module):
            known = switched_on.get(id(module))
            if known is not None and known[0]() is module:
                return known[1]
        return Stack()

    def passing(self, option: str) -> Line | None:
        """The line that gives `checkpoint` this option, in a function that calls it or turned it on."""
        for code, _ in (*self.switch().lines, *self.stack.lines[:2]):
            for number in sorted(by_line(code)):
                if option in linecache.getline(code.co_filename, number).partition("#")[0]:
                    return Line(code, number)
        return None

    @property
    def is_direct(self) -> bool:
        """Whether the user's own code calls `checkpoint`."""
        lines = self.stack.lines
        return bool(lines) and lines[0] == self.stack.preferred[0] and not self.switch().lines

    def lines(self) -> list[Labelled]:
        """Where checkpointing was turned on, and the user's lines that lead to the call."""
        callers, switch = self.stack.preferred[:2], innermost(self.switch())
        labels = ["checkpointed here" if self.is_direct else "the forward runs here", "called from here"]
        return [(switch, "checkpointing is turned on here"), *zip(callers, labels, strict=False)]


def innermost(stack: Stack | None) -> Line | None:
    return next(iter(stack.preferred), None) if stack else None


def mentioning(lines: Iterable[Line], names: Sequence[str], assigns: bool = False) -> Line | None:
    """The first of the executed `lines` that reads (or assigns) one of `names`; a user's if there is one."""
    found = []
    for line in lines:
        reads, writes = by_line(line.code).get(line.number, (set(), set()))
        used = reads if not assigns else writes | reads if "[]" in writes else writes
        if ranks := [rank for rank, name in enumerate(names) if name in used]:
            found.append(((line.origin, ranks[0], -len(ranks)), line))
    return min(found, key=lambda pair: pair[0])[1] if found else None


def locations(evidence: Iterable[Labelled], where: CallPlace) -> list[Location]:
    """The user's lines come first. The call itself is added only where the evidence leaves room."""
    labels: dict[tuple[str, int], tuple[Line, list[str]]] = {}
    for line, label in evidence:
        if line is not None:
            labels.setdefault((line.code.co_filename, line.number), (line, []))[1].append(label)
    for line, label in where.lines():
        is_enough = sum(known.origin is Origin.USER for known, _ in labels.values()) >= 2
        if line is not None and not is_enough:
            labels.setdefault((line.code.co_filename, line.number), (line, [label]))
    chosen = sorted(labels.values(), key=lambda pair: pair[0].origin)[:MOST_LOCATIONS]
    return [location(line, "; ".join(dict.fromkeys(words))) for line, words in chosen]


def source(line: Line) -> str:
    return linecache.getline(line.code.co_filename, line.number)


def brief(line: Line | None) -> str:
    return "" if line is None else f"{os.path.basename(line.code.co_filename)}:{line.number}"


def enclosing(stack: Stack, name: str) -> Line | None:
    """The nearest line at or above a user's line of `stack`, in the same function, that mentions `name`."""
    for line in stack.preferred:
        numbers = [n for n, (reads, _) in by_line(line.code).items() if n <= line.number and name in reads]
        if numbers:
            return Line(line.code, max(numbers))
    return None


def in_users_files(stack: Stack, word: str, label: str) -> list[Location]:
    """The first line that has `word` in its code, in those of the user's files that `stack` passes through."""
    for file in dict.fromkeys(line.code.co_filename for line in stack.lines if line.origin is Origin.USER):
        for number, text in enumerate(linecache.getlines(file), 1):
            if word in text.partition("#")[0]:
                return [Location(os.path.abspath(file), number, label)]
    return []


def shared_argument(call: Line | None, library: Line) -> str | None:
    """A keyword or a key in the user's call that the library's function looks for by name."""
    source = ""
    for number in range(call.number, call.number + _LONGEST_CALL) if call else ():
        source += linecache.getline(call.code.co_filename, number)  # type: ignore[union-attr]
        if source.count("(") <= source.count(")"):
            break
    given = ["".join(groups) for groups in re.findall(r"""(\w+)=(?!=)|["'](\w+)["']\s*:""", source)]
    known = (*library.code.co_consts, *library.code.co_varnames[: library.code.co_argcount])
    return next((name for name in known if isinstance(name, str) and name in given), None)

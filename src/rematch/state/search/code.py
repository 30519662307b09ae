"""The names that a function's bytecode mentions, which bound how far state is followed from it."""

from __future__ import annotations

import dis
import functools
import math
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from rematch.state.change import Path, Root

# Methods that run without being named.
_IMPLICIT = "call enter exit getattr getattribute setattr getitem setitem iter next len contains bool iadd"
ALWAYS = frozenset(
    {"forward", "__torch_function__", "__torch_dispatch__", *(f"__{name}__" for name in _IMPLICIT.split())}
)
ANY_NAME = "*"  # mentioned by code that reads attributes without naming them
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_NAMED = frozenset(dis.hasname + dis.hasfree)


class Mentions(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    names: frozenset[str]  # attributes, and strings that could name one
    assigns: frozenset[str]  # names and keys that are assigned, and containers that are added to
    reads: frozenset[str]  # names whose earlier value may be used
    codes: tuple[int, ...]  # the ids of this code and of the functions defined inside it


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for const in code.co_consts:
        if isinstance(const, CodeType):
            yield from _with_nested(const)


@functools.lru_cache(maxsize=16384)
def _mentions(code: CodeType, _: int) -> Mentions:
    variables: dict[str, None] = {}
    imports: dict[str, None] = {}
    names: set[str] = set()
    assigns: set[str] = set()
    reads: set[str] = set()
    parts = list(_with_nested(code))
    for part in parts:
        names.update(const for const in part.co_consts if isinstance(const, str) and const.isidentifier())
        instructions = list(dis.get_instructions(part))
        _sort_uses(instructions, assigns, reads)
        for instruction in instructions:
            if instruction.opname.endswith("_GLOBAL"):
                variables[instruction.argval] = None
            elif instruction.opname == "IMPORT_NAME":
                imports.update(dict.fromkeys((instruction.argval.partition(".")[0], instruction.argval)))
            elif instruction.opcode in dis.hasname:
                names.add(instruction.argval)
    sets = map(frozenset, (names, assigns, reads))
    return Mentions(
        tuple(variables), tuple(imports), next(sets), next(sets), next(sets), tuple(map(id, parts))
    )


def mentions(code: CodeType) -> Mentions:
    return _mentions(code, id(code))  # Code objects that are merely alike compare equal.


def _sort_uses(instructions: list[dis.Instruction], assigns: set[str], reads: set[str]) -> None:
    """A load is no read of an earlier value if every way to it leads through an assignment of its name."""
    assigned_until: dict[str, float] = {}
    targets: list[int] = []
    for at, item in enumerate(instructions):
        if item.opcode in _JUMPS:
            targets.append(item.argval)
        elif not isinstance(item.argval, str) or not (item.opcode in _NAMED or item.opname == "LOAD_CONST"):
            continue
        elif item.opname.startswith(("STORE", "DELETE")):
            assigns.add(item.argval)
            assigned_until[item.argval] = min((to for to in targets if to > item.offset), default=math.inf)
        elif _only_adds(instructions[at + 1 : at + 4]):
            assigns.add(item.argval)
        elif item.opname not in ("LOAD_CLOSURE", "MAKE_CELL") and item.offset >= assigned_until.get(
            item.argval, -1
        ):
            reads.add(item.argval)


def _only_adds(following: list[dis.Instruction]) -> bool:
    """Whether a value that these instructions follow is a key or container in `a[key] = ...` or `a.append(...)`."""
    kinds = [item.opname for item in following]
    return (
        "STORE_SUBSCR" in kinds[:2]
        or kinds[1:] == ["LOAD_ATTR", "STORE_SUBSCR"]
        or any(item.opcode in dis.hasname and item.argval in ("append", "extend") for item in following[:1])
    )


@functools.lru_cache(maxsize=1024)
def by_line(code: CodeType) -> dict[int, tuple[set[str], set[str]]]:
    """For each line, the names that it reads and those that it assigns."""
    lines: dict[int, tuple[set[str], set[str]]] = {}
    line_at = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    for instruction in dis.get_instructions(code):
        line = line_at.get(instruction.offset)
        if line is not None:
            values = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            assigns = instruction.opname.startswith(("STORE", "DELETE"))
            lines.setdefault(line, (set(), set()))[assigns].update(v for v in values if isinstance(v, str))
            if instruction.opname in ("STORE_SUBSCR", "STORE_SLICE"):
                lines[line][1].add("[]")
    return lines


class Names:
    """What all the code that a region can run does with each name."""

    def __init__(self, outer: Names | None = None) -> None:
        self.mentioned: set[str] = set(outer.mentioned if outer else ALWAYS)
        self.assigned: set[str] = set(outer.assigned if outer else ())
        self.read: set[str] = set(outer.read if outer else ())
        self.codes: set[int] = set()
        self._signature: frozenset[str] | None = None

    def signature(self) -> frozenset[str]:
        """Equal for two finished searches that mention the same names."""
        self._signature = self._signature or frozenset(self.mentioned)
        return self._signature

    def add(self, used: Mentions) -> None:
        self.mentioned |= used.names
        self.assigned |= used.assigns
        self.read |= used.reads
        self.codes.update(used.codes)

    def is_output(self, path: Path) -> bool:
        """Whether the region only ever writes to this place, so that no earlier value there can matter."""
        name = (path.parent or path).step if path.is_item else path.step
        return (
            path.root is not Root.ARGUMENT
            and type(name) is str
            and name in self.assigned
            and name not in self.read
        )

"""The names that a function's bytecode mentions, which bound how far state is followed from it."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple


class Mentions(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    names: frozenset[str]  # attributes, and strings that could name one


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for const in code.co_consts:
        if isinstance(const, CodeType):
            yield from _with_nested(const)


@functools.lru_cache(maxsize=16384)
def mentions(code: CodeType) -> Mentions:
    variables: dict[str, None] = {}
    imports: dict[str, None] = {}
    names: set[str] = set()
    for part in _with_nested(code):
        names.update(const for const in part.co_consts if isinstance(const, str) and const.isidentifier())
        for instruction in dis.get_instructions(part):
            if instruction.opname.endswith("_GLOBAL"):
                variables[instruction.argval] = None
            elif instruction.opname == "IMPORT_NAME":
                imports.update(dict.fromkeys((instruction.argval.partition(".")[0], instruction.argval)))
            elif instruction.opcode in dis.hasname:
                names.add(instruction.argval)
    return Mentions(tuple(variables), tuple(imports), frozenset(names))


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

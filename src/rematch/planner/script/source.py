"""What only the text of a script tells, since it lies beyond the first step, where the script is ended."""

import ast
import linecache
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType

from rematch._support.origin import Origin, of_file


def zeroes_in_place() -> bool:
    """Whether a file that is running calls `zero_grad(set_to_none=False)`."""
    return any(
        isinstance(node, ast.Call)
        and getattr(node.func, "attr", None) == "zero_grad"
        and any(
            getattr(item, "value", None) is False for item in (*node.args, *(k.value for k in node.keywords))
        )
        for frame in _user_frames()
        for node in ast.walk(_tree(frame))
    )


def keeps_variables() -> bool:
    """Whether the running line lies in a loop whose variables last into its next turn."""
    frame = next(_user_frames(), None)
    loops = [item for item in _around(frame) if isinstance(item, ast.For | ast.While)] if frame else []
    return bool(loops) and not any(isinstance(item, ast.Delete) for item in ast.walk(loops[-1]))


def runs_at_intervals() -> bool:
    """Whether the running line depends on a remainder, as in `if step % n == 0`."""
    tests = (item.test for frame in _user_frames() for item in _around(frame) if isinstance(item, ast.If))
    return any(isinstance(node, ast.Mod) for test in tests for node in ast.walk(test))


def _user_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if of_file(frame.f_code.co_filename) is Origin.USER:
            yield frame


def _tree(frame: FrameType) -> ast.AST:
    with suppress(SyntaxError):  # The file has been edited since.
        return ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    return ast.parse("")


def _around(frame: FrameType) -> list[ast.stmt]:
    """The statements of the frame's own function that hold its line, outermost first."""
    found: list[ast.stmt] = []
    for node in ast.walk(_tree(frame)):
        if isinstance(node, ast.stmt) and node.lineno <= frame.f_lineno <= (node.end_lineno or 0):
            found = [] if isinstance(node, ast.FunctionDef) else [*found, node]
    return found

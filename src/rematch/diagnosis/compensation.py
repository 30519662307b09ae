"""Evidence that a script allows for the recomputation's second write, so that undoing it would break the script.

Two ways are known. One halves a doubled count, as torchtitan does with its experts' load. The other gives a moving
average the rate whose double step is the rate that was meant. For any other way there is `--leave`.
"""

from __future__ import annotations

import dis
import fnmatch
import functools
import inspect
import math
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType

from rematch._support.origin import Origin, of_file
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.naming import path_text
from rematch.recompute.frames import Line
from rematch.state.change import Aspect, Change, Label, Path
from rematch.state.containers import attributes_of

_DIVISIONS = {"/", "//", "/=", "//=", "div", "div_", "floor_divide", "floor_divide_", "true_divide"}
_PRODUCTS = {"*", "*=", "mul", "mul_"}
_OPERATORS = {"TRUE_DIVIDE": "/", "FLOOR_DIVIDE": "//", "MULTIPLY": "*", "MODULO": "%"}  # Python 3.10's
_LONGEST_BRANCH = 40  # instructions; a longer one is no switch for the halving, but the script's `main`


def leave_name(path: Path) -> str:
    """What `--leave` takes for this place. One module's buffers move together, so they go by its class."""
    return type(path.module).__name__ if path.aspect is Aspect.BUFFER else path.name or path_text(path)


def is_named(path: Path, name: str) -> bool:
    """`name` is the end of the place's or its module's dotted path, or the module's class. It may have a `*`."""
    whole = path_text(path)
    texts = [whole, whole.partition("[")[0], whole.rpartition(".")[0], leave_name(path)]
    texts += [] if path.module is None else [type(path.module).__name__]
    return any(text == name or fnmatch.fnmatchcase(f".{text}", f"*.{name}") for text in texts)


def evidence(write: Change, halvings: dict[Label, Line | None]) -> str | None:
    """Why the script seems to allow for this repeat, worded to follow "since". `halvings` caches code searches."""
    path = write.path
    for name, value in vars(path.module).items() if path.module is not None else ():
        if type(value) is float and (meant := _double_step(value)) is not None:
            return f"two steps with its `{name}` of {value:.4g} make one of {meant:g}"
    if path.name and not write.is_container and path.pattern not in halvings:
        package = type(path.module).__module__.partition(".")[0]
        halvings[path.pattern] = _halving(path.name, package, path.chain()[0].step == path.name)
    line = halvings.get(path.pattern)
    return None if line is None else f"{locate.brief(line)} halves it"


def _double_step(rate: float) -> float | None:
    """The rate that two steps of this momentum or decay amount to, if that is a round number and `rate` is not."""
    if not (0 < rate < 0.3 or 0.9 < rate < 1):
        return None
    step = min(rate, 1 - rate)
    double = 1 - (1 - step) ** 2
    is_exact = not _is_round(step, 6, 1e-9) and _is_round(double, 3, 1e-9)
    if not (is_exact or (not _is_round(step, 2, 1e-9) and _is_round(double, 1, 1e-3))):
        return None
    return float(f"{double:.3g}") if rate < 0.5 else 1 - float(f"{double:.3g}")


def _is_round(value: float, digits: int, tolerance: float) -> bool:
    return math.isclose(value, float(f"{value:.{digits}g}"), rel_tol=tolerance)


def _halving(name: str, package: str, is_variable: bool) -> Line | None:
    """Find a line that halves `name`. Read bytecode, since that line may not run before the first undo.

    The search covers the user's code, and the library to which the place's module belongs.
    """
    codes = [code for module in list(sys.modules.values()) for code in _functions_of(module, package)]
    for innermost in sys._current_frames().values():  # A script's top level belongs to no function.
        frames = (frame for frame, _ in traceback.walk_stack(innermost))
        codes += [frame.f_code for frame in frames if of_file(frame.f_code.co_filename) is Origin.USER]
    users = (code for code in codes if of_file(code.co_filename) is Origin.USER)
    switches = frozenset(switch for code in users for switch in _switches(code))
    for part in (part for code in codes for part in _mentioning(code, name)):
        known = switches | _switches(part)
        if (number := _halving_line(part, name, is_variable, known)) is not None:
            return Line(part, number)
    return None


def _functions_of(module: object, package: str) -> Iterator[CodeType]:
    scope = attributes_of(module)
    file, name = scope.get("__file__"), str(scope.get("__name__"))
    origin = of_file(file) if isinstance(file, str) else Origin.PLATFORM
    if origin is Origin.USER or (origin is Origin.LIBRARY and name.partition(".")[0] == package):
        values = list(scope.values())
        for value in values + [
            value for kind in values if issubclass(type(kind), type) for value in vars(kind).values()
        ]:
            if type(value) in (FunctionType, staticmethod, classmethod, property):
                function = inspect.unwrap(getattr(value, "fget", value))
                yield from [function.__code__] if type(function) is FunctionType else ()


def _mentioning(code: CodeType, name: str) -> Iterator[CodeType]:
    inner = [
        found for const in code.co_consts if type(const) is CodeType for found in _mentioning(const, name)
    ]
    if inner or name in code.co_names or name in code.co_freevars or name in code.co_consts:
        yield from (code, *inner)


@functools.lru_cache(maxsize=4096)
def _switches(code: CodeType) -> frozenset[tuple[str, float]]:
    """The variables and attributes that are set to 2 or 0.5 on a condition, as in `passes = 2 if on else 1`."""
    inner = (_switches(const) for const in code.co_consts if type(const) is CodeType)
    found, numbers = {switch for item in inner for switch in item}, list[float]()
    steps = list(dis.get_instructions(code))
    for at, step in enumerate(steps):
        if _is_number(step):
            numbers.append(step.argval)
        elif step.opname.startswith("STORE"):
            name = step.argval[0] if type(step.argval) is tuple else step.argval
            if 1 in numbers or (numbers and _is_switched(steps, at)):
                found.update((name, number) for number in numbers if number in (2, 0.5))
            numbers = []
        elif step.opname.startswith(("CALL", "BUILD", "POP_TOP")) or _operator(step):
            numbers = []
    return frozenset(found)


def _is_number(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(step.argval) in (int, float)


@functools.lru_cache(maxsize=256)
def _halving_line(
    code: CodeType, name: str, is_variable: bool, switches: frozenset[tuple[str, float]]
) -> int | None:
    """Follow the value through one function's bytecode, to a halving that depends on a switch.

    A script that is also right without checkpointing halves only if that is on. One that always halves lets the
    count decay, and expects it to be counted once.
    """
    steps = list(dis.get_instructions(code))
    holders = {name} if is_variable else set()  # the variables that have the value
    has_value, method, numbers = False, "", list[object]()
    # From Python 3.12 on, a comprehension's loop is part of its function. Its stores and pops end no statement.
    looped = {step.argval for step in steps if step.opname == "LOAD_FAST_AND_CLEAR"}
    for at, step in enumerate(steps):
        words = step.argval if type(step.argval) is tuple else (step.argval,)
        if step.opname.startswith("STORE"):
            words = tuple(word for word in words if word not in looped)
        if not words or (step.opname == "POP_TOP" and steps[at - 1].opname == "END_FOR"):
            continue
        operator = _operator(step) or (method if step.opname.startswith("CALL") and numbers else "")
        if step.opname.startswith("STORE"):
            holders.update(words[:1] * has_value)
            has_value, method, numbers = False, "", []
        elif _is_number(step):
            numbers.append(step.argval)
        elif step.opname.startswith("LOAD"):
            names = {word for word in words if type(word) is str}
            is_attribute = name in names and step.opname in ("LOAD_ATTR", "LOAD_CONST")
            if (
                is_attribute
                or names & holders
                or (type(step.argval) is CodeType and any(_mentioning(step.argval, name)))
            ):
                has_value, numbers = True, []
            numbers += [item for switch, number in switches if switch in names for item in (1, number)]
            method = next(iter(names & (_DIVISIONS | _PRODUCTS)), method)
        elif operator or step.opname == "POP_TOP":
            halves = (operator in _DIVISIONS and 2 in numbers) or (operator in _PRODUCTS and 0.5 in numbers)
            if has_value and halves and (1 in numbers or _is_switched(steps, at)):
                return next(line for start, end, line in code.co_lines() if start <= step.offset < end)
            has_value, method, numbers = False, "", []
    return None


def _operator(step: dis.Instruction) -> str:
    if step.opname == "BINARY_OP":
        return "" if step.argrepr == "[]" else step.argrepr
    kind, _, rest = step.opname.partition("_")
    is_arithmetic = kind in ("BINARY", "INPLACE") and rest not in ("SUBSCR", "SLICE")
    return _OPERATORS.get(rest, rest) if is_arithmetic else ""


def _is_switched(steps: Sequence[dis.Instruction], at: int) -> bool:
    """Whether a short branch holds this instruction. One taken every so many steps is a decay too."""
    for before in range(at - 1, max(at - _LONGEST_BRANCH, -1), -1):
        step = steps[before]
        if "JUMP" in step.opname and "_IF_" in step.opname:
            # The second branch of a pair follows the jump or the return that ends the first.
            last = next((s for s in reversed(steps) if s.offset < step.argval), step)
            is_second = last.opname.startswith("RETURN") or (
                last.opname == "JUMP_FORWARD" and last.argval > steps[at].offset
            )
            if step.argval > steps[at].offset or is_second:
                return not any(_operator(step) == "%" for step in steps[max(before - 6, 0) : before])
    return False

"""Seeing which code and modules a forward really runs, through Python's call events.

A search finds what a region *can* reach. This adds what no search finds, such as Python behind `torch.ops`,
and lets a site that reaches a whole model capture only the modules that it runs.
"""

from __future__ import annotations

import contextlib
import enum
import gc
import threading
import types
import weakref
from types import CodeType, FrameType
from typing import Any

from torch import nn

from rematch._support import signals, tracing
from rematch._support.origin import Origin, is_platform_module, of_file
from rematch._torch import autograd, compiler
from rematch._torch.modules import CALL_CODE, CHILDREN, children
from rematch.state.capture import State
from rematch.state.change import MISSING, Path, Root
from rematch.state.kinds.references import contents
from rematch.state.search import bounds
from rematch.state.search.code import mentions


class _Role(enum.Enum):
    IGNORED = enum.auto()
    MODULE_METHOD = enum.auto()  # torch's own code, which may have a module as `self`
    MODULE_LOOKUP = enum.auto()  # such a method that returns a child, whose attributes may then be read
    PROGRAM = enum.auto()  # the user's or a library's
    ENGINE = enum.auto()
    COMPILER = enum.auto()


_roles: dict[int, tuple[CodeType, _Role]] = {}
_stand_ins: dict[CodeType, types.FunctionType] = {}
_MOST_ROLES = 50_000


class Observation:
    """What one forward has run so far. It adds to `state` whatever that lacks, before the code gets there."""

    def __init__(self, state: State, is_narrow: bool) -> None:
        self.state, self.is_narrow = state, is_narrow
        self.modules: set[int] = set()
        self.contexts: dict[int, Any] = {}  # of autograd Functions
        self.first_called: weakref.ref[nn.Module] | None = None
        self.is_complete = True
        self.fault: Exception | None = None
        self._codes: set[int] = set()

    def take_contexts(self) -> list[Any]:
        contexts, self.contexts = self.contexts, {}
        return list(contexts.values())

    def entered(self, frame: FrameType, role: _Role) -> None:
        code = frame.f_code
        if role is _Role.COMPILER:
            self.is_complete = False
        elif role is _Role.ENGINE:
            self.state.watchlist.engine_names |= mentions(code).assigns
        else:
            first: Any = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            if issubclass(type(first), nn.Module):
                self._module(first, code)
                if code is CALL_CODE and self.first_called is None:
                    self.first_called = weakref.ref(first)
            elif issubclass(type(first), autograd.FunctionContext):
                self.contexts[id(first)] = first
            if role is _Role.PROGRAM and id(code) not in self._codes:
                self._codes.add(id(code))
                self._code(frame)

    def looked_up(self, module: nn.Module) -> None:
        self._module(module, CALL_CODE)

    def _module(self, module: nn.Module, code: CodeType) -> None:
        if id(module) in self.modules or CHILDREN not in vars(module):
            return
        if code is CALL_CODE or self.is_narrow or any(id(module) in found for found in self.state.modules):
            self.modules.add(id(module))
            if not any(id(module) in found for found in self.state.modules):
                is_deep = not self.is_narrow or _is_small(module)
                self.state.add_behind([(module, Path(Root.OUTER, "self"))], is_deep)

    def _code(self, frame: FrameType) -> None:
        """Code that a known function calls is found from that function, so only entries from torch matter."""
        code, caller = frame.f_code, frame.f_back
        if any(id(code) in names.codes for names in self.state.names) or compiler.is_generated(code):
            return
        is_entry = caller is None or of_file(caller.f_code.co_filename) is Origin.PLATFORM
        if (is_entry or of_file(code.co_filename) is Origin.USER) and not _is_aside(frame):
            function = _function_of(frame)
            self.state.add_behind([(function, Path(Root.OUTER, code.co_name))])
            self.state.watchlist.functions.append(weakref.ref(function))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.observations: list[Observation] = []


_thread = _Thread()


def start(observation: Observation) -> bool:
    """Start observing. Return False if other tools hold both Python's trace hook and its profile hook."""
    if is_started := tracing.start(_on_event):
        _thread.observations.append(observation)
    return is_started


def can_start() -> bool:
    return tracing.is_free(_on_event)


def stop(observation: Observation) -> None:
    with contextlib.suppress(ValueError):
        _thread.observations.remove(observation)
    if not _thread.observations:
        tracing.stop(_on_event)


def _on_event(frame: FrameType, event: str, result: Any) -> Any:
    """The trace or profile callback. As a tracer, it gets a frame's return only if it returned itself at the call."""
    if event != "call" and not (event == "return" and issubclass(type(result), nn.Module)):
        return None
    role = (_roles.get(id(frame.f_code)) or _learn_role(frame))[1]
    if role is _Role.IGNORED:
        return None
    for observation in _thread.observations:
        try:
            if event == "call":
                observation.entered(frame, role)
            elif role is _Role.MODULE_LOOKUP:
                observation.looked_up(result)
        except Exception as error:  # Raised from here, it would seem to come from the user's code.
            observation.fault = error
    if role is _Role.COMPILER:
        tracing.stop(_on_event)
    if role is not _Role.MODULE_LOOKUP:
        return None
    frame.f_trace_lines = False
    return _on_event


def _learn_role(frame: FrameType) -> tuple[CodeType, _Role]:
    code, home = frame.f_code, str(frame.f_globals.get("__name__"))
    if len(_roles) > _MOST_ROLES:
        _roles.clear()
    if compiler.is_compiler(code):
        role = _Role.COMPILER
    elif code.co_filename == "<string>" and (home.startswith("namedtuple_") or is_platform_module(home)):
        role = _Role.IGNORED  # Python generated it, for a named tuple or for a dataclass of torch's or ours.
    elif of_file(code.co_filename) is Origin.PLATFORM:
        is_method = (
            code.co_varnames[:1] == ("self",) and frame.f_globals.get("__package__") == "torch.nn.modules"
        )
        role = _Role.MODULE_LOOKUP if code.co_name in ("__getitem__", "__getattr__") else _Role.MODULE_METHOD
        role = role if is_method else _Role.IGNORED
    else:
        role = _Role.ENGINE if bounds.is_driver(home) else _Role.PROGRAM
    _roles[id(code)] = (code, role)
    return code, role


def _is_small(module: nn.Module) -> bool:
    found = [module]
    for part in found:
        if part is not None:
            found += children(part).values()
        if len(found) > bounds.MANY_MODULES // 4:
            return False
    return True


def _is_aside(frame: FrameType | None) -> bool:
    """Whether this code runs for an import or for a signal, and so is no part of the region."""
    functions = [
        getattr(handler, "__func__", getattr(handler, "func", handler)) for handler in signals.handlers()
    ]
    codes = {id(function.__code__) for function in functions if type(function) is types.FunctionType}
    while frame is not None:
        if id(frame.f_code) in codes or frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False


def _function_of(frame: FrameType) -> types.FunctionType:
    """A frame does not name its function. Find a user's closure through `gc`, which is slow; rebuild any other."""
    code = frame.f_code
    if code.co_freevars and of_file(code.co_filename) is Origin.USER:
        values = frame.f_locals
        for found in gc.get_referrers(code):
            if type(found) is types.FunctionType and all(
                contents(cell) is values.get(name, MISSING)
                for name, cell in zip(code.co_freevars, found.__closure__ or (), strict=True)
            ):
                return found
    if code not in _stand_ins or _stand_ins[code].__globals__ is not frame.f_globals:
        cells = tuple(types.CellType(None) for _ in code.co_freevars)
        _stand_ins[code] = types.FunctionType(code, frame.f_globals, closure=cells)
    return _stand_ins[code]

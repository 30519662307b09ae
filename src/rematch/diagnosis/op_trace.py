"""Watching one recomputation op by op and line by line. Only experiments pay for this."""

from __future__ import annotations

import difflib
import io
import socket
import sys
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import takewhile
from types import FrameType
from typing import Any

from torch import Tensor

from rematch._support import tracing
from rematch._support.origin import Origin, is_platform_module, of_file
from rematch._torch import compiler, ops
from rematch._torch.tensors import is_dense, storage_id
from rematch._torch.threadstate import DispatchMode, Unobserved
from rematch.recompute import fingerprint, frames
from rematch.recompute.digest import Digest, digest
from rematch.recompute.fingerprint import Fingerprint
from rematch.recompute.saved import form_text
from rematch.state.change import ATOMS
from rematch.state.containers import leaves
from rematch.state.kinds.references import contents

MOST_OPS = 20_000
_UNINITIALISED = ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")
_UNTOLD = ("detach", "alias", "_record_function_enter_new", "_record_function_exit")
_CHANNELS, _LOGGERS = (io.IOBase, socket.SocketType), ("logging", "warnings")
UNSEEN = "unseen"  # the second argument of `Communicates`, for an exchange that c10d does not count


class Communicates(Exception):
    """An experiment reached a collective, which this rank must not issue alone."""


class Untraceable(Exception):
    """The pass reached flex attention, which uncompiled would form all its scores and run out of memory."""


@dataclass(slots=True)
class Op:
    name: str
    stack: frames.Stack
    constants: str
    shapes: str
    inputs: list[Fingerprint | None]
    outputs: list[Fingerprint | None]
    reads: set[int]  # storages
    writes: set[int]
    makes: set[int]
    is_view: bool
    is_kernel: bool  # it adds many numbers up, or may, in an order of its own choice
    is_custom: bool  # it is not torch's, or allocates memory for a kernel that torch cannot see
    is_random: bool
    saved_before: int  # how many tensors the pass had saved

    @property
    def is_outside(self) -> bool:
        """Whether it makes a tensor of a list or an array."""
        return self.name.startswith("lift_fresh")

    @property
    def overwrites(self) -> set[int]:
        """The storages whose earlier values it does not use."""
        return self.writes if self.name in ("copy_", "fill_", "zero_") else set()

    def __str__(self) -> str:
        return f"{self.name}({self.constants}) → {self.shapes}"


@dataclass
class OpTrace:
    """With `detailed` off, this only refuses collectives and fills new memory with `fill`."""

    detailed: bool = True
    fill: int = 0
    after_write: Callable[[Op], None] | None = None
    ops: list[Op] = field(default_factory=list)
    lines: dict[frames.Line, None] = field(default_factory=dict)
    allocates: bool = False
    gradient_hooks: list[Digest] = field(default_factory=list)  # the values bound to each hook of the pass
    saved: Sized = ()  # the pass's saved tensors so far
    stops_at_native: bool = False  # whether a kernel that is not torch's counts as a collective

    @contextmanager
    def watching(self, _: object = None) -> Iterator[None]:
        with compiler.eager(), _TracingMode(self), self.following_lines() if self.detailed else nullcontext():
            yield

    def following_lines(self) -> AbstractContextManager[None]:
        return tracing.borrowed(self._on_line)

    @contextmanager
    def scouting(self, _: object = None) -> Iterator[None]:
        """Also stop short of exchanges that bypass c10d: a file or a socket, and native code if `stops_at_native`."""
        with tracing.borrowed(self._on_call, hears_c_calls=True), self.watching():
            yield

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or frame.f_globals.get("__name__") in _LOGGERS:
            return
        owner, module = getattr(function, "__self__", None), getattr(function, "__module__", None)
        is_channel = isinstance(owner, _CHANNELS) or module == "posix"
        is_shown = owner in (sys.stdout, sys.stderr) if isinstance(owner, io.IOBase) else False
        is_native = self.stops_at_native and isinstance(module, str) and not is_platform_module(module)
        if is_native or (
            is_channel and function.__name__.startswith(("write", "send", "recv")) and not is_shown
        ):
            raise Communicates(function.__name__, UNSEEN)

    def computes_from(self, storage: int) -> bool:
        """Whether an op reads this memory after the last one that allocated it."""
        later = takewhile(lambda op: storage not in op.makes, reversed(self.ops))
        return any(storage in op.reads - op.writes and not op.is_view for op in later)

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if of_file(frame.f_code.co_filename) is Origin.PLATFORM:
            if frame.f_code is Tensor.register_hook.__code__:
                self.gradient_hooks.append(_bound_numbers(frame.f_locals["hook"]))
            return None
        if event == "line":
            self.lines[frames.Line(frame.f_code, frame.f_lineno)] = None
        return self._on_line

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if ops.is_collective(op) or (self.stops_at_native and ops.is_custom(op)):
            name = getattr(op, "__name__", "collective").partition(".")[0].strip("_")
            raise Communicates(name) if ops.is_collective(op) else Communicates(name, UNSEEN)
        name = getattr(op, "__name__", str(op)).partition(".")[0]
        if name == "flex_attention":
            raise Untraceable
        told = self.detailed and name not in _UNTOLD and len(self.ops) < MOST_OPS
        given = leaves([args, kwargs]) if told else []
        tensors = [value for value in given if isinstance(value, Tensor)]
        inputs = _prints(tensors)
        result = op(*args, **kwargs)
        if name in _UNINITIALISED and isinstance(result, Tensor) and is_dense(result):
            self.allocates = True
            result.fill_(self.fill)
        if told:
            made = [value for value in leaves(result) if isinstance(value, Tensor)]
            with Unobserved():
                reads = set(map(storage_id, tensors))
                writes = set(map(storage_id, ops.written_arguments(op, args, kwargs)))
                makes = set(map(storage_id, made)) - reads
                shapes = ", ".join(_form(tensor) for tensor in made)
            constants = ", ".join(
                repr(value) for value in given if type(value) in ATOMS and value is not None
            )
            self.ops.append(
                Op(
                    name,
                    frames.stack(True),
                    constants,
                    shapes,
                    inputs,
                    _prints(made),
                    reads,
                    writes,
                    makes,
                    getattr(op, "is_view", False),
                    not ops.is_elementwise(op),
                    ops.is_custom(op) or name in _UNINITIALISED,
                    ops.is_random(op),
                    len(self.saved),
                )
            )
            if writes and self.after_write is not None:
                self.after_write(self.ops[-1])
        return result


class _TracingMode(DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, trace: OpTrace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # DTensor then issues plain ops and collectives, which this mode sees.
        return self.trace.run(op, args, kwargs or {})


def _bound_numbers(hook: Any) -> Digest:
    """The plain values in a hook's closure, defaults or partial arguments, such as a gradient's scale."""
    values = [*getattr(hook, "args", ()), *getattr(hook, "keywords", {}).values()]
    values += [
        *(getattr(hook, "__defaults__", None) or ()),
        *map(contents, getattr(hook, "__closure__", None) or ()),
    ]
    return digest([value for value in values if type(value) in ATOMS])


def _form(tensor: Tensor) -> str:
    return form_text(() if tensor.is_nested else tensor.shape, tensor.dtype)


def _prints(tensors: list[Tensor]) -> list[Fingerprint | None]:
    return fingerprint.fetch(fingerprint.fingerprints(tensors)) if tensors else []


def apart(a: list[Fingerprint | None], b: list[Fingerprint | None], limit: float = 0.0) -> bool:
    gaps = (fingerprint.gap(x, y) for x, y in zip(a, b, strict=False))
    return any(gap.size > limit if limit else gap for gap in gaps)


Pair = tuple[Op | None, Op | None, bool]


def align(forward: list[Op], again: list[Op], limit: float) -> list[Pair]:
    """Pair the ops of two passes, and say of each pair whether it differs."""

    def keys(ops: list[Op]) -> list[Any]:
        return [(op.name, op.stack.lines[:1]) for op in ops]

    pairs: list[Pair] = []
    matcher = difflib.SequenceMatcher(None, keys(forward), keys(again), autojunk=len(forward) > 2000)
    for verb, start, end, other_start, other_end in matcher.get_opcodes():
        left, right = forward[start:end], again[other_start:other_end]
        if verb == "equal":
            for a, b in zip(left, right, strict=True):
                pairs.append((a, b, a.shapes != b.shapes or apart(a.outputs, b.outputs, limit)))
        else:
            pairs += [(op, None, True) for op in left] + [(None, op, True) for op in right]
    return pairs

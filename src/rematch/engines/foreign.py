"""A call under an engine that is not torch's. It is never converted: its offloading and partitioning must stay."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from rematch._torch import tensors as internals
from rematch._torch.threadstate import Unobserved
from rematch.recompute import frames
from rematch.recompute.call import Call, Dialect, Traits
from rematch.state.change import ATOMS, same


class ForeignCall(Call):
    """Keywords that are tensors count among its positional arguments, so that it holds none of them either."""

    def __init__(
        self,
        fn: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        dialect: Dialect,
        has_grad: bool,
        caller: FrameType | None,
    ) -> None:
        """`caller` is the frame of the engine's entry point."""
        self._names = [name for name, value in kwargs.items() if isinstance(value, Tensor)]
        others = {name: value for name, value in kwargs.items() if name not in self._names}
        traits = Traits(has_grad, False, replays_autocast=False, dialect=dialect, rebuilds_inputs=True)
        inputs = [*args, *(kwargs[name] for name in self._names)]
        super().__init__(fn, inputs, others, traits)
        self.caller = caller
        self.is_without_grad = False  # a reversible network's backward also calls a block only to invert it
        self.actions: list[Callable[[], object]] | None = None  # for the end of the engine's backward
        with Unobserved():
            self._shapes = list(map(_shape, inputs))
            self._views = {at: view for at, item in enumerate(inputs) if (view := _view(item))}

    def stack(self) -> frames.Stack:
        return frames.stack(False, self.caller)

    def run(self, args: Sequence[Any], context: AbstractContextManager[Any] | None) -> Any:
        if self.inverse is not None:
            with torch.no_grad():
                return self.inverse(*args)
        split = len(args) - len(self._names)
        with torch.no_grad() if self.is_without_grad else nullcontext(), context or nullcontext():
            return self.fn(*args[:split], **dict(zip(self._names, args[split:], strict=True)), **self.kwargs)

    def run_plainly(self) -> Any:
        return self.run(self.args, None)

    def when_done(self, action: Callable[[], object]) -> None:
        if self.actions is None:
            action()
        else:
            self.actions.append(action)

    def flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
        """A later call's arguments as `run` takes them. None if that call has other options than this one."""
        if kwargs.keys() != {*self._names, *self.kwargs} or len(args) + len(self._names) != len(self._args):
            return None
        inputs = [*args, *(kwargs[name] for name in self._names)]
        pairs = [
            pair
            for pair, weak in zip(zip(self._args, inputs, strict=True), self._weak, strict=True)
            if not weak
        ]
        pairs += [(value, kwargs[name]) for name, value in self.kwargs.items()]
        is_alike = all(same(a, b) or not (type(a) in ATOMS or type(b) in ATOMS) for a, b in pairs)
        return inputs if is_alike and self._weak == [isinstance(value, Tensor) for value in inputs] else None

    def has_shapes_of(self, inputs: Sequence[Any]) -> bool:
        with Unobserved():
            return self._shapes == list(map(_shape, inputs))

    def has_widths_of(self, inputs: Sequence[Any]) -> bool:
        """Whether these could be other rows of the same data."""
        with Unobserved():
            shapes = zip(self._shapes, map(_shape, inputs), strict=True)
            return all(a[-1:] == b[-1:] or len(a) == 1 == len(b) for a, b in shapes)

    def own_inputs(self) -> list[Any] | None:
        """The forward's inputs, if the engine still holds them or the tensors that they were cut from."""
        inputs = self.args
        with Unobserved():
            for at, (base, *geometry) in self._views.items():
                if inputs[at] is None and (whole := internals.follow(base)) is not None:
                    inputs[at] = whole.as_strided(*geometry)
            if any(weak and item is None for item, weak in zip(inputs, self._weak, strict=True)):
                return None
            return [item.detach() if weak else item for item, weak in zip(inputs, self._weak, strict=True)]


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if isinstance(value, Tensor) and not value.is_nested else ()


def _view(value: Any) -> tuple[Any, ...] | None:
    base = internals.base(value) if isinstance(value, Tensor) and internals.is_dense(value) else None
    if base is None or base.dtype != value.dtype:
        return None
    return weakref.ref(base), value.shape, value.stride(), value.storage_offset()

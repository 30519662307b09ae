"""Watching the hooks on a region's weights, which a backward that runs region by region fires more than once."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rematch._support.origin import Origin, of_file
from rematch._torch import autograd
from rematch._torch import tensors as internals
from rematch._torch.threadstate import Unobserved
from rematch.recompute.frames import Line
from rematch.recompute.region import Region
from rematch.state.search import bounds

_SAMPLE = 4096  # elements of a gradient


class Harm(enum.Enum):
    STEPS = enum.auto()  # it updates the weight or takes the gradient away, as an optimizer in backward does
    IS_NOT_LINEAR = enum.auto()  # it clips, normalises or adds noise


class Firings:
    """Wraps one weight's hooks from a checked forward until the end of its backward."""

    def __init__(self, weight: Tensor, on_repeat: Callable[[Firings], None]) -> None:
        self.weight, self.on_repeat = weight, on_repeat
        self.harm: Harm | None = None
        self.hook_line: Line | None = None
        self._seen: list[tuple[int, int, Any]] = []  # a backward pass, a hook, and what it was given and gave
        self._is_entered = False
        self._stock = list(_hooks(weight))
        for hooks, key, hook in self._stock:
            hooks[key] = partial(self._fire, hook)

    def enter(self) -> None:
        """Backward has come to a region. What fired in an earlier backward pass was no repeat."""
        if not self._is_entered:
            self._is_entered, backward = True, autograd.backward_id()
            self._seen = [item for item in self._seen if item[0] == backward]
            self.harm = self.harm if self._seen else None
            autograd.when_backward_ends(self.close)

    def close(self) -> None:
        _open.pop(id(self.weight), None)
        for hooks, key, hook in self._stock:
            if key in hooks:
                hooks[key] = hook

    def _fire(self, hook: Any, given: Tensor) -> Any:
        weight, earlier = self.weight, [item[2] for item in self._seen if item[1] == id(hook)]
        version, before = internals.version(weight), None if given is weight else _sample(given)
        is_repeat = bool(earlier) and self._is_entered
        if is_repeat and self.harm is Harm.STEPS:
            self.on_repeat(self)
        result = hook(given)
        after = None if before is None else _sample(given if result is None else result)
        self._seen.append((autograd.backward_id(), id(hook), (before, after)))
        code = _code(hook)
        self.hook_line = Line(code, code.co_firstlineno)
        if given is weight and (weight.grad is None or internals.version(weight) != version):
            self.harm = Harm.STEPS
        elif is_repeat:
            if before is not None and not _is_in_proportion(*earlier[-1], before, after):
                self.harm = Harm.IS_NOT_LINEAR
            self.on_repeat(self)
        return result


_open: weakref.WeakValueDictionary[int, Firings] = weakref.WeakValueDictionary()
_last_used: dict[int, tuple[weakref.ref[Tensor], weakref.ref[Region]]] = {}


def watch(region: Region, node: Any, on_repeat: Callable[[Firings], None]) -> None:
    """`node` is the one that will run the region's own backward."""
    for weight in _hooked(region):
        firings = _open.get(id(weight)) or _open.setdefault(id(weight), Firings(weight, on_repeat))
        node.register_prehook(lambda _, firings=firings: firings.enter())


def firings_of(weight: Tensor) -> Firings | None:
    return _open.get(id(weight))


def shared_and_hooked(region: Region) -> Tensor | None:
    """A weight with a hook that another region, which still awaits its backward, has used too."""
    for weight in _hooked(region):
        earlier = _last_used.get(id(weight))
        _last_used[id(weight)] = (
            weakref.ref(weight, partial(_last_used.pop, id(weight))),
            weakref.ref(region),
        )
        if earlier is not None and earlier[1]() is not None:
            return weight
    return None


def _hooked(region: Region) -> list[Tensor]:
    weights = (tensor for tensor in region.state.tensors() if tensor.requires_grad and tensor.is_leaf)
    return [weight for weight in weights if id(weight) in _open or any(_hooks(weight))]


def _hooks(weight: Tensor) -> Iterator[tuple[dict[int, Any], int, Any]]:
    """The program's hooks on `weight`. Training engines' hooks are skipped, since they allow for repeated firing."""
    for hooks in internals.gradient_hooks(weight):
        for key, hook in list(hooks.items()):
            code = _code(hook)
            is_programs = code is not None and of_file(code.co_filename) is not Origin.PLATFORM
            if is_programs and not bounds.is_driver(getattr(getattr(hook, "func", hook), "__module__", None)):
                yield hooks, key, hook


def _code(hook: Any) -> Any:
    function = getattr(hook, "func", hook)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def _sample(gradient: Any) -> Tensor | None:
    if not isinstance(gradient, Tensor) or not internals.is_dense(gradient) or gradient.is_complex():
        return None
    with Unobserved():
        return gradient.reshape(-1)[:: gradient.numel() // _SAMPLE + 1].to("cpu", torch.float64, copy=True)


def _is_in_proportion(*samples: Tensor | None) -> bool:
    """Whether a hook has multiplied two gradients by the same factors."""
    if any(tensor is None for tensor in samples):
        return True
    given, gave, given_next, gave_next = (tensor for tensor in samples if tensor is not None)
    with Unobserved():
        left, right = gave * given_next, gave_next * given
        return not bool((left - right).norm() > 0.02 * (left.norm() + right.norm()))

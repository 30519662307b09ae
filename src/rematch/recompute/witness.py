"""Choosing the few saved tensors whose fingerprints stand for all that a pass saves."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rematch._torch import autograd

Form = tuple[Any, torch.dtype]  # a tensor's shape and type

_MOST_SHAPES = 64
_MOST_CHANGES = 2


class Routine(NamedTuple):
    """The graph that a site's forward keeps building."""

    offsets: list[int]  # for each saved tensor, the count of nodes since the first
    witnesses: frozenset[int]


class Witnesses:
    """A site's witnesses, for each shape of graph that its forward has built.

    A witness is a saved tensor from which no other saved tensor is computed, so every branch ends in one.
    A difference anywhere on a branch reaches it, unless a later op wipes that difference out. Two ops that do
    are known, and end a branch: a product with zeros, and a sum with a term that has no gradient.
    """

    def __init__(self) -> None:
        self._chosen: dict[int, list[int]] = {}
        self.has_zeros = False  # a saved tensor is all zero, as in a new gate or adapter: choose again later
        # False where every call is compared in full, so that a new choice would only cost a wait.
        self.are_used = True
        self.routine: Routine | None = None
        self._latest, self._changes = 0, 0
        self._scratch: dict[Hashable, set[int]] = {}

    def known(self, shape: int) -> list[int] | None:
        return self._chosen.get(shape)

    def choose(
        self,
        tensors: Sequence[Tensor],
        nodes: Sequence[int],
        forms: Sequence[Form],
        is_usable: Callable[[int], bool],
        zeros: Sequence[int],
    ) -> list[int]:
        """`nodes` has, for each tensor, the count of backward nodes at the moment that it was saved."""
        scratch = self.scratch(forms)
        usable = [at for at in range(len(tensors)) if at not in scratch and is_usable(at)]
        self.has_zeros = bool(zeros)
        return _ends(tensors, nodes, usable, zeros)

    def remember(self, shape: int, chosen: list[int]) -> None:
        if len(self._chosen) >= _MOST_SHAPES:  # Routing can give every call another shape.
            del self._chosen[next(iter(self._chosen))]
        self._chosen[shape], self.routine = chosen, None

    def note(self, shape: int, nodes: Sequence[int], is_plain: bool) -> None:
        """Count a forward of this shape. Two alike in a row make a routine, unless the site has often changed."""
        if shape != self._latest or not is_plain:
            self._latest, self._changes, self.routine = shape, self._changes + 1, None
        elif self.routine is None and self._changes <= _MOST_CHANGES and shape in self._chosen:
            self.routine = Routine([node - nodes[0] for node in nodes], frozenset(self._chosen[shape]))

    def scratch(self, forms: Sequence[Form]) -> Container[int]:
        """Among saved tensors of these forms, those that hold no result of the region's."""
        return self._scratch.get(types_of(forms), ()) if self._scratch else ()

    def learn_scratch(self, forms: Sequence[Form], found: set[int]) -> bool:
        """Note the saved tensors at the indices in `found` as scratch. Return whether any is new."""
        if found <= self._scratch.get(types_of(forms), set()):
            return False
        self._scratch.setdefault(types_of(forms), set()).update(found)
        self._chosen.clear()
        self.routine = None
        return True


def types_of(forms: Sequence[Form]) -> Hashable:
    """Equal for passes that save the same tensors, whatever the batch's size."""
    return tuple([(len(shape), dtype) for shape, dtype in forms])


def _ends(
    tensors: Sequence[Tensor], nodes: Sequence[int], usable: list[int], zeros: Sequence[int]
) -> list[int]:
    def is_closed(node: Any, number: int) -> bool:
        """Whether it multiplies by zeros, and so lets no difference through. A bias is saved first, and is added."""
        factors = [at for at in zeros if nodes[at] - 1 == number]
        return bool(factors) and not (factors == [nodes.index(number + 1)] and autograd.saves_bias(node))

    upstream: dict[int, Any] = {}  # the nodes, by their number, whose results reach a usable tensor
    results: set[tuple[int, int]] = set()  # those results: a node's number, and which of its outputs
    ends = []
    # Of what one op saves, its result comes first: that stands for the op's inputs.
    for at in sorted(usable, key=lambda at: (nodes[at], _number(tensors[at].grad_fn)), reverse=True):
        tensor, saver = tensors[at], upstream.get(nodes[at] - 1)
        saver = None if is_closed(saver, nodes[at] - 1) else saver
        # A hand-written backward may use a float that went into no result. But that may be padded with stale
        # bytes, which only a CPU's immediate comparison can still look into.
        is_aside = not tensor.requires_grad and tensor.is_floating_point() and tensor.is_cpu
        is_covered = saver is not None and not (is_aside and autograd.is_custom(saver))
        if not (is_covered or (_number(tensor.grad_fn), tensor.output_nr) in results):
            ends.append(at)
        todo = [(tensor.grad_fn, tensor.output_nr)]
        while todo:
            node, output = todo.pop()
            if (number := _number(node)) >= 0:
                results.add((number, output))
            if number >= nodes[0] - 1 and number not in upstream:
                upstream[number] = node
                todo += [] if is_closed(node, number) or _may_cancel(node) else node.next_functions  # type: ignore[union-attr]
    return ends[::-1]


def _may_cancel(node: Any) -> bool:
    """A straight-through estimator adds a value and takes it away again, once without its gradient."""
    return node.name() in ("AddBackward0", "SubBackward0") and any(
        edge is None for edge, _ in node.next_functions
    )


def _number(node: Any) -> int:
    number = None if node is None else autograd.node_number(node)
    return -2 if number is None or number >> 62 else number  # The nodes of leaves share the highest number.

"""What a training loop does between a model's forward and `backward`, noted so that it can be done again."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from rematch._torch import autograd
from rematch._torch.following import without_torch_function
from rematch.planner.script.structures import Place, Slot, places, rebuilt
from rematch.planner.script.weightless import weightless

_RESHAPES = (torch.Tensor.view, torch.Tensor.reshape, torch.reshape)


@dataclass
class Action:
    """One call: of a torch function, or of a module as a whole."""

    function: Any
    arguments: tuple[Any, Any]  # positional and by name, with a `Slot` for each tensor
    reads: list[int]
    results: dict[Place, int]
    autocast: tuple[torch.dtype, bool] | None  # its dtype, and whether it caches converted weights
    grad: bool
    shapes: tuple[torch.Size, torch.Size] | None  # before and after, if it reshapes
    frees: list[int] = field(default_factory=list)  # what the script let go of before its next call


class Trace(TorchFunctionMode):
    """Numbers each tensor that it meets, and holds only those that it did not see made.

    Calls inside a call are not noted. Autograd must save aliases while it is active: holding the script's own
    tensors would hide when the script lets go of them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.actions: list[Action] = []
        self.given: dict[int, torch.Tensor] = {}  # the batch, the labels, and whatever else came from outside
        self.is_noting = True
        self.pieces: list[int] = []  # the losses of the latest piece; its action makes the number -1
        self._numbers: dict[int, int] = {}  # by the id of a live tensor
        self._count = 0
        self._made: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.backward or function is torch.autograd.backward:
            return function(*args, **(kwargs or {}))
        return self.note(function, args, kwargs or {}, lambda: function(*args, **(kwargs or {})))

    def note(self, function: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        if not self.is_noting:
            return run()
        is_cast = torch.is_autocast_enabled("cpu")
        autocast = (torch.get_autocast_dtype("cpu"), torch.is_autocast_cache_enabled()) if is_cast else None
        self.is_noting = False
        try:
            result = run()
            made = list(places(result))
            if function is torch.Tensor.__setitem__:
                made = [((), args[0])]
            # The result of a factory or of `.grad` counts as given, should it be used.
            if (
                made
                and any(places((args, kwargs)))
                and getattr(function, "__self__", 0) is not torch.Tensor.grad
            ):
                arguments = rebuilt((args, kwargs), lambda item: Slot(self._number(item, made=False)))
                reads = [slot.number for _, slot in places(arguments, Slot)]
                results = {place: self._number(item, made=True) for place, item in made}
                reshapes = function in _RESHAPES and result.dtype == args[0].dtype
                shapes = (args[0].shape, result.shape) if reshapes else None
                grad = torch.is_grad_enabled()
                self.actions.append(Action(function, arguments, reads, results, autocast, grad, shapes))
            return result
        finally:
            self.is_noting = True

    def _number(self, tensor: torch.Tensor, made: bool) -> int:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)], self._count = self._count, self._count + 1
            if made:
                self._made[self._count - 1] = tensor
                weakref.finalize(tensor, self._freed, id(tensor))
            else:
                self.given[self._count - 1] = tensor
        return self._numbers[id(tensor)]

    def _freed(self, identity: int) -> None:
        number = self._numbers.pop(identity)
        if self.actions:
            self.actions[-1].frees.append(number)

    def takes_as_piece(self, losses: list[torch.Tensor], first: nn.Module) -> bool:
        """Note a backward that ends at a detached part of `first`'s result, as a loss in pieces has one."""
        with without_torch_function():
            nodes = autograd.nodes_from(loss.grad_fn for loss in losses)
            reached = {node.variable for node in nodes if hasattr(node, "variable")}
            parts = [leaf for leaf in reached if not isinstance(leaf, nn.Parameter)]
            weights = {weight for weight in first.parameters() if weight.requires_grad}
            if not parts or 2 * len(weights & reached) >= len(weights):
                return False
            for part in parts:
                part.grad = weightless(part.detach())
        if self.is_noting:
            self.pieces = [self._number(loss, made=False) for loss in losses]
            arguments: Any = ([Slot(number) for number in self.pieces],), {}
            self.actions.append(Action(_backward, arguments, self.pieces, {(): -1}, None, True, None))
        return True

    def finish(self, losses: list[torch.Tensor]) -> "TracedStep":
        """All that led to the losses, and to what the script still holds of the same forward.

        Without `losses`, those of the last piece are taken.
        """
        self.is_noting = False
        wanted = [self._number(tensor, made=False) for tensor in losses] or self.pieces
        if not losses:  # That backward was the step's own after all.
            last = [action for action in self.actions if action.function is _backward][-1]
            self.actions, self.pieces = self.actions[: list(map(id, self.actions)).index(id(last))], []
        leading = _leading_to(self.actions, set(wanted))
        start = next((action for action in leading if isinstance(action.function, nn.Module)), None)
        if start is None:
            raise ValueError("the loss of the first backward comes from no module's forward")
        later = self.actions[next(at for at, action in enumerate(self.actions) if action is start) :]
        held = set(self._numbers.values()) & {
            number for action in later for number in action.results.values()
        }
        kept = {id(action) for action in _leading_to(self.actions, {*wanted, *held, -1})}
        actions: list[Action] = []
        for action in self.actions:
            if id(action) in kept:
                actions.append(action)
            elif actions:
                actions[-1].frees += action.frees
        read = {number for action in actions for number in action.reads}
        # Of the tensors that share a storage, the last one made is the last to be replaced.
        owners = {id(t.untyped_storage()): (n, t) for n, t in sorted(self._made.items()) if n in held}
        self.actions = []
        return TracedStep(
            actions,
            {n: tensor for n, tensor in self.given.items() if n in read},
            wanted,
            dict(owners.values()),
        )


def _backward(losses: list[torch.Tensor]) -> None:
    torch.autograd.backward(losses)


def _leading_to(actions: list[Action], needed: set[int]) -> list[Action]:
    found = []
    for action in reversed(actions):
        if not needed.isdisjoint(action.results.values()):
            needed.update(action.reads)
            found.append(action)
    return found[::-1]


class TracedStep:
    """Does the noted calls again on other inputs, and lets go of each result when the script did."""

    def __init__(
        self,
        actions: list[Action],
        given: dict[int, torch.Tensor],
        losses: list[int],
        held: dict[int, torch.Tensor],
    ) -> None:
        self.actions, self.losses = actions, losses
        # The results that the script still had at its backward, without their memory.
        self.held = {
            number: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            for number, tensor in held.items()
        }
        self._alive = {number: weakref.ref(tensor) for number, tensor in held.items()}
        self.inputs = given  # less the weights, once they are bound
        self.weights: dict[int, Callable[[], torch.Tensor]] = {}

    @property
    def modules(self) -> list[nn.Module]:
        return [action.function for action in self.actions if isinstance(action.function, nn.Module)]

    def survivors(self) -> set[int]:
        """Those of `held` that the script still has."""
        return {number for number, reference in self._alive.items() if reference() is not None}

    def bind(self, models: list[nn.Module]) -> None:
        """Look up the models' own tensors at each replay, since the planner lends them others."""
        homes = {
            id(tensor): (module, name)
            for model in models
            for module in model.modules()
            for name, tensor in (
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            )
        }
        for number, tensor in list(self.inputs.items()):
            if id(tensor) in homes:
                self.weights[number] = functools.partial(getattr, *homes[id(self.inputs.pop(number))])

    def run(self, inputs: dict[int, torch.Tensor], sizes: dict[int, int], left: dict[int, int]) -> Any:
        """`sizes` maps the script's numbers of samples and tokens to those of these inputs.

        `left` has the bytes of the last micro-batch's results, each of which lasts until its variable is set again.
        """
        earlier = {number: torch.empty(size // 2, dtype=torch.float16) for number, size in left.items()}
        values = inputs | {number: look_up() for number, look_up in self.weights.items()}
        for cast, actions in itertools.groupby(self.actions, lambda action: action.autocast):
            with torch.autocast("cpu", cast[0], cache_enabled=cast[1]) if cast else nullcontext():
                for action in actions:
                    self._do(action, values, sizes)
                    for number in action.results.values():
                        earlier.pop(number, None)
        loss, *others = (values[loss] for loss in self.losses)
        return sum((tensor.sum() for tensor in others), loss if loss.numel() == 1 else loss.sum()), values

    def _do(self, action: Action, values: dict[int, torch.Tensor], sizes: dict[int, int]) -> None:
        args, kwargs = rebuilt(action.arguments, lambda slot: values[slot.number], Slot)
        if action.shapes is not None:
            args, kwargs = (args[0], _reshaped(*action.shapes, args[0].shape, sizes)), {}
        with torch.set_grad_enabled(action.grad):
            result = dict(places(action.function(*args, **kwargs)))
        values.update({number: result[place] for place, number in action.results.items() if place in result})
        for number in action.frees:
            values.pop(number, None)


def _reshaped(before: torch.Size, after: torch.Size, now: torch.Size, sizes: dict[int, int]) -> list[int]:
    """The shape that stands to `now` as `after` does to `before`. Scripts spell shapes out, as in `view(B * T, V)`."""
    shape, source, target = list(after), 0, 0
    while source < len(before) and target < len(after):
        first, start = source, target
        source, target = source + 1, target + 1
        while (taken := math.prod(before[first:source])) != (given := math.prod(after[start:target])):
            source, target = (source + 1, target) if taken < given else (source, target + 1)
        wanted = math.prod(now[first:source])
        if wanted != taken:
            mapped = [sizes.get(number, number) for number in after[start:target]]
            rest = math.prod(after[start + 1 : target])
            shape[start:target] = (
                mapped if math.prod(mapped) == wanted else [wanted // rest, *after[start + 1 : target]]
            )
    if math.prod(shape) != math.prod(now):  # a dimension of 1 that has grown was matched with another's
        shape = list(after)
        shape[0] = -1
    return shape

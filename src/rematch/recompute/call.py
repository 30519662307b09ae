"""A checkpointed call, as every engine presents it."""

from __future__ import annotations

import abc
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import compress
from typing import Any, NamedTuple

from torch import Tensor

from rematch._torch.tensors import follow
from rematch.recompute import frames

Context = Callable[[], AbstractContextManager[Any]]


class Dialect(NamedTuple):
    """The words that advice needs for an engine other than torch's own."""

    name: str  # as in "DeepSpeed's checkpoint"
    to_replay_rng: str
    to_keep_grad: str  # how to get a forward with grad


class Traits(NamedTuple):
    """How an engine treats a call. Policies and causes go by these, and never by the engine's name."""

    # True: the forward builds the graph, and the passes' saved tensors are compared. False: backward runs
    # through the recomputation's own graph, and the passes' outputs are compared.
    forward_has_grad: bool
    replays_rng: bool  # the engine itself rewinds torch's default generators
    is_converted: bool = False  # the script asked for a forward without grad, and was given one with
    replays_autocast: bool = True
    dialect: Dialect | None = None  # None for torch's own checkpoint, the only one that is ever converted
    tells_of_unpacking: bool = False  # it sends `Unpacked` for the saved tensors in a region's `on_unpack`
    replays_default_device: bool = False
    rebuilds_inputs: bool = False  # it may offload them, or compute them back from the outputs


class Selection(NamedTuple):
    """The two contexts that the script put around the passes."""

    forward_context: Context
    keeps_results: bool  # as selective checkpointing does


class Call(abc.ABC):
    """One call of a checkpointed function, which can be run again any number of times.

    It never holds its positional tensors: an enclosing checkpoint or an offloading hook may drop them.
    """

    def __init__(self, fn: Any, args: Sequence[Any], kwargs: dict[str, Any], traits: Traits) -> None:
        self.fn, self.kwargs, self.traits = fn, kwargs, traits
        # The function's inverse, while the engine asks for that to run in the function's place.
        self.inverse: Any = None
        self._args, self._weak = list(args), [False] * len(args)
        for at, arg in enumerate(args):
            if isinstance(arg, Tensor):
                self._args[at], self._weak[at] = weakref.ref(arg), True

    @property
    def args(self) -> list[Any]:
        args = self._args[:]
        for at in compress(range(len(args)), self._weak):
            args[at] = follow(args[at])
        return args

    @property
    def stops_after(self) -> int | None:
        """The number of saved tensors at which the engine cuts a recomputation short."""
        return None

    @property
    def selection(self) -> Selection | None:
        return None

    @abc.abstractmethod
    def run(self, args: Sequence[Any], context: AbstractContextManager[Any] | None) -> Any:
        """Run the function as the engine would. `context` stands in for the selection's."""

    @abc.abstractmethod
    def when_done(self, action: Callable[[], object]) -> None:
        """Run `action` as soon as nothing needs the state that the latest recomputation left."""

    def is_unused(self, at: int) -> bool:
        """Whether the node that saved this tensor is gone, so that backward cannot ask for it."""
        return False

    def run_plainly(self) -> Any:
        """Run the function without the engine. Call this only during the forward, while the inputs are alive."""
        return self.fn(*self.args, **self.kwargs)

    def stack(self) -> frames.Stack:
        """The lines that lead to the call. Call this only during the forward."""
        return frames.stack(within_region=False)

    def has_kept_results(self) -> bool:
        """Whether the forward of a call that `keeps_results` has kept any."""
        return False

    @property
    def keeps_results(self) -> bool:
        return self.selection is not None and self.selection.keeps_results


def top_level(output: Any) -> list[Tensor]:
    """The tensors of an output that autograd connects to a Function."""
    return [
        tensor for tensor in (output if isinstance(output, tuple) else [output]) if isinstance(tensor, Tensor)
    ]

"""The two places where torch's checkpointing is intercepted, and a uniform view of one call.

`checkpoint` itself stays untouched: libraries bind it at import and dynamo knows it by identity.
Every non-reentrant path instead builds a `_checkpoint_hook`, from a generator whose locals hold the
function and its arguments. Every reentrant path calls `CheckpointFunction.apply`.
"""

from __future__ import annotations

import copy
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import SimpleNamespace
from typing import Any, Protocol

import torch
import torch.utils.checkpoint
from torch import Tensor

from rematch._support.patching import replace
from rematch._torch.tensors import follow

_stock: Any = torch.utils.checkpoint
CheckpointError: type[Exception] = getattr(_stock, "CheckpointError", RuntimeError)
StopEarly: type[Exception] = getattr(_stock, "_StopRecomputationError", Exception)
_SELECTIVE: Any = getattr(_stock, "_CachedTorchDispatchMode", ())
_Hooks: Any = getattr(_stock, "_checkpoint_internal_hook", torch.autograd.graph.saved_tensors_hooks)

Unpack = Callable[[Any], Tensor]


class Listener(Protocol):
    """What the hooks of one non-reentrant call report to."""

    def watch_hooks(self, pack: Callable[[Tensor], Any], unpack: Unpack) -> tuple[Any, Unpack]: ...
    def end_forward(self, completed: bool) -> None: ...
    def recompute(self, *args: Any) -> None: ...


@functools.cache
def check_internals() -> None:
    """Refuse a torch whose checkpointing is built differently, before anything is patched."""

    def names(code: Any) -> set[str]:
        inner = [names(const) for const in code.co_consts if hasattr(const, "co_names")]
        return {*code.co_names, *code.co_varnames, *code.co_cellvars}.union(*inner)

    def missing() -> Iterator[str]:
        generator = "_checkpoint_without_reentrant_generator"
        generator += "_impl" * hasattr(_stock, generator + "_impl")
        needs = {
            generator: "_checkpoint_hook fn args kwargs context_fn recompute_context preserve_rng_state",
            "_recomputation_hook": "recomp_counter recomputed weak_holders handles _Handle early_stop",
            "_checkpoint_hook": "is_recomputed recompute_fn _StopRecomputationError",
            "CheckpointFunction": "run_function preserve_rng_state",
        }
        for owner, wanted in needs.items():
            found = getattr(_stock, owner, None)
            parts = vars(found).values() if isinstance(found, type) else [found]
            functions: list[Any] = [getattr(part, "__func__", part) for part in parts]
            have = set().union(*(names(f.__code__) for f in functions if hasattr(f, "__code__")))
            yield from (f"`{name}` in `{owner}`" for name in wanted.split() if name not in have)

    if lack := next(missing(), None):
        raise RuntimeError(
            f"rematch does not fit torch {torch.__version__}: torch.utils.checkpoint has no {lack}. "
            "Nothing was patched. Use a torch release that rematch's manual lists, or a newer rematch."
        )


def intercept(
    undo: ExitStack,
    on_frame: Callable[[FrameCall], Listener | None],
    on_reentrant: Callable[..., Any],
) -> None:
    """Route every call to `on_frame(call)` or `on_reentrant(stock_apply, fn, preserve_rng, *args)`."""
    stock_apply = _stock.CheckpointFunction.apply

    class Hooks(_stock._checkpoint_hook):
        pack_hook: Any
        unpack_hook: Unpack

        def __init__(self, frame: Any) -> None:
            super().__init__(frame)
            self.listener = on_frame(FrameCall(frame, sys._getframe(1).f_locals))
            if self.listener is not None:
                frame.recompute_fn = self.listener.recompute
                pack, self.unpack_hook = self.listener.watch_hooks(self.pack_hook, self.unpack_hook)
                vars(pack).update(vars(self.pack_hook))
                self.pack_hook = pack

        def __exit__(self, *error: Any) -> None:
            super().__exit__(*error)
            if self.listener is not None:
                self.listener.end_forward(error[0] is None)

    def apply(cls: Any, *args: Any) -> Any:
        if cls is not _stock.CheckpointFunction:
            return stock_apply.__func__(cls, *args)
        return on_reentrant(stock_apply, *args)

    replace(undo, _stock, "_checkpoint_hook", Hooks)
    replace(undo, _stock.CheckpointFunction, "apply", classmethod(apply))


class Call:
    """A checkpointed call. As it stands, a reentrant one."""

    reentrant = True
    selective = False
    spent_results = False  # stock PyTorch has used up what selective checkpointing kept
    context_fn: Any = None

    def __init__(self, fn: Any, args: Sequence[Any], kwargs: dict[str, Any], preserves_rng: bool) -> None:
        self.fn, self.kwargs, self.preserves_rng = fn, kwargs, preserves_rng
        # An enclosing checkpoint or offloading hook may drop the positional tensors: never hold them.
        self._args = [weakref.ref(arg) if isinstance(arg, Tensor) else arg for arg in args]
        self._weak = [isinstance(arg, Tensor) for arg in args]

    @property
    def args(self) -> list[Any]:
        return [follow(arg) if weak else arg for arg, weak in zip(self._args, self._weak, strict=True)]

    @property
    def stops_after(self) -> int | None:
        """The number of saved tensors at which stock PyTorch cuts the recomputation short."""
        return None

    def run(self, args: Sequence[Any], context: AbstractContextManager[Any] | None = None) -> Any:
        """Run the function again. `context` stands in for the one that `context_fn` gave."""
        with own_randomness() if self.preserves_rng else nullcontext(), context or nullcontext():
            return self.fn(*args)


class FrameCall(Call):
    """A non-reentrant call. Its frame owns the listener, so the frame is held weakly."""

    reentrant = False

    def __init__(self, frame: Any, scope: Any) -> None:
        super().__init__(scope["fn"], scope["args"], scope["kwargs"], scope["preserve_rng_state"])
        self._frame = weakref.ref(frame)
        self._holders = frame.weak_holders
        self._early_stop = frame.early_stop
        self._recompute = recompute = frame.recompute_fn
        self._context = scope["recompute_context"]
        self._cell = recompute.__closure__[recompute.__code__.co_freevars.index("recompute_context")]
        self.selective = isinstance(self._context, _SELECTIVE)
        self.context_fn = None if scope["context_fn"] is _stock.noop_context_fn else scope["context_fn"]

    @property
    def saved_count(self) -> int:
        return len(self._holders)

    @property
    def stops_after(self) -> int | None:
        return len(self._holders) if self._early_stop else None

    def run(self, args: Sequence[Any], context: AbstractContextManager[Any] | None = None) -> None:
        self._cell.cell_contents = context or _reusable(self._context)
        try:
            self._recompute(*args)
        finally:
            self._cell.cell_contents = None

    def deliver(self, tensors: Sequence[Tensor]) -> None:
        """Hand the recomputed tensors to the backward pass that asked for them."""
        frame: Any = self._frame()
        task = next(key for key, done in reversed(frame.is_recomputed.items()) if not done)
        recomputed = frame.recomputed[task]
        for reference, tensor in zip(self._holders, tensors, strict=False):
            if (holder := reference()) is not None:
                handle = holder.handles[task] = _stock._Handle()
                recomputed[handle] = tensor
        frame.recomp_counter[task] = len(tensors)
        if not frame.forward_completed and len(tensors) > len(self._holders):
            frame.ignore_saved_mismatch = True
        if self.selective:
            # The kept results are spent. Another backward over this graph computes them again.
            self.spent_results = any(kept_results(self._context))
            self._context.storage.clear()
            self._context, self.selective = nullcontext(), False

    def bypass_input_check(self) -> None:
        """Let the recomputation start although a positional tensor was written in place."""
        frame: Any = self._frame()
        # Older releases pass the keywords along as the first input.
        args = [self.kwargs] * ("inputs" in self._recompute.__code__.co_varnames) + self.args
        frame.get_inputs = lambda: args
        frame.input_saver = SimpleNamespace(
            grad_fn=SimpleNamespace(get_args=lambda _: args, saved_tensors=())
        )


def collecting(pack: Any, unpack: Unpack) -> AbstractContextManager[Any]:
    """Saved-tensor hooks that torch does not mistake for a user's."""
    pack._checkpoint_internal = True
    return _Hooks(pack, unpack)


def kept_results(context: Any) -> Iterator[tuple[Any, Tensor]]:
    """The results that a selective checkpoint's context holds, each with its op."""
    for op, kept in getattr(context, "storage", {}).items():
        entries = torch.utils._pytree.tree_flatten(list(kept.values() if isinstance(kept, dict) else kept))[0]
        values = (getattr(entry, "val", entry) for entry in entries)
        yield from ((op, value) for value in values if isinstance(value, Tensor))


def is_double_unpack(error: BaseException) -> bool:
    return isinstance(error, CheckpointError) and "unpacked once" in str(error)


def is_input_overwritten(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "modified by an inplace operation" in str(error)


def reentrant_backward_works() -> bool:
    """False inside `torch.autograd.grad` and `backward(inputs=...)`."""
    return bool(torch.autograd._is_checkpoint_valid())


def _reusable(context: Any) -> Any:
    """A context that acts like `context` and leaves it unspent, so that a pass can be run again."""
    if isinstance(context, _SELECTIVE):
        fresh = copy.copy(context)
        fresh.storage = copy.copy(context.storage)
        fresh.storage.update({op: copy.copy(kept) for op, kept in context.storage.items()})
        return fresh
    if hasattr(context, "_recreate_cm") and hasattr(context, "args"):
        return context._recreate_cm()
    return context


def own_randomness() -> AbstractContextManager[Any]:
    """Leave torch's default generators where they are, whatever the block draws."""
    return torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else [])

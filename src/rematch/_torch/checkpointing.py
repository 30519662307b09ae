"""The two places where torch's checkpointing is intercepted.

`checkpoint` itself stays untouched: libraries bind it at import and dynamo knows it by identity.
Every non-reentrant path instead builds a `_checkpoint_hook`, from a generator whose locals hold the
function and its arguments. Every reentrant path calls `CheckpointFunction.apply`.
"""

from __future__ import annotations

import copy
import functools
import gc
import inspect
import itertools
import operator
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import FunctionType, SimpleNamespace
from typing import Any, Protocol

import torch
import torch.utils.checkpoint
from torch import Tensor

from rematch._support.origin import Origin, of_file
from rematch._support.patching import replace
from rematch._torch.autograd import backward_id
from rematch._torch.functions import apply_for_any_class
from rematch._torch.tensors import is_dense

_stock: Any = torch.utils.checkpoint
CheckpointError: type[Exception] = getattr(_stock, "CheckpointError", RuntimeError)
StopEarly: type[Exception] = getattr(_stock, "_StopRecomputationError", Exception)
_SELECTIVE: Any = getattr(_stock, "_CachedTorchDispatchMode", ())
_Hooks: Any = getattr(_stock, "_checkpoint_internal_hook", torch.autograd.graph.saved_tensors_hooks)
# The generator behind every non-reentrant call. Since torch 2.14 the older name only passes on to the newer.
GENERATOR = "_checkpoint_without_reentrant_generator"
GENERATOR += "_impl" * hasattr(_stock, GENERATOR + "_impl")


def _own_class() -> Any:
    """Unsloth and axolotl put their own in its place, perhaps before rematch is imported."""
    known = [_stock.CheckpointFunction, *torch.autograd.Function.__subclasses__()]
    return next(
        item for item in known if (item.__module__, item.__name__) == (_stock.__name__, "CheckpointFunction")
    )


def _own_function() -> Any:
    """Likewise. None if the library has dropped torch's."""

    def is_own(one: Any) -> bool:
        return type(one) is FunctionType and one.__globals__ is vars(_stock) and one.__name__ == "checkpoint"

    if is_own(getattr(_stock.checkpoint, "__wrapped__", _stock.checkpoint)) and _is_torchs(_stock.checkpoint):
        return _stock.checkpoint
    return next(filter(is_own, gc.get_referrers(vars(_stock))), None)


def _is_torchs(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and of_file(code.co_filename) is Origin.PLATFORM


ReentrantFunction, checkpoint = _own_class(), _own_function()

Pack = Callable[[Tensor], Any]
Unpack = Callable[[Any], Tensor]


class FrameListener(Protocol):
    """What the hooks of one non-reentrant call report to."""

    def wrap_hooks(self, pack: Pack, unpack: Unpack) -> tuple[Pack, Unpack]: ...
    def end_forward(self, error: BaseException | None) -> None: ...
    def recompute(self, *args: Any) -> None: ...


@functools.cache
def check_internals() -> None:
    """Refuse a torch whose checkpointing is built differently, before anything is patched."""

    def names(code: Any) -> set[str]:
        inner = [names(const) for const in code.co_consts if hasattr(const, "co_names")]
        return {*code.co_names, *code.co_varnames, *code.co_cellvars}.union(*inner)

    def missing() -> Iterator[str]:
        needs = {
            GENERATOR: "_checkpoint_hook fn args kwargs context_fn recompute_context preserve_rng_state",
            "_recomputation_hook": "recomp_counter recomputed weak_holders handles _Handle early_stop",
            "_checkpoint_hook": "is_recomputed metadata_fn recompute_fn _StopRecomputationError",
            "CheckpointFunction": "run_function preserve_rng_state",
        }
        for owner, wanted in needs.items():
            found = ReentrantFunction if owner == "CheckpointFunction" else getattr(_stock, owner, None)
            if found is ReentrantFunction and not _is_torchs(found.forward):
                continue
            parts = vars(found).values() if isinstance(found, type) else [found]
            functions: list[Any] = [getattr(part, "__func__", part) for part in parts]
            have = set().union(*(names(f.__code__) for f in functions if hasattr(f, "__code__")))
            yield from (f"`{name}` in `{owner}`" for name in wanted.split() if name not in have)

    if lack := next(missing(), None):
        raise RuntimeError(
            f"rematch does not fit torch {torch.__version__}: torch.utils.checkpoint has no {lack}. "
            "Nothing was patched. Use a torch release that rematch's manual lists, or a newer rematch."
        )


def intercept_frames(
    undo: ExitStack, on_frame: Callable[[Frame, Sequence[Any]], FrameListener | None]
) -> None:
    """Offer every non-reentrant call to `on_frame(frame, args)`."""

    class ListenedHooks(_stock._checkpoint_hook):
        pack_hook: Pack
        unpack_hook: Unpack

        def __init__(self, frame: Any) -> None:
            super().__init__(frame)
            scope = sys._getframe(1).f_locals
            self.listener = on_frame(Frame(frame, scope), scope["args"])
            if self.listener is not None:
                frame.recompute_fn = self.listener.recompute
                pack, self.unpack_hook = self.listener.wrap_hooks(self.pack_hook, self.unpack_hook)
                vars(pack).update(vars(self.pack_hook))
                self.pack_hook = pack

        def __exit__(self, *error: Any) -> None:
            super().__exit__(*error)
            if self.listener is not None:
                # Some releases close the generator, and do not throw the function's error into it.
                is_closed = isinstance(error[1], GeneratorExit)
                self.listener.end_forward((is_closed and error[1].__context__) or error[1])

    replace(undo, _stock, "_checkpoint_hook", ListenedHooks)


def intercept_reentrant(undo: ExitStack, on_call: Callable[..., Any]) -> None:
    """Route every reentrant call to `on_call(stock_apply, fn, preserve_rng, *args)`."""
    stock_apply, for_any_class = ReentrantFunction.apply, apply_for_any_class(ReentrantFunction)

    def apply(cls: Any, *args: Any) -> Any:
        if cls is not ReentrantFunction or not _is_torchs(cls.forward):  # A library has changed what it does.
            return for_any_class(cls, *args)
        return on_call(stock_apply, *args)

    replace(undo, ReentrantFunction, "apply", classmethod(apply))


class Frame:
    """torch's record of one non-reentrant call, and the one store of that call's saved tensors.

    Autograd keeps a *holder* in place of each saved tensor, and a holder's `handles` say where its tensor is:

    - *dropped*: nowhere. Unpacking it makes torch ask for a recomputation.
    - *delivered*: a recomputation has left it there for one backward pass, which takes it once.
    - *kept*: it stays there for any backward pass, until it is dropped again.

    A holder dies with its node, so the store never keeps a tensor that backward is done with. torch's record owns
    the listener, and so is held weakly.
    """

    def __init__(self, frame: Any, scope: Any) -> None:
        self.fn, self.kwargs = scope["fn"], scope["kwargs"]
        self.preserves_rng: bool = scope["preserve_rng_state"]
        self.context_fn = None if scope["context_fn"] is _stock.noop_context_fn else scope["context_fn"]
        self.context = scope["recompute_context"]
        self.stock_recompute = recompute = frame.recompute_fn
        self.replays_device = "device_ctx" in recompute.__code__.co_freevars
        self._frame = weakref.ref(frame)
        self.holders = frame.weak_holders
        self.stops_early = frame.early_stop
        self._cell = recompute.__closure__[recompute.__code__.co_freevars.index("recompute_context")]

    def is_freed(self, at: int) -> bool:
        """Whether the node that saved this tensor is gone."""
        return at < len(self.holders) and self.holders[at]() is None

    def run(self, args: Sequence[Any], context: AbstractContextManager[Any] | None) -> None:
        """Call the function as torch would, inside `context` or an unspent twin of the call's own."""
        self._cell.cell_contents = context or (
            self.context if self.context_fn is None else _reusable(self.context)
        )
        try:
            self.stock_recompute(*args)
        finally:
            self._cell.cell_contents = self.context

    def drop_context(self) -> None:
        self.context.storage.clear()
        self.context = self._cell.cell_contents = nullcontext()

    def skip_metadata(self) -> None:
        """Spare torch its note of each saved tensor's shape, for a listener that compares the shapes itself."""
        frame: Any = self._frame()
        frame.metadata_fn = None

    def run_as_stock(self, args: Sequence[Any]) -> None:
        frame: Any = self._frame()
        if frame.metadata_fn is None:
            frame.metadata_fn, frame.x_metadatas = (lambda _: None), [None] * len(self.holders)
            frame.ignore_saved_mismatch = False
        self.run(args, None)

    def deliver(self, boxes: Sequence[list[Tensor]], asked: int) -> None:
        """Hand the recomputed tensors to the backward pass that asked for the one at index `asked`.

        Where torch has no shapes to compare, the others bypass its bookkeeping, and `take` has them.
        """
        frame: Any = self._frame()
        task = next(itertools.filterfalse(frame.is_recomputed.get, reversed(frame.is_recomputed)))
        is_compared = frame.metadata_fn is None
        direct = -2 - task if is_compared and task == backward_id() else None
        for at, (reference, (tensor,)) in enumerate(zip(self.holders, boxes, strict=False)):
            if (holder := reference()) is None:
                continue
            if direct is None or at == asked:
                handle = holder.handles[task] = _stock._Handle()
                frame.recomputed[task][handle] = tensor
            else:
                holder.handles[task], holder.handles[direct] = None, tensor
        frame.recomp_counter[task] = len(boxes)
        if is_compared or (not frame.forward_completed and len(boxes) > len(self.holders)):
            frame.ignore_saved_mismatch = True

    def kept(self) -> Iterator[tuple[int, Tensor]]:
        for at, reference in enumerate(self.holders):
            if (holder := reference()) is not None and KEPT in holder.handles:
                yield at, holder.handles[KEPT]

    def drop_kept(self) -> None:
        for reference in self.holders:
            if (holder := reference()) is not None:
                holder.handles.pop(KEPT, None)

    def as_inputs(self, args: list[Any]) -> list[Any]:
        """What torch hands to a recomputation. Older releases pass the keywords along as the first input."""
        return [self.kwargs] * ("inputs" in self.stock_recompute.__code__.co_varnames) + args

    def bypass_input_check(self, args: list[Any]) -> None:
        """Let the recomputation start from `args` although one of them was written in place."""
        self._take_inputs_from(self.as_inputs(args).copy)

    def offload_inputs(self) -> int:
        """Move the activations among the inputs to main memory until the recomputation. Return their bytes."""
        frame: Any = self._frame()
        try:
            node = None if hasattr(frame, "get_inputs") else frame.input_saver.grad_fn
            inputs = list(frame.get_inputs() if node is None else node.get_args(node.saved_tensors))
        except (
            RuntimeError,
            AttributeError,
        ):  # One has been overwritten, which backward will tell; or none is saved.
            return 0
        moved = {at: value.device for at, value in enumerate(inputs) if _is_activation(value)}
        for at, device in moved.items():
            is_pinned = device.type == "cuda"
            copied = torch.empty_like(inputs[at], device="cpu", pin_memory=is_pinned)
            inputs[at] = copied.copy_(inputs[at].detach(), non_blocking=is_pinned)

        def load() -> list[Any]:
            loaded = {
                at: inputs[at].to(device, non_blocking=True).requires_grad_() for at, device in moved.items()
            }
            return [loaded.get(at, value) for at, value in enumerate(inputs)]

        if moved:
            self._take_inputs_from(load)
        return sum(inputs[at].nbytes for at in moved)

    def _take_inputs_from(self, load: Callable[[], list[Any]]) -> None:
        frame: Any = self._frame()
        frame.get_inputs, frame.saved_args = load, []
        frame.input_saver = SimpleNamespace(
            grad_fn=SimpleNamespace(get_args=lambda _: load(), saved_tensors=())
        )


def _is_activation(value: Any) -> bool:
    return (
        type(value) is Tensor
        and is_dense(value)
        and value.grad_fn is not None
        and not (value.is_cpu or vars(value))
    )


KEPT = -1  # In `handles`, torch's keys are backward passes, and `Frame.deliver`'s lie below this one.


def take(holder: Any) -> Tensor | None:
    """The tensor that was delivered to this holder for the running backward pass. None if there is none."""
    tensor: Tensor | None = holder.handles.pop(-2 - backward_id(), None)
    return tensor


def end_failed_forward(error: BaseException) -> None:
    """Older releases leave a checkpoint's hooks in place for as long as its forward's error lives."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals is vars(_stock) and inspect.isgenerator(generator := frame.f_locals.get("gen")):
            generator.close()


def is_selective(context: Any) -> bool:
    return isinstance(context, _SELECTIVE)


def collecting(pack: Any) -> AbstractContextManager[Any]:
    """Saved-tensor hooks that torch does not mistake for a user's. `pack` returns a list that holds the tensor."""
    pack._checkpoint_internal = True
    return _Hooks(pack, operator.itemgetter(0))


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


def is_renewable(context: Any) -> bool:
    """Whether `Frame.run` can give each pass an unspent twin of this context."""
    return isinstance(context, _SELECTIVE) or (hasattr(context, "_recreate_cm") and hasattr(context, "args"))


def _reusable(context: Any) -> Any:
    """A context that acts like `context` and leaves it unspent, so that a pass can be run again."""
    if isinstance(context, _SELECTIVE):
        fresh = copy.copy(context)
        fresh.storage = copy.copy(context.storage)
        fresh.storage.update({op: copy.copy(kept) for op, kept in context.storage.items()})
        return fresh
    return context._recreate_cm() if is_renewable(context) else context

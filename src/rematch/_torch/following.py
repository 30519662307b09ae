"""The private parts of torch through which a script's training is followed and its checkpointing replaced."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data.dataloader import _BaseDataLoaderIter

from rematch._support.patching import replace
from rematch._torch.checkpointing import GENERATOR
from rematch._torch.functions import apply_for_any_class

outside_dispatch_modes: Callable[[], AbstractContextManager[Any]] = _disable_current_modes
without_torch_function: Callable[[], AbstractContextManager[Any]] = torch._C.DisableTorchFunction


# By module, the functions that wrap or hook a model's blocks to checkpoint them.
WRAPPING_FUNCTIONS = {
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper": [
        "checkpoint_wrapper",
        "apply_activation_checkpointing",
    ],
    "torch.distributed._composable.checkpoint_activation": ["checkpoint"],
}


def skip_checkpoints(undo: ExitStack, around: Callable[[Any], AbstractContextManager[bool]]) -> None:
    """Run each `checkpoint(function, ...)` inside `around(function)`, and as a plain call where that gives True."""
    stock: Any = torch.utils.checkpoint
    generator, apply = (
        getattr(stock, GENERATOR),
        apply_for_any_class(stock.CheckpointFunction),
    )

    def non_reentrant(function: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        with around(function) as skipped:
            if skipped:
                yield
            else:
                yield from generator(function, *args, **kwargs)

    def reentrant(cls: Any, function: Any, preserve_rng: Any, *args: Any) -> Any:
        if cls is not stock.CheckpointFunction:
            return apply(cls, function, preserve_rng, *args)
        with around(function) as skipped:
            return function(*args) if skipped else apply(cls, function, preserve_rng, *args)

    replace(undo, stock, GENERATOR, non_reentrant)
    replace(undo, stock.CheckpointFunction, "apply", classmethod(reentrant))


class Loaded(NamedTuple):
    """A batch, and where a `DataLoader` got it."""

    batch: Any
    dataset: Any
    collate: Callable[[Any], Any]
    size: int | None  # samples in a batch, where the loader knows


def watch_loaders(undo: ExitStack, on_batch: Callable[[Loaded], Any]) -> None:
    """The script gets the batch that `on_batch` returns."""
    stock = _BaseDataLoaderIter.__next__

    def __next__(self: Any) -> Any:
        batch = stock(self)
        size = getattr(self._index_sampler, "batch_size", None)
        return on_batch(Loaded(batch, self._dataset, self._collate_fn, size))

    replace(undo, _BaseDataLoaderIter, "__next__", __next__)


def runs_hook_on_gradient(parameter: torch.Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


def pre_hooks(module: torch.nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def drop_pre_hooks(module: torch.nn.Module, is_dropped: Callable[[Any], bool]) -> None:
    for key in [key for key, hook in module._forward_pre_hooks.items() if is_dropped(hook)]:
        del module._forward_pre_hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)

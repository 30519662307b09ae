"""Where an accelerator differs from the CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, during which nothing may be read back."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def generator_rewinder() -> Callable[[], None]:
    """A function that puts torch's default generators back where they are now."""
    modules: list[Any] = [torch, *([torch.cuda] if torch.cuda.is_initialized() else [])]
    states = [module.get_rng_state() for module in modules]

    def rewind() -> None:
        for module, state in zip(modules, states, strict=True):
            module.set_rng_state(state)

    return rewind


@contextmanager
def own_randomness() -> Iterator[None]:
    """Leave torch's default generators where they are, whatever the block draws."""
    rewind = generator_rewinder()
    try:
        yield
    finally:
        rewind()

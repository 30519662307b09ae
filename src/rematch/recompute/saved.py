"""What one pass over a region saved for backward, and how two passes differ."""

from __future__ import annotations

import enum
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rematch._torch import engine
from rematch._torch import tensors as internals
from rematch._torch.threadstate import Unobserved
from rematch.recompute import fingerprint, frames
from rematch.state.capture import State
from rematch.state.change import Path

_NOWHERE = frames.Stack()


@dataclass(slots=True)
class Saved:
    form: tuple[Any, ...]  # shape, dtype and device
    requires_grad: bool
    stack: frames.Stack
    node: int  # counts backward nodes, so it is equal for tensors that one op saved
    version: int
    at_save: Tensor | None  # the fingerprint at the moment of saving, where the tensor may be filled later
    print: Tensor | None = None
    made_by: str = ""
    path: Path | None = None  # if the tensor is part of the region's state
    overwritten: bool = False

    def __str__(self) -> str:
        return f"{str(self.form[1]).removeprefix('torch.')}{list(self.form[0])}"


class Recorder:
    """Fingerprints are taken when the pass ends, because that is how backward will find the tensors."""

    def __init__(self, located: bool, early: bool = False, all_early: bool = False) -> None:
        self.located, self.early, self.all_early = located, early, all_early
        self.tensors: list[Tensor] = []
        self.saved: list[Saved] = []

    def add(self, tensor: Tensor) -> None:
        with Unobserved():
            form = (() if tensor.is_nested else tuple(tensor.shape), tensor.dtype, tensor.device)
            version = 0 if tensor.is_inference() else internals.version(tensor)
            may_be_unfilled = (
                self.early and not tensor.requires_grad and not isinstance(_whole(tensor), nn.Parameter)
            )
            at_save = _prints([tensor])[0] if may_be_unfilled or self.all_early else None
            self.saved.append(
                Saved(
                    form,
                    tensor.requires_grad,
                    frames.stack(True) if self.located else _NOWHERE,
                    engine.nodes_made(),
                    version,
                    at_save,
                )
            )
        self.tensors.append(tensor)

    def finish(self, state: State) -> list[Saved]:
        tensors, self.tensors = self.tensors, []
        with Unobserved():
            paths = state.tensor_paths()
            for saved, tensor, one in zip(self.saved, tensors, _prints(tensors), strict=True):
                saved.print, saved.path = one, paths.get(id(_whole(tensor)))
                saved.overwritten = not tensor.is_inference() and internals.version(tensor) != saved.version
                if not saved.overwritten and tensor.requires_grad and (node := tensor.grad_fn) is not None:
                    saved.made_by = node.name()
        return self.saved


def _whole(tensor: Tensor) -> Tensor:
    return tensor if (base := internals.base(tensor)) is None else base


def _prints(tensors: list[Tensor]) -> list[Tensor | None]:
    # Kernels save scratch space and unused random seeds in these forms, and never initialise them.
    def is_scratch(tensor: Tensor) -> bool:
        if tensor.is_floating_point() or tensor.is_complex() or tensor.is_nested:
            return False
        return tensor.dim() == 0 or (
            tensor.dim() == 1 and str(tensor.dtype) in ("torch.uint8", "torch.uint64")
        )

    return fingerprint.fingerprints(None if is_scratch(tensor) else tensor for tensor in tensors)


class Level(enum.IntEnum):
    EQUAL = 0
    ROUNDING = 1
    VALUES = 2
    FORM = 3
    COUNT = 4
    ERROR = 5


@dataclass(slots=True)
class Difference:
    level: Level
    indices: list[int]  # of the saved tensors that differ at this level
    size: float = 0.0  # the relative distance of the first
    filled_late: bool = False  # the forward saved a tensor and filled it afterwards


def compare(
    forward: list[Saved], again: list[Saved], ignored: Collection[int], cut_short: bool
) -> Difference:
    """`cut_short` says that `again` was stopped at its last save."""
    pairs = list(zip(forward, again, strict=False))
    unlike = [at for at, (a, b) in enumerate(pairs) if a.form != b.form]
    if len(forward) != len(again):
        return Difference(Level.COUNT, unlike or [len(pairs)])
    if unlike:
        return Difference(Level.FORM, unlike)
    numbers = fingerprint.fetch([one for a, b in pairs for one in (a.at_save, a.print, b.print)])
    distances, filled_late = {}, False
    for at, saved in enumerate(forward):
        at_save, first, second = numbers[3 * at : 3 * at + 3]
        late = not saved.overwritten and fingerprint.distance(at_save, first) > 0
        # A running statistic is saved, then updated; backward reads the live buffer, as without checkpointing.
        if at in ignored or (late and saved.path is not None) or saved.overwritten:
            continue
        filled_late |= late
        # Unfilled memory may hold the right values by luck, so this does not rest on comparing them.
        unfilled = late and cut_short and saved.node == forward[-1].node
        if gap := 1.0 if unfilled else fingerprint.distance(first, second):
            distances[at] = gap
    limit = fingerprint.rounding(saved.form[1] for saved in forward)
    if not any(_is_float(forward[at].form[1]) for at in distances):
        limit = 0.0  # Only rounding in floats can excuse a changed index or mask.
    beyond = [at for at, gap in distances.items() if not gap <= limit]
    indices = beyond or list(distances)
    level = Level.VALUES if beyond else Level.ROUNDING if distances else Level.EQUAL
    return Difference(level, indices, distances[indices[0]] if indices else 0.0, filled_late)


def _is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def all_differing(first: list[Saved], second: list[Saved]) -> set[int]:
    """The saved tensors that are not exactly alike in two passes."""
    numbers = fingerprint.fetch([one.print for pair in zip(first, second, strict=False) for one in pair])
    return {
        at for at in range(len(numbers) // 2) if fingerprint.distance(numbers[2 * at], numbers[2 * at + 1])
    }

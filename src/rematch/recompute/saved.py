"""What one pass over a region saved for backward."""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rematch._torch import devices, distributed
from rematch._torch import tensors as internals
from rematch._torch.autograd import is_custom, node_name, node_number, nodes_made
from rematch._torch.threadstate import Unobserved, without_autocast
from rematch.recompute import fingerprint, frames
from rematch.recompute.fingerprint import Fingerprint
from rematch.recompute.witness import Form, Routine, Witnesses
from rematch.state.change import Path

_NOWHERE = frames.Stack()
_DROPPED = torch.empty(0, device="cpu")
_form = attrgetter("shape", "dtype")


class SavedInfo(NamedTuple):
    """One saved tensor, for a finding to describe."""

    form: Form
    stack: frames.Stack
    requires_grad: bool
    made_by: str
    is_result: bool  # of the op that saved it
    path: Path | None  # if the tensor is part of the region's state

    def __str__(self) -> str:
        return form_text(self.form[0], self.form[1])


def form_text(shape: Any, dtype: torch.dtype) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


@dataclass(slots=True)
class PassRecord:
    """The shape and dtype of each tensor that a pass saved, and fingerprints of some or all. It holds no tensor."""

    forms: list[Form] = field(default_factory=list)
    nodes: list[int] = field(default_factory=list)  # autograd's node count at each save; equal within an op
    prints: dict[int, Fingerprint] = field(default_factory=dict)
    early: dict[int, Fingerprint] = field(default_factory=dict)  # taken at the moment of saving
    overwritten: frozenset[int] = frozenset()
    # Saved weights and buffers that the pass only reads. Rounding cannot explain a difference in them.
    given: frozenset[int] = frozenset()
    details: dict[int, SavedInfo] = field(default_factory=dict)
    streams: set[Any] = field(default_factory=set)  # this and `waits_for_device` come from the `Recorder`
    waits_for_device: bool = False
    is_identical: bool = False  # all fingerprints were compared on the CPU, and equal the forward's
    is_read_later: bool = False  # some fingerprints are still on an accelerator
    is_routine: bool = False  # the site has built a graph of this shape before
    is_partial: bool = False  # witnesses were chosen after tensors were dropped, so a branch may have none

    def __len__(self) -> int:
        return len(self.forms)

    def __getitem__(self, at: int) -> SavedInfo:
        return self.details.get(at) or SavedInfo(self.forms[at], _NOWHERE, False, "", False, None)

    def each(self) -> list[SavedInfo]:
        return [self[at] for at in range(len(self))]


class Recorder:
    """Holds a pass's saved tensors until the pass ends, to fingerprint the values that backward will read.

    `in_full` fingerprints and describes them all. `located` also notes the line of each. Those for which
    `is_early` holds are also fingerprinted as they are saved, to show whether something writes them afterwards.
    While the pass builds the site's usual graph, `routine`, only the witnesses are held and the rest are dropped.
    """

    def __init__(
        self,
        in_full: bool = False,
        located: bool = False,
        is_early: Callable[[int, Tensor], bool] | None = None,
        routine: Routine | None = None,
        tensors: list[Tensor] | None = None,
    ) -> None:
        self.routine = routine
        self.dropped: dict[int, Form] = {}
        self.in_full, self.located, self.is_early = in_full, located, is_early
        self.tensors = tensors or []
        self.nodes: list[int] = []
        self.versions: list[int] = []
        self.stacks: list[frames.Stack] = []
        self.early: dict[int, Fingerprint | None] = {}
        self.fault: Exception | None = None
        self.streams: set[Any] = set()  # the accelerator streams on which ops saved these tensors
        self.waits_for_device = False  # the pass uses unknown side streams, so wait for the whole device

    def try_add(self, tensor: Tensor) -> None:
        """Like `add`, but raise any error when the pass ends. Raised here, it would seem to come from the user's op."""
        try:
            self.add(tensor)
        except Exception as error:
            self.fault = error

    def add(self, tensor: Tensor) -> None:
        nodes, routine = self.nodes, self.routine
        at = len(nodes)
        nodes.append(nodes_made())
        if routine is not None:
            if at >= len(routine.offsets) or nodes[at] - nodes[0] != routine.offsets[at]:
                self.routine = None
            elif at not in routine.witnesses:
                self.dropped[at], tensor = _form(tensor), _DROPPED
        if tensor is not _DROPPED and not tensor.is_cpu:
            self.streams.add(devices.current_stream(tensor))
        self.tensors.append(tensor)
        self.versions.append(internals.version(tensor))
        if self.located or self.is_early:
            self._look(at, tensor)

    def _look(self, at: int, tensor: Tensor) -> None:
        with Unobserved(), without_autocast():
            if self.located:
                self.stacks.append(frames.stack(within_region=True))
            if self.is_early is not None and self.is_early(at, tensor):
                self.early[at] = fingerprint.take(tensor)

    @property
    def is_plain(self) -> bool:
        """Whether a recomputation may skip `add` and just set `tensors`, as nothing is noted at each save."""
        return not (self.in_full or self.located or self.is_early)

    def unwritten(self) -> list[Tensor]:
        return [
            tensor
            for tensor, version in zip(self.tensors, self.versions, strict=True)
            if internals.version(tensor) == version
        ]

    def clear(self) -> None:
        self.tensors = []

    def of_forward(
        self, witnesses: Witnesses | None, rewritten: Container[int], paths: Mapping[int, Path]
    ) -> PassRecord:
        """Build the forward's record. Tensors with an id in `rewritten` were written unversioned, and are skipped."""
        with Unobserved(), without_autocast():
            saves, tensors = self._saves(paths), self.tensors
            saves.streams, saves.waits_for_device = self.streams, self.waits_for_device

            def is_usable(at: int) -> bool:
                tensor = tensors[at]
                return at not in saves.overwritten and id(_whole(tensor)) not in rewritten

            def is_readable(at: int) -> bool:
                return at not in self.dropped and is_usable(at) and internals.local(tensors[at]) is not None

            if self.in_full and witnesses is not None and (workspaces := self._workspaces(saves)):
                witnesses.learn_scratch(saves.forms, workspaces)
            if self.in_full or witnesses is None:
                self._take(saves, dict.fromkeys(filter(is_usable, range(len(tensors)))))
            if witnesses is not None and tensors:
                first, count = self.nodes[0], len(tensors)
                shape = hash((count, sum(self.nodes) - count * first, self.nodes[-1] - first))
                ends = witnesses.known(shape)
                saves.is_routine = ends is not None
                if ends is None or (self.in_full and witnesses.has_zeros and witnesses.are_used):
                    zeros = fingerprint.of_zeros(saves.prints) if self.in_full else []
                    ends = witnesses.choose(tensors, self.nodes, saves.forms, is_readable, zeros)
                    saves.is_partial = bool(self.dropped)
                    if not self.dropped:
                        witnesses.remember(shape, ends)
                witnesses.note(shape, self.nodes, is_plain=not saves.overwritten)
                if not self.in_full:
                    self._take(saves, dict.fromkeys(filter(is_usable, ends)))
        return saves

    def _workspaces(self, saves: PassRecord) -> set[int]:
        """Bytes that one of torch's own ops saves beside its result, as an RNN does. Their gaps hold stale memory.

        An experiment would often miss that, since a replay may get the same stale memory again.
        """
        details = saves.details.items()
        ops = {
            self.nodes[at]
            for at, saved in details
            if saved.is_result and not is_custom(self.tensors[at].grad_fn)
        }
        flat = (at for at, saved in details if (len(saved.form[0]), saved.form[1]) == (1, torch.uint8))
        return {at for at in flat if self.nodes[at] in ops and saves[at].path is None}

    def of_routine_forward(self) -> PassRecord | None:
        """A cheaper `of_forward`. None if the forward departed from `routine` or overwrote a saved tensor."""
        if self.routine is None or len(self.nodes) != len(self.routine.offsets):
            return None
        with Unobserved(), without_autocast():
            if (saves := self._saves({})).overwritten:
                return None
            self._take(saves, dict.fromkeys(self.routine.witnesses))
        saves.streams, saves.is_routine, self.tensors = self.streams, True, []
        return saves

    def of_recomputation(self, forward: PassRecord | None) -> PassRecord:
        """Fingerprint what `forward` has a fingerprint of, or everything."""
        with Unobserved(), without_autocast():
            saves = self._saves({})
            if forward is not None:
                self.streams |= forward.streams
                self.waits_for_device = forward.waits_for_device
            self._take(saves, dict.fromkeys(range(len(saves))) if forward is None else forward.prints)
            if saves.early:
                self._take(saves, {at: saves.early[at] for at in saves.overwritten & saves.early.keys()})
        saves.is_identical = forward is not None
        for at, found in saves.prints.items():
            saves.is_identical &= forward is not None and found is forward.prints.get(at)
            saves.is_read_later |= not found.sample.is_cpu
        return saves

    def _saves(self, paths: Mapping[int, Path]) -> PassRecord:
        if self.fault is not None:
            raise self.fault
        tensors = self.tensors
        try:
            forms = list(map(_form, tensors))
        except RuntimeError:  # A nested tensor has no shape.
            forms = [((), tensor.dtype) if tensor.is_nested else _form(tensor) for tensor in tensors]
        if "deepspeed" in sys.modules:
            forms = [
                (internals.gathered_shape(tensor), form[1]) if form[0] == (0,) else form
                for tensor, form in zip(tensors, forms, strict=True)
            ]
        for at, form in self.dropped.items():
            forms[at] = form
        saves = PassRecord(forms, self.nodes[:])
        if self.versions and (versions := list(map(internals.version, tensors))) != self.versions:
            saves.overwritten = frozenset(at for at, now in enumerate(versions) if now != self.versions[at])
        if self.early:
            saves.early = {at: found for at, found in self.early.items() if found is not None}
        for at, tensor in enumerate(tensors if self.in_full or self.located else ()):
            node = None if at in saves.overwritten else tensor.grad_fn
            stack = self.stacks[at] if self.located else _NOWHERE
            path = paths.get(id(_whole(tensor)))
            is_result = node is not None and node_number(node) == self.nodes[at] - 1
            made_by = "" if node is None else node_name(node)
            saves.details[at] = SavedInfo(forms[at], stack, tensor.requires_grad, made_by, is_result, path)
        return saves

    def _take(self, saves: PassRecord, wanted: Mapping[int, Fingerprint | None]) -> None:
        """Fingerprint the `wanted` tensors into `saves`. Unless `in_full`, a weight is only sampled, to save time."""
        keys, distinct, tensors = {}, {}, self.tensors  # Several ops often save one tensor.
        for at, like in wanted.items():
            if at < len(tensors) and not (
                distributed.in_flight and distributed.is_being_written(tensors[at])
            ):
                keys[at] = key = (id(tensors[at]), id(like))
                distinct[key] = (
                    tensors[at],
                    like,
                    like is None and not self.in_full and _is_weight(tensors[at]),
                )
        # A branch on a side stream may be joined only after the region, and must not be read half written.
        if self.waits_for_device:
            devices.wait()
        elif self.streams:
            devices.follow(self.streams, [tensor for tensor, _, _ in distinct.values()])
        taken = dict(zip(distinct, fingerprint.take_all(distinct.values()), strict=True))
        for at, key in keys.items():
            if (found := taken[key]) is not None:
                saves.prints[at] = found


def may_be_unfilled(_: int, tensor: Tensor) -> bool:
    """Whether an op may have saved this tensor before writing its values, as it can with one that has no grad."""
    return not (tensor.requires_grad or _is_weight(tensor))


def _whole(tensor: Tensor) -> Tensor:
    return tensor if (base := internals.base(tensor)) is None else base


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or isinstance(internals.base(tensor), torch.nn.Parameter)

"""Running ops on fake tensors, and writing them to a tape.

Tensors are fake, except for small ones that depend on no weight, such as token ids, positions and masks.
Those are computed, because models branch on them: transformers, for one, builds a full attention mask
whenever it cannot read the positions.
"""

import math
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rematch._torch.autograd import backward_id
from rematch._torch.ops import written_arguments
from rematch._torch.planning_fakes import ValueNeeded, is_fake
from rematch._torch.planning_ops import DispatchMode, Operator, without_function_modes
from rematch.planner.measure.costs import cost_of
from rematch.planner.measure.fakes import CallKey, Fakes, Layout, call_key
from rematch.planner.measure.lines import user_frames
from rematch.planner.measure.nested import map_tensors, tensors_in
from rematch.planner.measure.ops import arguments, name_of
from rematch.planner.measure.tape import NEVER, Buffer, OpCost, Save, Tape
from rematch.planner.model.refusals import ONLY_DATA_PARALLEL
from rematch.planner.question.options import Unplannable

_LARGEST_COMPUTED = {True: 1 << 12, False: 1 << 22}  # elements, by whether they are floats
_CUDA_ALLOCATION_UNIT = 512
_BETWEEN_PARTS = frozenset(
    [
        *(f"c10d::{name}" for name in ("send", "recv_", "alltoall_", "alltoall_base_")),
        "_c10d_functional::all_to_all_single",
    ]
)
_LIFT = torch.ops.aten.lift_fresh.default


class Packed:
    """What autograd keeps in place of a saved tensor."""

    def __init__(self, tensor: torch.Tensor, save: Save, tape: Tape) -> None:
        self.layout, self.save, self._tape = Layout.of(tensor), save, tape

    def release(self) -> None:
        self.save.release = self._tape.now

    __del__ = release


class TapeWriter(DispatchMode):
    """Writes the ops that run under it to `tape`, one tick each.

    It watches storages through weak references, so it keeps none alive. It never changes the values of a real
    tensor that is older than the tape. `pack` and `unpack` are meant as autograd's saved-tensor hooks.
    """

    def __init__(self, fakes: Fakes, cuda: bool) -> None:
        super().__init__()
        self.tape = Tape()
        self.written: set[int] = set()  # ids of the older storages that ops changed
        self._fakes, self._cuda = fakes, cuda
        self._buffers: dict[int, Buffer] = {}
        # Real storages that a fake op has written, so that their values are out of date.
        self._stale: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._watches: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._costs: dict[CallKey, OpCost] = {}

    def buffer_of(self, tensor: torch.Tensor) -> Buffer | None:
        return self._buffers.get(id(tensor.untyped_storage()))

    def pack(self, tensor: torch.Tensor) -> Packed:
        return Packed(tensor, Save(self.buffer_of(tensor), self.tape.now, NEVER), self.tape)

    def unpack(self, packed: Packed) -> torch.Tensor:
        tensor = self._fakes.new(packed.layout)
        # The hold ends when both the token and this stand-in are gone.
        self._watch(tensor.untyped_storage(), packed.release)
        return tensor

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_function_modes():  # in a backward they are still on, and would see each look at a shape
            return self._write(op, types, args, kwargs or {})

    def _write(self, op: Operator, types: Any, args: Any, kwargs: Any) -> Any:
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if name_of(op) in _BETWEEN_PARTS or any(item.__name__ == "DTensor" for item in types):
            raise ValueError(
                f"{_user_line()} works on a part of the model or of a sample, and {ONLY_DATA_PARALLEL}"
            )
        if "device" in kwargs:
            kwargs = {**kwargs, "device": torch.device("cpu")}
        inputs = tensors_in((*args, *kwargs.values()))
        changed = written_arguments(op, args, kwargs, statistics=False)
        key = call_key(op, args, kwargs)
        old = set() if op is _LIFT else {id(tensor.untyped_storage()) for tensor in inputs}
        result = self._run(op, args, kwargs, inputs, changed, key)

        for tensor in changed:
            if buffer := self.buffer_of(tensor):
                buffer.rewritten = self.tape.now
                buffer.size = max(buffer.size, tensor.untyped_storage().nbytes())  # an `out` may have grown
            else:
                self.written.add(id(tensor.untyped_storage()))
        born = [tensor for tensor in tensors_in(result) if self._is_born(tensor.untyped_storage(), old)]
        cost = self._costs.get(key)
        if cost is None:
            cost = cost_of(op, args, kwargs, result, inputs, born + changed, self._cuda)
            if key is not None:
                self._costs[key] = cost
        self.tape.ops.append(cost)
        return result

    def _run(
        self,
        op: Operator,
        args: Any,
        kwargs: Any,
        inputs: list[torch.Tensor],
        changed: list[torch.Tensor],
        key: CallKey,
    ) -> Any:
        if inputs and all(map(is_fake, inputs)):
            return self._run_fake(op, args, kwargs, inputs, key)
        real = not any(map(is_fake, inputs))
        if real and (op.is_view or torch.Tag.inplace_view in op.tags):
            return op(*args, **kwargs)
        known = (
            real
            and all(tensor.is_cpu and tensor.untyped_storage() not in self._stale for tensor in inputs)
            and all(self.buffer_of(tensor) for tensor in changed)  # the user's own tensors are never written
            and kwargs.get("generator") is None
        )
        reads_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        if known and reads_values and name_of(op) != "index":
            return op(*args, **kwargs)
        args = self._resolve_masks(op, args)
        stand_ins = {id(tensor): self._fakes.like(tensor) for tensor in tensors_in((args, kwargs))}
        fake_args, fake_kwargs = map_tensors(lambda tensor: stand_ins[id(tensor)], (args, kwargs))
        key = None if name_of(op) == "index" else key
        result = self._run_fake(op, fake_args, fake_kwargs, tensors_in((fake_args, fake_kwargs)), key)
        if known and all(t.numel() <= _LARGEST_COMPUTED[t.is_floating_point()] for t in tensors_in(result)):
            result = op(*args, **kwargs)
            if name_of(op) == "rand" and result.numel() == 1:
                result.fill_(1 - torch.finfo(result.dtype).eps)  # LayerDrop then drops no layer
            return result
        for tensor in (tensor for tensor in changed if not is_fake(tensor)):
            self._stale.add(tensor.untyped_storage())
            if self.buffer_of(tensor) and tensor.shape != stand_ins[id(tensor)].shape:
                tensor.resize_(stand_ins[id(tensor)].shape)
        originals = {id(stand_ins[id(tensor)]): tensor for tensor in changed}
        return map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)

    def _resolve_masks(self, op: Operator, args: Any) -> Any:
        """Index by positions in place of a mask whose values are known, so that the shape is known too."""
        if name_of(op) != "index":
            return args
        indices: list[Any] = []
        for index in args[1]:
            readable = index is not None and not is_fake(index) and index.untyped_storage() not in self._stale
            indices += index.nonzero().unbind(1) if readable and index.dtype == torch.bool else [index]
        return (args[0], indices)

    def _run_fake(
        self, op: Operator, args: Any, kwargs: Any, inputs: list[torch.Tensor], key: CallKey
    ) -> Any:
        try:
            return self._fakes.run(op, args, kwargs, inputs, key)
        except ValueNeeded:
            pass
        name, first, where = name_of(op), args[0], _user_line()
        self.tape.guessed_ticks.append(self.tape.now)
        if name == "_local_scalar_dense" and first.is_floating_point():
            self.tape.guesses[f"{where} reads a number from a tensor; it was taken to be 1."] = None
            return 1.0
        self.tape.guesses[
            f"The shape at {where} depends on the data. Every element was taken to be selected, "
            "so memory and time are upper bounds."
        ] = None
        if name == "nonzero":
            return self._filled((first.numel(), first.dim()), torch.int64)
        if name == "masked_select":
            return self._filled((math.prod(torch.broadcast_shapes(first.shape, args[1].shape)),), first.dtype)
        if name == "bincount" and (bins := arguments(op, args, kwargs).get("minlength")):
            return self._filled((bins,), torch.int64)
        if name == "index":
            indices: list[Any] = []
            for index in args[1]:
                masks = index is not None and index.dtype == torch.bool
                indices += [self._filled((index.numel(),), torch.int64)] * index.dim() if masks else [index]
            return self._fakes.run(op, (first, indices), kwargs, tensors_in((first, indices)), None)
        raise Unplannable(
            f"{where} needs the values in a tensor ({op}), and planning computes none that depend on weights.",
            "Pass a `loss` that avoids this line, or a form of the model with fixed shapes, such as experts that use "
            "grouped_mm or a fixed capacity",
        )

    def _filled(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return self._fakes.like(torch.empty(shape, dtype=dtype, device="meta"))

    def _is_born(self, storage: torch.UntypedStorage, old: set[int]) -> bool:
        identity = id(storage)
        if identity in old or identity in self._buffers:
            return False
        unit = _CUDA_ALLOCATION_UNIT if self._cuda else 1
        buffer = self._buffers[identity] = Buffer(-(-storage.nbytes() // unit) * unit, self.tape.now)
        self.tape.buffers.append(buffer)

        def died() -> None:
            buffer.death = min(buffer.death, self.tape.now)
            del self._buffers[identity]

        self._watch(storage, died)
        return True

    def _watch(self, storage: torch.UntypedStorage, died: Callable[[], None]) -> None:
        identity = id(storage)

        def callback(_: object) -> None:
            del self._watches[identity]
            died()

        self._watches[identity] = weakref.ref(storage, callback)


def _user_line() -> str:
    frames = traceback.extract_stack()
    frame = (user_frames(frames) or frames)[-1]
    where = f"{Path(frame.filename).name}:{frame.lineno}"
    return "a line's backward" if backward_id() >= 0 else where

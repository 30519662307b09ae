"""Running dispatcher ops on fake CPU tensors, which have a shape and a storage size but no data."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from rematch._torch.planning_fakes import FakeMode, LightFake, is_fake, restride, share_storage
from rematch._torch.planning_ops import Operator
from rematch.planner.measure.nested import SEQUENCES, map_tensors, tensors_in

CallKey = Hashable | None


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)


def _signature(value: Any) -> Any:
    """All that a fake op can see of an argument, in a form that can be hashed."""
    if type(value) is int:
        return value
    if isinstance(value, SEQUENCES):
        return tuple([_signature(item) for item in value])
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.storage_offset(), value.dtype
    return type(value), value


def call_key(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallKey:
    """Equal for calls that fake tensors cannot tell apart; None if an argument cannot be hashed."""
    key = (id(op), _signature(args), *kwargs, _signature(tuple(kwargs.values())))
    try:
        hash(key)
    except TypeError:
        return None
    return key


class _Fake(LightFake):
    maker: "Fakes"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        inputs = tensors_in((args, kwargs))
        maker = next(value.maker for value in inputs if isinstance(value, _Fake))
        return maker.run(op, args, kwargs, inputs, call_key(op, args, kwargs))


class Fakes:
    """Makes fake tensors and runs ops on them.

    Each distinct call is worked out once, by torch's `FakeTensorMode`. Its repeats, which are most of a
    model made of equal blocks, only rebuild the results from their layouts.
    """

    def __init__(self) -> None:
        self._mode = FakeMode()
        self._results = _results_under(torch.get_default_dtype())

    def new(self, layout: Layout) -> torch.Tensor:
        tensor = self._mode.light(_Fake, *layout)
        tensor.maker = self
        return tensor

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if is_fake(tensor) else self.new(Layout.of(tensor))

    def run(
        self,
        op: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        inputs: list[torch.Tensor],
        key: CallKey,
    ) -> Any:
        """Run `op` on fake `inputs`, the tensors among its arguments. Equal `key`s mean equal calls."""
        if known := self._results.get(key):
            return self._rebuild(known[1], inputs)
        storages: dict[int, torch.UntypedStorage] = {}
        twins = {id(tensor): self._twin(tensor, storages) for tensor in inputs}
        result = self._work_out(op, *map_tensors(lambda tensor: twins[id(tensor)], (args, kwargs)))
        places = list(enumerate(twins[id(tensor)] for tensor in inputs))[::-1]
        itself = {id(twin): at for at, twin in places}
        sources = {id(twin.untyped_storage()): at for at, twin in places}

        def describe(tensor: torch.Tensor) -> _ResultLayout:
            source = itself.get(id(tensor), sources.get(id(tensor.untyped_storage())))
            return _ResultLayout(Layout.of(tensor), source, id(tensor) in itself)

        layouts = map_tensors(describe, result)
        reshaped = [tensor for tensor in inputs if Layout.of(twins[id(tensor)]) != Layout.of(tensor)]
        for each in reshaped:
            self._reshape(each, Layout.of(twins[id(each)]))
        if key is not None and not reshaped:
            self._results[key] = op, layouts  # the op is held, so that its id in the key stays its own
        return self._rebuild(layouts, inputs)

    def _twin(self, tensor: torch.Tensor, storages: dict[int, torch.UntypedStorage]) -> torch.Tensor:
        """torch's own fake of `tensor`. Twins share a storage where their tensors do."""
        storage = tensor.untyped_storage()
        if id(storage) not in storages:
            storages[id(storage)] = torch.UntypedStorage(storage.nbytes(), device="meta")
        meta = torch.empty(0, dtype=tensor.dtype, device="meta")
        meta.set_(storages[id(storage)], tensor.storage_offset(), tensor.shape, tensor.stride())
        return self._mode.from_meta(meta)

    def _work_out(self, op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op.name() == "aten::_grouped_mm" and args[0].dtype != torch.bfloat16:
            # The shape function takes only bfloat16, though the kernels take any float.
            halves = [self.new(Layout.of(arg)._replace(dtype=torch.bfloat16)) for arg in args[:2]]
            shape = Layout.of(self._work_out(op, [*(self._twin(h, {}) for h in halves), *args[2:]], kwargs))
            return self.new(shape._replace(dtype=args[0].dtype))
        return self._mode.run(op, args, kwargs)

    def _reshape(self, tensor: torch.Tensor, layout: Layout) -> None:
        """Follow an op such as `t_` or `resize_`, or one that sized its `out`."""
        roomy = self.new(layout)
        if roomy.untyped_storage().nbytes() > tensor.untyped_storage().nbytes():
            share_storage(tensor, roomy)
        restride(tensor, layout.shape, layout.stride, layout.offset)

    def _rebuild(self, layouts: Any, inputs: list[torch.Tensor]) -> Any:
        if type(layouts) is not _ResultLayout:
            several = isinstance(layouts, list | tuple)
            return (
                type(layouts)([self._rebuild(layout, inputs) for layout in layouts]) if several else layouts
            )
        if layouts.source is None:
            return self.new(layouts.layout)
        if layouts.same:
            return inputs[layouts.source]
        view = self.new(layouts.layout)
        share_storage(view, inputs[layouts.source])
        return view


@functools.cache
def _results_under(default_dtype: torch.dtype) -> dict[CallKey, tuple[Operator, Any]]:
    """The results of the calls worked out so far, which all of a process's plans share."""
    return {}


@dataclass
class _ResultLayout:
    """One result: a new tensor, a view of the input numbered `source`, or that same input."""

    layout: Layout
    source: int | None
    same: bool

"""Tensors without data that a script can handle as its own: its large weights, and all that its models compute."""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rematch._support.patching import replace
from rematch._torch.following import outside_dispatch_modes
from rematch._torch.modules import BUFFERS, PARAMETERS
from rematch._torch.planning_fakes import ValueNeeded, is_fake
from rematch._torch.planning_ops import Operator
from rematch.planner.measure.fakes import CallKey, Fakes, Layout, _Fake
from rematch.planner.measure.nested import map_tensors, tensors_in
from rematch.planner.measure.ops import name_of

_REAL_BYTES = 128 << 20  # of weights; small models stay as they are
_SMALLEST_DROPPED = 1 << 14  # elements
_LARGEST_COMPARED = 64  # elements


def made_up(tensor: torch.Tensor) -> torch.Tensor:
    """Real values for a fake tensor: ones, which pass for a loss, a norm, a label and a full mask."""
    with outside_dispatch_modes():
        return torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu") if is_fake(tensor) else tensor


class Weightless(_Fake):
    """Whoever reads its values gets made-up ones."""

    def tolist(self) -> Any:
        return made_up(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return made_up(self).numpy()

    def __format__(self, spec: str) -> str:
        return format(made_up(self), spec) if self.dim() == 0 else repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(<no values while rematch plans>, size={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return memo.setdefault(id(self), weightless(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """One made-up number, expanded: a script that saves its model gets a small file that it can load."""
        with outside_dispatch_modes():
            return torch.ones((), dtype=self.dtype, device="cpu").expand(self.shape).__reduce_ex__(protocol)


class _Lenient(Fakes):
    def new(self, layout: Layout) -> torch.Tensor:
        tensor = super().new(layout)
        tensor.__class__ = Weightless
        return tensor

    def run(
        self,
        op: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        inputs: list[torch.Tensor],
        key: CallKey,
    ) -> Any:
        if "device" in kwargs:
            kwargs = {**kwargs, "device": torch.device("cpu")}
        try:
            result = super().run(op, args, kwargs, inputs, key)
        except ValueNeeded:
            if name_of(op) == "index":  # its first argument may be as large as the logits
                args = args[0], [map_tensors(made_up, arg) for arg in args[1]]
                shape = op(torch.empty((), dtype=torch.bool).expand(args[0].shape), args[1]).shape
                return self.like(torch.empty(shape, dtype=args[0].dtype, device="meta"))
            result = op(*map_tensors(made_up, args), **map_tensors(made_up, kwargs))
            return map_tensors(
                lambda tensor: self.like(tensor) if tensor.is_floating_point() else tensor, result
            )
        if isinstance(result, torch.Tensor) and result.dtype == torch.bool and not op.is_view:
            # Scripts branch on these: no value is ever NaN, and all are finite.
            if name_of(op) in ("all", "any"):
                return torch.full(result.shape, name_of(op) == "all")
            is_new = all(result is not tensor for tensor in inputs)
            if is_new and all(0 < tensor.numel() <= _LARGEST_COMPARED for tensor in inputs) and inputs:
                return op(*map_tensors(made_up, args), **map_tensors(made_up, kwargs))
        return result


FAKES = _Lenient()


def weightless(tensor: torch.Tensor) -> Any:
    fake = FAKES.new(Layout.of(tensor))
    return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake


def has_weightless(value: Any) -> bool:
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    if isinstance(value, nn.Module):
        parts = list(value.parameters())
    return any(map(has_weightless, parts)) or any(map(is_fake, tensors_in([value] * (not parts))))


def save_without_weights(forever: ExitStack) -> None:
    """safetensors holds no expanded tensor, so each weightless one becomes a hole in a sparse file."""
    library: Any = sys.modules["safetensors.torch"]

    def split(tensor: torch.Tensor) -> tuple[str, bytes]:
        """Its dtype's name in that format, and its bytes."""
        real = torch.empty(0, dtype=tensor.dtype, device="cpu") if is_fake(tensor) else tensor
        saved = library.save({"": real})
        end = 8 + int.from_bytes(saved[:8], "little")
        return json.loads(saved[8:end])[""]["dtype"], saved[end:]

    def save_file(tensors: Any, filename: Any, metadata: Any = None) -> None:
        header, contents, size = {"__metadata__": metadata or {}}, {}, 0
        for name, tensor in sorted(
            tensors.items(), key=lambda item: -item[1].element_size()
        ):  # to align them
            dtype, contents[size] = split(tensor)
            header[name] = {
                "dtype": dtype,
                "shape": tensor.shape,
                "data_offsets": [size, size + tensor.nbytes],
            }
            size += tensor.nbytes
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(filename, "wb") as file:
            start = file.write(len(text).to_bytes(8, "little") + text)
            for offset, data in contents.items():
                file.seek(start + offset)
                file.write(data)
            file.truncate(start + size)

    stock = library.save_file
    replace(
        forever,
        library,
        "save_file",
        lambda tensors, *args, **options: (save_file if has_weightless(tensors) else stock)(
            tensors, *args, **options
        ),
    )


def leave_meta(model: nn.Module) -> None:
    """Replace the tensors on the meta device, which a script could not move. Tied weights stay tied."""
    made: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        for table in vars(module)[PARAMETERS], vars(module)[BUFFERS], vars(module):
            for name, tensor in list(table.items()):
                if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                    table[name] = (
                        made[tensor] if tensor in made else made.setdefault(tensor, weightless(tensor))
                    )


def drop_large_weights(undo: ExitStack) -> None:
    """Once a script's modules hold 128 MiB of weights, the further large ones get no memory."""
    kept: set[tuple[int, torch.Size]] = set()  # a weight that is tied is registered again
    held = 0

    def on_parameter(module: nn.Module, name: str, parameter: Any) -> Any:
        nonlocal held
        if (
            type(parameter) is not nn.Parameter
            or parameter.is_meta
            or (id(parameter), parameter.shape) in kept
        ):
            return None
        if held + parameter.nbytes > _REAL_BYTES and parameter.numel() >= _SMALLEST_DROPPED:
            return vars(parameter).setdefault("_rematch_stand_in", weightless(parameter))
        kept.add((id(parameter), parameter.shape))
        held += parameter.nbytes
        return None

    def to_empty(module: nn.Module, *, device: Any, recurse: bool = True) -> nn.Module:
        leave_meta(module)
        return module

    undo.callback(register_module_parameter_registration_hook(on_parameter).remove)
    replace(undo, nn.Module, "to_empty", to_empty)

"""torch's fake tensors, and a lighter kind that passes for them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import fake_tensor

_CPU = torch.device("cpu")


class ValueNeeded(Exception):
    """An op's result, or its shape, depends on values that fake tensors do not have."""


class LightFake(fake_tensor.FakeTensor):
    """A CPU tensor without data. It is a `FakeTensor` in name only, so that libraries do not read it.

    A real one is several times slower to make, and calls into Python whenever torch asks for its device.
    A subclass supplies `__torch_dispatch__`.
    """

    device = fake_device = _CPU
    constant = real_tensor = pytype = dispatch_keys = None  # what inherited properties read
    __torch_function__: Any = torch._C._disabled_torch_function_impl


class FakeMode:
    """torch's `FakeTensorMode`, which knows the shapes of every op's results."""

    def __init__(self) -> None:
        self._mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._mode.cache_enabled = False

    def light(
        self,
        kind: type[LightFake],
        shape: Sequence[int],
        stride: Sequence[int],
        offset: int,
        dtype: torch.dtype,
    ) -> Any:
        tensor = Tensor._make_wrapper_subclass(kind, shape, stride, offset, dtype=dtype, device=_CPU)
        tensor.fake_mode = self._mode
        return tensor

    def from_meta(self, meta: Tensor) -> Tensor:
        return fake_tensor.FakeTensor(self._mode, meta, _CPU)

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run `op` on tensors from `from_meta`."""
        log = fake_tensor.log  # torch logs a traceback for a failure that it then raises
        before, log.disabled = log.disabled, True
        try:
            with self._mode:
                return op(*args, **kwargs)
        except (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException):
            raise ValueNeeded from None
        except fake_tensor.UnsupportedOperatorException:
            raise NotImplementedError(
                f"{op} cannot run on fake tensors: give it a shape function with torch.library.register_fake"
            ) from None
        finally:
            log.disabled = before


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def is_wrapper_subclass(tensor: Tensor) -> bool:
    """Whether it is made of other tensors, as torchao's quantised weights are."""
    return hasattr(tensor, "__tensor_flatten__")


def share_storage(tensor: Tensor, owner: Tensor) -> None:
    torch._functionalize_unsafe_set(tensor, owner)


def restride(tensor: Tensor, shape: Sequence[int], stride: Sequence[int], offset: int) -> None:
    """Change a tensor's layout in place, unseen by any dispatch mode."""
    with torch._C._DisableTorchDispatch():
        tensor.as_strided_(shape, stride, offset)

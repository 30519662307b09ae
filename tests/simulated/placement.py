"""Run tests that name no device on the one that `pytest --device` chose.

`torch.set_default_device` would do that with a torch function mode, which rematch treats as state, and would
move rematch's own tensors too. Instead a module's parameters and buffers move as they are registered, and the
tests' files see a `torch` whose factories default to the device. rematch and torch itself see the real one.
A tensor made while a file is imported stays on the CPU, and so does one made with `device="cpu"`.
"""

import contextlib
import functools
import types

import torch
from torch.nn.modules import module as registration

FACTORIES = (
    *("tensor", "as_tensor", "scalar_tensor", "empty", "empty_strided", "zeros", "ones", "full", "eye"),
    *("arange", "linspace", "logspace", "rand", "randn", "randint", "randperm"),
)

_chosen = "cpu"


def device():
    """The type of the device that the running test's tensors are on."""
    return _chosen


class TorchOn(types.ModuleType):
    def __init__(self, device):
        vars(self).update(vars(torch))
        vars(self).update(
            {name: functools.partial(getattr(torch, name), device=device) for name in FACTORIES}
        )
        vars(self)["Generator"] = lambda device=device: torch.Generator(device)

    def __getattr__(self, name):
        return getattr(torch, name)

    def __setattr__(self, name, value):
        setattr(torch, name, value)
        vars(self)[name] = value


@contextlib.contextmanager
def placed_on(device, modules):
    """Inside, the code of these Python modules makes its tensors on `device`."""
    global _chosen

    def move_parameter(module, name, parameter):
        if parameter is not None and parameter.is_cpu:
            with torch._C._DisableTorchDispatch():
                parameter.data = parameter.data.to(device)

    def move_buffer(module, name, buffer):
        return buffer.to(device) if buffer is not None and buffer.is_cpu else None

    with contextlib.ExitStack() as undo:
        undo.enter_context(registration.register_module_parameter_registration_hook(move_parameter))
        undo.enter_context(registration.register_module_buffer_registration_hook(move_buffer))
        stand_in = TorchOn(device)
        for module in modules:
            if vars(module).get("torch") is torch:
                module.torch = stand_in
                undo.callback(setattr, module, "torch", torch)
        _chosen = device
        try:
            yield
        finally:
            _chosen = "cpu"

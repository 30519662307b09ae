"""How an `nn.Module` keeps its parts, and which wrappers are not the user's own."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.utils.parametrize
from torch import nn
from torch.utils.hooks import RemovableHandle

PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks", "_backward_pre_hooks")
HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
INTERNALS = frozenset(vars(nn.Module())) - {"training"}
CALL_CODE = nn.Module._call_impl.__code__

# The children in which wrappers hold the user's module. The last three are Fabric's and torch.compile's.
CHECKPOINT_WRAPPED, FSDP_WRAPPED = "_checkpoint_wrapped_module", "_fsdp_wrapped_module"
WRAPPED = (CHECKPOINT_WRAPPED, FSDP_WRAPPED, "_forward_module", "_original_module", "_orig_mod")
WRAPPER_MODULE = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
_SCRIPTED = tuple(  # Later releases are removing TorchScript.
    getattr(owner, name)
    for owner, name in ((torch._C, "ScriptFunction"), (torch._C, "ScriptMethod"), (torch.jit, "ScriptModule"))
    if hasattr(owner, name)
)
_WRAPPERS = ("torch.distributed", "torch.nn.parallel", "torch._dynamo")


def children(module: nn.Module) -> dict[str, Any]:
    found = vars(module).get(CHILDREN, {})
    return found if isinstance(found, dict) else dict(found.items())  # TorchScript has its own container.


def identity(module: nn.Module) -> object:
    """An object that a module shares with the replicas that `DataParallel` makes of it for each forward."""
    hooks = vars(module).get(HOOKS[0])
    return hooks if isinstance(hooks, OrderedDict) else module


def convolves(module: nn.Module) -> bool:
    """Whether cuDNN may run this layer in TF32."""
    return isinstance(module, torch.nn.modules.conv._ConvNd | nn.RNNBase)


def drops_inside_rnn(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) and module.num_layers > 1 and module.dropout > 0 and module.training


def is_scripted(kind: type) -> bool:
    return issubclass(kind, _SCRIPTED)


def python_behind(value: Any) -> Any:
    """The user's function inside a custom op or a `functools.cache`, if `value` is one."""
    name = {"CustomOpDef": "_init_fn", "_lru_cache_wrapper": "__wrapped__"}.get(type(value).__name__)
    return name and getattr(value, name, None)


def is_wrapper(module: nn.Module) -> bool:
    """FSDP, DDP, `CheckpointWrapper` and compiled modules, whose own attributes are torch's business."""
    kind = type(module)
    return (
        kind.__module__.startswith(_WRAPPERS)
        and all(base.__module__.startswith(("torch.", "builtins", "abc")) for base in kind.__mro__)
        and not is_fsdp2(module)
    )


def is_fsdp2(module: nn.Module) -> bool:
    """Whether `fully_shard` has given this module a class of its own."""
    return any(base.__name__ == "FSDPModule" for base in type(module).__mro__)


def is_wrapper_step(parent: nn.Module, name: str) -> bool:
    """Whether `name` is a step in a module's path that the user did not write."""
    return name in WRAPPED or (name == "module" and is_wrapper(parent))


def class_name(module: nn.Module) -> str:
    """The name of the user's class, without the prefix that FSDP2 gives it."""
    name = type(module).__name__
    return name.removeprefix("FSDP") if is_fsdp2(module) else name


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP swaps this module's parameters."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def is_compiled(value: Any) -> bool:
    """`torch.compiler.disable` marks its wrappers as `torch.compile` does, and with one mark more."""
    attributes = vars(value)
    is_wrapped = "_torchdynamo_orig_callable" in attributes and not attributes.get("_torchdynamo_disable")
    return is_wrapped or attributes.get("_compiled_call_impl") is not None


# A number that grows with each hook that is registered.
hooks_made: Callable[[], int] = functools.partial(getattr, RemovableHandle, "next_id")


def global_hooks() -> Iterator[dict[int, Any]]:
    scope = vars(torch.nn.modules.module)
    yield scope["_global_forward_pre_hooks"]
    yield scope["_global_forward_hooks"]


def parametrization_cache(module: nn.Module) -> tuple[dict[str, Any], tuple[str, ...]] | None:
    """The globals behind `parametrize.cached()`, if `module` depends on them."""
    parametrize = torch.nn.utils.parametrize
    if isinstance(module, parametrize.ParametrizationList):
        return vars(parametrize), ("_cache_enabled", "_cache")
    return None


def forget_optimisation(script: Any) -> None:
    """Make TorchScript profile a function or a module's forward again, as it does at the first call."""
    if isinstance(script, nn.Module):
        script = getattr(script, "forward", None)
    if flush := getattr(script, "_debug_flush_compilation_cache", None):
        with contextlib.suppress(RuntimeError):  # It has never run.
            flush()

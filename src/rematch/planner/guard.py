"""Watching a model under a plan for whatever would make the plan untrue.

Models that commit 89cb040 pickled name this module, its classes and their attributes, so those must stay.
"""

import pkgutil
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rematch._torch.autograd import backward_id
from rematch._torch.compiler import is_compiling
from rematch._torch.following import drop_pre_hooks, pre_hooks
from rematch._torch.wrappers import plain_modules, unwrap
from rematch.planner.display.file import write_plan
from rematch.planner.measure.nested import tensors_in
from rematch.planner.model.identity import attention_kind
from rematch.planner.records import PlanRecord

_SWITCH = "_set_gradient_checkpointing"  # through which transformers and diffusers turn theirs on
_TOLERATED_GROWTH = 1.02
Wrap = Callable[[nn.Module], Any]  # from a module to its checkpointed `forward`


class PlanPart:
    """Something that a plan puts into a model. It pickles as a call of `rematch.unpickle_plan`."""

    def recipe(self) -> tuple[Any, ...]:
        """That call's arguments: the plan's JSON, the kind of part, and what it is made from."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> Any:
        recipe = self.recipe()
        if not recipe[0]:  # It came from an older pickle, which had no JSON.
            return super().__reduce_ex__(protocol)
        return pkgutil.resolve_name("rematch:unpickle_plan"), recipe


class PlanGuard(PlanPart):
    """Hooks that compare each training forward with the plan. They keep no module alive, and say each thing once.

    They read only shapes and flags, and stand aside while dynamo traces.
    """

    json = ""

    def __init__(self, plan: PlanRecord, for_command: bool = False) -> None:
        """Under `rematch run --plan`, replacing the script's checkpointing is what was asked for."""
        self.for_command, self.watches_nesting = for_command, not for_command
        self.attention, self.precision = plan.model.attention, plan.setup.precision
        self.micro_batch, self.sample_elements = plan.micro_batch, plan.setup.sample_elements
        self.json, self.said = write_plan(plan), set[str]()
        self.first = ""  # the block that runs first, whose input the plan measured

    def recipe(self) -> tuple[Any, ...]:
        return self.json, "guard", self.for_command

    def attach(self, model: nn.Module, wraps: dict[str, dict[str, Wrap]]) -> None:
        """`wraps` checkpoints each region again, by its block and its path there."""
        modules = dict(plain_modules(model))
        for name, regions in wraps.items():
            modules[name].register_forward_pre_hook(_BlockCheck(self, name, regions), with_kwargs=True)
        switchable = [module for module in modules.values() if hasattr(type(module), _SWITCH)]
        for module in switchable:
            vars(module)[_SWITCH] = GuardMethod(self, "switch")
            if getattr(module, "use_kernels", False):
                vars(module)["train"] = _Train(module, self.json)
        if switchable:
            self.check_attention(switchable[0], ())
            switchable[0].register_forward_pre_hook(GuardMethod(self, "attention"))

    def switch(self, *args: Any, enable: bool = True, **options: Any) -> None:
        if enable and args[:1] != (False,) and not self.for_command:
            self.say(
                "switch",
                "the model's own checkpointing was asked for, as TRL's trainers do by default. It stays off, "
                "and the plan holds. To silence this, set gradient_checkpointing=False",
            )

    def check_attention(self, model: nn.Module, args: Any) -> None:
        if not is_compiling() and self.attention and (kind := attention_kind(model)) != self.attention:
            self.say(
                "attention",
                f"the plan was made for {self.attention} attention and this model uses {kind}, which saves other "
                f'tensors, so the budget may not hold. Load it with attn_implementation="{self.attention}", or '
                "plan again",
            )

    def check_input(self, block: nn.Module, tensor: torch.Tensor) -> None:
        planned = self.micro_batch * (self.sample_elements or 0)
        if planned and tensor.numel() > planned * _TOLERATED_GROWTH:
            self.say(
                "batch",
                f"this batch is {tensor.numel() / planned:.2f} times the size that the plan was made for, so the "
                f"budget may not hold: `{self.first}` got {tuple(tensor.shape)}. Use micro-batch "
                f"{self.micro_batch} and samples no longer than planned, or plan again",
            )
        is_cast = torch.is_autocast_enabled() or _casts_on_cpu()
        dtypes = {tensor.dtype, *(parameter.dtype for parameter in block.parameters())}
        if "16" in self.precision and dtypes == {torch.float32} and not is_cast:
            self.say(
                "precision",
                f"the plan was made for {self.precision} and `{self.first}` computes in float32, so the budget "
                "may not hold. Train in that precision, or plan again with --precision 32-true",
            )

    def say(self, subject: str, message: str) -> None:
        if subject in self.said:
            return
        self.said.add(subject)
        if self.for_command:  # Scripts often filter all warnings.
            print(f"rematch: warning: {message}", file=sys.stderr, flush=True)
        else:
            warnings.warn(f"rematch: {message}", stacklevel=2)


class GuardMethod(PlanPart):
    def __init__(self, guard: PlanGuard, kind: str) -> None:
        self.guard, self.kind = guard, kind

    def recipe(self) -> tuple[Any, ...]:
        return self.guard.json, self.kind, self.guard

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        (self.guard.switch if self.kind == "switch" else self.guard.check_attention)(*args, **kwargs)


class _BlockCheck(PlanPart):
    def __init__(self, guard: PlanGuard, name: str, regions: dict[str, Wrap]) -> None:
        self.guard, self.name, self.regions = guard, name, regions

    def recipe(self) -> tuple[Any, ...]:
        return self.guard.json, "block", self.guard, self.name

    def __call__(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if is_compiling() or not torch.is_grad_enabled():
            return
        guard = self.guard
        # The plan's own recomputations call `forward`, and so run no hook of the block.
        is_nested = backward_id() >= 0 and guard.watches_nesting
        if is_nested or vars(block).get("gradient_checkpointing") is True:
            guard.say(
                "nested",
                f"`{self.name}` is checkpointed again on top of the plan, so more is recomputed than was "
                "planned. Turn the other checkpointing off",
            )
        self.restore(block)
        guard.first = guard.first or self.name
        if self.name == guard.first and (given := tensors_in((args, kwargs))):
            guard.check_input(block, given[0])

    def restore(self, block: nn.Module) -> None:
        """Checkpoint again where a library has put a method of its own in the place of the plan's `forward`."""
        for path, wrap in self.regions.items():
            module = unwrap(block.get_submodule(path))
            if isinstance(module.forward, types.MethodType):
                module.forward = wrap(module)


class _Train(PlanPart):
    """With `use_kernels`, transformers chooses its kernels anew in `train`, by replacing layers' `forward`.

    The hooks would mend that too, but not inside a compiled model. This holds its model as a bound method would,
    since nothing else does in `deepcopy(model).train()`. So only the garbage collector frees such a model.
    """

    json = ""

    def __init__(self, model: nn.Module, json: str) -> None:
        self.model, self.json = model, json

    def recipe(self) -> tuple[Any, ...]:
        return self.json, "train", self.model

    def __call__(self, mode: bool = True) -> Any:
        model = self.model
        result = type(model).train(model, mode)
        for module in model.modules():
            for hook in pre_hooks(module):
                if isinstance(hook, _BlockCheck):
                    hook.restore(module)
        return result


def remove_guards(model: nn.Module) -> None:
    def is_ours(hook: Any) -> bool:
        return isinstance(hook, _BlockCheck | _Train | GuardMethod) or isinstance(
            getattr(hook, "__self__", None), PlanGuard
        )

    for module in model.modules():
        drop_pre_hooks(module, is_ours)
        for name in _SWITCH, "train":
            if is_ours(vars(module).get(name)):
                del vars(module)[name]


def _casts_on_cpu() -> bool:
    return torch.is_autocast_enabled("cpu") if torch.__version__ >= "2.4" else torch.is_autocast_cpu_enabled()

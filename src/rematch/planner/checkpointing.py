"""Putting a plan's choices into a model, with stock `torch.utils.checkpoint` underneath.

Models that earlier releases pickled name this module, `_Checkpointed` and `_train_without_cache`, so those must stay.
"""

import functools
import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
import torch.utils.checkpoint as stock
from torch import nn

from rematch import api
from rematch._torch.compiler import is_compiling
from rematch._torch.planning_ops import Operator
from rematch._torch.wrappers import plain_modules
from rematch.planner.guard import GuardMethod, PlanGuard, PlanPart, Wrap, _BlockCheck, _Train, remove_guards
from rematch.planner.measure.ops import draws_random_numbers, family_of
from rematch.planner.records import Block, PlanRecord, RecomputedModule

_TRAINS_IN_EVAL = "_rematch_trains_in_eval"


def may_train_in_eval(model: nn.Module) -> None:
    """Scripts often leave a model in eval mode, as `from_pretrained` returns it. It needs no cache either."""
    for module in model.modules():
        if "config" in vars(module):
            vars(module)[_TRAINS_IN_EVAL] = True


def put_into(model: nn.Module, plan: PlanRecord, for_command: bool = False) -> PlanGuard:
    guard = PlanGuard(plan, for_command)
    install(model, plan.blocks, "inputs" in plan.setup.offload, guard.json)
    if for_command:
        may_train_in_eval(model)
    guard.attach(model, {block.name: _wraps(plan, guard.json, block.name) for block in plan.blocks})
    return guard


def _wraps(plan: PlanRecord, json: str, name: str) -> dict[str, Wrap]:
    """For each region of one block, by its path there, the function that checkpoints it."""
    block, offload = (
        next(block for block in plan.blocks if block.name == name),
        "inputs" in plan.setup.offload,
    )
    return {
        region.module: functools.partial(_Checkpointed, region=region, offload=offload, source=(json, name))
        for region in block.recompute
    }


def make_part(plan: PlanRecord, json: str, kind: str, *args: Any) -> PlanPart:
    """The inverse of `PlanPart.recipe`. These kinds and their arguments are a stored format."""
    if kind == "forward":
        block, path, module, own = args
        forward: _Checkpointed = _wraps(plan, json, block)[path](module)
        forward.own = own
        return forward
    makers: dict[str, Callable[..., PlanPart]] = {
        "guard": functools.partial(PlanGuard, plan),
        "switch": functools.partial(GuardMethod, kind=kind),
        "attention": functools.partial(GuardMethod, kind=kind),
        "block": lambda guard, name: _BlockCheck(guard, name, _wraps(plan, json, name)),
        "train": functools.partial(_Train, json=json),
        "no cache": functools.partial(_WithoutCache, json),
    }
    return makers[kind](*args)


def install(model: nn.Module, blocks: Sequence[Block], offload: bool = False, json: str = "") -> None:
    """Replace each region's `forward` on the instance, so that names, hooks and wrappers stay as they are.

    With `offload`, the inputs of the checkpointed regions wait in main memory.
    """
    regions = {f"{b.name}.{each.module}".rstrip("."): each for b in blocks for each in b.recompute}
    if any(module.keep for module in regions.values()) and not hasattr(
        stock, "create_selective_checkpoint_contexts"
    ):
        raise ValueError(
            f"this plan keeps the results of chosen ops, which needs torch 2.4 or newer, not {torch.__version__}: "
            'upgrade torch, or plan with checkpointing="whole-blocks"'
        )
    modules = dict(plain_modules(model))
    for name, region in regions.items():
        for path in name, *(f"{name}.{each}".rpartition(".")[0] for each in region.buffers):
            if path not in modules:
                raise ValueError(f"the plan is damaged: the model has no module `{path}`")
    _remove(model)
    for block in blocks:
        for region in block.recompute:
            module = modules[f"{block.name}.{region.module}".rstrip(".")]
            module.forward = _Checkpointed(module, region, offload, (json, block.name))
    for module in _cache_makers(modules, [block.name for block in blocks]):
        if not vars(module).get("_rematch_trains_without_cache"):
            module.register_forward_pre_hook(_WithoutCache(json), with_kwargs=True)
            vars(module)["_rematch_trains_without_cache"] = True


def _remove(model: nn.Module) -> None:
    remove_guards(model)
    for module in model.modules():
        wrapper = vars(module).get("forward")
        if isinstance(wrapper, _Checkpointed):
            del module.forward
            if wrapper.own:
                module.forward = wrapper.own


class _Checkpointed(PlanPart):
    """A `forward` under a plan. It survives deepcopy and pickle, and does not keep its module alive."""

    offload, source, path = False, ("", ""), ""  # for models that earlier releases pickled

    def __init__(
        self, module: nn.Module, region: RecomputedModule, offload: bool, source: tuple[str, str] = ("", "")
    ) -> None:
        """`source` has the plan's JSON and the block's name."""
        self.offload, self.source, self.path = offload, source, region.module
        self.module, self.keep, self.buffers = weakref.ref(module), frozenset(region.keep), region.buffers
        self.own = vars(module).get("forward")

    def recipe(self) -> tuple[Any, ...]:
        return self.source[0], "forward", self.source[1], self.path, self.module(), self.own

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"module": self.module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, module=weakref.ref(state["module"]))

    @property
    def __wrapped__(self) -> Any:
        module: Any = self.module()
        return self.own or functools.partial(type(module).forward, module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self.__wrapped__
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # torch finds the device whose random state it must replay among the positional arguments alone.
        names = [name for name, value in kwargs.items() if isinstance(value, torch.Tensor)]
        tensors = [kwargs.pop(name) for name in names]
        count = len(args)

        def region(*values: Any) -> Any:
            return forward(*values[:count], **dict(zip(names, values[count:], strict=True)), **kwargs)

        options: dict[str, Any] = {}
        if self.buffers and not is_compiling():
            options["context_fn"] = self._contexts
        elif self.keep:
            options["context_fn"] = functools.partial(_selective_contexts, self.keep)
        # A key-value cache that the caller filled must stay, and the recomputation must not extend it again.
        has_cache = any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values()))
        checkpoint: Any = api.checkpoint if has_cache else stock.checkpoint
        offloaded = self.offload and not is_compiling()
        with torch.autograd.graph.save_on_cpu(pin_memory=True) if offloaded else nullcontext():
            return checkpoint(region, *args, *tensors, use_reentrant=False, **options)

    def _contexts(self) -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
        forward, recomputation = (
            _selective_contexts(self.keep) if self.keep else (nullcontext(), nullcontext())
        )
        return forward, _OnCopiedBuffers(self.module(), self.buffers, recomputation)


class _OnCopiedBuffers:
    """Recomputes on copies of the buffers as the forward found them, so that statistics move once a step."""

    def __init__(self, region: Any, names: Sequence[str], inner: AbstractContextManager[Any]) -> None:
        modules = dict(plain_modules(region))
        places = [(modules[path], name) for path, _, name in (name.rpartition(".") for name in names)]
        found = [(module, name, getattr(module, name, None)) for module, name in places]
        self._found = [(module, name, value.clone()) for module, name, value in found if value is not None]
        self._inner = inner

    def __enter__(self) -> None:
        with ExitStack() as stack:
            for module, name, value in self._found:
                stack.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, value.clone())
            stack.enter_context(self._inner)
            self._undo = stack.pop_all()

    def __exit__(self, *error: Any) -> None:
        self._undo.__exit__(*error)


def _selective_contexts(keep: frozenset[str]) -> Any:
    """Keep the results that are named, as in `mm.2` for the region's third `mm`; recompute the rest."""
    seen: Counter[tuple[str, bool]] = Counter()

    def policy(context: Any, op: Operator, *args: Any, **kwargs: Any) -> Any:
        family = family_of(op)
        if family is not None:
            number = seen[family, context.is_recompute]
            seen[family, context.is_recompute] += 1
            if f"{family}.{number}" in keep and not draws_random_numbers(op, args, kwargs):
                return stock.CheckpointPolicy.MUST_SAVE
        return stock.CheckpointPolicy.PREFER_RECOMPUTE

    return stock.create_selective_checkpoint_contexts(policy)


def _cache_makers(modules: dict[str, nn.Module], blocks: Sequence[str]) -> Iterator[nn.Module]:
    """The transformers models around the blocks, which hand them a key-value cache even in training."""
    around = {".".join(name.split(".")[:depth]) for name in blocks for depth in range(name.count(".") + 1)}
    for module in map(modules.__getitem__, sorted(around)):
        if hasattr(module, "config") and "use_cache" in inspect.signature(module.forward).parameters:
            yield module


class _WithoutCache(PlanPart):
    def __init__(self, json: str) -> None:
        self.json = json

    def recipe(self) -> tuple[Any, ...]:
        return self.json, "no cache"

    def __call__(self, *args: Any) -> Any:
        return _train_without_cache(*args)


def _train_without_cache(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """A recomputation would add to the cache a second time. transformers' own checkpointing turns it off too."""
    is_given = any(kwargs.get(name) is not None for name in ("cache", "past_key_values"))
    trains = module.training or (vars(module).get(_TRAINS_IN_EVAL) and not kwargs.get("use_cache"))
    if trains and torch.is_grad_enabled() and not is_given:
        positional = list(inspect.signature(module.forward).parameters)[: len(args)] if len(args) > 1 else ()
        if "use_cache" not in positional:
            return args, {**kwargs, "use_cache": False}
    return None

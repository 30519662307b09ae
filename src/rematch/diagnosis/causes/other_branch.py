"""`other-branch`: a module's checkpointed branch computes something else than its plain branch.

The two passes of such a region agree, so only the other branch can show it. At a module's first checkpointed
call, its `forward` runs once more for each setting of its switch, on the arguments that it was given.
"""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rematch._support.origin import Origin, of_file
from rematch._torch import devices, ops, threadstate
from rematch._torch.following import skip_checkpoints
from rematch._torch.modules import CALL_CODE, class_name
from rematch._torch.tensors import local, storage_id
from rematch._torch.threadstate import DispatchMode, Unobserved
from rematch.diagnosis.describe.naming import module_path
from rematch.recompute import frames
from rematch.recompute.call import Call
from rematch.recompute.writes import undo
from rematch.report.finding import Cause, Finding
from rematch.state.capture import State
from rematch.state.change import Path, Root
from rematch.state.containers import attributes_of, leaves, tensors_in
from rematch.state.kinds.copies import SMALL
from rematch.state.search.arguments import ArgumentWalk
from rematch.state.search.cache import search
from rematch.state.search.code import mentions
from rematch.state.search.walk import Feature
from rematch.state.watchlist import Depth, Watchlist

# Only its name tells that a flag is meant to change nothing but the checkpointing.
_SWITCH = re.compile(
    r"(?!.*(save|load|resume|reentrant))(.*(checkp|ckpt|chkpt|recomput|remat))", re.IGNORECASE
)
_OFF_LIMITS = Feature.FSDP | Feature.ZERO3 | Feature.COMPILED


class Caller(NamedTuple):
    """The module whose `forward` is making a checkpointed call."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    frames: list[FrameType]  # outside torch, from the call of the checkpoint outwards

    @classmethod
    def find(cls) -> Caller | None:
        found, frame = list[FrameType](), sys._getframe(1)
        while frame.f_code is not CALL_CODE:
            if frame.f_back is None:
                return None
            found += [frame] * (of_file(frame.f_code.co_filename) is not Origin.PLATFORM)
            frame = frame.f_back
        scope = frame.f_locals
        return cls(scope["self"], scope["args"], scope["kwargs"], found) if found else None

    @property
    def key(self) -> tuple[type, CodeType, int]:
        return type(self.module), self.frames[0].f_code, self.frames[0].f_lineno

    def switches(self) -> Iterator[tuple[dict[str, Any], str, bool]]:
        """The flags that this code reads: on `self`, on a config of its, or among the globals and theirs."""
        for frame in self.frames:
            used, owner, outer = mentions(frame.f_code), frame.f_locals.get("self"), frame.f_globals
            holders = [owner, *map(attributes_of(owner).get, used.names), *map(outer.get, used.globals)]
            for name in filter(_SWITCH.match, sorted({*used.names, *used.globals})):
                if type(outer.get(name)) is bool:
                    yield outer, name, outer[name]
                for holder in holders:
                    if type(setting := inspect.getattr_static(holder, name, None)) is bool:
                        yield attributes_of(holder), name, setting


class _Pass(NamedTuple):
    outputs: dict[Any, Tensor]
    checkpoints: int
    next_draw: list[float]  # equal after passes that drew the same random numbers


class _Hermetic(DispatchMode):
    """Ends the experiment at an op that could not be taken back: a collective, or a write to a large tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.made: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = ops.written_arguments(op, args, kwargs or {})
        if ops.is_collective(op) or any(
            storage_id(tensor) not in self.made and (tensor.nbytes > SMALL or tensor.requires_grad)
            for tensor in written
        ):
            raise NotImplementedError(f"{op} in an experiment")
        result = op(*args, **(kwargs or {}))
        given = {storage_id(value) for value in leaves([args, kwargs]) if isinstance(value, Tensor)}
        self.made |= {storage_id(value) for value in leaves(result) if isinstance(value, Tensor)} - given
        return result


def compare(caller: Caller, call: Call) -> Finding | None:
    switches = list({(id(switch[0]), switch[1]): switch for switch in caller.switches()}.values())
    if not switches or (run := _runner(caller)) is None or (checkpointed := run(True)) is None:
        return None
    for scope, name, setting in switches:
        is_own = name in scope  # Otherwise the flag is the class's.
        try:
            scope[name] = not setting
            plain = run(True)
        finally:
            scope[name] = setting
            if not is_own:
                del scope[name]
        if plain is None or plain.checkpoints >= checkpointed.checkpoints:
            continue
        gap, is_narrow = _gap(checkpointed, plain), _is_narrow(plain)
        if gap < (0.05 if is_narrow else 1e-3):
            return None
        # The control shows how far noise alone goes: that of kernels, and of dropout if the branches draw otherwise.
        control = run(plain.next_draw == checkpointed.next_draw)
        is_real = control is not None and gap > 4 * _gap(checkpointed, control)
        return _finding(caller, call, name, gap) if is_real else None
    return None


def _runner(caller: Caller) -> Callable[[bool], _Pass | None] | None:
    """A function that runs the forward and takes it back, with the generators as they are or seeded otherwise."""
    module, args, kwargs, _ = caller
    with Unobserved():
        found = search(ArgumentWalk.of_call(module, args, kwargs, False), True, True)
        state = State.capture(found, Watchlist(), Depth.WAITING, (), True, True)
    if state.consumables or state.features & _OFF_LIMITS:
        return None

    def run(is_same_seed: bool) -> _Pass | None:
        calls, rewind = list[None](), devices.generator_rewinder()

        @contextmanager
        def count(_: object) -> Iterator[bool]:
            calls.append(None)
            yield True

        try:
            with ExitStack() as stack, torch.enable_grad():
                skip_checkpoints(stack, count)
                stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
                torch.set_autocast_cache_enabled(False)
                stack.enter_context(
                    torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing)
                )
                if not is_same_seed:
                    torch.manual_seed(1)
                with _Hermetic():
                    output = module.forward(*_copied(args), **_copied(kwargs))
            tensors = {
                path.key: local(tensor) for tensor, path in tensors_in(output, Path(Root.OUTER, ""), set())
            }
            floats = {
                key: one.detach()
                for key, one in tensors.items()
                if one is not None and one.is_floating_point()
            }
            draws = [
                torch.rand((), device=device).item() for device in {one.device for one in floats.values()}
            ]
            return _Pass(floats, len(calls), draws)
        except Exception:
            return None
        finally:
            undo(state.changes())
            rewind()

    return run


def _copied(values: Any) -> Any:
    """A forward may write into its inputs, which the real call still needs."""
    if isinstance(values, dict):
        return dict(zip(values, _copied(list(values.values())), strict=True))
    return [value.clone() if type(value) is Tensor and not vars(value) else value for value in values]


def _gap(first: _Pass, second: _Pass) -> float:
    """The largest relative distance among the outputs that both have."""
    gaps = [0.0]
    with Unobserved(), threadstate.without_autocast():
        for key in first.outputs.keys() & second.outputs.keys():
            a, b = (each.outputs[key].float().nan_to_num(0, 0, 0) for each in (first, second))
            if a.shape == b.shape and a.numel():
                gaps.append(((a - b).norm() / a.norm().maximum(b.norm()).clamp(min=1e-30)).item())
    return max(gaps)


def _is_narrow(result: _Pass) -> bool:
    return bool(threadstate.autocast_by_device()) or any(
        one.element_size() < 4 for one in result.outputs.values()
    )


def _finding(caller: Caller, call: Call, switch: str, gap: float) -> Finding:
    block, stack = module_path(caller.module), call.stack()
    passed = set(map(id, leaves([call.args, call.kwargs, getattr(call.fn, "keywords", None)])))
    names = inspect.signature(caller.module.forward).parameters
    given = dict(zip(names, caller.args, strict=False)) | caller.kwargs
    is_closure = bool(getattr(call.fn, "__closure__", None))
    left_out = [
        name
        for name, value in list(given.items())[1:]
        if isinstance(value, Tensor) and id(value) not in passed
    ]
    hint = f"; it is not given `{left_out[0]}`" if left_out and not is_closure else ""
    return Finding(
        Cause.OTHER_BRANCH,
        f"the checkpointed branch of {class_name(caller.module)}",
        f"`{block}` computes something else with checkpointing than without",
        f"make both branches call the same function with the same arguments{hint}",
        module=block,
        locations=[
            frames.location(line, "checkpointed here") for line in {*stack.lines[:1], *stack.preferred[:1]}
        ],
        confirmed=True,
        gradients="wrong",
        notes=[f"confirmed: with `{switch}` flipped, its output on the same input differs by {gap:.1%}"],
    )

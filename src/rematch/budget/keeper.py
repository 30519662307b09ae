"""Installing a memory budget: it hears of checkpointed calls, of modules' calls, of losses and of optimizers."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from rematch._support.patching import replace
from rematch._support.sizes import read_budget
from rematch._torch import autograd, compiler, devices, functions, memory, threadstate
from rematch._torch.checkpointing import Frame
from rematch._torch.threadstate import Unobserved
from rematch.budget import loss
from rematch.budget.added import AddedCheckpoints
from rematch.budget.agreement import Agreement
from rematch.budget.holding import KeptCall, SiteBudget, device_of
from rematch.budget.room import Room
from rematch.diagnosis.describe.evidence import region_name
from rematch.engines.base import Budget
from rematch.policies.short_path import Run
from rematch.recompute.region import Region, running
from rematch.recompute.site import Site
from rematch.report.text import count, plain
from rematch.state.search.walk import Feature

_stock_call = nn.Module.__call__
_installed: list[Keeper] = []


class _Thread(threading.local):
    is_in_module = False


_thread = _Thread()


def _call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`nn.Module.__call__` under a budget. It has no closure, so calls through it can take the short path."""
    if compiler.is_dynamo_tracing() or not _installed:
        return _stock_call(module, *args, **kwargs)
    keeper = _installed[-1]
    if _thread.is_in_module:
        if id(module) in keeper.added.blocks and keeper.may_add_checkpoint():
            return keeper.added.call(module, _stock_call, args, kwargs)
        return _stock_call(module, *args, **kwargs)
    if not (running.forward or running.recomputing):
        keeper.policy.shield(keeper.before_model, module, (*args, *kwargs.values()))
    _thread.is_in_module = True
    try:
        return _stock_call(module, *args, **kwargs)
    finally:
        _thread.is_in_module = False


class Keeper(Budget):
    """One budget for each device of this process.

    The peaks that it goes by were measured between a forward and its backward. Whatever else begins while tensors
    are kept, such as an evaluation, a further forward or an optimizer's step, evicts them all.
    """

    def __init__(
        self, size: object, policy: Run, is_first_to_tell: Callable[[str], bool] = lambda _: True
    ) -> None:
        self.asked, self.policy, self._is_first_to_tell = read_budget(size), policy, is_first_to_tell
        self.rooms: dict[torch.device, Room | None] = {}
        self.added = AddedCheckpoints(policy, self.tell)
        self.pieced_losses = 0
        self._sites: weakref.WeakKeyDictionary[Site, SiteBudget] = weakref.WeakKeyDictionary()
        self._agreements: dict[tuple[str, ...], Agreement] = {}
        self._models: Any = WeakIdKeyDictionary()
        self._largest_weight = self._last_bytes = 0
        self._latest: Callable[[], KeptCall | None] = lambda: None
        # By class and grad mode, the models called between a checkpointed forward and its backward: in this pass,
        # and in every pass so far. The measured peaks include only the latter.
        self._calls: Any = Counter()
        self._usual: Any = None
        self._running: object = None  # that key of the latest model
        self._with_regions: set[object] = set()
        self._told: set[str] = set()
        self._process = 0

    def install(self, undo: ExitStack) -> None:
        global _stock_call
        if nn.Module.__call__ is not _call_module:
            _stock_call = nn.Module.__call__
            replace(undo, nn.Module, "__call__", _call_module)
        _installed.append(self)
        undo.callback(_installed.remove, self)
        undo.callback(setattr, self.policy, "budget", self.policy.budget)
        self.policy.budget = self.added.policy.budget = self
        loss.install(undo, lambda *args: bool(self.policy.shield(self._wants_pieces, *args)))
        undo.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        undo.callback(self._close_rooms)
        undo.callback(self.summarise)
        undo.callback(atexit.unregister, self.summarise)

    def tell(self, key: str, words: str) -> None:
        if key not in self._told:
            self._told.add(key)
            if self._is_first_to_tell(f"memory {key}"):
                print(plain(f"rematch: --memory {words}"), file=sys.stderr, flush=True)

    def _room(self, device: torch.device | None) -> Room | None:
        if device is not None and device not in self.rooms:
            self.rooms[device] = Room(device, self.asked) if memory.is_measurable(device) else None
            if self.rooms[device] is None:
                self.tell(device.type, f"cannot measure the memory of {device.type}, and keeps nothing there")
        return self.rooms.get(device)  # type: ignore[arg-type]

    def _close_rooms(self) -> None:
        for room in filter(None, self.rooms.values()):
            room.close()

    def cannot_keep(self, what: str) -> None:
        self.tell("engine", f"has nothing to keep {what}, which is recomputed as it is without the option")

    def hold(self, region: Region, frame: Frame, args: Sequence[Any]) -> KeptCall | None:
        if running.recomputing is not None:
            return None
        if not region.is_short and Feature.ZERO3 in region.state.features:
            self.cannot_keep(f"in `{region_name(region)}` under ZeRO-3")
            return None
        site, inputs = (
            region.site,
            [arg for arg in (*args, *frame.kwargs.values()) if isinstance(arg, Tensor)],
        )
        with Unobserved():
            if (room := self._room(device_of(inputs))) is None:
                return None
            if (known := self._sites.get(site)) is None:
                known = self._sites[site] = SiteBudget()
            if not (known.is_tried or region.checked):
                site.check_next_calls("`--memory` must see whether its saved tensors last", 1)
            if (latest := self._latest()) is not None:
                self._last_bytes = latest.bytes
            if not room.is_in_pass:
                self._begin_pass()
            room.weight_bytes = max(room.weight_bytes, 3 * self._largest_weight)
            call = KeptCall(room, known, region, frame, inputs, self._last_bytes)
        self._latest = weakref.ref(call)
        self._with_regions.add(self._running)
        if self.added.trial is not None:
            self.added.trial.append(call)
            if len(self.added.trial) == 1:
                call.is_kept = call.is_pinned = True
        if obstacle := known.obstacle(site):
            self.tell(obstacle, f"always recomputes `{region_name(region)}`: {obstacle}")
        elif room.shortfall:
            self.tell("shortfall", f"cannot be met: {room.shortfall}")
        if known.groups and "" not in known.groups:
            call.agreement = self._agreements.setdefault(known.groups, Agreement(known.groups))
            call.agreement.add(call)
        return call

    def may_add_checkpoint(self) -> bool:
        """Not inside any engine's checkpoint, whose recomputation would have to do the same."""
        is_inside = (
            running.forward or running.recomputing or autograd.backward_id() >= 0 or functions.saving_hooks()
        )
        is_unreadable = threadstate.is_tracing() or devices.is_capturing() or compiler.is_compiling()
        return torch.is_grad_enabled() and not (is_inside or is_unreadable)

    def before_model(self, model: nn.Module, inputs: Sequence[Any]) -> None:
        """A module is called from outside any other."""
        if autograd.backward_id() >= 0:
            return
        if self._process != os.getpid():
            self._process = os.getpid()
            atexit.register(self.summarise)
            # A forked worker skips `atexit`.
            multiprocessing.util.Finalize(None, self.summarise, exitpriority=0)
        if torch.is_grad_enabled() and model not in self._models:
            self._models[model] = True
            self._largest_weight = max(
                [self._largest_weight, *(4 * weight.numel() for weight in model.parameters())]
            )
            self.added.find(model)
        key = self._running = type(model), torch.is_grad_enabled()
        if (latest := self._latest()) is None or not latest.room.is_in_pass:
            if key not in self._with_regions:  # A pipeline starts a forward while earlier ones wait.
                self._evict_all()
            return
        # A call with grad tells its own size to each region. One without is weighed against the training batch.
        elements = sum(value.numel() for value in inputs if isinstance(value, Tensor))
        self._calls[key] += 1 if key[1] else max(elements, 1) / latest.moment.size
        if self._usual is None or self._calls[key] > 1.01 * self._usual[key]:
            self._evict_all()

    def _begin_pass(self) -> None:
        if self._with_regions:
            self._usual = self._calls if self._usual is None else self._usual & self._calls
        self._calls = Counter()

    def _before_step(self, *_: object) -> None:
        if not compiler.is_dynamo_tracing() and autograd.backward_id() < 0:
            self._evict_all()

    def _evict_all(self) -> None:
        for room in filter(None, self.rooms.values()):
            room.evict_all()

    def _wants_pieces(self, logits: Tensor, size: int, is_widened: bool) -> bool:
        """torch's loss adds up to three tensors of `size` bytes, and one in pieces only the logits' gradient."""
        if running.forward or running.recomputing or (room := self._room(logits.device)) is None:
            return False  # Inside a region, both passes would have to choose alike.
        is_pieced = not room.could_hold(3 * size)
        self.pieced_losses += is_pieced
        # Peaks that were measured with pieces say nothing of a loss without them.
        room.make_room(logits.nbytes + size // 8 if is_pieced else (3 if self.pieced_losses else 2) * size)
        return is_pieced

    def summarise(self) -> None:
        rooms = [room for room in self.rooms.values() if room is not None]
        if self._process not in (0, os.getpid()) or "summary" in self._told:
            return
        if not any(room.calls for room in rooms) and not self.pieced_losses:
            if self._process and "engine" not in self._told and self._models:
                self.tell("summary", "found no checkpointed call and no list of blocks, and changed nothing")
            return
        for room in (room for room in rooms if room.shortfall):
            self.tell("shortfall", f"cannot be met: {room.shortfall}")
        pieces = f"; took the loss in pieces {count(self.pieced_losses, 'time')}" * bool(self.pieced_losses)
        self.tell(
            "summary", f"had a {max(rooms, key=lambda room: room.peak / room.budget).summary()}{pieces}"
        )

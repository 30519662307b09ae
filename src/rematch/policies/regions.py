"""What both policies do to turn a call into a region, and to let go of it."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from typing import Any

from rematch._torch import autograd, devices, distributed
from rematch._torch.threadstate import Unobserved
from rematch.diagnosis import memory
from rematch.diagnosis.causes import incompatible_op, ineffective
from rematch.diagnosis.describe.evidence import region_name, whereabouts
from rematch.diagnosis.examiner import Examiner
from rematch.policies.sampling import Sampler
from rematch.recompute.call import Call
from rematch.recompute.region import Region, running
from rematch.recompute.site import Habit, Site, Sites
from rematch.report.finding import Finding
from rematch.state import observer
from rematch.state.capture import State
from rematch.state.change import Path, Root
from rematch.state.kinds import streams
from rematch.state.search.cache import Search, let_go, search
from rematch.state.search.handed import Handed
from rematch.state.search.walk import Sighting
from rematch.state.watchlist import Depth

# A region whose graph was only partly used by backward stays alive, and may keep itself alive through the
# state it holds. So it gives that state up, this many backward passes after the one that freed its graph.
SPENT_FOR = 8
# A site that reaches far more than it runs has all of that captured in its checked calls, up to this many modules.
_MOST_IDLE_MODULES = 50_000
_RECENT = 4


class Regions:
    def __init__(self, sampler: Sampler, examiner: Examiner) -> None:
        self.sites, self.sampler, self.examiner = Sites(), sampler, examiner
        self._lock = threading.Lock()
        self._backward, self._backwards = -1, 0
        self._holding: deque[weakref.ref[State]] = deque(
            maxlen=_RECENT
        )  # of checked calls that hold large tensors
        self._spent: deque[tuple[int, weakref.ref[Region]]] = deque()

    def find(self, call: Call) -> tuple[Site, Handed]:
        handed = Handed.of_call(call.fn, call.args, call.kwargs, call.traits.rebuilds_inputs)
        return self.sites.of(handed.anchors()), handed

    def begin(self, call: Call, site: Site, handed: Handed) -> Region | None:
        """None if the call is left to its engine."""
        outer, habits, schedule = running.recomputing, site.habits, self.sampler.of(site)
        # Backward does not run through the recomputation of a forward that had grad, nor through a region inside it.
        is_real = outer is None or not outer.call.traits.forward_has_grad
        if Habit.UNCOVERED in habits or not (
            is_real or call.traits.is_converted or Habit.RECOMPUTES_IN_FORWARD in habits
        ):
            return None
        if is_real and site.checks_due:
            schedule.check_next, site.checks_due = True, site.checks_due - 1
        checked, module = is_real and schedule.takes_check(self.sampler.rate), handed.first_module()
        idle = 0 if Habit.READS_IDLE_MODULES in habits else site.watchlist.idle_modules
        is_narrow = (
            idle > 0 and (not checked or schedule.checks * idle > _MOST_IDLE_MODULES) and observer.can_start()
        )
        depth = Depth.THOROUGH if checked else site.watchlist.least_depth
        self._let_go()
        with Unobserved():
            found = _search(site, handed, depth, is_narrow)
            is_surprise = found.is_reconfigured and is_real and schedule.takes_surprise()
            if is_surprise and not checked:
                checked, found = True, search(handed, True, not is_narrow)
            if checked and (is_surprise or not schedule.backwards):
                depth = Depth.WAITING
            state = capture(call, site, found, depth)
        is_located = is_real and (self.examiner.stock_first or schedule.is_new or is_surprise)
        site.witnesses.are_used = not self.examiner.stock_first
        region = Region(call, site, state, module, checked, is_located)
        if checked and (found.reach.large or handed.large):
            state.search = found
            self._holding.append(weakref.ref(state))
        is_observed = is_narrow or checked or Habit.REFILLS_CTX in habits
        # In a distributed run TorchScript's optimiser is off in both passes, since a mismatch could not be retried.
        repairs = not self.examiner.stock_first
        region.open_forward(repairs and bool(state.scripts) and distributed.is_distributed(), repairs)
        if is_observed and Sighting.COMPILED not in state.sighted:
            region.observe(is_narrow)
        return region

    def _let_go(self) -> None:
        for state in filter(None, [reference() for reference in list(self._holding)]):
            if state.search is not None:
                let_go(state.search)

    def end_forward(self, region: Region, output: Any, error: BaseException | None) -> Finding | None:
        """The finding for `error`, if checkpointing is behind it."""
        held = None
        try:
            region.in_forward = False
            if error is None:
                self.examiner.take_stock(region, output)
                self._let_go()
            elif devices.is_out_of_memory(error):
                held = memory.held_by(region, region.call.args, region.recorder.tensors)
        finally:
            region.close_forward()
        if held is not None and error is not None:
            return ineffective.out_of_memory(region_name(region), whereabouts(region), held, error)
        # A converted call is taken back, and fails again as it was written.
        return (
            None
            if error is None or region.call.traits.is_converted
            else incompatible_op.raised(region, error)
        )

    def note_recomputation(self, region: Region) -> None:
        if region.in_forward:
            return
        backward = autograd.backward_id()
        self.sampler.of(region.site).note_backward(backward)
        if not region.call.traits.forward_has_grad:
            return
        with self._lock:
            if backward != self._backward:
                self._backward, self._backwards = backward, self._backwards + 1
                while self._spent and self._spent[0][0] + SPENT_FOR < self._backwards:
                    if (old := self._spent.popleft()[1]()) is not None:
                        old.forget_state()
            if backward >= 0 and not autograd.keeps_graph():
                self._spent.append((self._backwards, weakref.ref(region)))


def _search(site: Site, handed: Handed, depth: Depth, is_narrow: bool) -> Search:
    handed.needed = site.watchlist.needed
    if known := site.watchlist.functions:
        known[:] = dict.fromkeys(reference for reference in known if reference() is not None)
        for function in filter(None, (reference() for reference in known)):
            handed.push(function, Path(Root.OUTER, function.__name__))
        handed.finish()
    return search(handed, bool(depth), not is_narrow)


def capture(call: Call, site: Site, found: Search, depth: Depth) -> State:
    """Call it inside `Unobserved`."""
    traits = call.traits
    in_use = None if depth else found.reach.tensors.devices | found.handed.tensors.devices
    own = streams.torch_streams(traits.replays_rng, traits.dialect is None, call.args, in_use)
    state = State(site.watchlist, depth, own, not traits.replays_default_device)
    if not traits.replays_autocast:
        state.watch_autocast()
    state.add(found)
    return state

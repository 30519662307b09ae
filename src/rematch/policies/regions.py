"""What both policies do to turn a call into a region, and to let go of it."""

from __future__ import annotations

import atexit
import os
import sys
import weakref
from collections import deque
from typing import Any

from rematch._torch import devices
from rematch._torch.threadstate import Unobserved
from rematch.diagnosis import memory
from rematch.diagnosis.causes import incompatible_op, ineffective, uncovered
from rematch.diagnosis.describe.evidence import place_of, region_name
from rematch.diagnosis.examiner import Examiner
from rematch.engines.base import Policy
from rematch.recompute.call import Call
from rematch.recompute.region import Recomputations, Region, running
from rematch.recompute.site import Fact, Site, Sites
from rematch.report.finding import Finding
from rematch.report.text import plain
from rematch.state import observer
from rematch.state.capture import State
from rematch.state.change import Path, Root
from rematch.state.kinds import streams
from rematch.state.search import cache
from rematch.state.search.arguments import ArgumentWalk
from rematch.state.search.cache import Search, search
from rematch.state.search.walk import Feature
from rematch.state.watchlist import Depth

# A site that reaches far more than it runs has all of that captured in its checked calls, up to this many modules.
_MOST_IDLE_MODULES = 50_000
_RECENT = 4


class RegionPolicy(Policy):
    """Owns the sites, and decides for each call whether it is checked and how closely its state is searched."""

    def __init__(self, check_rate: float, examiner: Examiner) -> None:
        self.sites, self.check_rate, self.examiner = Sites(), check_rate, examiner
        self.reporter = examiner.reporter
        self.holding: deque[weakref.ref[State]] = deque(
            maxlen=_RECENT
        )  # checked calls' that hold large tensors
        self.recomputations = Recomputations()

    def failed(self, region: Region | None, error: Exception) -> None:
        self.reporter.fault(uncovered.own_fault(region, error), error)

    def find(self, call: Call) -> tuple[Site, ArgumentWalk]:
        arguments = ArgumentWalk.of_call(call.fn, call.args, call.kwargs, call.traits.rebuilds_inputs)
        return self.sites.of(arguments.anchors()), arguments

    def open_region(self, call: Call) -> Region | None:
        """None if the call is left to its engine."""
        site, arguments = self.find(call)
        outer = running.recomputing
        # Backward does not run through the recomputation of a forward that had grad, nor through a region inside it.
        for_backward = outer is None or not outer.call.traits.forward_has_grad
        if Fact.UNCOVERED in site.facts:
            self.skipped()
        elif for_backward or call.traits.is_converted or Fact.RECOMPUTES_IN_FORWARD in site.facts:
            try:
                return self._open_region(call, site, arguments, for_backward)
            except Exception:
                site.learn(Fact.UNCOVERED)
                raise
        return None

    def _open_region(self, call: Call, site: Site, arguments: ArgumentWalk, for_backward: bool) -> Region:
        checked, module = for_backward and site.takes_check(self.check_rate), arguments.first_module()
        idle = 0 if Fact.READS_IDLE_MODULES in site.facts else site.watchlist.idle_modules
        is_narrow = (
            idle > 0 and (not checked or site.checks * idle > _MOST_IDLE_MODULES) and observer.can_start()
        )
        depth = Depth.THOROUGH if checked else site.watchlist.least_depth
        self.let_go()
        with Unobserved():
            found = _search(site, arguments, depth, is_narrow)
            is_surprise = found.is_reconfigured and for_backward and site.takes_surprise()
            if is_surprise and not checked:
                checked, found = True, search(arguments, True, not is_narrow)
            if checked and (is_surprise or not site.backwards):
                depth = Depth.WAITING
            state = capture(call, site, found, depth)
        located = for_backward and (is_surprise or self.locates(site))
        region = Region.of_state(call, site, state, module, checked, located)
        if checked and (found.reach.large or arguments.large):
            state.search = found
            self.holding.append(weakref.ref(state))
        if not site.name and os.environ.get("REMATCH_DEBUG", "0") not in ("", "0"):
            site.name = plain(region_name(region))
            atexit.register(lambda: print(f"rematch: {site}", file=sys.stderr))
        self.prepare(region, found)
        region.open_forward()
        is_observed = is_narrow or (checked and self.observes(region)) or Fact.REFILLS_CTX in site.facts
        if is_observed and Feature.COMPILED not in state.features:
            region.observe(is_narrow)
        return region

    def locates(self, site: Site) -> bool:
        """Whether the next call notes the source line of each tensor that it saves."""
        return site.is_new

    def observes(self, region: Region) -> bool:
        """Whether this checked call's forward is watched for code that no search finds."""
        return True

    def prepare(self, region: Region, found: Search) -> None:
        """The forward is about to start."""

    def let_go(self) -> None:
        """Stop holding large tensors that the script has replaced since a checked call captured them."""
        for reference in list(self.holding):
            if (state := reference()) is None:
                self.holding.remove(reference)
            elif state.search is not None:
                cache.let_go(state.search)

    def close_region(self, region: Region, output: Any, error: BaseException | None) -> Finding | None:
        """End the forward. Return the finding for its `error`, if checkpointing is behind that."""
        try:
            region.in_forward = False
            if error is None:
                self.examiner.take_stock(region, output)
                self.let_go()
                return None
            if devices.is_out_of_memory(error):
                held = memory.held_by(region, region.call.args, region.recorder.tensors)
                return ineffective.out_of_memory(region_name(region), place_of(region), held, error)
        finally:
            region.close_forward()
        # A converted call is taken back, and fails again as it was written.
        return None if region.call.traits.is_converted else incompatible_op.raised(region, error)


def _search(site: Site, arguments: ArgumentWalk, depth: Depth, is_narrow: bool) -> Search:
    arguments.needed = site.watchlist.needed
    if known := site.watchlist.functions:
        known[:] = dict.fromkeys(reference for reference in known if reference() is not None)
        for function in filter(None, (reference() for reference in known)):
            arguments.push(function, Path(Root.OUTER, function.__name__))
        arguments.finish()
    return search(arguments, bool(depth), not is_narrow)


def capture(call: Call, site: Site, found: Search, depth: Depth) -> State:
    """Call it inside `Unobserved`."""
    traits = call.traits
    in_use = None if depth else found.reach.tensors.devices | found.arguments.tensors.devices
    own = streams.torch_streams(traits.replays_rng, traits.dialect is None, call.args, in_use)
    return State.capture(
        found, site.watchlist, depth, own, traits.replays_default_device, traits.replays_autocast
    )

"""Whether a call whose forward has no grad may run as one whose forward has.

Converted, it loses no gradient and serves every kind of backward. But some code is right only as it was written,
so a site stays as written on evidence: found before its first call, or in a forward that is then taken back.
"""

from __future__ import annotations

import weakref
from contextvars import ContextVar
from typing import Any

import torch

from rematch._torch import devices
from rematch._torch.threadstate import Unobserved
from rematch.diagnosis.causes.reentrant import can_convert
from rematch.diagnosis.tripwires import lacks_input_with_grad, leaving
from rematch.diagnosis.writers import without_labels
from rematch.policies.regions import Regions, capture
from rematch.recompute.call import Call
from rematch.recompute.digest import Digest, digest
from rematch.recompute.region import Region, now, running, started
from rematch.recompute.remedy import Conditions
from rematch.recompute.site import Habit, Site
from rematch.recompute.writes import undo
from rematch.report.finding import RecomputationError
from rematch.state.change import Aspect, Label
from rematch.state.search.cache import search
from rematch.state.search.handed import Handed
from rematch.state.search.walk import Sighting
from rematch.state.watchlist import Depth

_NEVER, _ALWAYS = float("inf"), -1.0


class Converter:
    def __init__(self, regions: Regions) -> None:
        self.regions = regions
        self._as_written_from: weakref.WeakKeyDictionary[Site, float] = weakref.WeakKeyDictionary()

    def converts(self, call: Call, site: Site, handed: Handed) -> bool:
        if site not in self._as_written_from:
            self._as_written_from[site] = _ALWAYS if self._must_stay(call, handed) else _NEVER
        return Habit.UNCOVERED not in site.habits and started() < self._as_written_from[site]

    def _must_stay(self, call: Call, handed: Handed) -> bool:
        trial_site = Site()
        with Unobserved():
            state = capture(call, trial_site, search(handed, True, True), Depth.WAITING)
        if not can_convert(state.sighted, call.args):
            return True
        if Sighting.GRAD_MODE not in state.sighted:
            return False
        # The user's code may know the forward by its lack of grad, and do something only there. Try it both ways,
        # unless that would upset FSDP or the other ranks, or use something up.
        lab = self.regions.examiner.lab(Region(call, trial_site, state, None, True, False), call.args)
        if Sighting.FSDP in state.sighted or state.consumables or not lab.scout():
            return True
        written: list[dict[Label, Digest]] = []
        buffers: list[set[Label]] = []
        for mode in (torch.no_grad, torch.enable_grad):
            attempt = lab.attempt(Conditions(context=mode), None)
            written.append({one.path.key: digest(one.now) for one in attempt.writes})
            buffers.append({write.path.key for write in attempt.writes if write.path.aspect is Aspect.BUFFER})
            if any(one.restore is None for one in lab.discard(attempt).writes):
                return True
        # A buffer that only the pass with grad moves is moved once as it is written, and twice if converted.
        return bool(buffers[1] - buffers[0]) or not all(
            key in written[1] and value.matches(written[1][key]) for key, value in written[0].items()
        )

    def revokes(self, region: Region, output: Any, error: Exception | None) -> bool:
        if isinstance(error, RecomputationError) or devices.is_out_of_memory(error):
            return False
        if error is None and not self._leans_on_ctx(region, output):
            return False
        self._as_written_from[region.site] = min(now(), self._as_written_from[region.site])
        is_nested = running.recomputing is not None or running.forward is not None
        is_costly = Habit.FORWARD_COMMUNICATES in region.site.habits or bool(region.state.consumables)
        if error is None and (is_nested or is_costly):
            return False  # This call stays converted, and is compared like any other.
        writes = self.regions.examiner.writers.own(region, region.state.changes())
        undo(without_labels(region, [one for one in writes if not isinstance(one.place, ContextVar)]))
        return True

    def _leans_on_ctx(self, region: Region, output: Any) -> bool:
        """A Function's `ctx` from a forward with grad lasts until backward, with whatever it holds."""
        if not (region.kept or region.keeps_activations_on_ctx):
            return False
        args = region.call.args
        would_lose = any(tensor.grad_fn is not None for tensor, _ in leaving(region, args, output).values())
        return not (would_lose or lacks_input_with_grad(args))

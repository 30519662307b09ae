"""Whether a call whose forward has no grad may run as one whose forward has.

Converted, it loses no gradient and serves every kind of backward. But some code is right only as it was written,
so a site stays as written on evidence: found before its first call, or in a forward that is then taken back.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import torch

from rematch._torch import devices
from rematch._torch.threadstate import Unobserved
from rematch.diagnosis.causes.reentrant import can_convert
from rematch.diagnosis.examiner import Examiner
from rematch.diagnosis.threads import without_bookkeeping
from rematch.diagnosis.tripwires import lacks_input_with_grad, leaving
from rematch.policies.regions import capture
from rematch.recompute.call import Call
from rematch.recompute.digest import Digest, digest
from rematch.recompute.region import Region, now, running, started
from rematch.recompute.site import Conditions, Fact, Site
from rematch.recompute.writes import undo
from rematch.report.finding import RecomputationError
from rematch.state.change import Aspect, Label
from rematch.state.search.arguments import ArgumentWalk
from rematch.state.search.cache import search
from rematch.state.search.walk import Feature
from rematch.state.watchlist import Depth

_NEVER, _ALWAYS = float("inf"), -1.0
_STAYS = "stays reentrant"


def converts(examiner: Examiner, call: Call, site: Site, arguments: ArgumentWalk) -> bool:
    if site.as_written_from is None:
        must_stay = _must_stay(examiner, call, arguments)
        site.as_written_from = _ALWAYS if must_stay else _NEVER
        if must_stay:
            site.note(
                _STAYS, "ZeRO-3, compiled code, a gradient hook or a test of the grad mode depends on that"
            )
    return Fact.UNCOVERED not in site.facts and started() < site.as_written_from


def _must_stay(examiner: Examiner, call: Call, arguments: ArgumentWalk) -> bool:
    trial_site = Site()
    with Unobserved():
        state = capture(call, trial_site, search(arguments, True, True), Depth.WAITING)
    if not can_convert(state.features, call.args):
        return True
    if Feature.GRAD_MODE not in state.features:
        return False
    # The user's code may know the forward by its lack of grad, and do something only there. Try it both ways,
    # unless that would upset FSDP or the other ranks, or use something up.
    lab = examiner.lab(Region.of_state(call, trial_site, state, None, True, False), call.args)
    if Feature.FSDP in state.features or state.consumables or not lab.scout():
        return True
    written: list[dict[Label, Digest]] = []
    buffers: list[set[Label]] = []
    for mode in (torch.no_grad, torch.enable_grad):
        attempt = lab.attempt(Conditions(context=mode), None)
        written.append({write.path.key: digest(write.now) for write in attempt.writes})
        buffers.append({write.path.key for write in attempt.writes if write.path.aspect is Aspect.BUFFER})
        if any(write.restore is None for write in lab.discard(attempt).writes):
            return True
    # A buffer that only the pass with grad moves is moved once as it is written, and twice if converted.
    return bool(buffers[1] - buffers[0]) or not all(
        key in written[1] and value.matches(written[1][key]) for key, value in written[0].items()
    )


def revokes(examiner: Examiner, region: Region, output: Any, error: Exception | None) -> bool:
    if isinstance(error, RecomputationError) or devices.is_out_of_memory(error):
        return False
    if error is None and not _leans_on_ctx(region, output):
        return False
    site = region.site
    site.as_written_from = min(now(), _NEVER if site.as_written_from is None else site.as_written_from)
    site.note(_STAYS, "its converted forward raised" if error else "a Function in it keeps tensors on `ctx`")
    is_nested = running.recomputing is not None or running.forward is not None
    is_costly = Fact.FORWARD_COMMUNICATES in region.site.facts or bool(region.state.consumables)
    if error is None and (is_nested or is_costly):
        return False  # This call stays converted, and is compared like any other.
    writes = examiner.threads.own(region, region.state.changes())
    undo(without_bookkeeping(region, [write for write in writes if not isinstance(write.place, ContextVar)]))
    return True


def _leans_on_ctx(region: Region, output: Any) -> bool:
    """A Function's `ctx` from a forward with grad lasts until backward, with whatever it holds."""
    if not (region.ctx_tensors or region.keeps_activations_on_ctx):
        return False
    args = region.call.args
    would_lose = any(tensor.grad_fn is not None for tensor, _ in leaving(region, args, output).values())
    return not (would_lose or lacks_input_with_grad(args))

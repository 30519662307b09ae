"""Deciding whether a difference between the passes is rounding. It is only if an op can be shown to cause it.

Two traced replays from one state show one of three things:
- An op gives other results from equal inputs, as atomic adds do. The site may then differ downstream of that op,
  by a multiple of what the replays measured.
- The replays agree with each other and not with the forward. cuDNN picks an algorithm for each thread, Triton
  tunes itself in its first call, and a forward without grad takes other kernels. That explains a small, unbiased
  difference which starts behind such a kernel, if nothing that the region reads has changed.
- Other data came in from outside torch. That is a fault, however small its share of the tensor.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, replace

import torch

from rematch._torch.tensors import storage_id
from rematch._torch.threadstate import Unobserved
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.op_trace import Op, apart
from rematch.diagnosis.replay import TracedPass
from rematch.recompute import fingerprint
from rematch.recompute.attempt import Attempt
from rematch.recompute.difference import Comparison, Difference, Level, follows_floats
from rematch.recompute.fingerprint import Gap
from rematch.recompute.rounding import MARGIN, Rounding, is_float
from rematch.state.change import Aspect

# Multiples of `Region.kernel_rounding`. 2,000 atomic adds in bfloat16 differ by 6%, which is three of them.
_MOST_SEEN, _MOST_UNSEEN = 12, 4
# A difference within this many epsilons of float32 or float64 is no larger than a sum's own error.
_LAST_PLACES = 64
_MOST_ON_A_CPU = 1e-3  # CPU kernels do not autotune, so a larger gap needs evidence that another kernel ran.
_LEAST_BIASED = 2e-3  # TF32 truncates, so a smaller difference may well lean one way.


class _Upstream(enum.Flag):
    """What a tensor was computed from."""

    NOTHING = 0
    NOISE = enum.auto()  # an op that was seen to give other results from equal inputs
    KERNEL = enum.auto()  # a product, a sum or the like, for which there is more than one algorithm
    CUSTOM = enum.auto()  # a kernel that is not torch's own
    OUTSIDE = enum.auto()  # floats from outside torch, which may have been others in the forward
    FOREIGN = enum.auto()  # outside data that differs between the replays, or a tensor that has changed


@dataclass
class _Flow:
    """What two replays' ops show."""

    upstream: dict[int, _Upstream] = field(default_factory=dict)  # by storage, in the first replay
    source: str = ""
    first: int = 0  # how many tensors had been saved before the source
    kernels: dict[int, Op] = field(default_factory=dict)  # by storage, the latest kernel upstream


def is_small(gap: Gap, limit: float) -> bool:
    """Whether this could be rounding, where no experiment is possible. `limit` is `Region.kernel_rounding`."""
    return gap.depth <= _MOST_UNSEEN * limit and not (gap.bias > 0.5 and gap.depth > _LEAST_BIASED)


def may_pass_late(comparison: Comparison, difference: Difference, limit: float, reads_iterator: bool) -> bool:
    """Whether a difference read after backward may pass as rounding. The site's next calls are then examined.

    Stopping a job that has only begun to round differently is worse than one step that is off by so little.
    """
    forward, earned = comparison.forward, comparison.rounding
    floats = {at: gap for at, gap in difference.gaps.items() if is_float(forward.forms[at][1])}
    others = {at: gap for at, gap in difference.gaps.items() if at not in floats}
    if not (floats and difference.scores_agree) or any(not follows_floats(forward, at) for at in others):
        return False
    if any(gap.share > _MOST_UNSEEN * (earned or Rounding("")).share for gap in others.values()):
        return False
    if earned is not None:
        return all(gap.size <= _MOST_UNSEEN * max(limit, earned.size) for gap in floats.values())
    return all(
        is_small(gap, limit) and (not reads_iterator or _is_tiny(gap, forward.forms[at][1]))
        for at, gap in floats.items()
    )


def assume(lab: Lab, failed: Attempt, despite_changes: bool = False) -> bool:
    """For a region that cannot be repeated: a small difference is rounding if nothing that it reads has changed."""
    gaps, limit = _float_gaps(lab, failed), lab.region.kernel_rounding()()
    has_changed = any(change.path.aspect is not Aspect.SETTING for change in lab.seen(failed.conditions))
    if (
        not gaps
        or (has_changed and not despite_changes)
        or not all(is_small(gap, limit) for gap in gaps.values())
    ):
        return False
    return _grant(lab, failed, _measured("a kernel", 0, list(gaps.values()), limit))


def earn(lab: Lab, failed: Attempt) -> bool:
    """Widen what the site may differ by, if rounding explains `failed`. Return whether that now matches."""
    gaps, limit = _float_gaps(lab, failed), lab.region.kernel_rounding()()
    if not gaps or any(gap.size > _MOST_SEEN * limit for gap in gaps.values()):
        return False
    # A flipped decision would make the two replays run other ops.
    conditions = replace(failed.conditions, replays=bool(lab.region.tape.decisions))
    replay, again = (TracedPass.run(lab, conditions, traces_ops=lab.can_trace) for _ in range(2))
    if (spread := replay.gaps(again)) is None:
        return False
    noise = {at: gap for at, gap in spread.items() if is_float(replay.used[at].dtype)}
    flow = _follow(lab, failed, replay, again, limit)
    for at, gap in spread.items():
        storage, dtype, _ = replay.used[at]
        is_foreign = _Upstream.FOREIGN in flow.upstream.get(storage, _Upstream.NOTHING)
        if (at in noise and gap.size > _MOST_SEEN * limit) or (is_foreign and not _is_tiny(gap, dtype)):
            return False
    upstream = {
        at: flow.upstream.get(replay.compared[at], _Upstream.NOTHING) for at in failed.difference.gaps
    }
    unexplained = [at for at, gap in gaps.items() if not _is_tiny(gap, lab.expected.forms[at][1])]
    if any(_Upstream.FOREIGN in upstream[at] for at in unexplained):
        return False
    if noise and flow.source:
        shares = [gap.share for at, gap in spread.items() if at not in noise]
        first = flow.first * lab.region.call.traits.forward_has_grad
        if _grant(lab, failed, _measured(flow.source, first, list(noise.values()), limit, shares)):
            return True
    start, kernel = min(gaps), flow.kernels.get(replay.compared[min(gaps)])
    if not _could_be_a_kernel(lab, failed, gaps, upstream[start], limit):
        return False
    # Indices that torch's own op returns beside its floats, as pooling does, follow those floats and nothing else.
    made = (op for op in replay.trace.ops if op.is_kernel and not op.is_custom and len(op.makes) > 1)
    beside = {storage for op in made for storage in op.makes}
    shares = [
        gap.share
        for at, gap in failed.difference.gaps.items()
        if at not in gaps and replay.compared[at] in beside
    ]
    name = flow.source or ("a kernel" if kernel is None else kernel.name)
    first = 0 if kernel is None or not lab.region.checked else min(start, kernel.saved_before)
    return _grant(lab, failed, _measured(name, first, list(gaps.values()), limit, shares))


def _could_be_a_kernel(
    lab: Lab, failed: Attempt, gaps: dict[int, Gap], upstream: _Upstream, limit: float
) -> bool:
    """Whether another kernel could explain a gap that the replays do not show, judged by the first tensor with it."""
    start = gaps[min(gaps)]
    left = [
        change
        for change in lab.recurring()
        if lab.may_read(change) and change not in failed.conditions.restore
    ]
    if any(change.path.aspect is not Aspect.SETTING for change in left):
        return False
    if all(_is_tiny(gap, lab.expected.forms[at][1]) for at, gap in gaps.items()):
        return bool(upstream)
    if _Upstream.KERNEL not in upstream or _Upstream.OUTSIDE in upstream:
        return False
    is_erratic = bool(upstream & (_Upstream.CUSTOM | _Upstream.NOISE))
    if lab.is_on_cpu and not is_erratic and start.depth > _MOST_ON_A_CPU:
        is_set_otherwise = any(change.path.aspect is Aspect.SETTING for change in left)
        if not (
            is_set_otherwise or lab.region.runs_elsewhere(lab.args) or _matches_without_grad(lab, failed)
        ):
            return False
    start = start._replace(bias=0.0) if is_erratic else start
    return (
        is_small(start, limit)
        and start.size <= limit
        and max(g.size for g in gaps.values()) <= _MOST_UNSEEN * limit
    )


def _matches_without_grad(lab: Lab, failed: Attempt) -> bool:
    if lab.region.call.traits.forward_has_grad:
        return False
    return lab.matches(replace(failed.conditions, context=torch.no_grad))


def _float_gaps(lab: Lab, failed: Attempt) -> dict[int, Gap]:
    """Empty if the passes differ in a way that no rounding explains."""
    difference, expected = failed.difference, lab.expected
    if difference.level is not Level.VALUES or not expected.given.isdisjoint(difference.gaps):
        return {}
    return {at: gap for at, gap in difference.gaps.items() if is_float(expected.forms[at][1])}


def _is_tiny(gap: Gap, dtype: torch.dtype) -> bool:
    return is_float(dtype) and gap.depth <= _LAST_PLACES * min(
        torch.finfo(dtype).eps, torch.finfo(torch.float32).eps
    )


def _measured(
    source: str, first: int, gaps: list[Gap], limit: float, shares: list[float] | None = None
) -> Rounding:
    size = min(MARGIN * max(gap.size for gap in gaps), _MOST_SEEN * limit)
    found = Rounding(source, first, size, MARGIN * max(gap.depth for gap in gaps))
    return found.widened(Rounding(source, first, share=2 * max(shares or [0.0])))


def _grant(lab: Lab, failed: Attempt, earned: Rounding) -> bool:
    site = lab.region.site
    site.tolerate(earned)
    if not lab.region.checked:  # What is slight in a witness may be large on a faint branch before it.
        site.check_next_calls("it has begun to round differently")
    lab.compare(failed)
    return failed.difference.level <= Level.ROUNDING


def _follow(lab: Lab, failed: Attempt, replay: TracedPass, again: TracedPass, limit: float) -> _Flow:
    """Carry what each op adds from its inputs to its results."""
    flow, ops = _Flow(), replay.trace.ops
    if not ops:  # Compiled code is one custom kernel.
        storages = (*replay.compared, *(used.storage for used in replay.used.values()))
        return _Flow(dict.fromkeys(storages, _Upstream.KERNEL | _Upstream.CUSTOM), "compiled code")
    with Unobserved():
        lost = (change for change in lab.everything if change.in_tensor and change.restore is None)
        flow.upstream = {
            storage_id(c.now): _Upstream.FOREIGN for c in lost if lab.region.counterpart(c) is None
        }
    # A tensor that equals the forward's clears all before it. Earlier tensors may have had its address.
    compared, gaps = lab.expected.prints.keys() & replay.used.keys(), failed.difference.gaps
    equal = {replay.compared[at] for at in compared} - {replay.compared[at] for at in gaps}
    last_written = {storage: at for at, op in enumerate(ops) for storage in op.makes | op.writes}
    differing: set[int] = set()
    read_back = _Upstream.NOTHING  # what lies behind the numbers that Python has taken from tensors
    twins = again.trace.ops if [op.name for op in ops] == [op.name for op in again.trace.ops] else None
    for at, op in enumerate(ops):
        found = read_back & ~_Upstream.FOREIGN if op.constants else _Upstream.NOTHING
        for storage in op.reads - op.overwrites:
            found |= flow.upstream.get(storage, _Upstream.NOTHING)
        found |= _kind(op)
        twin = twins[at] if twins else None
        differs = twin is None or apart(op.outputs, twin.outputs)
        has_equal_inputs = op.reads.isdisjoint(differing)
        if twin is None or (differs and op.is_random and has_equal_inputs):
            found |= _Upstream.FOREIGN
        elif differs and op.constants != twin.constants:
            found |= _Upstream.NOTHING if _Upstream.NOISE in read_back else _Upstream.FOREIGN
        elif differs and has_equal_inputs:
            found |= _origin(op, twin, limit, flow)
        if op.name == "_local_scalar_dense":  # `.item()`
            read_back |= found
        kernel = op if op.is_kernel else next((flow.kernels[s] for s in op.reads if s in flow.kernels), None)
        for storage in op.makes | op.writes | (op.reads if op.is_outside else set()):
            is_cleared = storage in equal and last_written.get(storage, at) == at and not differs
            flow.upstream[storage] = _Upstream.NOTHING if is_cleared else found
            (differing.add if differs else differing.discard)(storage)
            flow.kernels.update({} if kernel is None else {storage: kernel})
    return flow


def _kind(op: Op) -> _Upstream:
    if op.is_outside:
        is_data = any(found and found.size > 1 and is_float(found.sample.dtype) for found in op.outputs)
        return _Upstream.OUTSIDE if is_data else _Upstream.NOTHING
    if op.is_custom:
        return _Upstream.KERNEL | _Upstream.CUSTOM
    return _Upstream.KERNEL if op.is_kernel else _Upstream.NOTHING


def _origin(op: Op, twin: Op, limit: float, flow: _Flow) -> _Upstream:
    """For an op at which the replays begin to differ. A kernel that torch cannot see shows in the op's inputs."""
    is_unseen = apart(op.inputs, twin.inputs)
    pairs = (
        zip(op.inputs, twin.inputs, strict=True) if is_unseen else zip(op.outputs, twin.outputs, strict=True)
    )
    gaps = [(a.sample.dtype, gap) for a, b in pairs if a is not None and (gap := fingerprint.gap(a, b))]
    # Integers from outside may only shuffle the order of a sum. If they do more, the saved tensors will show it.
    if op.is_outside:
        is_order = all(not is_float(dtype) and dtype is not torch.bool for dtype, _ in gaps)
        return _Upstream.NOTHING if is_order else _Upstream.FOREIGN
    if any(is_float(dtype) and gap.depth > _MOST_SEEN * limit for dtype, gap in gaps):
        return _Upstream.FOREIGN
    if not flow.source:
        flow.source, flow.first = (
            "a custom kernel" if is_unseen else op.name,
            0 if is_unseen else op.saved_before,
        )
    return _Upstream.NOISE

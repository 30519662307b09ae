"""A change that was seen is never excused: witnesses that match say nothing of the rest of the pass.

A sign wipes out a gain, and a flag may shape only the backward graph. So a call whose state has changed is replayed
on the current state and the forward's, and the two replays are compared in full.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.replay import TracedPass
from rematch.recompute.difference import Level
from rematch.recompute.digest import digest
from rematch.recompute.site import Conditions
from rematch.state.change import Aspect, Change, Label

_MOST_GROUPS = 6  # more suspects are examined together
_FIRST_RECHECK = 256  # calls
_MOST_TRANSITIONS = 256


class Effect(enum.Enum):
    """What some changes do to a recomputation."""

    GRADIENTS = enum.auto()  # backward would compute something else: the forward's state is the repair
    # The same lines run and write the same values. Restoring is safe, and may matter in a later call.
    NONE = enum.auto()
    # The script means the replay to act differently, as with a phase flag. Keep the current state.
    STEERS = enum.auto()


def restoring(conditions: Conditions, changes: Sequence[Change]) -> Conditions:
    return replace(conditions, restore=[*conditions.restore, *changes])


def really_changed(lab: Lab, changes: list[Change]) -> list[Change]:
    """Without what another thread keeps writing, and without tensors that were refilled with the same values."""
    lab.threads.watch(lab.region, changes, lab.seconds)
    return [
        change
        for change in changes
        if change.path.pattern not in lab.threads.foreign
        and not (change.in_tensor and digest(change.then).matches(digest(change.now)))
    ]


def cannot_steer(change: Change) -> bool:
    """Whether this is a restorable float, tensor or random stream. Scripts steer replays by flags and queues."""
    is_value = (
        type(change.then) is float or isinstance(change.now, Tensor) or change.path.aspect is Aspect.STREAM
    )
    return is_value and change.restore is not None


def due(lab: Lab, changes: list[Change]) -> list[list[Change]]:
    """The suspects to examine. A phase flag makes one change at every call, and is examined ever more rarely."""
    steering, found = lab.region.site.steering, []
    for group in lab.groups([change for change in changes if change.restore is not None]).values():
        if (key := _transition(group)) in steering:
            steering[key] += 1
        if key not in steering or (steering[key] >= _FIRST_RECHECK and steering[key].bit_count() == 1):
            found.append(group)
    return found if len(found) <= _MOST_GROUPS else [[change for group in found for change in group]]


def effects(lab: Lab, conditions: Conditions, groups: list[list[Change]]) -> list[Effect]:
    today, steering = TracedPass.run(lab, conditions, traces_ops=False), lab.region.site.steering
    found = [_effect(lab, today, conditions, group) for group in groups]
    if len(steering) > _MOST_TRANSITIONS:
        steering.clear()
    for group, effect in zip(groups, found, strict=True):
        if effect is Effect.STEERS and not all(map(cannot_steer, group)):
            steering[_transition(group)] += 1
    return found


def _transition(group: list[Change]) -> Label:
    """Equal for two changes of one flag between the same values. A step number never makes one change twice."""
    values = (value for change in group for value in (change.then, change.now))
    return (group[0].path.group, *(value for value in values if type(value) in (bool, int, str)))


def _effect(lab: Lab, today: TracedPass, conditions: Conditions, changes: list[Change]) -> Effect:
    if today.attempt.error is not None or not lab.scout(with_forwards := restoring(conditions, changes)):
        return Effect.STEERS
    then = TracedPass.run(lab, with_forwards, traces_ops=False)
    if then.attempt.difference.level > Level.ROUNDING:
        return Effect.STEERS
    gaps, rounding = today.gaps(then), lab.region.site.rounding
    if gaps is None or not today.has_nodes_of(then):
        return Effect.GRADIENTS
    if not all(
        rounding and rounding.allows(rounding.first, today.used[at].dtype, gap) for at, gap in gaps.items()
    ):
        return Effect.GRADIENTS
    # Restoring a place counts as writing it.
    restored = {
        c.path.key for c in changes if c.path.aspect is Aspect.STREAM or c.path.key not in today.writes
    }
    keys = (today.writes.keys() | then.writes.keys()) - restored
    if not all(
        key in today.writes and key in then.writes and today.writes[key].matches(then.writes[key])
        for key in keys
    ):
        return Effect.STEERS
    if not (lab.region.call.traits.forward_has_grad or today.has_hooks_of(then)):
        return Effect.GRADIENTS
    return Effect.NONE if today.trace.lines.keys() == then.trace.lines.keys() else Effect.STEERS

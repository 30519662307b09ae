"""Learning which saved tensors are a kernel's scratch space: unused seeds, padding and workspaces."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace

import torch

from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.replay import TracedPass
from rematch.recompute.attempt import Attempt
from rematch.recompute.difference import Level, all_differing
from rematch.recompute.witness import types_of

_SEED_ELEMENTS = 4


class Scratch:
    """Remembers what it has shown, so that a model's other blocks need no experiment."""

    def __init__(self) -> None:
        self._shown: dict[Hashable, set[int]] = {}

    def is_known(self, lab: Lab, failed: Attempt) -> bool:
        """Whether another site that saves the same tensors has shown those that differ to be scratch."""
        if not (self._shown and _is_isolated(lab, failed)):
            return False
        shown = self._shown.get(types_of(lab.expected.forms), set())
        return shown.issuperset(failed.difference.indices) and self._learn(lab, failed)

    def shows(self, lab: Lab, failed: Attempt) -> bool:
        """Scratch differs whatever is restored, and the region computes nothing from it."""
        if not lab.region.call.traits.forward_has_grad:
            return _only_logs(lab, failed) and self._learn(lab, failed)
        if not _is_isolated(lab, failed):
            return False
        indices, restored = failed.difference.indices, replace(failed.conditions, restore=lab.recurring())
        if any(change not in failed.conditions.restore for change in restored.restore) and lab.scout(
            restored
        ):
            difference = lab.run(restored).difference
            if difference.level <= Level.VALUES and not (
                difference.level is Level.VALUES and {*indices} <= {*difference.indices}
            ):
                return False
        return lab.unread_by_forward(failed.conditions, indices) and self._learn(lab, failed)

    def seems(self, lab: Lab, failed: Attempt) -> bool:
        """For a region that cannot be repeated: treat tensors shaped like seeds or workspaces as scratch."""
        forms = (
            [lab.expected.forms[at] for at in failed.difference.indices] if _is_isolated(lab, failed) else []
        )
        is_plausible = (
            not dtype.is_floating_point
            and (math.prod(shape) <= _SEED_ELEMENTS or (len(shape), dtype) == (1, torch.uint8))
            for shape, dtype in forms
        )
        return bool(forms) and all(is_plausible) and self._learn(lab, failed)

    def _learn(self, lab: Lab, failed: Attempt) -> bool:
        found = set(failed.difference.indices)
        self._shown.setdefault(types_of(lab.expected.forms), set()).update(found)
        return lab.region.site.witnesses.learn_scratch(lab.expected.forms, found)


def _only_logs(lab: Lab, failed: Attempt) -> bool:
    """Whether only outputs without grad differ, from replay to replay too, while all that backward uses agrees."""
    indices = failed.difference.indices
    if failed.difference.level is not Level.VALUES or any(failed.saves[at].requires_grad for at in indices):
        return False
    if len(indices) == len(lab.expected) or not lab.scout(failed.conditions):
        return False
    first, second = (TracedPass.run(lab, failed.conditions, traces_ops=False) for _ in range(2))
    varies = all_differing(first.attempt.saves, second.attempt.saves).issuperset(indices)
    return (
        varies
        and first.used.keys().isdisjoint(indices)
        and first.gaps(second) == {}
        and first.has_nodes_of(second)
    )


def _is_isolated(lab: Lab, failed: Attempt) -> bool:
    """Whether only tensors without grad differ, and something computed with or after them agrees."""
    difference, expected = failed.difference, lab.expected
    if difference.level is not Level.VALUES or not difference.indices or difference.filled_late:
        return False
    # Which of two tied scores `max` reports changes no value. Any other flip is for the replay to mend.
    if not lab.region.call.traits.forward_has_grad or any(
        flip.name not in ("max", "min") for flip in difference.flips
    ):
        return False
    last = expected.nodes[max(difference.indices)]
    later = (
        expected[at].made_by and expected.nodes[at] + expected[at].is_result > last
        for at in expected.prints
        if at not in difference.indices
    )
    return any(later) and not any(
        expected[at].requires_grad or expected[at].path for at in difference.indices
    )

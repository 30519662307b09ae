"""One experiment's pass, described in full, so that two such passes can be compared with each other.

Of a forward only a few fingerprints are left. Two replays can be compared in all that backward would use.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from rematch._torch import autograd
from rematch._torch.tensors import storage_id
from rematch._torch.threadstate import Unobserved
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.op_trace import OpTrace
from rematch.recompute import fingerprint
from rematch.recompute.attempt import Attempt
from rematch.recompute.digest import Digest, digest
from rematch.recompute.fingerprint import Fingerprint, Gap
from rematch.recompute.region import record_output
from rematch.recompute.saved import Recorder
from rematch.recompute.site import Conditions
from rematch.state.change import Label
from rematch.state.search.walk import Feature


class UsedTensor(NamedTuple):
    """A tensor that backward would read."""

    storage: int
    dtype: torch.dtype
    print: Fingerprint | None


@dataclass
class TracedPass:
    attempt: Attempt
    trace: OpTrace
    # The storage ids of the tensors that are compared with the forward's.
    compared: list[int] = field(default_factory=list)
    used: dict[int, UsedTensor] = field(default_factory=dict)  # by the index of `compared`, where it has them
    # Each graph node's name and constants. Filled only if backward runs through this pass's graph.
    nodes: list[tuple[str, Digest]] = field(default_factory=list)
    writes: dict[Label, Digest] = field(default_factory=dict)

    @classmethod
    def run(cls, lab: Lab, conditions: Conditions, traces_ops: bool) -> TracedPass:
        """It notes lines, and with `traces_ops` ops too. Compiled code runs as it is, and shows neither."""
        replay = cls(Attempt(conditions), OpTrace())
        watching = replay.trace.watching if traces_ops else replay.trace.following_lines

        @contextmanager
        def around(attempt: Attempt) -> Iterator[None]:
            replay.trace.saved = attempt.boxes
            with nullcontext() if Feature.COMPILED in lab.region.state.features else watching():
                yield
            if attempt.error is None:
                replay._describe(lab, attempt)

        conditions = lab.unselective(conditions) if traces_ops else conditions
        replay.attempt = lab.attempt(conditions, Recorder(), around)
        replay.writes = {change.path.key: digest(change.now) for change in replay.attempt.writes}
        lab.discard(replay.attempt)
        return replay

    def _describe(self, lab: Lab, attempt: Attempt) -> None:
        call = lab.region.call
        if call.traits.forward_has_grad:
            compared = [box[0] for box in attempt.boxes]
            scratch = lab.region.site.witnesses.scratch(lab.expected.forms)
            used = {at: t for at, t in enumerate(compared) if at not in scratch and not call.is_unused(at)}
        else:
            record_output(outputs := Recorder(), attempt.output)
            compared = outputs.tensors
            nodes = list(autograd.nodes_from([tensor.grad_fn for tensor in compared], attempt.first_node))
            self.nodes = [(autograd.node_name(node), digest(autograd.constants_of(node))) for node in nodes]
            saved = [tensor for node in nodes for tensor in autograd.saved_by(node) if _is_result(tensor)]
            used = {at: tensor for at, tensor in enumerate(compared) if tensor.requires_grad}
            used |= dict(enumerate(saved, len(compared)))
        prints = fingerprint.fetch(fingerprint.fingerprints(used.values()))
        with Unobserved():
            self.compared = list(map(storage_id, compared))
            for (at, tensor), found in zip(used.items(), prints, strict=True):
                self.used[at] = UsedTensor(storage_id(tensor), tensor.dtype, found)

    def gaps(self, other: TracedPass) -> dict[int, Gap] | None:
        """The gap of each used tensor that differs. None if a pass raised, or the two use different tensors."""
        if self.attempt.error or other.attempt.error or self.used.keys() != other.used.keys():
            return None
        gaps = {at: fingerprint.gap(used.print, other.used[at].print) for at, used in self.used.items()}
        return {at: gap for at, gap in gaps.items() if gap}

    def has_hooks_of(self, other: TracedPass) -> bool:
        own, others = self.trace.gradient_hooks, other.trace.gradient_hooks
        return len(own) == len(others) and all(map(Digest.matches, own, others))

    def has_nodes_of(self, other: TracedPass) -> bool:
        return len(self.nodes) == len(other.nodes) and all(
            a[0] == b[0] and a[1].matches(b[1]) for a, b in zip(self.nodes, other.nodes, strict=True)
        )


def _is_result(tensor: Tensor) -> bool:
    """False for what looks like a kernel's unused seed or workspace, which differs from pass to pass."""
    is_seed = not tensor.is_floating_point() and tensor.numel() <= 4
    return not (is_seed or (tensor.dim(), tensor.dtype) == (1, torch.uint8))

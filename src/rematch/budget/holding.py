"""One call's saved tensors under a budget: kept while there is room, and otherwise recomputed as usual."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from rematch._torch import devices
from rematch._torch import tensors as internals
from rematch._torch.checkpointing import KEPT, Frame
from rematch._torch.memory import WeakView
from rematch._torch.threadstate import Unobserved, without_autocast
from rematch.budget.agreement import Agreement
from rematch.budget.forecast import Forecast
from rematch.budget.room import Room, Timed
from rematch.engines.base import Holding
from rematch.recompute import fingerprint
from rematch.recompute.attempt import Attempt
from rematch.recompute.region import Region
from rematch.recompute.site import Fact, Site
from rematch.state.search.walk import Feature

_MUST_RECOMPUTE = (
    Fact.NEEDS_RECOMPUTATION,
    Fact.EXCHANGES_UNSEEN,
    Fact.RECOMPUTES_IN_FORWARD,
    Fact.REFILLS_CTX,
    Fact.UNCOVERED,
)


@dataclass
class SiteBudget:
    """What the budget knows of one site."""

    forecast: Forecast = field(default_factory=Forecast)
    is_tried: bool = False  # a checked call has shown whether its saved tensors last until backward
    groups: tuple[str, ...] = ()  # the process groups in which its recomputation communicates

    def obstacle(self, site: Site) -> str:
        """Why its calls must be recomputed whatever the room. Empty if they need not be."""
        if "" in self.groups:
            return "its recomputation sends to other ranks, and rematch cannot tell which"
        return next((fact.value for fact in _MUST_RECOMPUTE if fact in site.facts), "")

    def may_keep(self, site: Site) -> bool:
        is_unsure = Fact.FORWARD_COMMUNICATES in site.facts and Fact.RECOMPUTES_ALONE not in site.facts
        return self.is_tried and not (site.is_new or self.obstacle(site) or (is_unsure and not self.groups))


class KeptCall(Holding):
    """Puts each saved tensor on its holder, where backward finds it without a recomputation.

    - A call is kept whole or not at all. Evicted, it is recomputed and compared like any other.
    - A checked call is never kept. It shows whether keeping is safe: a script may rely on the recomputation to
      refill a buffer that a saved tensor shares.
    - The bytes of a call that is not kept count while its forward runs, since its recomputation will need them.
    """

    def __init__(
        self,
        room: Room,
        known: SiteBudget,
        region: Region,
        frame: Frame,
        inputs: list[Tensor],
        last_bytes: int,
    ) -> None:
        self.room, self.known, self.region, self.frame = room, known, region, frame
        self.is_kept = not region.checked and known.may_keep(region.site)
        self.is_pinned = False  # it may no longer be evicted
        self.was_unpacked = self.is_agreed = False
        self.agreement: Agreement | None = None
        self.number = self.bytes = self._counted = self._offloaded = self._weight_bytes = 0
        self._versions: list[int] = []
        self._views: dict[int, WeakView] = {}  # of a checked call's saved tensors
        self._storages = set(map(internals.storage_id, inputs))
        elements = sum(tensor.numel() for tensor in inputs)
        self.moment, self._allowance = room.begin(known.forecast, elements, last_bytes)
        self._stop: Any = devices.stopwatch()
        self._timed, self._is_summarised = Timed(float), True

    def __del__(self) -> None:
        self.room.kept += self._offloaded - self._counted

    def add(self, holder: Any, tensor: Tensor) -> None:
        room, dense = self.room, internals.local(tensor)
        if self.is_kept:
            holder.handles[KEPT] = tensor.detach()  # The tensor itself would form a cycle with its node.
            self._versions.append(internals.version(tensor))
        if dense is None:
            return
        if self.region.checked:
            self._views[holder.index] = WeakView(dense)
        storage = dense.untyped_storage()
        if room.refilled and storage.data_ptr() in room.refilled:
            self.evict()
        if dense.device != room.device:
            if not dense.is_cpu:  # The room of another accelerator is not known here.
                self.evict()
        elif internals.is_weight(tensor if (base := internals.base(tensor)) is None else base):
            self._weight_bytes += dense.nbytes
        elif (address := storage.data_ptr()) not in self._storages or not self.is_kept:
            # The memory of a tensor that is not kept may be handed out again, so its address tells nothing.
            size = storage.nbytes() if self.is_kept else dense.nbytes
            self._storages.add(address)
            self.bytes, self._counted, room.kept = self.bytes + size, self._counted + size, room.kept + size
            if room.kept > self._allowance:
                room.shrink_to(self._allowance)
                if room.kept > self._allowance:
                    self.evict()

    def end_forward(self, has_failed: bool) -> None:
        room, region = self.room, self.region
        self._timed.seconds, self._stop = self._stop(), None
        # This forward may have been the first to write something, or to communicate.
        is_new = not all(write.path.pattern in region.site.written for write in region.writes.values())
        if has_failed or is_new or not (self.is_kept and self.known.may_keep(region.site)):
            self.evict()
        room.weight_bytes = max(room.weight_bytes, 4 * self._weight_bytes)
        if not has_failed:
            room.add(self)
            room.end(self.known.forecast, self.moment, self._timed)

    def evict(self) -> None:
        if self.is_pinned:
            return
        if self.is_kept:
            self.is_kept = False
            self.frame.drop_kept()
        self.room.kept, self._counted = self.room.kept - self._counted, 0

    def unpin_and_evict(self) -> None:
        self.is_pinned = False
        self.evict()

    def leave_out_of_summary(self) -> None:
        """For a trial that has failed: the script has no such call."""
        self._is_summarised, self._timed.seconds = False, float
        self.room.calls -= 1

    def offload(self) -> None:
        if self.room.device.type != "cpu" and not (self.is_kept or self.was_unpacked or self._offloaded):
            with Unobserved():
                self._offloaded = self.frame.offload_inputs()
            self.room.kept -= self._offloaded
            self.room.offloaded_calls += bool(self._offloaded)

    def is_whole(self) -> bool:
        return self.is_kept and all(
            internals.version(tensor) == self._versions[at] for at, tensor in self.frame.kept()
        )

    def settle(self, is_kept_by_all: bool) -> None:
        if not is_kept_by_all:
            self.evict()
        self.is_agreed, self.is_pinned = True, self.is_kept

    def unpack(self, holder: Any) -> Tensor | None:
        if not self.was_unpacked:
            self.was_unpacked = True
            self.room.in_backward()
            if self.agreement is not None and not (self.is_agreed or self.region.in_forward):
                self.agreement.reach(self, self.room.device)
            self.room.kept_calls += self.is_kept and self._is_summarised
        if not self.is_kept:
            return None
        tensor: Tensor = holder.handles[KEPT]
        if internals.version(tensor) == self._versions[holder.index]:
            return tensor
        self.unpin_and_evict()  # It has been overwritten, and the recomputation may give the forward's values.
        return None

    def before_recomputation(self) -> None:
        self._timed.is_recomputed = True
        self.room.in_backward()
        if self._views and not self.region.in_forward:
            if self._has_gone_stale():
                self.region.site.learn(Fact.NEEDS_RECOMPUTATION)
            self.known.is_tried, self._views = True, {}

    def _has_gone_stale(self) -> bool:
        """Whether a saved tensor that outlived the forward, such as a staging buffer, now holds other values."""
        region, pairs, addresses = self.region, list[Any](), list[int]()
        assert region.expected is not None
        with Unobserved(), without_autocast():
            for at, view in self._views.items():
                then, path = region.expected.prints.get(at), region.expected[at].path
                is_statistic = path is not None and path.pattern in region.site.told
                if (now := view.read()) is None or then is None or is_statistic:
                    continue
                if not now.numel() and Feature.FSDP not in region.state.features:
                    return True
                pairs += (then, fingerprint.take(now, then))
                addresses.append(now.untyped_storage().data_ptr())
        fetched = fingerprint.fetch(pairs)
        stale = set(compress(addresses, map(fingerprint.gap, fetched[::2], fetched[1::2])))
        self.room.refilled |= stale
        return bool(stale)

    def after_recomputation(self, attempt: Attempt) -> None:
        """Results must not depend on free memory, so a recomputation that leaves a mark always runs."""
        region, site = self.region, self.region.site
        if attempt.standing or attempt.saves.overwritten or site.steering:
            site.learn(Fact.NEEDS_RECOMPUTATION)
        site.written.update(write.path.pattern for write in region.writes.values())
        before, after = map(dict, attempt.collectives)
        if moved := {group for group in after if after[group] != before.get(group)}:
            self.known.groups = tuple(sorted({*moved, *self.known.groups}))

    def frees_memory(self) -> bool:
        kept = self.room.kept
        self.room.evict_all()
        return self.room.kept < kept


def device_of(inputs: list[Tensor]) -> torch.device | None:
    """Where a call computes: on the first accelerator among its inputs, else on the CPU."""
    return next(
        (tensor.device for tensor in inputs if not tensor.is_cpu), inputs[0].device if inputs else None
    )

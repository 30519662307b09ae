"""Measuring what each site's checkpointing drops, keeps and costs, backward pass by backward pass."""

from __future__ import annotations

import gc
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from rematch._torch import autograd, distributed
from rematch._torch.blocks import find_blocks
from rematch._torch.memory import is_measurable, usage
from rematch.diagnosis import memory, switches
from rematch.diagnosis.causes import ineffective
from rematch.diagnosis.census import Census
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import place_of, region_name
from rematch.diagnosis.describe.naming import model_of
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.memory import Footprint, Storages
from rematch.diagnosis.reporter import LazyFinding
from rematch.diagnosis.tripwires import leaving
from rematch.recompute import frames
from rematch.recompute.attempt import Attempt
from rematch.recompute.region import Region
from rematch.recompute.site import Site
from rematch.report.account import MemoryAccount
from rematch.report.finding import Finding
from rematch.report.summary import SiteSavings
from rematch.state.change import Path

_MEASURED = 8  # backward passes
_GRAPHS_READ = 4  # backward passes whose whole graph is looked at
_LEAST_SAVING = 0.1  # of the activations' peak; less is "nothing"
# One region is too large only if it could be split: it saves this many tensors, or a few large ones.
_MANY_TENSORS, _LARGE = 24, 16 << 20
_ACCOUNTED = 2  # backward passes; the second has the optimizer's state
_FEW = 4  # Checkpointing that reaches under one block in this many is taken for an oversight.


@dataclass
class _Forward:
    """What a region's forward made, none of it held from here."""

    saved: Storages
    stored: list[tuple[Storages, Path]]  # tensors that it left in the program's state
    inputs: Storages
    weights: set[int]  # among the saved tensors


@dataclass
class _Entry:
    """One site in one backward pass."""

    row: SiteSavings
    where: locate.CallPlace
    largest: Footprint = field(default=Footprint(0, 0))
    last_node: int = 0
    recomputed: Storages = field(default_factory=dict)
    unawaited: tuple[str, frames.Stack] | None = None  # a collective that its recomputation left


class Accounts:
    """It holds no tensor, and runs a pass only to find the line for a finding."""

    def __init__(self) -> None:
        self.best: list[SiteSavings] = []
        self._forwards: weakref.WeakKeyDictionary[Region, _Forward] = weakref.WeakKeyDictionary()
        self._entries: dict[Site, _Entry] = {}
        self._earlier: dict[Site, _Entry] = {}  # of the last backward pass that recomputed
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = (
            weakref.WeakValueDictionary()
        )  # with a region
        self._outside: list[tuple[int, Storages]] | None = None  # what each node outside any region has saved
        self._counted: Storages = {}
        self._backwards = self._unawaited = 0
        self.memory: MemoryAccount | None = None
        self._in_use: deque[int] = deque(maxlen=4)  # after each of the latest backward passes
        self._selective: list[tuple[bool, str, locate.CallPlace]] = []  # whether each such call kept a result

    def end_forward(self, region: Region, saved: Sequence[Tensor]) -> None:
        if self._backwards >= _MEASURED:
            return
        args = region.call.args
        if self._backwards < _GRAPHS_READ:
            parts = [region.stack.module, *(() if region.module is None else region.module.modules())]
            if region.call.keeps_results:
                self._selective.append(
                    (region.call.has_kept_results(), region_name(region), place_of(region))
                )
            self._modules.update({id(part): part for part in parts if part is not None})
        left = leaving(region, args, None).values() if region.writes else ()
        stored = [(memory.activations(region, args, [tensor]), path) for tensor, path in left]
        inputs = memory.storages(memory.without_weights([*args, *region.call.kwargs.values()]))
        self._forwards[region] = _Forward(
            memory.activations(region, args, saved), stored, inputs, memory.weights_among(saved)
        )

    def before_recomputation(self, region: Region) -> tuple[Storages, int]:
        """What of the forward is still alive, and how many collectives await a wait."""
        forward = self._forwards.get(region)
        known = (
            {}
            if forward is None
            else forward.saved | {k: v for item, _ in forward.stored for k, v in item.items()}
        )
        return memory.alive(known), distributed.unawaited()

    def recomputed(
        self,
        region: Region,
        attempt: Attempt,
        args: Sequence[Any],
        before: tuple[Storages, int],
        lab: Callable[[], Lab],
    ) -> Iterator[LazyFinding]:
        (survivors, unawaited), forward = before, self._forwards.get(region)
        if forward is None:
            return
        made = memory.activations(region, args, memory.saved_in(region, attempt, forward.weights))
        peak, entry = sum(made.values()), self._entry(region)
        # A forward without grad saved nothing, so whatever of it is alive takes the place of what was dropped.
        is_saved = forward.saved.__contains__ if region.call.traits.forward_has_grad else bool
        fresh = {
            storage: size
            for storage, size in (survivors | forward.inputs).items()
            if storage not in self._counted
        }
        self._counted |= fresh
        row = entry.row
        row.calls, row.peak_bytes = row.calls + 1, max(row.peak_bytes, peak)
        row.dropped_bytes += max(
            peak - sum(size for storage, size in survivors.items() if is_saved(storage)), 0
        )
        row.kept_bytes += sum(fresh.values())
        row.seconds += attempt.seconds() if attempt.seconds else 0.0
        entry.largest, entry.last_node = max(entry.largest, Footprint(peak, len(made))), region.first_node
        if not (attempt.writes or region.writes):  # What a pass stores in the state has findings of its own.
            entry.recomputed |= {storage: size for storage, size in made.items() if storage not in survivors}
        if distributed.unawaited() > unawaited and entry.unawaited is None:
            entry.unawaited = lab().first_collective(attempt.conditions)
        if not attempt.conditions.restore and (lazy := _kept_alive(region, forward, survivors, peak, lab)):
            yield lazy

    def _entry(self, region: Region) -> _Entry:
        if region.site not in self._entries:
            line = locate.innermost(region.stack)
            place = ("", 0) if line is None else (frames.location(line, "").file, line.number)
            self._entries[region.site] = _Entry(SiteSavings(region_name(region), *place), place_of(region))
        return self._entries[region.site]

    def begin_backward(self, outputs: Sequence[Any]) -> None:
        self._backwards, self._outside = self._backwards + 1, None
        if self._backwards <= _ACCOUNTED:
            stack = [frame for frame, _ in traceback.walk_stack(None)]
            self.memory = Census(stack, [*outputs, *self._forwards]).account()
        if self._backwards <= _GRAPHS_READ and autograd.TELLS_SAVED:
            nodes = autograd.nodes_from(getattr(output, "grad_fn", None) for output in outputs)
            self._outside = [
                (autograd.node_number(node) or 0, memory.storages(autograd.saved_by(node))) for node in nodes
            ]

    def end_backward(self) -> Iterator[LazyFinding]:
        entries, self._entries, self._counted = self._entries, {}, {}
        if self._outside is not None:
            yield from self._idle_switches(self._outside)
            yield from self._too_large(list(entries.values()), self._outside)
            yield from self._coverage(list(entries.values()), self._outside)
        selective, self._selective = self._selective, []
        if selective and not any(has_kept for has_kept, _, _ in selective):
            yield LazyFinding.of(ineffective.keeps_nothing(*selective[0][1:]))
        if self.memory is not None and is_measurable(device := torch.device(self.memory.device)):
            self._in_use.append(usage(device).now)
        if not entries:
            return
        rows = [entry.row for entry in sorted(entries.values(), key=lambda entry: entry.last_node)]
        if sum(site.dropped_bytes for site in rows) >= sum(site.dropped_bytes for site in self.best):
            self.best = rows
        yield from self._leaks(entries)
        self._earlier, self._unawaited = entries, distributed.unawaited()

    def growth(self) -> int:
        """By how much the memory in use has grown with each of the latest passes, if it has with all."""
        steps = [after - before for before, after in pairwise(self._in_use)]
        return max(min(steps), 0) if len(steps) > 1 else 0

    def _coverage(self, entries: list[_Entry], outside: list[tuple[int, Storages]]) -> Iterator[LazyFinding]:
        """Note the checkpointed share of the activations, and tell of trained blocks that it mostly misses."""
        saved = {storage: size for _, found in outside for storage, size in found.items()}
        kept = sum(size for storage, size in saved.items() if storage.expired())  # Weights are still there.
        dropped = sum(entry.row.dropped_bytes for entry in entries)
        if self.memory is not None and (dropped or self.memory.checkpointed_share is None):
            self.memory.checkpointed_share = dropped / max(dropped + kept, 1)
        if not dropped or kept < (_FEW - 1) * dropped or (module := entries[0].where.module) is None:
            return
        with suppress(ValueError):  # The model has too many blocks.
            blocks = list(find_blocks(model_of(module), None).values())
            idle = [
                block for block in blocks if not any(id(part) in self._modules for part in block.modules())
            ]
            missed = [
                block for block in idle if not saved.keys().isdisjoint(memory.storages(block.parameters()))
            ]
            if len(missed) > (_FEW - 1) * (reached := len(blocks) - len(idle)) > 0:
                yield LazyFinding.of(ineffective.few_blocks(missed, reached, entries[0].where, kept, dropped))

    def _idle_switches(self, outside: list[tuple[int, Storages]]) -> Iterator[LazyFinding]:
        """A flagged model had no region, although this backward runs through it: its weights have been saved."""
        saved, inside = {storage for _, found in outside for storage in found}, set(self._modules)
        for stack, modules in switches.switches():
            idle = [module for module in modules if inside.isdisjoint(map(id, module.modules()))]
            if len(idle) < len(modules):  # Some models set the flag on blocks that never look at it.
                idle = [module for module in idle if not module.training]
            if used := [
                module for module in idle if not saved.isdisjoint(memory.storages(module.parameters()))
            ]:
                yield LazyFinding.of(ineffective.never_ran(used[0], stack))

    def _too_large(self, entries: list[_Entry], outside: list[tuple[int, Storages]]) -> Iterator[LazyFinding]:
        """Its activations all come back at once. That still saves what the layers after it have freed by then."""
        if not entries:
            return
        entry = max(entries, key=lambda entry: entry.largest)
        (peak, tensors), dropped = entry.largest, sum(entry.row.dropped_bytes for entry in entries)
        later = {
            storage: size
            for node, found in outside
            if node >= entry.last_node
            for storage, size in found.items()
        }
        after = sum(size for storage, size in later.items() if storage.expired())  # Weights are still there.
        is_divisible = tensors >= _MANY_TENSORS or (tensors >= ineffective.SOME_TENSORS and peak >= _LARGE)
        if (
            is_divisible
            and 2 * dropped > peak
            and dropped + after - max(after, peak) < _LEAST_SAVING * (dropped + after)
        ):
            if ineffective.has_peers(entry.where.module):
                return  # It is one layer, and the others have been dropped in this step.
            yield LazyFinding.of(ineffective.too_large(entry.row.name, entry.where, peak, dropped))

    def _leaks(self, entries: dict[Site, _Entry]) -> Iterator[LazyFinding]:
        """What two backward passes in a row have left behind. A value that each replaces leaves only one."""
        for site in entries.keys() & self._earlier.keys():
            entry, earlier = entries[site], self._earlier[site]
            if entry.unawaited and earlier.unawaited and distributed.unawaited() > self._unawaited > 0:
                yield LazyFinding.of(ineffective.unawaited(entry.row.name, entry.where, *entry.unawaited))
            elif memory.alive(earlier.recomputed).keys() - entry.recomputed.keys() and memory.alive(
                entry.recomputed
            ):
                yield LazyFinding(ineffective.LEAK, partial(self._confirmed_leak, entry, earlier))

    def _confirmed_leak(self, entry: _Entry, earlier: _Entry) -> Finding | None:
        gc.collect()
        size = min(sum(memory.alive(turn.recomputed).values()) for turn in (entry, earlier))
        return ineffective.leaked(entry.row.name, entry.where, size) if size else None


def _kept_alive(
    region: Region, forward: _Forward, survivors: Storages, peak: int, lab: Callable[[], Lab]
) -> LazyFinding | None:
    """One survivor may be the output, which the next layer needs. A selective checkpoint keeps results on purpose."""
    output = max(forward.inputs.values(), default=0)  # at a guess
    stored = [(memory.alive(found), path) for found, path in forward.stored]
    named = {storage: size for found, _ in stored for storage, size in found.items()}
    size, path = sum(named.values()), None
    if 2 * size >= peak > 0 and (len(named) > 1 or size > 2 * output):
        path = max(stored, key=lambda pair: sum(pair[0].values()))[1]
    else:
        size = sum(survivors.values())
        if region.call.keeps_results or len(survivors) < 3 or 2 * (size - output) < peak:
            return None
    return LazyFinding(
        ineffective.kept_alive_key(path), partial(ineffective.kept_alive, lab, path, size, peak)
    )

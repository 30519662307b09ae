"""The short path of `rematch run`: a call at a settled site is guarded and compared, and nothing is diagnosed.

A site is settled when its latest call on the long path (`repair.py`) matched its forward with nothing restored.
The short path repeats what that call did, without searching for state again:

1. `begin` finds the site by the call's layout, and takes the guards: references, versions and backend switches.
2. `end_forward` checks that the forward wrote nothing, and fingerprints the witnesses.
3. `recompute` checks the guards, runs the function as torch would, and compares the witnesses.

The guards are the long path's own snapshots. So wherever one fails, that very call goes on along the long path.
The one write that is allowed is a buffer's update that the long path has shown to repeat, as BatchNorm's does.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from itertools import chain
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple, final

from torch import Tensor, nn

from rematch._support import signals
from rematch._torch import checkpointing, distributed
from rematch._torch.settings import read_settings
from rematch._torch.threadstate import DISPATCH_MODES, FUNCTION_MODES, Unobserved, dispatch_keys
from rematch.diagnosis.describe.evidence import region_name
from rematch.diagnosis.examiner import Examination
from rematch.engines.base import Stop
from rematch.policies.active import contained
from rematch.policies.repair import Repair
from rematch.recompute import decisions
from rematch.recompute.attempt import Attempt
from rematch.recompute.call import Call
from rematch.recompute.region import Region, running
from rematch.recompute.saved import Recorder
from rematch.recompute.site import NO_REMEDY, STOCK, Fact, Site
from rematch.recompute.writes import Box, Write, undo
from rematch.state.capture import State
from rematch.state.change import ATOMS, Change, Path, Root, Snapshot
from rematch.state.kinds import values
from rematch.state.kinds.references import References
from rematch.state.kinds.tensors import Inputs, TensorIndex, Tensors, is_input
from rematch.state.search import cache
from rematch.state.search.cache import Search
from rematch.state.search.reach import Reach
from rematch.state.search.walk import Feature
from rematch.state.watchlist import Depth

_HARMLESS = {
    Fact.NEEDS_RECOMPUTATION,
    Fact.FORWARD_COMMUNICATES,
    Fact.RECOMPUTATION_COMMUNICATES,
    Fact.RECOMPUTES_ALONE,
}
_NEED_CARE = Feature.ZERO3 | Feature.RNN_DROPOUT


class _Flat(NamedTuple):
    """A call whose function and arguments hold only tuples, numbers, tensors, modules and closure cells."""

    layout: Hashable  # equal for calls that differ only in their tensors and numbers
    tensors: list[Tensor]  # the positional ones first
    cells: list[CellType]
    lasting: list[Any]  # the modules, classes and code whose ids are in `layout`


class _Known(NamedTuple):
    """What the long path found for one layout."""

    site: Site
    reach: Reach
    module: weakref.ref[nn.Module] | None
    paths: list[Path]  # of `_Flat.tensors`
    cell_names: list[str | None]  # None for a cell of torch's own
    features: Feature
    is_distributed: bool


class _ShortRegion(Region):
    """Its guards become a `State` only if the long path needs one."""

    known: _Known
    ambient: tuple[Any, list[Any]]  # dispatch keys and backend switches
    own_tensors: Tensors  # the weights and buffers behind the module
    references: list[References]  # attributes, globals and closure cells
    guards: list[Snapshot]  # those, and the arguments
    is_short = True

    @cached_property
    def state(self) -> State:  # type: ignore[override]
        known = self.known
        return State.of_guards(known.site.watchlist, known.reach, known.features, self.ambient, self.guards)


@final
class Run(Repair):
    """`Repair`, with the short path in front of it."""

    _arguments: Any = staticmethod(lambda: None)  # a weak reference to the latest guard of keyword tensors

    @contained
    def begin(self, call: Call) -> Region | None:
        is_plain = call.traits.tells_of_unpacking and not (running.forward or running.recomputing)
        if not is_plain or FUNCTION_MODES.size() or DISPATCH_MODES.size() or values.REGISTERED:
            return super().begin(call)
        flat = _flatten(call)
        entry = flat and cache.entries.get(flat.layout)
        if flat is None or entry is None or self.is_stopped:
            return super().begin(call)
        known, entry.is_used = entry.found, True
        site, credit = known.site, known.site.credit + self.check_rate
        if not (site.is_settled and credit < 1 and known.reach.references.is_current()) or site.checks_due:
            return super().begin(call)
        site.calls, site.short_calls, site.credit = site.calls + 1, site.short_calls + 1, credit
        if self.holding:
            self.let_go()
        region = _ShortRegion(call, site, known.module, Recorder(routine=site.witnesses.routine))
        with Unobserved():
            region.known, region.ambient = known, (dispatch_keys(), read_settings())
            region.own_tensors = Tensors(known.reach.tensors, Depth.QUICK, site.watchlist)
            region.guards = [region.own_tensors, *self._guard_arguments(flat, known)]
        region.references = (
            [known.reach.references, _guard_cells(flat, known)] if flat.cells else [known.reach.references]
        )
        region.guards += region.references
        if known.is_distributed:
            region.collectives = distributed.collectives_issued()
        running.forward, decisions.thread.tapes = region, (region.tape,)
        return region

    def _guard_arguments(self, flat: _Flat, known: _Known) -> list[Snapshot]:
        """A model hands each layer the same mask and positions, so the layers share one guard for those."""
        inputs, others, paths = [], [], []
        for tensor, path in zip(flat.tensors, known.paths, strict=True):
            if type(path.step) is tuple and is_input(tensor, path, False):
                inputs.append((tensor, path))
            else:
                others.append(tensor)
                paths.append(path)
        guards: list[Snapshot] = [Inputs(inputs)]
        if others:
            shared = self._arguments()
            if shared is None or [*map(id, shared.index.all)] != [*map(id, others)] or shared.changes():
                shared = Tensors(TensorIndex.of(others, paths), Depth.QUICK, known.site.watchlist)
                self._arguments = weakref.ref(shared)
            guards.append(shared)
        return guards

    @contained
    def end_forward(self, region: Region, output: Any, error: BaseException | None) -> None:
        if not isinstance(region, _ShortRegion) or error is not None:
            return super().end_forward(region, output, error)
        site, changes = region.site, _changes(region)
        has_communicated = (
            region.known.is_distributed and distributed.collectives_issued() != region.collectives
        )
        is_as_before = (
            running.forward is region
            and region.expected is None
            and region.tape.fault is None
            and (not has_communicated or Fact.FORWARD_COMMUNICATES in site.facts)
            and (not changes or _are_repeats(changes, site))
        )
        expected = region.recorder.of_routine_forward() if is_as_before else None
        if expected is None:
            region.is_short = site.is_settled = False
            return super().end_forward(region, output, error)
        region.expected, region.in_forward, running.forward, decisions.thread.tapes = (
            expected,
            False,
            None,
            (),
        )
        if changes:
            region.writes = {change.path.key: Write.of(change, digested=False) for change in changes}
        return None

    @contained
    def recompute(self, region: Region, args: Sequence[Any]) -> Attempt | Stop | None:
        if not (isinstance(region, _ShortRegion) and region.is_short and self._guards_hold(region)):
            return self.recompute_and_examine(region, args)
        self.recomputations.count(region)
        site, present = region.site, region.own_tensors
        if region.writes:  # The pass will update these buffers again, and that will be taken back.
            running.signal_holds.append(signals.hold())
            with Unobserved():
                present = present.again()
        attempt = self._run(region, args)
        with Unobserved():
            writes = present.changes() if region.writes else []
        expected, saves = region.expected, attempt.saves
        assert expected is not None
        is_as_before = (
            attempt.error is None
            and saves.forms == expected.forms
            # Early stop may have skipped the line that resets an attribute.
            and all(map(References.is_current, region.references))
            and (
                attempt.collectives[0] == attempt.collectives[1]
                or Fact.RECOMPUTATION_COMMUNICATES in site.facts
            )
            and (not writes or _are_repeats(writes, site))
        )
        if is_as_before and saves.is_read_later:
            attempt.unread = region.comparison(attempt.saves, STOCK).for_later()
            self.ledger.add_comparison(region, attempt.unread)
        elif not (is_as_before and saves.is_identical):
            snapshots = [
                present if part is region.own_tensors else part for part in region.state.lasting_parts()
            ]
            return self.examined(
                region, partial(self.examiner.examine_pass, region, args, attempt, snapshots)
            )
        if writes:
            undo(writes, attempt.boxes)
        return attempt

    def _guards_hold(self, region: _ShortRegion) -> bool:
        """Backward may run in another thread and under a node's guards, so the ambient state is read again too."""
        is_special = (
            region.in_forward or region.tape.decisions or region.refused_inputs or running.recomputing
        )
        if is_special or not region.site.is_settled or FUNCTION_MODES.size() or DISPATCH_MODES.size():
            return False
        changes = _changes(region)
        is_unchanged = not changes or (bool(region.writes) and _are_repeats(changes, region.site))
        with Unobserved():
            return is_unchanged and (dispatch_keys(), read_settings()) == region.ambient

    def _run(self, region: _ShortRegion, args: Sequence[Any]) -> Attempt:
        """Recompute as torch does: collect each saved tensor, and stop at the last one."""
        attempt, stop_at, is_distributed = (
            Attempt(STOCK),
            region.call.stops_after,
            region.known.is_distributed,
        )
        boxes = attempt.boxes

        def pack(tensor: Tensor) -> Box:
            if len(boxes) != stop_at:  # Otherwise the function has caught `StopEarly`, and gone on.
                boxes.append([tensor.detach() if tensor.requires_grad else tensor])
            if len(boxes) == stop_at:
                raise checkpointing.StopEarly
            return boxes[-1]

        before = distributed.collectives_issued() if is_distributed else ()
        tapes, running.recomputing, decisions.thread.tapes = decisions.thread.tapes, region, ()
        try:
            with checkpointing.collecting(pack):
                attempt.output = region.call.run(args, None)
        except Exception as error:
            attempt.error = error
        finally:
            running.recomputing, decisions.thread.tapes = None, tapes
        attempt.collectives = (before, distributed.collectives_issued() if is_distributed else ())
        attempt.saves = Recorder(tensors=[*chain.from_iterable(boxes)]).of_recomputation(region.expected)
        return attempt

    # What the long path leaves for the short one.

    def prepare(self, region: Region, found: Search) -> None:
        super().prepare(region, found)
        traits = region.call.traits
        if not traits.tells_of_unpacking and self.budget is not None:
            self.budget.cannot_keep(
                f"in `{region_name(region)}` under a reentrant or another library's checkpoint"
            )
        if not traits.tells_of_unpacking or (flat := _flatten(region.call)) is None:
            return
        cache.entries.pop(flat.layout, None)
        if not region.state.is_plain or region.state.features & _NEED_CARE or found.reach.each_call:
            return
        walk, reach = found.arguments, found.reach
        paths = {
            id(tensor): path
            for tensor, path in (*walk.inputs, *zip(walk.tensors.all, walk.tensors.paths, strict=True))
        }
        names = dict(zip(map(id, walk.references.cells), walk.references.cell_names, strict=True))
        is_all_flat = paths.keys() == {*map(id, flat.tensors)} and names.keys() <= {*map(id, flat.cells)}
        if (
            is_all_flat
            and walk.references.has_only_cells()
            and all(p.root is Root.ARGUMENT for p in paths.values())
        ):
            known = _Known(
                region.site,
                reach,
                region.module_ref,
                [paths[id(tensor)].unbound() for tensor in flat.tensors],
                [names.get(id(cell)) for cell in flat.cells],
                region.state.features,
                distributed.is_distributed(),
            )
            cache.remember(flat.layout, known, flat.lasting)

    def settle(self, region: Region, examination: Examination) -> None:
        site, attempt, watchlist = region.site, examination.attempt, region.site.watchlist
        site.is_settled = False
        if attempt is None or examination.fault is not None or attempt.conditions.restore:
            return
        is_watched_closely = (
            watchlist.least_depth or watchlist.idle_modules or watchlist.streams or watchlist.functions
        )
        site.repeats = frozenset(write.place for write in attempt.undone if write.in_tensor)
        site.is_settled = (
            not (is_watched_closely or site.is_new or site.rounding or attempt.saves.overwritten)
            and site.remedy is NO_REMEDY
            and site.facts <= _HARMLESS
            and site.witnesses.routine is not None
            and len(site.repeats) == len(attempt.writes) == len(region.writes)
        )


def _flatten(call: Call) -> _Flat | None:
    """None if the call holds anything that could change behind a reference, such as a dict or a cache."""
    layout: list[Any] = [call.traits, *call.kwargs]
    tensors, cells, lasting = list[Tensor](), list[CellType](), list[Any]()
    todo = [*call.args, call.fn, *call.kwargs.values()]
    for value in todo:  # It grows on the way.
        kind = type(value)
        layout.append(kind)
        if kind in ATOMS:
            continue
        if issubclass(kind, Tensor) and not vars(value):
            tensors.append(value)
            layout.append(value.device)
        elif kind is tuple:
            layout.append(len(value))
            todo += value
        elif kind is partial:
            layout += (len(value.args), *value.keywords)
            todo += (value.func, *value.args, *value.keywords.values())
        elif kind is MethodType:
            todo += (value.__func__, value.__self__)
        elif kind is FunctionType and len(todo) < 256:
            is_decorated = "__wrapped__" in vars(value) and "<locals>" not in value.__qualname__
            lasting.append(value if is_decorated else value.__code__)
            if not is_decorated:
                try:
                    todo += [cell.cell_contents for cell in value.__closure__] if value.__closure__ else ()
                except ValueError:  # an empty cell
                    return None
                cells += value.__closure__ or ()
                todo += (value.__defaults__, value.__kwdefaults__ and tuple(value.__kwdefaults__.values()))
        elif issubclass(kind, nn.Module | type):
            lasting.append(value)
        else:
            return None
    return _Flat((*layout, len({*map(id, tensors)}), *map(id, lasting)), tensors, cells, lasting)


def _guard_cells(flat: _Flat, known: _Known) -> References:
    cells = References()
    for cell, name in zip(flat.cells, known.cell_names, strict=True):
        if name is not None:
            cells.add_cell(cell, name, cell.cell_contents)
    return cells


def _changes(region: _ShortRegion) -> list[Change]:
    found: list[Change] = []
    with Unobserved():
        for guard in region.guards:
            found += guard.changes()
    return found


def _are_repeats(changes: list[Change], site: Site) -> bool:
    return all(change.in_tensor and change.place in site.repeats and change.restore for change in changes)

"""Finding out why a recomputation differs: restore every suspect, then leave out one at a time."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from rematch.diagnosis import observed, residual
from rematch.diagnosis.blame import blame, key_of
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import Evidence, region_name
from rematch.diagnosis.describe.naming import path_text
from rematch.diagnosis.effects import Lead
from rematch.diagnosis.experiments import Lab
from rematch.recompute.region import Attempt, Recipe
from rematch.recompute.saved import Level
from rematch.report.finding import Finding
from rematch.state.change import Aspect, Change, Path, Root


@dataclass
class Verdict:
    leads: list[Lead] = field(default_factory=list)
    remedy: Recipe | None = field(default_factory=Recipe)  # what makes the recomputation right, if anything


class Investigator:
    """Remembers its results, so that the other blocks and steps with one fault cost one more pass each."""

    def __init__(self) -> None:
        self._solved: dict[frozenset[Hashable], tuple[set[Hashable], bool]] = {}

    def investigate(self, lab: Lab, stock: Attempt, is_restored: bool = False) -> Verdict:
        """`stock` differs from the forward. It is PyTorch's own recomputation, unless `is_restored`."""
        level = stock.difference.level
        if not lab.may_experiment():
            return self._guess(lab, stock, is_restored)
        if level is Level.ROUNDING:
            return self._slight(lab, stock)
        suspects = frozenset(lab.groups())
        if suspects in self._solved and not is_restored:
            groups, to_end = self._solved[suspects]
            known = Recipe([change for change in lab.changes if change.path.group in groups], to_end)
            if lab.may_experiment(to_end) and lab.matches(known):
                return self._verdict(lab, known)
        if level is Level.VALUES and lab.learn_uninitialised():
            stock.difference = lab.compare(lab.expected, stock, Recipe())
            return self.investigate(lab, stock, is_restored) if stock.difference.level else Verdict()
        restored = lab.run(Recipe(lab.changes)).release() if lab.changes and not is_restored else stock
        if restored.difference.level is Level.VALUES and restored is not stock and lab.learn_uninitialised():
            restored.difference = lab.compare(lab.expected, restored, Recipe())
        recipe = Recipe(lab.changes)
        if restored.difference.level > Level.ROUNDING:
            recipe = replace(recipe, to_end=True)
            if not (
                restored.difference.filled_late and lab.may_experiment(to_end=True) and lab.matches(recipe)
            ):
                finding, remedy = residual.other_cause(lab, restored)
                return Verdict(
                    [(finding._key, lambda: finding)], Recipe() if finding.severity == "note" else remedy
                )
        # Where everything restored gives the very same values, a suspect with a small effect can be told too.
        lab.tolerated = Level.EQUAL if restored.difference.level is Level.EQUAL else Level.ROUNDING
        recipe = lab.smallest(recipe)
        if not recipe.restore and not recipe.to_end:
            finding = residual.other_cause(lab, stock)[0]  # It differed once, and now it does not.
            return Verdict([(finding._key, lambda: finding)], None)
        self._solved[suspects] = (set(lab.groups(recipe.restore)), recipe.to_end)
        return self._verdict(lab, recipe)

    def _slight(self, lab: Lab, stock: Attempt) -> Verdict:
        """A difference as small as rounding is a fault if some state makes it, every time."""
        lab.tolerated = Level.EQUAL
        # Another backend or precision is entitled to round differently.
        backends = [change for change in lab.changes if change.path.aspect is Aspect.SETTING]
        recipe = Recipe(lab.changes)
        if len(backends) < len(lab.changes) and all(
            lab.matches(recipe) and not lab.matches(Recipe(backends)) for _ in range(3)
        ):
            return self._verdict(lab, lab.smallest(recipe))
        # A reentrant forward runs without gradients, for which torch has other kernels.
        return Verdict(
            [] if lab.region.call.reentrant else [("rounding", partial(observed.rounding, lab, stock))]
        )

    def _guess(self, lab: Lab, stock: Attempt, is_restored: bool) -> Verdict:
        if stock.difference.level is Level.ROUNDING:
            return Verdict()
        if is_restored or not lab.changes or residual.other_graph(lab, stock):
            finding = residual.other_cause(lab, stock)[0]
            return Verdict(
                [(finding._key, lambda: finding)], Recipe() if finding.severity == "note" else None
            )
        first, *others = (changes[0] for changes in lab.groups(sorted(lab.changes, key=_likelihood)).values())
        notes = [residual.NO_EXPERIMENT]
        if others:
            notes.append(
                "this also differs: " + ", ".join(f"`{path_text(change.path)}`" for change in others[:3])
            )
        return Verdict(
            [(key_of(first.path), partial(blame, Evidence(lab, stock), first, False, notes))], None
        )

    def _verdict(self, lab: Lab, recipe: Recipe) -> Verdict:
        faults: dict[Hashable, list[Change]] = {}
        for changes in lab.groups(recipe.restore).values():
            faults.setdefault(_owner(changes[0].path), changes)
        leads: list[Lead] = [
            (key_of(changes[0].path), partial(_state, lab, recipe, changes)) for changes in faults.values()
        ]
        if recipe.to_end:
            leads.append(("early-stop", partial(_early_stop, lab, recipe)))
        return Verdict(leads, recipe)


def _owner(path: Path) -> Hashable:
    """One module's buffers move together, and so do the parts of one ambient setting: each is one fault."""
    if path.aspect is Aspect.BUFFER:
        return id(path.module)
    return path.group[:2] if path.root is Root.AMBIENT else path.group


def _likelihood(change: Change) -> int:
    return [Root.DISPATCH, Root.ARGUMENT, Root.MODULE, Root.OUTER, Root.AMBIENT].index(
        change.path.root
    ) - 3 * (change.path.aspect in (Aspect.MODE, Aspect.SETTING))


def _state(lab: Lab, recipe: Recipe, suspects: list[Change]) -> Finding:
    without = replace(recipe, restore=[change for change in recipe.restore if change not in suspects])
    evidence = Evidence(lab, lab.run(without).release(), lab.trace(recipe), lab.trace(without))
    needed = lab.needed(recipe, suspects)
    if needed.path.root is Root.ARGUMENT and isinstance(needed.now, bool):
        # A cache's flag says less than the tensor that came with it.
        beside = (
            c for c in suspects if c.path.key[:-1] == needed.path.key[:-1] and isinstance(c.now, Tensor)
        )
        needed = next(beside, needed)
    return blame(evidence, needed, True, [])


def _early_stop(lab: Lab, recipe: Recipe) -> Finding:
    cut = replace(recipe, to_end=False)
    evidence = Evidence(lab, lab.run(cut).release(), lab.trace(recipe), lab.trace(cut))
    name = evidence.op_name() or "the last op"
    return evidence.finding(
        "early-stop",
        name,
        f"the recomputation of `{region_name(lab.region)}` stops before `{name}` fills a tensor that it has saved",
        "pass `early_stop=False` to `checkpoint`, or run the forward inside `set_checkpoint_early_stop(False)`",
        [(locate.innermost(evidence.stack), "saved here, and filled afterwards")],
        confirmed=True,
        repaired_by_run=True,
        notes=["confirmed: run to its end, the recomputation matches the forward"],
        _key="early-stop",
    )

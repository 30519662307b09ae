"""Side effects that the recomputation makes a second time."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterator
from functools import partial

from rematch.diagnosis.advice import advise, once
from rematch.diagnosis.blame import key_of, writer
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import region_name, whereabouts
from rematch.diagnosis.describe.naming import module_path, path_names, path_text, show_digest
from rematch.diagnosis.experiments import Lab
from rematch.recompute.region import Attempt, Effect, Recipe, Region
from rematch.report.finding import Finding
from rematch.state.change import Aspect, Root

Lead = tuple[str, Callable[[], Finding]]  # a finding's key, and the way to make the finding


class Kind(enum.Enum):
    NONE = enum.auto()
    REPEATED = enum.auto()  # counted, appended or advanced again
    STALE = enum.auto()  # the forward's own value is written again, over a later one
    REWOUND = enum.auto()  # the program takes back in the recomputation what it stored in the forward
    NEW = enum.auto()  # the forward left this place as it was


def kind_of(region: Region, effect: Effect) -> Kind:
    if effect.before.matches(effect.after):
        return Kind.NONE
    first = region.forward_effects.get(effect.path.key)
    if first is None or first.before.matches(first.after):
        is_addition = effect.before.kind == "_Missing" and effect.path.is_item
        added = (
            one.path.key[:-1] for one in region.forward_effects.values() if one.before.kind == "_Missing"
        )
        return Kind.REPEATED if is_addition and effect.path.key[:-1] in added else Kind.NEW
    if effect.after.matches(first.after):
        return Kind.STALE
    is_cleared = effect.after.kind in ("NoneType", "_Missing") and effect.after.matches(first.before)
    is_counted_back = _growth(effect) * _growth(first) < 0 and (
        effect.after.size is not None or _growth(effect) == -_growth(first)
    )
    return Kind.REWOUND if is_cleared or is_counted_back else Kind.REPEATED


def _growth(effect: Effect) -> int:
    before, after = effect.before, effect.after
    if before.kind == after.kind == "int":
        return int(after.plain - before.plain)
    return after.size - before.size if after.size is not None and before.size is not None else 0


def rewound(region: Region, attempt: Attempt) -> set[Hashable]:
    """The state by which the program tells its passes apart, and which it winds back by itself."""
    kinds = {effect.path.group: (kind_of(region, effect), effect) for effect in attempt.effects}
    # A flag that each pass flips is such state if the recomputation leaves out one of the forward's effects.
    skips = any(effect.path.group not in kinds for effect in region.forward_effects.values())
    return {
        group
        for group, (kind, effect) in kinds.items()
        if kind is Kind.REWOUND or (skips and kind is Kind.REPEATED and effect.after.kind == "bool")
    }


def of_recomputation_alone(region: Region, attempt: Attempt) -> set[Hashable]:
    return {effect.path.group for effect in attempt.effects if kind_of(region, effect) is Kind.NEW}


def leads(lab: Lab, attempt: Attempt, recipe: Recipe) -> Iterator[Lead]:
    """What `attempt`, which matched the forward, did to state that `recipe` had not restored."""
    region = lab.region
    groups = {change.path.group for change in recipe.restore} | rewound(region, attempt)
    # One module's buffers move together, as BatchNorm's three do: they make one finding.
    owners = {id(change.path.module) for change in recipe.restore if change.path.aspect is Aspect.BUFFER}
    seen: set[str] = set()
    for effect in attempt.effects:
        path = effect.path
        is_buffer = path.aspect is Aspect.BUFFER
        if path.group in groups or (is_buffer and id(path.module) in owners):
            continue
        kind = kind_of(region, effect)
        if kind in (Kind.REPEATED, Kind.STALE) or (
            kind is Kind.NEW and _is_left_half_done(lab, recipe, effect)
        ):
            owners.update([id(path.module)] * is_buffer)
            if (key := key_of(path) + " stale" * (kind is Kind.STALE)) not in seen:
                seen.add(key)
                yield key, partial(_finding, lab, recipe, effect, kind, key)


def is_lead(make: Callable[[], Finding]) -> bool:
    return getattr(make, "func", None) is _finding


def _is_left_half_done(lab: Lab, recipe: Recipe, effect: Effect) -> bool:
    if recipe.to_end or lab.region.call.stops_after is None or not lab.may_experiment(to_end=True):
        return False
    whole = lab.run(Recipe(recipe.restore, to_end=True)).release()
    return all(one.path.key != effect.path.key or one.before.matches(one.after) for one in whole.effects)


def _finding(lab: Lab, recipe: Recipe, effect: Effect, kind: Kind, key: str) -> Finding:
    region, path = lab.region, effect.path
    subject, block = path_text(path), region_name(region)
    trace = lab.trace(recipe)
    line = writer(trace, effect.change) if effect.change else None
    # A number that the region assigns and never reads, such as a time stamp, does not accumulate.
    if kind is Kind.REPEATED and line and effect.after.kind in ("int", "float") and not path.is_item:
        kind = kind if locate.mentioning(trace.lines, path_names(path)[:1]) else Kind.STALE
    cause, headline = (
        "repeated-side-effect",
        f"the recomputation of `{block}` changes `{subject}` a second time",
    )
    where = whereabouts(region)
    fix = once(path, path_text(path, with_module=False), where.is_direct)
    notes = ["the gradients of this step are right, but the state differs from a run without checkpointing"]
    if path.aspect is Aspect.STREAM:
        cause, (headline, fix) = "randomness", advise(path, subject, block, True, where.is_direct)
        notes = [
            "the recomputation draws again, so every later number differs from a run without checkpointing"
        ]
    elif kind is Kind.STALE:
        headline = f"the recomputation of `{block}` overwrites `{subject}`"
        notes = ["this matters only if something reads it after backward"]
    elif kind is Kind.NEW:
        cause, headline = (
            "early-stop",
            f"the recomputation of `{block}` stops early and leaves `{subject}` changed",
        )
        fix = "reset it in a `finally` block, or pass `early_stop=False` to `checkpoint`"
    is_scratch = kind is Kind.STALE or (kind is Kind.NEW and effect.before.kind in ("NoneType", "_Missing"))
    is_state = not is_scratch or path.aspect in (Aspect.BUFFER, Aspect.PARAMETER)
    return Finding(
        cause,
        subject,
        headline,
        fix,
        severity="error" if is_state else "note",
        module=module_path(path.module) if path.root is Root.MODULE else block,
        locations=locate.locations([(line, "changed here, in both passes")], where),
        confirmed=True,
        gradients="unaffected",
        repaired_by_run=True,
        forward_value=None if path.aspect is Aspect.STREAM else show_digest(effect.before),
        recomputed_value=None if path.aspect is Aspect.STREAM else show_digest(effect.after),
        notes=["confirmed: the change was observed during the recomputation", *notes],
        _key=key,
    )

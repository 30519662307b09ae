"""`mutated-argument`: an argument changes after the forward has read it."""

from __future__ import annotations

from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.blame import Advice, Suspect, blame, touching
from rematch.diagnosis.describe.evidence import Evidence, place_of, region_name
from rematch.diagnosis.describe.naming import module_path, path_text
from rematch.diagnosis.experiments import Lab
from rematch.recompute.attempt import Attempt
from rematch.recompute.region import Region
from rematch.recompute.site import STOCK, Conditions
from rematch.report.finding import Finding
from rematch.state.change import Change, Path
from rematch.state.containers import leaves


def advise(suspect: Suspect, region: Region) -> Advice:
    path, name, block, by_forward = suspect[:4]
    argument = (
        name.replace("[", ".").partition(".")[0]
        if not name.startswith("args[")
        else name.partition("]")[0] + "]"
    )
    if not by_forward:
        headline = f"`{name}`, an argument of `{block}`, changes between its forward and its recomputation"
        return Advice(
            headline,
            f"pass a copy of `{argument}` to the checkpoint (`.clone()` for a tensor), or change it after backward",
        )
    headline = (
        f"`{block}` changes its argument `{argument}`, so the recomputation starts from the changed one"
    )
    if _is_key_value_cache(region, path):
        return Advice(
            headline,
            "unless the cache holds inputs, train without it: pass `use_cache=False` to the model",
        )
    if path.parent is None:
        return Advice(
            headline,
            f"inside the checkpointed function, work on a copy of `{argument}` or use ops that are not in place",
        )
    return Advice(headline, f"return a new value instead of writing into `{argument}`")


def _is_key_value_cache(region: Region, path: Path) -> bool:
    """transformers' caches tell their length. Any other is seen by the model's own switch for it."""
    has_switch = hasattr(getattr(region.module, "config", None), "use_cache")
    given = leaves([region.call.args, region.call.kwargs, getattr(region.call.fn, "keywords", None)])
    return path.parent is not None and (
        has_switch or any(hasattr(type(arg), "get_seq_length") for arg in given)
    )


def refused_input(lab: Lab, change: Change) -> Finding:
    """The engine itself refuses to recompute from this input, whatever its values."""
    region, args = lab.region, lab.args
    lab.args = [arg.clone() if arg is change.now else arg for arg in args]
    copy = next((copy for copy, arg in zip(lab.args, args, strict=True) if copy is not arg), None)
    try:
        trace = lab.trace(Conditions(lab.changes, to_end=True))
    finally:
        lab.args = args
    op = touching(trace, Change(change.path, None, copy, None), writes=True)
    finding = blame(Evidence(lab, Attempt(STOCK, error=region.refusal), trace, trace), change, advise)
    finding.notes = ["confirmed: PyTorch finds it overwritten, and raises before the recomputation starts"]
    finding.first_op, finding.repaired_by_run = None, lab.matches(Conditions(lab.changes))
    if op is not None:
        name, module = path_text(change.path), module_path(op.stack.module) or region_name(region)
        finding.subject, finding.module = f"{name}, overwritten by {op.name}", module
        finding.headline = (
            f"`{op.name}` in `{module}` overwrites `{name}`, which the checkpoint keeps to recompute from"
        )
        plain = op.name.rstrip("_")
        finding.fix = f"use an out-of-place `{plain}` (`inplace=False` for a module), or clone `{name}` first"
        finding.locations = locate.locations(
            [(locate.innermost(op.stack), "overwritten here")], place_of(region)
        )
        finding.forward_value = finding.recomputed_value = None
    return finding

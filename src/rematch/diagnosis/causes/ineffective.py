"""`ineffective`: checkpointing is asked for, and saves little or nothing. `accounts.py` measures that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import nn

from rematch._torch.modules import children, class_name
from rematch.diagnosis.causes.out_of_memory import note_recomputation
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import first_line, place_of, region_name
from rematch.diagnosis.describe.locate import CallPlace, Labelled
from rematch.diagnosis.describe.naming import model_of, module_path, path_names, path_text
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.memory import Footprint
from rematch.recompute.frames import Stack
from rematch.report.finding import Cause, Finding
from rematch.report.text import count, size
from rematch.state.change import Path

LEAK = "ineffective leak"
SOME_TENSORS = 4  # A region that saves fewer cannot be split.
_SPLIT = (
    "checkpoint a few of its layers at a time, as `checkpoint_sequential` does, not all of them in one call"
)
_NOWHERE = CallPlace(Stack(), None)


def _note(
    subject: str,
    headline: str,
    fix: str,
    lines: list[Labelled],
    where: CallPlace,
    proof: str,
    **fields: Any,
) -> Finding:
    fields = {"severity": "note", "gradients": "unaffected", "module": where.name, **fields}
    places = locate.locations(lines, where)
    notes = [f"confirmed: {proof}"]
    return Finding(
        Cause.INEFFECTIVE, subject, headline, fix, locations=places, confirmed=True, notes=notes, **fields
    )


def never_ran(model: nn.Module, switch: Stack) -> Finding:
    name, line = module_path(model), locate.innermost(switch)
    if model.training:
        subject, why = f"{name}, which never checkpoints", "none of its calls is checkpointed"
        fix = "look at the condition under which its forward checkpoints, or wrap its blocks in `checkpoint_wrapper`"
    else:
        subject, why = f"{name} in eval mode", "it is in eval mode, where it does not checkpoint"
        fix = f"call `.train()` on `{name}`; frozen weights stay frozen, and its dropouts can go back to `.eval()`"
    return _note(
        subject,
        f"checkpointing is turned on for `{name}` and saves nothing: {why}",
        fix,
        [(line, "turned on here")],
        _NOWHERE,
        "backward ran through it with all of its activations kept",
        module=name,
        _key=f"ineffective switch {locate.brief(line)}",
    )


def no_match(model: nn.Module, policy: str, stack: Stack) -> Finding:
    kinds = Counter(
        class_name(module) for module in model.modules() if module is not model and children(module)
    )
    common = ", ".join(f"`{name}`" for name, _ in kinds.most_common(3))
    return _note(
        f"{policy} of apply_activation_checkpointing",
        f"the checkpointing policy matches no module of `{class_name(model)}`, so nothing is checkpointed",
        "have the policy name the class of the model's blocks" + f"; it holds {common}" * bool(common),
        [(locate.innermost(stack), "applied here")],
        _NOWHERE,
        "it wrapped nothing",
        _key=f"ineffective policy {locate.brief(locate.innermost(stack))}",
    )


def too_large(block: str, where: CallPlace, peak: int, dropped: int) -> Finding:
    return _note(
        f"{block}, whose recomputation brings the memory back",
        f"`{block}` is one region, so its recomputation brings the peak back",
        _SPLIT,
        [],
        where,
        f"checkpointing drops {size(dropped)} in all, and this recomputation holds {size(peak)} at once",
        _key="ineffective large",
    )


def kept_alive_key(path: Path | None) -> str:
    return f"ineffective alive {path and path.group}"


def kept_alive(make_lab: Callable[[], Lab], path: Path | None, alive: int, peak: int) -> Finding:
    lab = make_lab()
    block, line = region_name(lab.region), None
    if path is None:
        subject, holder = f"activations of {block}", "something outside it, or its own outputs, keep"
        fix = "return or keep only what the loss needs, and reduce what is logged to a few numbers"
    else:
        subject = path_text(path.parent if path.is_item and path.parent else path)
        holder, fix = (
            f"`{subject}` keeps",
            f"store a summary in `{subject}`, such as a mean, not the tensors themselves",
        )
        if not (lab.region.state.consumables or lab.has_communicated):
            lines, names = lab.trace(lab.region.site.remedy.conditions(lab.changes)).lines, path_names(path)
            line = locate.mentioning(lines, names, assigns=True) or locate.mentioning(lines, names)
    return _note(
        subject,
        f"checkpointing `{block}` saves little: {holder} its activations alive",
        fix,
        [(line, "kept here")],
        place_of(lab.region),
        f"{size(alive)} of the forward was still alive when backward recomputed {size(peak)}",
        _key=kept_alive_key(path),
    )


def unawaited(block: str, where: CallPlace, op: str, stack: Stack) -> Finding:
    return _note(
        f"{op} in {block}, which nobody waits for",
        f"each recomputation of `{block}` leaks memory: nobody waits for its `{op}`",
        "call `.wait()` on the collective's result at once, or pass `early_stop=False` to `checkpoint`",
        [(locate.innermost(stack), "issued here")],
        where,
        "torch's list of unfinished collectives grew in two backward passes in a row",
        _key=LEAK,
    )


def leaked(block: str, where: CallPlace, leak: int) -> Finding:
    return _note(
        f"memory that {block} leaks",
        f"each recomputation of `{block}` leaks {size(leak)}",
        "find what keeps a tensor from inside the function, and skip that where `rematch.is_recomputing()`",
        [],
        where,
        "tensors of two recomputations in a row outlived their backward passes",
        _key=LEAK,
    )


def keeps_nothing(block: str, where: CallPlace) -> Finding:
    return _note(
        f"the selective policy of {block}",
        f"the selective policy keeps no result of `{block}`, so all of it is recomputed",
        "have the policy name overloads, such as `aten.mm.default` and not `aten.mm`, of ops that the block runs",
        [],
        where,
        "no call with a selective policy kept a result in this forward",
        _key="ineffective selective",
    )


def few_blocks(missed: list[nn.Module], reached: int, where: CallPlace, kept: int, dropped: int) -> Finding:
    return _note(
        f"{module_path(missed[0])} and {count(len(missed) - 1, 'more block')}",
        f"checkpointing reaches {reached} of {reached + len(missed)} blocks, and misses `{module_path(missed[0])}`",
        "checkpoint the other blocks too, or let `rematch run --memory auto` do so where they need it",
        [],
        where,
        f"it drops {size(dropped)} of activations, and {size(kept)} stay",
        _key="ineffective few",
    )


def has_peers(module: nn.Module | None) -> bool:
    own = set() if module is None else set(map(id, module.modules()))
    others = () if module is None else model_of(module).modules()
    return any(type(other) is type(module) and id(other) not in own for other in others)


def out_of_memory(block: str, where: CallPlace, held: Footprint, error: BaseException) -> Finding | None:
    """None unless the region could be split. What else holds memory is told if the script dies of `error`."""
    note_recomputation(error, block, held.size)
    if held.tensors < SOME_TENSORS or where.module is None or has_peers(where.module):
        return None
    proof = (
        f"it held {size(held.size)} in {count(held.tensors, 'activation')}, and then came {first_line(error)}"
    )
    return _note(
        f"memory in {block}",
        f"memory ran out in `{block}`, all of whose activations backward needs at once",
        f"{_SPLIT}; if it is one layer already, take a smaller micro-batch, which `rematch plan` can choose",
        [],
        where,
        proof,
        severity="error",
        gradients="raises",
        _key="ineffective memory",
    )

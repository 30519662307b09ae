"""What to say about a piece of state that differs between the passes: a headline and the smallest fix."""

from __future__ import annotations

from rematch._support.origin import is_platform_module
from rematch.state.change import Aspect, Path, Root
from rematch.state.kinds.streams import NOT_PRESERVED

LIBRARY_DROPS_RNG = (
    "a library passes this: turn its checkpointing off and use the model's own "
    "(`gradient_checkpointing_enable()` in transformers) or torch's `apply_activation_checkpointing`"
)


def advise(path: Path, name: str, block: str, by_forward: bool, is_direct: bool) -> tuple[str, str]:
    """`name` is the place and `block` the region.

    `by_forward` says that the region itself changes the place, `is_direct` that the user calls `checkpoint`.
    """
    aspect, root = path.aspect, path.root
    if aspect is Aspect.STREAM:
        if name == NOT_PRESERVED:
            headline = f"`{block}` draws other random numbers when it is recomputed, because of `{name}`"
            return headline, "pass `preserve_rng_state=True`, which is the default"
        headline = f"`{block}` draws from `{name}`, a random stream that checkpointing does not replay"
        return (
            headline,
            "draw the numbers before the checkpointed call and pass them in, or use torch's default generator",
        )
    if aspect is Aspect.PARAMETER:
        headline = f"`{block}` is recomputed with other parameters than its forward used, such as `{name}`"
        return headline, (
            "swap or update the parameters after backward; with `functional_call`, "
            "checkpoint that call itself and pass it the parameters"
        )
    if aspect is Aspect.REQUIRES_GRAD:
        headline = (
            f"`requires_grad` changes on the weights of `{block}` between its forward and its recomputation"
        )
        return headline, "freeze and unfreeze the weights after backward, not between forward and backward"
    if aspect is Aspect.HOOK:
        headline = f"`{block}` is recomputed with other {name} than its forward ran"
        return headline, "add and remove the hook after backward, not between forward and backward"
    if root is Root.AMBIENT:
        return _ambient(path, name, block)
    if root is Root.ARGUMENT:
        return _argument(path, name, block, by_forward)
    headline = f"`{block}` is recomputed with another `{name}` than its forward used"
    if by_forward:
        return headline, f"the forward itself changes `{name}`: {once(path, name, is_direct)}"
    passing = ", or pass its value to the checkpointed function" * is_direct
    return headline, f"call backward before `{name}` changes{passing}"


def once(path: Path, name: str, is_direct: bool) -> str:
    """How to keep the region from changing this place twice."""
    is_torchs = path.module is not None and is_platform_module(type(path.module).__module__)
    fix = (
        "keep that layer out of the checkpoint"
        if is_torchs
        else f"update `{name}` outside the checkpointed function"
    )
    return f"{fix}, or " + (
        "use `rematch.checkpoint` in place of torch's" if is_direct else "call `rematch.enable()` first"
    )


def _ambient(path: Path, name: str, block: str) -> tuple[str, str]:
    if path.aspect is Aspect.MODE:
        return (
            f"`{name}` is active in only one of the two passes of `{block}`",
            f"enter `{name}` inside the checkpointed function",
        )
    if path.aspect is Aspect.SETTING:
        headline = f"`{block}` is recomputed with another {name} than its forward used"
        return (
            headline,
            "call backward while the forward's setting still holds, or set it inside the checkpointed function",
        )
    headline = f"`{block}` reads `{name}`, which holds another value by the time of the recomputation"
    return (
        headline,
        f"read `{name}` before the checkpointed call and pass the value in (a GPU's backward runs in another thread)",
    )


def _argument(path: Path, name: str, block: str, by_forward: bool) -> tuple[str, str]:
    argument = (
        name.replace("[", ".").partition(".")[0]
        if not name.startswith("args[")
        else name.partition("]")[0] + "]"
    )
    if not by_forward:
        headline = f"`{name}`, an argument of `{block}`, changes between its forward and its recomputation"
        return (
            headline,
            f"pass a copy of `{argument}` to the checkpoint (`.clone()` for a tensor), or change it after backward",
        )
    headline = (
        f"`{block}` changes its argument `{argument}`, so the recomputation starts from the changed one"
    )
    if any(word in argument.lower() for word in ("cache", "past")):
        return (
            headline,
            "unless the cache holds inputs, train without it: pass `use_cache=False` to the model",
        )
    if path.parent is None:
        return (
            headline,
            f"inside the checkpointed function, work on a copy of `{argument}` or use ops that are not in place",
        )
    return headline, f"return a new value instead of writing into `{argument}`"

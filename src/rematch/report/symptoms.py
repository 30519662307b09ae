"""From the text of an error to its likely causes. These are guesses: only running the script can confirm one."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from rematch.report.finding import Cause

# For each cause, what would be happening, and the fix.
GUESSES = {
    Cause.AMBIENT_MODE: (
        "a setting surrounds only the forward: an SDPA backend, autocast, a mode or a context variable",
        "enter that context inside the checkpointed function, or keep it open around backward",
    ),
    Cause.CHANGED_MODEL: (
        "turning checkpointing on has changed the model's names, classes or hooks",
        "look weights up by `state_dict()`'s names, and `.clone()` an embedding's output before writing into it",
    ),
    Cause.COLLECTIVE_ORDER: (
        "the ranks recompute in different orders, so collectives inside regions are paired wrongly",
        "call backward in the same order on every rank, or move the collective out of the region",
    ),
    Cause.COMPILE: (
        "the recomputation runs another compiled graph than the forward did",
        "compile with `dynamic=False`, so that each size keeps a graph of its own",
    ),
    Cause.DISPATCH_STATE: (
        "a fused op's backward starts the recomputation under a dispatch guard, so most ops save nothing",
        "use the unfused form of the block's last op, such as xformers' SwiGLU, or use `rematch run`",
    ),
    Cause.DOUBLE_UNPACK: (
        "a backward reads its saved tensors twice, or a selective checkpoint meets a second backward",
        "read `ctx.saved_tensors` once, into local variables",
    ),
    Cause.INCOMPATIBLE_OP: (
        "something in the region, or in its arguments, cannot work under this checkpoint",
        "keep that line out of the checkpoint; give a home-made checkpoint only tensors that require grad",
    ),
    Cause.INEFFECTIVE: (
        "one region is so large that its recomputation brings the memory back",
        "checkpoint a few layers at a time, not all of them in one call",
    ),
    Cause.MODULE_STATE: (
        "a module changes between forward and backward: an attribute, an adapter, `training` or `requires_grad`",
        "change the module after backward, and not in or after its forward",
    ),
    Cause.MUTATED_ARGUMENT: (
        "an argument changes after the forward has read it, as a KV cache does, or an input under an in-place op",
        "set `use_cache=False` for training, or pass a copy of the argument",
    ),
    Cause.MUTATED_SAVED_RESULT: (
        "an in-place op overwrites a result that backward or a selective checkpoint keeps",
        "write `a = a + b` for `a += b` inside the region",
    ),
    Cause.NONDETERMINISTIC_OP: (
        "rounding differs between the passes and flips a choice, such as a router's",
        "route outside the checkpoint, or use `rematch run`, which replays the forward's choices",
    ),
    Cause.OUT_OF_MEMORY: (
        "the job needs more memory than the device has",
        "try `rematch run --memory auto`; if the job had run for many steps, look for a list that collects tensors",
    ),
    Cause.OUTER_VARIABLE: (
        "a global or a closure's variable, such as a loop's, changes between forward and backward",
        "pass that value to the checkpointed function as an argument",
    ),
    Cause.PARAMETER_SWAP: (
        "weights are freed, replaced or updated between forward and backward",
        "step or swap after backward; under ZeRO-3 with frozen weights, use DeepSpeed's own checkpoint",
    ),
    Cause.RANDOMNESS: (
        "the region draws from a stream that is not replayed, such as Python's or NumPy's",
        "draw the numbers before the checkpointed call, and pass them in",
    ),
    Cause.REENTRANT: (
        "reentrant checkpointing runs the forward without grad, and a backward of its own for each region",
        "set `use_reentrant=False`",
    ),
    Cause.REPEATED_SIDE_EFFECT: (
        "the recomputation repeats a write or a hook's call, such as a counter's",
        "move that write out of the region, or use `rematch run`, which undoes the repeat",
    ),
}


@dataclass
class LoggedError:
    text: str  # its line, and the few after it
    frames: list[tuple[str, int, str]] = field(
        default_factory=list
    )  # file, line and function; outermost first

    def passes(self, pattern: str) -> bool:
        return any(re.search(pattern, f"{file}:{function}") for file, _, function in self.frames)


def _by_count(error: LoggedError) -> list[str]:
    counts = [int(number) for number in re.findall(r"saved during \w+: (\d+)", error.text)[:2]]
    if error.passes(r"_dynamo/|_functorch/|torch/jit/") and error.passes(
        "_compiled_backward|CompiledFunction"
    ):
        return ["compile", "dispatch-state", "ambient-mode"]
    if (
        len(counts) == 2 and 2 * counts[1] <= counts[0]
    ):  # Under a guard, only ops with a Python backward save.
        return ["dispatch-state", "ambient-mode", "module-state"]
    return ["ambient-mode", "module-state", "compile", "dispatch-state"]


def _by_metadata(error: LoggedError) -> list[str]:
    forms = re.findall(r"Size\(\[([\d, ]*)\]\), 'dtype': torch\.(\w+)", error.text)
    shapes = [[int(size) for size in re.findall(r"\d+", shape)] for shape, _ in forms]
    pairs = list(zip(shapes[::2], shapes[1::2], strict=False))
    if error.passes("_compiled_backward"):
        return ["compile", "module-state", "ambient-mode"]
    if [0] in shapes:
        return ["parameter-swap", "module-state"]
    if pairs and (len(pairs[0][0]) != len(pairs[0][1]) or pairs[0][0] == pairs[0][1]):
        return ["ambient-mode", "module-state", "compile"]
    if pairs and forms[0][1] == "int64":  # Indices of chosen tokens.
        return ["nondeterministic-op", "randomness", "module-state"]
    if pairs and len(pairs[0][0]) > 2 and any(2 * a == b for a, b in zip(*pairs[0], strict=True)):
        return ["mutated-argument", "module-state", "outer-variable"]
    return ["module-state", "outer-variable", "randomness", "mutated-argument"]


def _by_sizes(error: LoggedError) -> list[str]:
    """The recomputation itself has raised."""
    sizes = [int(size) for size in re.findall(r"\((\d+)\)", error.text.partition("\n")[0])]
    if len(sizes) > 1 and max(sizes[:2]) == 2 * min(sizes[:2]):  # A cache has been filled twice.
        return ["mutated-argument", "module-state", "outer-variable"]
    if "NoneType" in error.text or "LookupError" in error.text:
        return ["outer-variable", "ambient-mode", "module-state"]
    if re.search("dtype|scalar type", error.text):
        return ["ambient-mode", "parameter-swap", "module-state"]
    return ["module-state", "mutated-argument", "outer-variable", "parameter-swap"]


_RECOMPUTING = r"checkpoint\.py:(recompute_fn|backward)"
_FULL = "out of memory|OutOfMemoryError|can't allocate memory|^MemoryError"
# The first row that fits: a pattern of the error's text, one of its frames, and the causes, the likeliest first.
_SYMPTOMS: list[tuple[str, str, list[str] | Callable[[LoggedError], list[str]]]] = [
    ("different number of tensors was saved", "", _by_count),
    ("trying to save more tensors", "", ["module-state", "ambient-mode", "outer-variable", "randomness"]),
    ("have different metadata", "", _by_metadata),
    (_FULL, _RECOMPUTING, ["out-of-memory", "ineffective"]),
    (_FULL, "", ["out-of-memory"]),
    ("unpacked once|backward an extra time", "", ["double-unpack"]),
    ("cached during selective activation checkpoint has been mutated", "", ["mutated-saved-result"]),
    (r"_to_copy.*not found in storage", "", ["ambient-mode", "module-state"]),
    ("not found in storage", "", ["module-state", "repeated-side-effect", "ambient-mode", "randomness"]),
    (r"compatible with \.grad\(\)|ready only once|none of output has requires_grad", "", ["reentrant"]),
    ("does not require grad and does not have a grad_fn", "", ["reentrant"]),
    ("through the graph a second time", "", ["reentrant", "outer-variable"]),
    ("saved tensor hooks|can only save variables|forward mode AD", "", ["incompatible-op"]),
    ("differentiated Tensors does not require grad", "", ["incompatible-op", "reentrant"]),
    ("Unexpected keyword arguments", "checkpoint", ["incompatible-op"]),
    ("modified by an inplace operation", "checkpoint", ["mutated-argument", "mutated-saved-result"]),
    ("modified by an inplace operation", "", ["mutated-saved-result", "parameter-swap"]),
    ("_checkpoint_wrapped_module|CheckpointWrapper|leaf Variable that requires grad", "", ["changed-model"]),
    ("setStorage: sizes|data is not allocated yet", "", ["parameter-swap"]),
    ("Per sample gradient is not initialized", "", ["repeated-side-effect", "reentrant"]),
    ("", _RECOMPUTING, _by_sizes),
    ("", r"checkpoint\.py:(checkpoint|forward)", ["incompatible-op", "changed-model"]),
    ("collective operation timeout|mismatch between collectives", "", ["collective-order"]),
]


def likely_causes(error: LoggedError) -> list[Cause]:
    for words, frame, causes in _SYMPTOMS:
        if re.search(words, error.text) and (not frame or error.passes(frame)):
            return list(map(Cause, causes(error) if callable(causes) else causes))
    return []

"""`double-unpack`: backward asks twice for what a checkpoint hands out once."""

from __future__ import annotations

from rematch._torch import autograd
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import place_of, region_name
from rematch.diagnosis.describe.naming import module_path
from rematch.recompute import frames
from rematch.recompute.region import Region
from rematch.report.finding import Cause, Finding


def key() -> str:
    return f"double unpack {autograd.current_node_name()}"


def read_twice(region: Region, at: int, is_served: bool) -> Finding:
    name = autograd.current_node_name()
    saver = region.expected[at].stack if region.expected and at < len(region.expected) else None
    lines = [
        (locate.innermost(frames.inside_backward()), "read again here"),
        (locate.innermost(saver), "saved here"),
    ]
    return Finding(
        Cause.DOUBLE_UNPACK,
        f"ctx.saved_tensors in {name}",
        f"`{name}` reads `ctx.saved_tensors` twice, and a checkpoint hands each tensor out only once",
        "read `ctx.saved_tensors` once, into local variables",
        module=module_path(saver and saver.module) or region_name(region),
        locations=locate.locations(lines, place_of(region)),
        confirmed=True,
        gradients="raises",
        repaired_by_run=is_served,
        notes=["confirmed: PyTorch raised CheckpointError at the second read"],
        _key=key(),
    )


def second_backward(region: Region) -> Finding:
    block = region_name(region)
    return Finding(
        Cause.DOUBLE_UNPACK,
        "second backward through a selective checkpoint",
        f"backward passes through `{block}` twice, and selective checkpointing hands its results out only once",
        "add the losses and call backward once, or drop `context_fn` and checkpoint the block whole",
        module=block,
        locations=locate.locations([], place_of(region)),
        confirmed=True,
        repaired_by_run=True,
        notes=[
            "confirmed: an earlier backward had used the kept results",
            "PyTorch raises, or in older releases takes another op's result and gives wrong gradients",
        ],
    )

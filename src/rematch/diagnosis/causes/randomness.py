"""`randomness`: the region draws from a random stream that checkpointing does not replay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from rematch._support.origin import Origin
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.blame import Advice, Suspect
from rematch.diagnosis.describe.evidence import Evidence, place_of, region_name
from rematch.diagnosis.describe.naming import path_text
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.op_trace import OpTrace
from rematch.diagnosis.reporter import Explanation
from rematch.recompute.attempt import Attempt
from rematch.recompute.region import Region
from rematch.report.finding import Cause, Finding
from rematch.state.change import Path
from rematch.state.kinds.streams import DEFAULT_GENERATOR, GPU_GENERATOR, NOT_PRESERVED, TRACKER
from rematch.state.search.walk import Feature

_LIBRARY_DROPS_RNG = (
    "a library passes this: turn its checkpointing off and use the model's own "
    "(`gradient_checkpointing_enable()` in transformers) or torch's `apply_activation_checkpointing`"
)


def advise(suspect: Suspect, region: Region) -> Advice:
    name, block = suspect.name, suspect.block
    if (dialect := region.call.traits.dialect) is not None and name == DEFAULT_GENERATOR:
        return Advice(
            f"`{block}` draws other random numbers when it is recomputed: {dialect.name} does not rewind {name}",
            dialect.to_replay_rng,
        )
    if name == TRACKER:
        return Advice(
            f"`{block}` draws from `{name}`, whose states this checkpoint does not rewind",
            "use the checkpoint function of the library that the tracker belongs to",
        )
    if name == GPU_GENERATOR:
        return Advice(
            f"`{block}` draws random numbers on a GPU that holds none of its inputs, and torch rewinds only those",
            "move an input to that GPU before the checkpointed call",
        )
    if name != NOT_PRESERVED:
        return Advice(
            f"`{block}` draws from `{name}`, a random stream that checkpointing does not replay",
            "draw the numbers before the checkpointed call and pass them in, or use torch's default generator",
        )
    passed = place_of(region).passing("preserve_rng_state")
    is_users = passed is None or passed.origin is Origin.USER
    return Advice(
        f"`{block}` draws other random numbers when it is recomputed, because of `{name}`",
        "pass `preserve_rng_state=True`, which is the default" if is_users else _LIBRARY_DROPS_RNG,
        ((passed, "turned off here"),),
    )


def skipped_draw(
    evidence: Evidence, kept_ops: Sequence[Any], trace: OpTrace, **fields: Any
) -> Finding | None:
    """A selective checkpoint that keeps one random op's result shifts the stream for those after it."""
    drawing = next(
        (op for op in kept_ops if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())), None
    )
    if drawing is None:
        return None
    name, block = drawing.__name__.partition(".")[0], region_name(evidence.lab.region)
    drawn = next((op.stack for op in trace.ops if op.name == name), None)
    return evidence.finding(
        Cause.RANDOMNESS,
        name,
        f"the recomputation of `{block}` skips `{name}`, so the random ops after it draw other numbers",
        f"have the selective checkpoint's policy recompute `{name}`, or keep every random op",
        [(locate.innermost(drawn), "drawn in the forward alone")],
        **fields,
    )


def rnn_dropout(lab: Lab, failed: Attempt) -> Explanation | None:
    """cuDNN keeps the state of an RNN's dropout to itself, so no experiment can put it back."""
    if Feature.RNN_DROPOUT not in lab.region.state.features or lab.is_on_cpu or lab.region.reseeds_rnns:
        return None
    block = region_name(lab.region)
    finding = Evidence(lab, failed).finding(
        Cause.RANDOMNESS,
        "dropout inside a cuDNN RNN",
        f"the RNN in `{block}` drops other elements when it is recomputed: cuDNN has a random state of its own",
        "stack RNNs of one layer with `nn.Dropout` between them",
        [],
        repaired_by_run=True,
        notes=[
            "unconfirmed: rewinding torch's generator seeds cuDNN's state anew, which the forward did not"
        ],
    )
    return Explanation(finding)


def other_pieces(
    region: Region, stream: Path, how: str = "recomputes it on other pieces of the input"
) -> Finding:
    """No position of the stream gives a pass that draws in another order the numbers that the forward got."""
    block, name, dialect = region_name(region), path_text(stream), region.call.traits.dialect
    engine = "its engine" if dialect is None else dialect.name
    return Finding(
        Cause.RANDOMNESS,
        f"dropout or other draws from {name}",
        f"`{block}` draws random numbers, and {engine} {how}",
        f"set the dropout in `{block}` to 0, or apply it outside {engine}",
        module=block,
        locations=locate.locations([], place_of(region)),
        confirmed=True,
        gradients="wrong",
        notes=[f"confirmed: the forward drew from {name}, and nothing rewound it for the recomputation"],
        _key=f"randomness pieces {type(region.module).__name__}",
    )

"""`parameter-swap`: weights are replaced, freed or updated between the passes."""

from __future__ import annotations

from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.blame import Advice, Suspect, key_of
from rematch.diagnosis.describe.evidence import Evidence, region_name
from rematch.diagnosis.describe.naming import path_text
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.reporter import Explanation
from rematch.recompute.attempt import Attempt
from rematch.recompute.difference import Level
from rematch.recompute.region import Region
from rematch.report.finding import Cause
from rematch.state.change import Aspect


def advise(suspect: Suspect, _: Region) -> Advice:
    return Advice(
        f"`{suspect.block}` is recomputed with other parameters than its forward used, such as `{suspect.name}`",
        "swap or update the parameters after backward; with `functional_call`, "
        "checkpoint that call itself and pass it the parameters",
    )


def written_through_data(lab: Lab, failed: Attempt) -> Explanation | None:
    """A write through `.data` leaves no mark, except on the weight's own fingerprint."""
    differing = [
        lab.expected[at] for at in failed.difference.indices if failed.difference.level is Level.VALUES
    ]
    saved = next(
        (saved for saved in differing if saved.path is not None and saved.path.aspect is Aspect.PARAMETER),
        None,
    )
    if saved is None or saved.path is None:
        return None
    name = path_text(saved.path)
    finding = Evidence(lab, failed).finding(
        Cause.PARAMETER_SWAP,
        name,
        f"`{name}` is overwritten in place between the forward of `{region_name(lab.region)}` and its recomputation",
        "update the weights after backward",
        [(locate.innermost(saved.stack), "read here")],
        confirmed=True,
        notes=["confirmed: the weight's own values differ between the passes"],
        _key=key_of(lab.region, saved.path),
    )
    return Explanation(finding)

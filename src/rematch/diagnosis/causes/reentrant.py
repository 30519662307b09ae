"""`reentrant`: gradients that a forward without grad loses, and backward passes that it cannot serve.

Only top-level tensor outputs of such a forward are joined to the graph. Any other tensor that leaves the region
gets a tripwire, so that it is reported only if backward really sends it a gradient: a statistic that is merely
logged loses nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from rematch._torch import autograd, checkpointing, compiler, distributed
from rematch.diagnosis import gradient_hooks
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.blame import Advice, Suspect
from rematch.diagnosis.describe.evidence import Evidence, first_line, place_of, region_name
from rematch.diagnosis.describe.naming import path_text, tensor_name
from rematch.diagnosis.experiments import Lab
from rematch.diagnosis.gradient_hooks import Firings, Harm
from rematch.diagnosis.reporter import Explanation, LazyFinding, Reporter
from rematch.diagnosis.threads import OtherThreads
from rematch.diagnosis.tripwires import lacks_input_with_grad, leaving, wire
from rematch.engines.base import Returned
from rematch.engines.torch_reentrant import region_of
from rematch.recompute.attempt import Attempt
from rematch.recompute.call import Dialect, top_level
from rematch.recompute.region import Region
from rematch.recompute.site import Conditions, Fact, SideOutputs
from rematch.report.finding import Cause, Finding, Gradients
from rematch.state.change import Label, Path
from rematch.state.kinds import detached
from rematch.state.search.walk import Feature

KEY = Cause.REENTRANT.value
Alarm = Callable[[LazyFinding], None]

_NO_GRAD = "cannot serve `torch.autograd.grad` or `backward(inputs=...)`"
_HIDES = "hides the block's parameters from DDP, which then sees their gradients arrive twice"
_ENDLESS = "returns an activation that is not one of its inputs, so its backward calls itself without end"
_SHARES = "runs its own backward into a graph that the block shares with others"
_REFUSALS = {
    "incompatible with .grad()": _NO_GRAD,
    "not compatible with .grad()": _NO_GRAD,
    "ready only once": _HIDES,
    "backward through the graph a second time": _SHARES,
    "none of output has requires_grad": "finds no output to send a gradient through",
}


class ReentrantCall(NamedTuple):
    """Enough of a region for a finding that is made after the region is gone."""

    where: locate.CallPlace
    can_convert: bool
    dialect: Dialect | None

    @classmethod
    def of(cls, region: Region) -> ReentrantCall:
        dialect = region.call.traits.dialect
        is_convertible = dialect is None and can_convert(region.state.features, region.call.args)
        return cls(place_of(region), is_convertible, dialect)

    @property
    def mode(self) -> str:
        return (
            "use_reentrant=True"
            if self.dialect is None
            else f"reentrant {self.dialect.name}".replace("`", "")
        )

    @property
    def fix(self) -> str:
        return "set `use_reentrant=False`" if self.dialect is None else self.dialect.to_keep_grad

    def finding(self, detail: str, headline: str, gradients: Gradients, proof: str) -> Finding:
        return Finding(
            Cause.REENTRANT,
            f"{self.mode} ({detail})" if detail else self.mode,
            f"reentrant checkpointing of `{self.where.name or 'this function'}` {headline}",
            self.fix,
            module=self.where.name,
            locations=locate.locations([], self.where),
            confirmed=True,
            gradients=gradients,
            repaired_by_run=self.can_convert,
            notes=[f"confirmed: {proof}"],
            _key=KEY,
        )

    def lazy(self, detail: str, headline: str, gradients: Gradients, proof: str) -> LazyFinding:
        return LazyFinding(KEY, partial(self.finding, detail, headline, gradients, proof))


def advise(suspect: Suspect, region: Region) -> Advice:
    return Advice(
        f"reentrant checkpointing recomputes `{suspect.block}` from detached inputs, which lack `{suspect.name}`",
        f"{ReentrantCall.of(region).fix}, or pass `{suspect.name}` as an argument of its own",
    )


def can_convert(features: Feature, args: Sequence[Any]) -> bool:
    """Whether a call may be given a forward with grad.

    ZeRO-3 frees frozen weights that such a forward would hold. A compiled function that cannot be kept on one
    graph may pick another. A hook may be meant for the recomputation's graph, through which backward would then
    not run; but without an input that requires grad there is no recomputation.
    """
    is_unpinned = Feature.COMPILED in features and not compiler.CAN_PIN_GRAPHS
    has_hook = Feature.GRADIENT_HOOK in features and not lacks_input_with_grad(args)
    return not (Feature.ZERO3 in features or is_unpinned or has_hook)


def refusal(scene: ReentrantCall, error: BaseException, shares_graph: bool) -> Finding | None:
    """The finding for an error that backward raised, if reentrant mode is behind it."""
    for words, headline in _REFUSALS.items():
        if words in str(error) and (shares_graph or "second time" not in words):
            return scene.finding("", headline, "raises", f"backward raised {first_line(error)}")
    return None


def served_grad(region: Region) -> LazyFinding | None:
    """For a converted call that is being recomputed."""
    if checkpointing.reentrant_backward_works():
        return None
    return ReentrantCall.of(region).lazy("", _NO_GRAD, "raises", "such a backward reached it")


def bypassed(outputs: Sequence[Any], inputs: Sequence[Any]) -> Finding | None:
    """Autograd does not know that a reentrant node leads to weights, so a backward to these alone skips it."""
    wanted = set(map(id, inputs))
    for node in autograd.nodes_from(getattr(output, "grad_fn", None) for output in outputs):
        if (region := region_of(node)) and not wanted.isdisjoint(region.state.tensor_paths()):
            proof = "backward was asked for the gradient of a weight that the block hides from autograd"
            return ReentrantCall.of(region).finding("", _NO_GRAD, "missing", proof)
    return None


def endless(region: Region, output: Any) -> Finding | None:
    """Autograd hangs a returned tensor on the checkpoint's node, also one that the function only passed on."""
    node = autograd.current_node()
    if node is None or not any(tensor.grad_fn is node for tensor in top_level(output)):
        return None
    return ReentrantCall.of(region).finding(
        "", _ENDLESS, "raises", "the recomputed output leads back to the checkpoint"
    )


def grad_mode(lab: Lab, failed: Attempt) -> Explanation | None:
    """Code that keeps another path for inference takes it in a forward without grad."""
    as_forward = Conditions(lab.changes, context=torch.no_grad)
    if lab.region.call.traits.forward_has_grad or not lab.matches(as_forward):
        return None
    evidence = Evidence(lab, failed, lab.trace(as_forward), lab.trace(Conditions(lab.changes)))
    scene = ReentrantCall.of(lab.region)
    reader = locate.mentioning(evidence.forward.lines, ["is_grad_enabled", "requires_grad"])
    finding = evidence.finding(
        Cause.REENTRANT,
        f"{scene.mode} (torch.is_grad_enabled)",
        f"reentrant checkpointing runs the forward of `{region_name(lab.region)}` without gradients, "
        "and it then computes something else",
        scene.fix,
        [(reader or locate.innermost(evidence.stack), "the passes part here")],
        confirmed=True,
        repaired_by_run=scene.dialect is None and can_convert(lab.region.state.features, lab.args),
        notes=["confirmed: with gradients off, the recomputation matches the forward"],
        _key=KEY,
    )
    return Explanation(finding)


def _lost(scene: ReentrantCall, path: Path | None) -> LazyFinding:
    if path is None:
        headline = "gets no input that requires grad, so the weights inside it get no gradient"
        return scene.lazy(
            "no input has requires_grad",
            headline,
            "missing",
            "backward reached its output and went no further",
        )

    def make() -> Finding:
        name = path_text(path)
        headline = f"cuts `{name}` off from autograd: it is not a top-level output"
        return scene.finding(
            name, headline, "missing", "the loss depends on it, and PyTorch sends no gradient through it"
        )

    return LazyFinding(KEY, make)


def watch_as_written(region: Region, returned: Returned, threads: OtherThreads, alarm: Alarm) -> None:
    """Set tripwires on what a forward without grad has just cut off from autograd."""
    args, output = returned.args, returned.output
    outputs, is_cut_off = top_level(output), lacks_input_with_grad(returned.inputs)
    is_flat = isinstance(output, Tensor) or (type(output) is tuple and len(outputs) == len(output))
    leaves = {} if is_flat and not region.writes else leaving(region, args, output)
    suspects = [(tensor, path) for tensor, path in leaves.values() if not tensor.requires_grad]
    node = next((tensor.grad_fn for tensor in outputs if tensor.grad_fn is not None), None)
    if not (suspects or is_cut_off or node):
        return
    scene = ReentrantCall.of(region)
    if node is not None:
        node.register_hook(partial(_watch_gradients, scene, alarm))
        if region.checked:
            gradient_hooks.watch(
                region, node, lambda firings: alarm(LazyFinding.of(fired_again(scene, firings)))
            )
    if not suspects and not is_cut_off:
        return
    # It takes one more pass to learn which of them would have had grad, so the site keeps the answer.
    site, asked = region.site, (frozenset(path.pattern for _, path in suspects), is_cut_off)
    if region.checked or site.side_outputs is None or site.side_outputs.asked != asked:
        site.side_outputs = SideOutputs(asked, *_with_autograd(Lab(region, args, threads)))
    for tensor, path in suspects:
        if path.pattern in site.side_outputs.patterns:
            wire(tensor, partial(alarm, _lost(scene, path)))
    for index, tensor in enumerate(outputs if is_cut_off else ()):
        if tensor.is_floating_point() and not tensor.requires_grad and site.side_outputs.is_connected(index):
            wire(tensor, partial(alarm, _lost(scene, None)))


def watch_converted(region: Region, args: Sequence[Any], output: Any, reporter: Reporter) -> None:
    """Watch a call that was given a forward with grad, to tell the user what that has changed or repaired."""
    _remark_on_conversion(region, args, reporter)
    alarm = reporter.offer
    scene, inputs = ReentrantCall.of(region), set(map(id, args))
    is_shared = sum(
        _is_read_again(tensor) for tensor in region.state.activations() if id(tensor) not in inputs
    )
    for tensor, path in leaving(region, args, output).values():
        if tensor.grad_fn is not None:
            wire(tensor, partial(alarm, _lost(scene, path)))
    for tensor in (tensor for tensor in top_level(output) if tensor.grad_fn is not None):
        made = autograd.node_number(tensor.grad_fn)
        if lacks_input_with_grad(args):
            lazy = _lost(scene, None)
        elif made is not None and made < region.first_node and id(tensor) not in inputs:
            lazy = scene.lazy("", _ENDLESS, "raises", "an output is older than the call")
        elif distributed.ddp_searches_for_unused_parameters() and any(
            tensor.requires_grad for tensor in region.state.tensors()
        ):
            lazy = scene.lazy("", _HIDES, "raises", "DDP searched the graph for unused parameters")
        elif is_shared:
            lazy = scene.lazy(
                "", _SHARES, "raises", "an earlier region reads the same activation, not as an input"
            )
        else:
            continue
        tensor.register_hook(lambda _, lazy=lazy: alarm(lazy))


def fired_again(scene: ReentrantCall, firings: Firings) -> Finding:
    """Each region runs a backward of its own, so a weight that several use has its hooks called by each."""
    name, hook = tensor_name(firings.weight), firings.hook_line
    proof, gradients = {
        Harm.STEPS: (
            "the hook changed the weight or cleared its gradient before backward was done with it",
            "wrong",
        ),
        Harm.IS_NOT_LINEAR: ("the hook treated the parts otherwise than it would treat their sum", "wrong"),
        None: ("it fired more than once; that does no harm if it only scales, masks or logs", "unknown"),
    }[firings.harm]
    headline = f"makes the gradient hook of `{name}` fire once for each region, with a part of the gradient"
    finding = scene.finding("gradient hook", headline, cast(Gradients, gradients), proof)
    finding.locations = locate.locations([(hook, "the hook")], scene.where)
    if firings.harm is None:
        finding.severity, finding._key = "note", f"{KEY} hook"
    return finding


def stepped_by_hook(lab: Lab) -> Finding | None:
    """For a mismatch: a weight has changed since the forward, because another region's backward fired its hook."""
    found = (gradient_hooks.firings_of(change.now) for change in lab.everything if change.in_tensor)
    firings = next((firings for firings in found if firings is not None and firings.harm is Harm.STEPS), None)
    return (
        None
        if firings is None or lab.region.call.traits.forward_has_grad
        else fired_again(ReentrantCall.of(lab.region), firings)
    )


def _remark_on_conversion(region: Region, args: Sequence[Any], reporter: Reporter) -> None:
    """What a converted call does otherwise than it was written, where no experiment shows whether that matters."""
    if name := next((name for _, name in detached.attributes(args) if region.state.mentions(name)), None):
        words = f"kept `{name}` on an input of `{region_name(region)}`; reentrant checkpointing drops it"
        reporter.remark("converted attribute", lambda: f"{words} [reentrant]")
    elif (weight := gradient_hooks.shared_and_hooked(region)) is not None:
        words = f"let the gradient hook of `{tensor_name(weight)}` fire once, not once for each region"
        reporter.remark("converted hook", lambda: f"{words} [reentrant]")


def _is_read_again(activation: Tensor) -> bool:
    """Each region's own backward would free what the node behind this activation has saved."""
    node: Any = activation.grad_fn
    is_again, node.metadata[KEY] = KEY in node.metadata, True
    return is_again and autograd.leads_to_saved_tensors(node)


def _with_autograd(lab: Lab) -> tuple[set[Label], Callable[[int], bool]]:
    """Run the forward again with gradients on, to see which side results and outputs would have had them."""
    region = lab.region
    escaped: set[Label] = set()
    outputs: list[bool] = []
    if Fact.FORWARD_COMMUNICATES in region.site.facts or region.state.consumables or not lab.scout():
        trains = any(tensor.requires_grad for tensor in region.state.tensors()) or (
            region.module is not None and any(weight.requires_grad for weight in region.module.parameters())
        )
        return escaped, lambda _: trains

    @contextmanager
    def inspecting(attempt: Attempt) -> Iterator[None]:
        yield
        found = leaving(region, lab.args, attempt.output)
        escaped.update(path.pattern for tensor, path in found.values() if tensor.requires_grad)
        outputs.extend(tensor.requires_grad for tensor in top_level(attempt.output))

    lab.discard(lab.attempt(Conditions(lab.recurring()), None, inspecting))
    return escaped, lambda index: index < len(outputs) and outputs[index]


def _watch_gradients(scene: ReentrantCall, alarm: Alarm, gradients: Sequence[Tensor | None], _: Any) -> None:
    headline = "gives gradients that cannot be differentiated, despite `create_graph=True`"
    lazy = scene.lazy(
        "create_graph", headline, "missing", "a later backward reached those gradients and went no further"
    )
    for gradient in gradients if torch.is_grad_enabled() else ():
        if gradient is not None and not gradient.requires_grad:
            wire(gradient, partial(alarm, lazy))

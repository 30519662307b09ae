"""Gradients that reentrant checkpointing loses, and backward passes that it cannot serve.

Its forward runs without autograd, and only top-level tensor outputs are joined to the graph afterwards.
Any other tensor that leaves the region is a suspect. It gets a tripwire, so that it is reported only if
backward really sends it a gradient: a statistic that is merely logged loses nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rematch._torch import engine
from rematch._torch import tensors as internals
from rematch._torch.threadstate import Unobserved
from rematch.diagnosis.describe import locate
from rematch.diagnosis.describe.evidence import first_line, whereabouts
from rematch.diagnosis.describe.naming import path_text
from rematch.diagnosis.experiments import Lab
from rematch.recompute.region import Attempt, Recipe, Region
from rematch.report.finding import Finding, Gradients
from rematch.state.change import ATOMS, Aspect, Path, Root
from rematch.state.search import bounds
from rematch.state.search.walk import attributes_of, slots_of

Alarm = Callable[[Callable[[], Finding]], None]
Leaving = dict[Hashable, tuple[Tensor, Path]]

_OUTPUT = Path(Root.OUTER, "output")
_REFUSALS = {
    "incompatible with .grad()": "cannot serve `torch.autograd.grad` or `backward(inputs=...)`",
    "not compatible with .grad()": "cannot serve `torch.autograd.grad` or `backward(inputs=...)`",
    "ready only once": "hides the block's parameters from DDP, which then sees their gradients arrive twice",
    "backward through the graph a second time": "runs its own backward into a graph that the block shares with others",
    "none of output has requires_grad": "finds no output to send a gradient through",
}


def _finding(
    where: locate.Whereabouts, detail: str, headline: str, gradients: Gradients, proof: str
) -> Finding:
    return Finding(
        "reentrant",
        f"use_reentrant=True ({detail})" if detail else "use_reentrant=True",
        f"reentrant checkpointing of `{where.name or 'this function'}` {headline}",
        "set `use_reentrant=False`",
        module=where.name,
        locations=locate.locations([], where),
        confirmed=True,
        gradients=gradients,
        repaired_by_run=True,
        notes=[f"confirmed: {proof}"],
        _key="reentrant",
    )


def refusal(where: locate.Whereabouts, error: BaseException, shares_graph: bool) -> Finding | None:
    """The finding for an error that backward raised, if reentrant mode is behind it."""
    for words, headline in _REFUSALS.items():
        if words in str(error) and (shares_graph or "second time" not in words):
            return _finding(where, "", headline, "raises", f"backward raised {first_line(error)}")
    return None


def cannot_serve_grad(where: locate.Whereabouts) -> Finding:
    return _finding(where, "", _REFUSALS["incompatible with .grad()"], "raises", "such a backward reached it")


def region_of(node: Any) -> Region | None:
    """The region behind a reentrant checkpoint's backward node."""
    return getattr(getattr(node, "run_function", None), "region", None)


def bypassed(outputs: Sequence[Any], inputs: Sequence[Any]) -> Finding | None:
    """Autograd does not know that a reentrant node leads to weights, so a backward to these alone skips it."""
    wanted, seen = set(map(id, inputs)), set()
    todo = [getattr(output, "grad_fn", None) for output in outputs]
    while todo:
        node = todo.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        todo += [following for following, _ in node.next_functions]
        if (region := region_of(node)) and not wanted.isdisjoint(region.state.tensor_paths()):
            proof = "backward was asked for the gradient of a weight that the block hides from autograd"
            return _finding(whereabouts(region), "", _REFUSALS["incompatible with .grad()"], "missing", proof)
    return None


def endless(region: Region, output: Any) -> Finding | None:
    """Autograd hangs a returned tensor on the checkpoint's node, also one that the function only passed on."""
    node = engine.current_node()
    if node is None or not any(tensor.grad_fn is node for tensor in _top_level(output)):
        return None
    headline = "returns an activation that is not one of its inputs, so its backward calls itself without end"
    return _finding(
        whereabouts(region), "", headline, "raises", "the recomputed output leads back to the checkpoint"
    )


def _lost(where: locate.Whereabouts, path: Path | None) -> Finding:
    proof = "the loss depends on it, and PyTorch sends no gradient through it"
    if path is None:
        headline = "gets no input that requires grad, so the weights inside it get no gradient"
        return _finding(
            where,
            "no input has requires_grad",
            headline,
            "missing",
            "backward reached its output and went no further",
        )
    name = path_text(path)
    return _finding(
        where, name, f"cuts `{name}` off from autograd: it is not a top-level output", "missing", proof
    )


def _second_order(where: locate.Whereabouts) -> Finding:
    headline = "gives gradients that cannot be differentiated, despite `create_graph=True`"
    return _finding(
        where,
        "create_graph",
        headline,
        "missing",
        "a later backward reached those gradients and went no further",
    )


def _tensors_in(value: Any, path: Path, seen: set[int], depth: int = 6) -> Iterator[tuple[Tensor, Path]]:
    kind = type(value)
    if kind in ATOMS or id(value) in seen or not depth or issubclass(kind, nn.Module | nn.Parameter):
        return
    seen.add(id(value))
    if issubclass(kind, Tensor):
        if value.is_floating_point() or value.is_complex():
            yield value, path
        return
    parts: list[tuple[Any, Path]] = []
    if issubclass(kind, dict):
        parts = [(item, path.item(key)) for key, item in dict.items(value)]
    elif issubclass(kind, list | tuple):
        parts = [(item, path.item(index)) for index, item in enumerate(value)]
    elif not bounds.is_opaque(kind):
        parts = [(item, path.attribute(name)) for name, item in attributes_of(value).items()]
        parts += [(getattr(value, name, None), path.attribute(name)) for name, _ in slots_of(value)]
    for item, where in parts:
        yield from _tensors_in(item, where, seen, depth - 1)


def _top_level(output: Any) -> list[Tensor]:
    return [
        value for value in (output if isinstance(output, tuple) else [output]) if isinstance(value, Tensor)
    ]


def _leaving(region: Region, args: Sequence[Any], output: Any) -> Leaving:
    """The tensors that leave the region other than as top-level outputs: nested ones, and side effects."""
    seen = {id(value) for value in (*args, *_top_level(output))}
    found = list(_tensors_in(output, _OUTPUT, seen))
    for change in region.state.changes():
        if change.path.aspect is not Aspect.PARAMETER:
            if change.tensor is None:  # What was there before the forward did not come from it.
                list(_tensors_in(change.then, change.path, seen))
            found += _tensors_in(change.now, change.path, seen)
    return {path.key: (tensor, path) for tensor, path in found}


def _needs_input(args: Sequence[Any]) -> bool:
    return not any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)


def watch_reentrant(region: Region, args: Sequence[Any], output: Any, alarm: Alarm) -> None:
    """Set tripwires on what a reentrant call has just cut off from autograd."""
    where, outputs = whereabouts(region), _top_level(output)
    suspects = {
        key: pair for key, pair in _leaving(region, args, output).items() if not pair[0].requires_grad
    }
    if node := next((tensor.grad_fn for tensor in outputs if tensor.grad_fn is not None), None):
        node.register_hook(partial(_watch_gradients, where, alarm))
    if not suspects and not _needs_input(args):
        return
    escaped, connected = _with_autograd(region, args)
    for key in suspects.keys() & escaped:
        _wire(suspects[key][0], partial(alarm, partial(_lost, where, suspects[key][1])))
    for index, tensor in enumerate(outputs if _needs_input(args) else ()):
        if tensor.is_floating_point() and not tensor.requires_grad and connected(index):
            _wire(tensor, partial(alarm, partial(_lost, where, None)))


def watch_converted(region: Region, args: Sequence[Any], output: Any, alarm: Alarm) -> None:
    """The same tripwires for a call that ran as non-reentrant, to tell the user what that repaired."""
    where = whereabouts(region)
    for tensor, path in _leaving(region, args, output).values():
        if tensor.grad_fn is not None:
            _wire(tensor, partial(alarm, partial(_lost, where, path)))
    for tensor in _top_level(output) if _needs_input(args) else ():
        if tensor.grad_fn is not None:
            tensor.register_hook(lambda _: alarm(partial(_lost, where, None)))


def _with_autograd(region: Region, args: Sequence[Any]) -> tuple[set[Hashable], Callable[[int], bool]]:
    """Run the forward again with gradients on, to see which side results and outputs would have had them."""
    escaped: set[Hashable] = set()
    outputs: list[bool] = []
    if region.site.communicates or region.state.zero3:
        trains = region.module is not None and any(
            weight.requires_grad for weight in region.module.parameters()
        )
        return escaped, lambda _: trains

    @contextmanager
    def inspecting(attempt: Attempt) -> Iterator[None]:
        yield
        escaped.update(
            key for key, (tensor, _) in _leaving(region, args, attempt.output).items() if tensor.requires_grad
        )
        outputs.extend(tensor.requires_grad for tensor in _top_level(attempt.output))

    lab = Lab(region, args)
    lab.run(Recipe(lab.changes), inspecting).release()
    return escaped, lambda index: index < len(outputs) and outputs[index]


def _watch_gradients(
    where: locate.Whereabouts, alarm: Alarm, gradients: Sequence[Tensor | None], _: Any
) -> None:
    for gradient in gradients if torch.is_grad_enabled() else ():
        if gradient is not None and not gradient.requires_grad:
            _wire(gradient, partial(alarm, partial(_second_order, where)))


class _Tripwire(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor, alarm: Callable[[], None]) -> Tensor:
        ctx.alarm = alarm
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        if gradient is not None:
            ctx.alarm()
        return gradient, None, None


def _wire(tensor: Tensor, alarm: Callable[[], None]) -> None:
    """Sound `alarm` if a gradient comes back from any later use of `tensor`. Its values stay as they are."""
    if internals.base(tensor) is not None:  # Autograd lets few views be marked as written in place.
        if not tensor.requires_grad:
            tensor.requires_grad_().register_hook(lambda _: alarm())
        return
    version = internals.version(tensor)
    with Unobserved():
        anchor = torch.zeros((), requires_grad=True)
    _Tripwire.apply(tensor, anchor, alarm)
    internals.set_version(tensor, version)

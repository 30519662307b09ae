"""Recomputation inside a compiled graph, by `checkpoint` or under `activation_memory_budget`.

No pass can be run twice here. So the graph is read before it is split, and is made to save what its backward
could not compute again: a random op's result, and a copy of an input that may change in the meantime. An input that
is too large to copy is compared instead.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from rematch._support.origin import Origin, of_file
from rematch._torch import functions, graphs
from rematch._torch import tensors as internals
from rematch._torch.functions import Apply
from rematch._torch.graphs import Cut, Node
from rematch._torch.threadstate import Unobserved, without_autocast
from rematch.engines.base import Current, Inspected, Policy, Redrawn, Reread, Unchecked, Uncopied
from rematch.recompute import fingerprint, frames
from rematch.recompute.digest import Digest, digest
from rematch.recompute.fingerprint import Fingerprint
from rematch.report.finding import Location
from rematch.state.kinds.copies import SMALL
from rematch.state.search.code import mentions

_OPAQUE = "a compiled backward runs it again, and rematch cannot tell whether it gives the same values"
_DRAWS = frozenset(
    {"rand", "randn", "rand_like", "randn_like", "randint", "randint_like", "randperm", "random", "dropout"}
    | {
        "bernoulli",
        "bernoulli_",
        "multinomial",
        "normal",
        "normal_",
        "uniform_",
        "exponential_",
        "gumbel_softmax",
    }
)
_WAITING_CALLS = 16  # For this many calls of a graph, its copied inputs are compared on an accelerator too.


class _Copied(NamedTuple):
    at: int  # among the graph's inputs
    places: list[Location]


class _Graph(NamedTuple):
    inputs: int
    copied: list[_Copied]
    uncopied: list[_Copied]
    caller: frames.Stack
    calls: Iterator[int]


def install(undo: ExitStack, current: Current) -> None:
    watched: dict[int | None, _Graph] = {}

    def on_cut(cut: Cut) -> bool:
        policy = current(while_tracing=True)
        return policy is not None and policy.shield(inspect, policy, cut) is not False

    def inspect(policy: Policy, cut: Cut) -> bool:
        caller, is_asked = frames.stack(within_region=False), bool(cut.regions) or cut.budget < 1
        has_redrawn, (copied, uncopied) = (
            _save_draws(policy, cut, caller, is_asked),
            _save_copies(cut, is_asked),
        )
        if is_asked:
            policy.on_engine_event(Inspected(cut.regions))
        if (copied or uncopied) and (number := graphs.graph_being_cut()) is not None:
            if not watched:
                functions.intercept_apply(undo, on_apply)
            watched[number] = _Graph(len(cut.inputs()), copied, uncopied, caller, itertools.count())
        return is_asked or has_redrawn or bool(copied)

    def on_apply(apply: Apply, cls: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        graph = watched.get(graphs.graph_of(cls))
        policy = current() if graph is not None and graph.inputs == len(args) else None
        if graph is None or policy is None:
            return apply(*args, **kwargs)
        before = policy.shield(_digests, graph, args)
        large = policy.shield(_fingerprints, graph, args) or []
        output = apply(*args, **kwargs)
        if (before or large) and (node := functions.node_behind(output, cls)) is not None:
            seen = [
                (args[source.at], internals.version(args[source.at]), source, values)
                for source, values in before or ()
            ]
            node.register_prehook(lambda _: policy.shield(_compare, policy, graph, seen))
            node.register_prehook(lambda _: policy.shield(_compare_uncopied, policy, graph, large))
        return output

    graphs.watch_cuts(undo, on_cut)


def _save_draws(policy: Policy, cut: Cut, caller: frames.Stack, is_asked: bool) -> bool:
    """Save the results of random ops that backward would draw anew. Go latest first: that may spare earlier ops."""
    has_saved = False
    while node := next(filter(partial(_draws_anew, cut), reversed(cut.recomputed())), None):
        count = len(cut.saved)
        cut.save_results(node)
        if len(cut.saved) == count:
            raise RuntimeError(f"the result of {node.target} cannot be saved")
        name, has_saved = graphs.op_name(node), True
        policy.on_engine_event(
            Redrawn(name, _places(node, "drawn here"), caller, cut.budget < 1, graphs.is_random(node))
        )
    for node in filter(graphs.is_custom, cut.recomputed() if is_asked else ()):
        if not graphs.is_random(node):
            places = _places(node, "called here") or frames.places(
                caller, "the compiled function is called here"
            )
            policy.on_engine_event(Unchecked(f"the custom op `{graphs.op_name(node)}`", _OPAQUE, places))
    return has_saved


def _draws_anew(cut: Cut, node: Node) -> bool:
    """torch replays its generator only for an op that is marked as random, and lies inside `checkpoint`."""
    if graphs.is_random(node):
        return not cut.is_tagged(node)
    code = getattr(graphs.python_of(node), "__code__", None) if graphs.is_custom(node) else None
    return code is not None and not _DRAWS.isdisjoint((*mentions(code).names, *mentions(code).globals))


def _save_copies(cut: Cut, is_asked: bool) -> tuple[list[_Copied], list[_Copied]]:
    """Save copies of inputs that the graph writes, and of small ones that the script could write before backward.

    The second list has the other inputs that backward recomputes from: weights and large tensors.
    """
    recomputed, copied, uncopied = set(cut.recomputed()), [], []
    for at, source in enumerate(cut.inputs()):
        value, is_weight = source.meta.get("val"), graphs.is_parameter(source)
        readers = [
            user for user in source.users if user in recomputed and not graphs.only_updates(user, source)
        ]
        if not (isinstance(value, Tensor) and readers):
            continue
        is_small = type(size := value.numel()) is int and size * value.element_size() <= SMALL
        if not value.requires_grad and (
            graphs.is_written(source) or (is_asked and is_small and not is_weight)
        ):
            copied.append(_Copied(at, _places(readers[0], "read here")))
            cut.save_copy(source, readers)
        elif is_asked and not graphs.is_written(source):
            uncopied.append(_Copied(at, _places(readers[0], "read here")))
    return copied, uncopied


_Before = list[tuple[_Copied, weakref.ref[Tensor], Fingerprint | None]]


def _fingerprints(graph: _Graph, args: Sequence[Any]) -> _Before:
    """Fingerprint the uncopied inputs. Skip activations: a write changes their version, and torch then raises."""
    with Unobserved(), without_autocast():
        found = [(source, args[source.at]) for source in graph.uncopied if args[source.at].grad_fn is None]
        prints = fingerprint.take_all((tensor, None, internals.is_weight(tensor)) for _, tensor in found)
    return [(source, weakref.ref(tensor), then) for (source, tensor), then in zip(found, prints, strict=True)]


def _compare_uncopied(policy: Policy, graph: _Graph, before: _Before) -> None:
    alive = [(entry, tensor) for entry in before if (tensor := internals.follow(entry[1])) is not None]
    with Unobserved(), without_autocast():
        prints = fingerprint.take_all((tensor, entry[2], False) for entry, tensor in alive)
    for ((source, reference, then), _), now in zip(alive, prints, strict=True):
        if now is not then:
            policy.on_engine_event(Uncopied(reference, source.places, graph.caller, [then, now]))


def _digests(graph: _Graph, args: Sequence[Any]) -> list[tuple[_Copied, Digest]]:
    may_wait = next(graph.calls) < _WAITING_CALLS
    return [
        (source, digest(args[source.at])) for source in graph.copied if may_wait or args[source.at].is_cpu
    ]


def _compare(policy: Policy, graph: _Graph, seen: list[tuple[Tensor, int, _Copied, Digest]]) -> None:
    """The copy is the repair. This only finds out whether it was needed, so that the user can be told."""
    for tensor, version, copied, values in seen:
        if not digest(tensor).matches(values):
            policy.on_engine_event(
                Reread(tensor, copied.places, graph.caller, internals.version(tensor) != version)
            )


def _places(node: Node, label: str) -> list[Location]:
    lines = [line for line in graphs.source_lines(node) if of_file(line[0]) is not Origin.PLATFORM]
    lines.sort(key=lambda item: of_file(item[0]))
    return [Location(file, line, label, name.replace("<module>", "")) for file, line, name in lines[:1]]

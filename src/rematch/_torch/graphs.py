"""The joint graph of a compiled forward and backward, at the moment when torch chooses what to save."""

from __future__ import annotations

import operator
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from rematch._support.patching import after_import, replace

Node = Any
_aten: Any = torch.ops.aten
_PARTITIONER, _CACHE = "torch._functorch.partitioners", "torch._functorch._aot_autograd.autograd_cache"
_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')
_TORCHS = ("aten", "prims", "inductor", "_c10d_functional", "c10d_functional", "_dtensor", "fsdp", "profiler")


class Cut:
    """One graph and the values that its forward saves. Whatever else backward needs, it computes again."""

    def __init__(self, graph: Any, info: Any, saved: list[Node], budget: float) -> None:
        self.graph, self.saved, self.budget, self._info = graph, saved, budget, info
        self.is_tagged: Callable[[Node], bool] = sys.modules[_PARTITIONER].must_recompute

    @property
    def regions(self) -> int:
        """How many checkpointed calls the graph holds."""
        return len({node.meta.get("ac_graph_id") for node in self.graph.nodes if self.is_tagged(node)})

    def recomputed(self) -> list[Node]:
        """The forward's ops that backward runs again, in their order."""
        info = self._info
        todo, seen = [node for node in info.required_bw_nodes if node.op != "output"], set(self.saved)
        while todo:
            if (node := todo.pop()) not in seen:
                seen.add(node)
                todo += node.all_input_nodes
        seen -= set(self.saved)
        return [
            n for n in self.graph.nodes if n in seen and n.op == "call_function" and info.is_required_fw(n)
        ]

    def inputs(self) -> list[Node]:
        return list(self._info.inputs)

    def save_results(self, node: Node) -> None:
        is_many = isinstance(node.meta.get("val"), tuple | list)
        results = [user for user in node.users if user.target is operator.getitem] if is_many else [node]
        self.saved += [result for result in results if result not in self.saved]

    def save_copy(self, source: Node, readers: list[Node]) -> None:
        """Give `readers` a copy of an input, taken when the forward starts."""
        with self.graph.inserting_before(next(node for node in self.graph.nodes if node.op != "placeholder")):
            copy = self.graph.call_function(_aten.clone.default, (source,))
        value = source.meta["val"]
        with value.fake_mode:
            copy.meta["val"] = value.clone()
        for reader in readers:
            reader.replace_input_with(source, copy)
        self.saved.append(copy)


def watch_cuts(undo: ExitStack, on_cut: Callable[[Cut], bool]) -> None:
    """Let `on_cut` add to what each graph saves. If it returns True, that graph stays out of the disk cache.

    The cache skips the partitioner. So it must serve no stock graph here, no changed graph to a stock run, and
    none of which `on_cut` has something to say.
    """
    keys: list[str] = []
    unfit: set[str] = set()

    def patch_partitioner() -> None:
        module = sys.modules[_PARTITIONER]
        if (stock := getattr(module, "choose_saved_values_set", None)) is None:
            return

        def choose(graph: Any, info: Any, memory_budget: float = 1) -> list[Node]:
            cut = Cut(graph, info, list(stock(graph, info, memory_budget=memory_budget)), memory_budget)
            if on_cut(cut):
                unfit.update(keys)
            return cut.saved

        replace(undo, module, "choose_saved_values_set", choose)

    def patch_cache() -> None:
        module = sys.modules[_CACHE]
        stock_key, stock_save = module.autograd_cache_key, module.AOTAutogradCache.save

        def key(*args: Any, **kwargs: Any) -> Any:
            text, lines = stock_key(*args, **kwargs)
            keys[:] = [f"{text}rematch"]
            return keys[0], lines

        def save(key: str, *args: Any, **kwargs: Any) -> None:
            if key not in unfit:
                stock_save(key, *args, **kwargs)

        replace(undo, module, "autograd_cache_key", key)
        replace(undo, module.AOTAutogradCache, "save", staticmethod(save))

    after_import(undo, _PARTITIONER, patch_partitioner)
    after_import(undo, _CACHE, patch_cache)


def graph_being_cut() -> int | None:
    """The number by which `graph_of` will know the Function that is being compiled."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and "aot_config" not in frame.f_code.co_varnames:
        frame = frame.f_back
    return None if frame is None else getattr(frame.f_locals.get("aot_config"), "aot_id", None)


def graph_of(function: type) -> int | None:
    return getattr(function, "_aot_id", None)


def argument(node: Node, name: str) -> Any:
    """What an op is given for a parameter, its default, or None if it has no such parameter."""
    for at, item in enumerate(getattr(getattr(node.target, "_schema", None), "arguments", ())):
        if item.name == name:
            return node.args[at] if at < len(node.args) else node.kwargs.get(name, item.default_value)
    return None


def is_random(node: Node) -> bool:
    """Attention is marked as random even without dropout."""
    is_marked = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_marked and argument(node, "dropout_p") != 0 and argument(node, "train") is not False


def is_custom(node: Node) -> bool:
    return hasattr(node.target, "_schema") and node.target.namespace not in _TORCHS


def python_of(node: Node) -> Any:
    """The function behind a `torch.library.custom_op`."""
    known = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
    return getattr(known.get(node.target._schema.name), "_init_fn", None)


def is_written(source: Node) -> bool:
    return any(user.target is _aten.copy_.default and user.args[0] is source for user in source.users)


def only_updates(reader: Node, source: Node) -> bool:
    """In training, batch norm reads its running statistics only to give their next values."""
    is_statistic = any(argument(reader, name) is source for name in ("running_mean", "running_var"))
    return is_statistic and bool(argument(reader, "training") or argument(reader, "update"))


def is_parameter(source: Node) -> bool:
    return isinstance(source.meta.get("val"), torch.nn.Parameter)


def op_name(node: Node) -> str:
    """That of the op which the user called, where this one comes from taking it apart."""
    return str(getattr(node.meta.get("original_aten", node.target), "__name__", node.name)).partition(".")[0]


def source_lines(node: Node) -> Iterator[tuple[str, int, str]]:
    """File, line and function, innermost first. Inductor's seeds have none, but the ops that use them do."""
    near = [node, *node.users, *(later for user in node.users for later in user.users)]
    trace = next(filter(None, (item.meta.get("stack_trace") for item in near)), "")
    return ((file, int(line), name) for file, line, name in reversed(_FRAME.findall(trace)))

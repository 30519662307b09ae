"""Sorting the tensors that are alive by what holds them. Nothing is recorded beforehand, and no op runs.

They are found from the variables of some frames, and from the autograd graphs behind those. A saved tensor
belongs to the module whose weight the graph used last before it.
"""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rematch._support.origin import Origin, of_file
from rematch._torch import autograd, memory, modules
from rematch._torch.blocks import find_blocks
from rematch._torch.tensors import local
from rematch._torch.threadstate import Unobserved
from rematch._torch.wrappers import plain_modules, unwrap
from rematch.recompute import frames
from rematch.recompute.frames import Line
from rematch.recompute.region import Region
from rematch.report.account import Holder, MemoryAccount
from rematch.report.finding import Location
from rematch.state.change import ATOMS
from rematch.state.containers import children, leaves
from rematch.state.search.code import by_line

_MOST_OBJECTS, _MOST_ITEMS, _DEEPEST = 50_000, 5000, 4
_COLLECTION = 3  # items; fewer are the parts of one result
_LEAST_VOCABULARY = 1000
_LISTED = 12
_ADDS = frozenset({"append", "extend", "insert", "add", "[]"})


class _Variable(NamedTuple):
    name: str = ""
    codes: tuple[CodeType, ...] = ()  # that may mention it
    in_container: bool = False

    def lines(self, label: str) -> list[Location]:
        """The first line that adds to it, if it is a container, or else assigns it."""
        name, adding, assigning = self.name.rpartition(".")[2], list[Line](), list[Line]()
        for code in self.codes:
            for number, (reads, writes) in sorted(by_line(code).items()):
                adding += [Line(code, number)] * (name in reads and not _ADDS.isdisjoint(reads | writes))
                assigning += [Line(code, number)] * (name in writes)
        lines = (self.in_container and adding) or assigning
        return [frames.location(line, label) for line in lines[:1]]


class _Part(NamedTuple):
    """Where a weight lies."""

    name: str  # its block's class, or its own module's path
    block: nn.Module | None
    child: str  # the block's attribute that leads to it


class Census:
    def __init__(self, stack: Sequence[FrameType], others: Iterable[Any] = ()) -> None:
        """`stack` starts with the innermost frame. `others` may have tensors, modules, optimizers and regions."""
        self.stack, self.models, self.optimizers = stack, list[nn.Module](), list[Any]()
        self.regions: list[Region] = []
        self.has_cross_entropy = any(
            frame.f_code.co_name in ("cross_entropy", "ForCausalLMLoss") for frame in stack
        )
        self.variables: list[tuple[Tensor, _Variable]] = []
        self._holders: dict[torch.device, dict[tuple[str, str], Holder]] = defaultdict(dict)
        self._counted: set[tuple[torch.device, int, int]] = set()
        with Unobserved():
            self._walk(others)
            self._sort()

    def _walk(self, others: Iterable[Any]) -> None:
        own = [frame for frame in self.stack if of_file(frame.f_code.co_filename) is not Origin.PLATFORM]
        own.sort(key=lambda frame: of_file(frame.f_code.co_filename))
        scopes = [(frame.f_locals, frame) for frame in own]
        scopes += [
            (frame.f_globals, frame) for frame in own if of_file(frame.f_code.co_filename) is Origin.USER
        ]
        named = [
            (value, _Variable(name, (frame.f_code,)), 0)
            for scope, frame in scopes
            for name, value in scope.items()
        ]
        unnamed = [*(value for frame in self.stack for value in frame.f_locals.values()), *others]
        seen = set[int]()
        for todo in deque(named), deque((value, _Variable(), _DEEPEST) for value in unnamed):
            left = _MOST_OBJECTS + len(todo)
            while todo and (left := left - 1):
                value, variable, depth = todo.popleft()
                if issubclass(type(value), Tensor):
                    self.variables.append((value, variable))
                elif id(value) not in seen:
                    seen.add(id(value))
                    todo += (
                        item for item in self._behind(value, variable, depth) if type(item[0]) not in ATOMS
                    )

    def _behind(self, value: Any, variable: _Variable, depth: int) -> Iterator[tuple[Any, _Variable, int]]:
        kind = type(value)
        if issubclass(kind, torch.optim.Optimizer):
            self.optimizers.append(value)
        elif issubclass(kind, Region):
            self.regions.append(value)
        elif issubclass(kind, nn.Module) and modules.CHILDREN in vars(value):
            self.models.append(value)
            yield from ((child, variable, depth) for child in modules.children(value).values())
            for name, item in vars(value).items():
                if name not in modules.INTERNALS and type(item) not in ATOMS:
                    codes = tuple(each.__code__ for each in vars(kind).values() if type(each) is FunctionType)
                    yield item, _Variable(f"{modules.class_name(value)}.{name}", codes), 1
        elif depth < _DEEPEST:
            is_container = issubclass(kind, list | tuple | dict | deque | set)
            for key, item in islice((children(value) or {}).items(), _MOST_ITEMS):
                # A dict with words for keys is a record, such as a batch. Any other may be a log by step.
                is_item = variable.in_container or (
                    is_container and kind is not tuple and type(key) is not str
                )
                name = variable.name if is_container or variable.in_container else f"{variable.name}.{key}"
                yield item, _Variable(name, variable.codes, is_item), depth + 1

    def _sort(self) -> None:
        held = {id(child) for model in self.models for child in modules.children(model).values()}
        self.roots = [model for model in self.models if id(model) not in held]
        weights = [
            tensor
            for model in self.models
            for name in (modules.PARAMETERS, modules.BUFFERS)
            for tensor in dict(vars(model)[name]).values()
            if tensor is not None
        ]
        weights += [one for each in self.optimizers for group in each.param_groups for one in group["params"]]
        self._claim("weights", "", weights)
        self._claim("gradients", "", [weight.grad for weight in weights if weight.is_leaf])
        self._claim("optimizer", "", leaves([list(each.state.values()) for each in self.optimizers]))

        items = Counter(variable.name for _, variable in self.variables if variable.in_container)
        lists = {name for name, number in items.items() if number >= _COLLECTION}
        listed = {id(tensor) for tensor, variable in self.variables if variable.name in lists}
        current = [
            (tensor, variable)
            for tensor, variable in self.variables
            if id(tensor) not in listed or (variable.name and variable.name not in lists)
        ]
        nodes = self._graph(tensor for tensor, _ in current)
        self._claim_logits(weights, nodes, current)
        for region in self.regions:
            self._claim("inputs", "", [*region.call.args, *region.call.kwargs.values()])
        self._claim_activations(nodes)
        for name in lists:
            self._claim_collection(name, items[name], set(nodes))
        for tensor, variable in self.variables:
            if holder := self._claim("other", variable.name, [tensor]):
                holder.locations = holder.locations or variable.lines("made here")

    def _graph(self, tensors: Iterable[Tensor]) -> list[Any]:
        nodes = autograd.nodes_from(tensor.grad_fn for tensor in tensors)
        return sorted(nodes, key=lambda node: autograd.node_number(node) or 0)

    def _claim(self, kind: str, name: str, tensors: Iterable[Any]) -> Holder | None:
        holder = None
        for tensor in tensors:
            if isinstance(tensor, Tensor) and (key := _storage(tensor)) and key not in self._counted:
                self._counted.add(key)
                holder = self._holders[key[0]].setdefault((kind, name), Holder(kind, name))
                holder.bytes += key[2]
        return holder

    def _claim_logits(
        self, weights: list[Tensor], nodes: list[Any], current: list[tuple[Tensor, _Variable]]
    ) -> None:
        """They are as wide as a loss's input, or as a matrix with many rows whose result no other matrix takes."""
        shapes = [weight.shape for weight in weights if _storage(weight) and weight.dim() == 2]
        widths = {rows for rows, columns in shapes if rows >= 4 * columns} - {shape[1] for shape in shapes}
        for node in nodes:
            if node.name().startswith("NllLossBackward"):
                self.has_cross_entropy = True
                widths |= {
                    one.shape[-1] for one in autograd.saved_by(node) if _storage(one) and one.dim() == 2
                }
        saved = [(tensor, _Variable()) for node in nodes for tensor in autograd.saved_by(node)]
        for tensor, variable in current + saved:
            width = tensor.shape[-1] if _storage(tensor) and tensor.dim() > 1 else 0
            if (
                width in widths
                and width >= _LEAST_VOCABULARY
                and (holder := self._claim("logits", "", [tensor]))
            ):
                holder.locations = holder.locations or variable.lines("made here")

    def _claim_activations(self, nodes: list[Any]) -> None:
        parts, part, blocks = self._parts(), _Part("", None, ""), defaultdict[str, set[int]](set)
        for node in nodes:
            saved = list(autograd.saved_by(node))
            used = [getattr(earlier, "variable", None) for earlier, _ in node.next_functions]
            keys = (_storage(tensor) for tensor in (*saved, *used) if isinstance(tensor, Tensor))
            part = next((parts[key] for key in keys if key in parts), part)
            if holder := self._claim("activations", part.name, saved):
                blocks[part.name].add(id(part.block))
                holder.count = len(blocks[part.name])
                holder.locations = holder.locations or _lines_in(part)

    def _parts(self) -> dict[Any, _Part]:
        found: dict[Any, _Part] = {}
        for root in self.roots:
            for path, module in plain_modules(root):
                part = _Part(path or modules.class_name(module), None, "")
                found |= {_storage(weight): part for weight in module.parameters(recurse=False)}
            with contextlib.suppress(ValueError):  # It has too many.
                for block in map(unwrap, find_blocks(root, None).values()):
                    for path, weight in block.named_parameters():
                        found[_storage(weight)] = _Part(
                            modules.class_name(block), block, path.partition(".")[0]
                        )
        found.pop(None, None)
        return found

    def _claim_collection(self, name: str, items: int, current: set[Any]) -> None:
        """With the graphs that only its items keep alive."""
        pairs = [pair for pair in self.variables if pair[1].name == name]
        nodes = [node for node in self._graph(tensor for tensor, _ in pairs) if node not in current]
        saved = [tensor for node in nodes for tensor in autograd.saved_by(node)]
        if holder := self._claim("collected", name, [*(tensor for tensor, _ in pairs), *saved]):
            holder.count, holder.locations = items, pairs[0][1].lines("kept here")

    def account(self, is_on_cpu: bool = False) -> MemoryAccount:
        """Of the accelerator that holds the most, or of the CPU if there is none or `is_on_cpu`."""
        totals = {device: sum(one.bytes for one in found.values()) for device, found in self._holders.items()}
        chosen = [device for device in totals if (device.type == "cpu") == is_on_cpu] or list(totals)
        device = max(chosen, key=totals.__getitem__, default=torch.device("cpu"))
        holders = sorted(self._holders[device].values(), key=lambda holder: -holder.bytes)
        rest = {holder.kind: Holder(holder.kind, "") for holder in holders[_LISTED:]}
        for holder in holders[_LISTED:]:
            rest[holder.kind].bytes += holder.bytes
        if "collected" in rest:
            rest["collected"].kind = "other"
        account = MemoryAccount(str(device), [*holders[:_LISTED], *rest.values()])
        if device.type != "cpu" and memory.is_measurable(device):
            usage, (total, available) = memory.usage(device), memory.capacity(device)
            account.allocated_bytes, account.peak_bytes = usage.now, usage.peak
            account.cached_bytes, account.foreign_bytes = usage.stranded, total - available
        account.has_cross_entropy = self.has_cross_entropy
        running: list[Any] = [frame.f_locals.get("self") for frame in self.stack]
        models = [owner for owner in running if issubclass(type(owner), nn.Module)]
        account.is_evaluating = bool(models) and not any(module.training for module in models)
        account.is_in_optimizer = any(issubclass(type(owner), torch.optim.Optimizer) for owner in running)
        account.steps_on_copies = any(
            frame.f_code.co_name.startswith("_multi_tensor") for frame in self.stack
        )
        return account


def _storage(tensor: Tensor) -> tuple[torch.device, int, int] | None:
    """Its device, address and bytes. None for a tensor that is freed, fake or nested."""
    if (dense := local(tensor)) is None:
        return None
    storage = dense.untyped_storage()
    return dense.device, storage.data_ptr(), storage.nbytes()


def _lines_in(part: _Part) -> list[Location]:
    """The line of the block's `forward` that uses the weight's module."""
    forward = getattr(type(part.block), "forward", None)
    while hasattr(forward, "__wrapped__"):
        forward = forward.__wrapped__  # type: ignore[union-attr]
    if (code := getattr(forward, "__code__", None)) is None or of_file(code.co_filename) is Origin.PLATFORM:
        return []
    numbers = [number for number, (reads, _) in sorted(by_line(code).items()) if part.child in reads]
    return [frames.location(Line(code, (numbers or [code.co_firstlineno])[0]), "saved for backward here")]

"""What autograd is doing just now, and how its graph hangs together."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import torch

from rematch._support.patching import replace

_C: Any = torch._C
backward_id: Callable[[], int] = _C._current_graph_task_id
current_node: Callable[[], Any] = _C._current_autograd_node
nodes_made: Callable[[], int] = _C._autograd._get_sequence_nr
keeps_graph: Callable[[], bool] = getattr(_C._autograd, "_get_current_graph_task_keep_graph", lambda: True)
FunctionContext: Any = torch.autograd.function.BackwardCFunction


def is_forward_mode_on() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def node_number(node: Any) -> int | None:
    """A node's place in the count of `nodes_made`, where this torch tells it."""
    read = getattr(node, "_sequence_nr", None)
    return None if read is None else int(read())


def when_backward_ends(action: Callable[[], object]) -> None:
    """Run `action` once the running backward pass is over, or now if there is none."""
    if backward_id() < 0:
        action()
    else:
        variable: Any = torch.autograd.Variable
        variable._execution_engine.queue_callback(action)


def is_custom(node: Any) -> bool:
    """Whether a backward node is hand-written, in Python or C++."""
    return isinstance(node, FunctionContext) or "CppNode" in node.name()


def observe_backward(undo: ExitStack, around: Callable[[Any, Any], AbstractContextManager[Any]]) -> None:
    """Run every `backward` and `autograd.grad` inside `around(outputs, inputs)`."""
    variable = torch.autograd.Variable
    stock: Any = variable._execution_engine

    class Observed(_C._ImperativeEngine):
        def run_backward(self, *args: Any, **kwargs: Any) -> Any:
            with around(
                args[0] if args else kwargs["tensors"], args[4] if args[4:] else kwargs.get("inputs")
            ):
                return stock.run_backward(*args, **kwargs)

    replace(undo, variable, "_execution_engine", Observed())


def nodes_from(roots: Iterable[Any], first: int = 0) -> Iterator[Any]:
    """The nodes that backward reaches from `roots`, without those made before the count `first`."""
    todo, seen = list(roots), set()
    while todo:
        node = todo.pop()
        if node is not None and node not in seen and (not first or (node_number(node) or first) >= first):
            seen.add(node)
            yield node
            todo += [earlier for earlier, _ in node.next_functions]


def saves_bias(node: Any) -> bool:
    return hasattr(type(node), "_raw_saved_bias")


def constants_of(node: Any) -> dict[str, Any]:
    """What a node's backward uses besides its saved tensors: an op's scalars, or what a Function put on `ctx`."""
    kind = type(node)
    names = [name for name in dir(kind) if name.startswith("_saved_") and not hasattr(kind, f"_raw{name}")]
    return {name: getattr(node, name) for name in names} | getattr(node, "__dict__", {})


def leads_to_saved_tensors(node: Any) -> bool:
    return any(name.startswith("_raw_saved") for item in nodes_from([node]) for name in dir(item))


def node_name(node: Any) -> str:
    """As the author of the op would call it."""
    if (cls := getattr(type(node), "_forward_cls", None)) is not None and cls.__name__.startswith(_GENERATED):
        cells = (cell.cell_contents for cell in cls.forward.__closure__ or ())
        op = next((cell for cell in cells if isinstance(cell, torch._ops.OpOverload)), None)
        plain = cls.__name__.removeprefix(_GENERATED).removesuffix("_default")
        return f"{plain if op is None else op._schema.name} backward"
    name = str(node.name()).replace("(anonymous namespace)::", "")
    return name.removeprefix("torch::autograd::CppNode<").removesuffix(">") if "CppNode<" in name else name


def current_node_name() -> str:
    node = current_node()
    return "the code that unpacks" if node is None else node_name(node)


_GENERATED = "GeneratedBackwardFor_"
TELLS_SAVED = hasattr(_C._autograd.SavedTensor, "unpack_hook")
_saved_names: dict[type, list[str]] = {}


def saved_by(node: Any) -> Iterator[torch.Tensor]:
    """The tensors that a node holds itself, without those that a checkpoint or another hook has taken."""
    kind = type(node)
    if kind not in _saved_names:
        _saved_names[kind] = [name for name in dir(kind) if name.startswith("_raw_saved_")]
    for name in _saved_names[kind]:
        with suppress(RuntimeError):  # They have been freed.
            raw = getattr(node, name)
            for item in raw if isinstance(raw, tuple) else (raw,):
                if getattr(item, "unpack_hook", True) is None and isinstance(data := item.data, torch.Tensor):
                    yield data

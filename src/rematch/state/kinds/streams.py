"""Random streams: Python's, NumPy's and torch's, global or the user's own."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from rematch._torch import devices
from rematch.state.change import Aspect, Change, Path, Root, Snapshot


class Stream(NamedTuple):
    source: Any
    read: Callable[[], Any]
    write: Callable[[Any], object]
    path: Path


class Position:
    """A stream's state, compared by value."""

    def __init__(self, state: Any) -> None:
        self.state, self.value = state, _comparable(state)

    def __eq__(self, other: object) -> bool:
        if isinstance(self.value, torch.Tensor):
            return isinstance(other, Position) and torch.equal(self.value, other.value)
        return isinstance(other, Position) and self.value == other.value

    __hash__ = None  # type: ignore[assignment]


class _Tracked(NamedTuple):
    by_name: dict[str, torch.Tensor]


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return [_comparable(value) for value in state.values()]
    if isinstance(state, _Tracked):
        return [(name, tensor.numpy().tobytes()) for name, tensor in state.by_name.items()]
    return state.tobytes() if hasattr(state, "tobytes") else state


def is_stream_type(kind: type) -> bool:
    numpy = sys.modules.get("numpy.random")
    kinds = (random.Random, torch.Generator, *((numpy.RandomState, numpy.Generator) if numpy else ()))
    return (issubclass(kind, kinds) and not issubclass(kind, random.SystemRandom)) or _is_tracker(kind)


def _is_tracker(kind: type) -> bool:
    """Tensor-parallel libraries keep named states of torch's generator, and swap one in around a dropout."""
    return all(hasattr(kind, name) for name in ("get_states", "set_states", "fork"))


def _read_tracker(tracker: Any) -> _Tracked:
    states = tracker.get_states().items()
    return _Tracked(
        {name: item.get_state() if isinstance(item, torch.Generator) else item for name, item in states}
    )


def _write_tracker(tracker: Any, kept: _Tracked) -> None:
    states = dict(tracker.get_states())
    for name, state in kept.by_name.items():
        if isinstance(states.get(name), torch.Generator):
            states[name].set_state(state)
        else:
            states[name] = state
    tracker.set_states(states)


def trackers() -> list[Stream]:
    """DeepSpeed's RNG tracker. No search finds it, because rematch does not look inside a training engine."""
    module = sys.modules.get("deepspeed.runtime.activation_checkpointing.checkpointing")
    tracker = getattr(module, "_CUDA_RNG_STATE_TRACKER", None)
    return [stream(tracker, Path(Root.OUTER, ""))] if tracker is not None and tracker.get_states() else []


def stream(source: Any, path: Path) -> Stream:
    if _is_tracker(type(source)):
        path = Path(Root.OUTER, TRACKER, Aspect.STREAM)
        return Stream(source, partial(_read_tracker, source), partial(_write_tracker, source), path)
    path = _global_path(source) or path.seen_as(Aspect.STREAM)
    if isinstance(source, random.Random):
        return Stream(source, source.getstate, source.setstate, path)
    if isinstance(source, torch.Generator):
        return Stream(source, source.get_state, source.set_state, path)
    if bits := getattr(source, "bit_generator", None):
        return Stream(source, partial(getattr, bits, "state"), partial(setattr, bits, "state"), path)
    return Stream(source, partial(source.get_state, legacy=False), source.set_state, path)


def _globals() -> Iterator[tuple[Any, str]]:
    yield random.random.__self__, "random"  # type: ignore[attr-defined]
    if numpy := sys.modules.get("numpy.random"):
        yield numpy.rand.__self__, "numpy.random"


def _global_path(source: Any) -> Path | None:
    return next(
        (Path(Root.OUTER, name, Aspect.STREAM) for found, name in _globals() if found is source), None
    )


def is_global(source: Any) -> bool:
    return _global_path(source) is not None


def global_streams() -> list[Stream]:
    return [stream(source, Path(Root.OUTER, name)) for source, name in _globals()]


NOT_PRESERVED, DEFAULT_GENERATOR = "preserve_rng_state=False", "torch's default generator"
GPU_GENERATOR = "the GPU's default generator"
TRACKER = "get_cuda_rng_tracker()"


def torch_streams(
    preserved: bool, is_torchs: bool, args: Sequence[Any], in_use: set[int] | None
) -> list[Stream]:
    """Default generators that torch would not replay. It rewinds only the GPUs that hold a positional tensor.

    `in_use` has the GPUs of the region's weights, or is None for all. With `device_map="auto"`, accelerate moves
    the inputs to a layer's GPU inside the checkpoint.
    """
    sources = [] if preserved else [torch.default_generator]
    if generators := devices.default_generators():
        given = {arg.get_device() for arg in args if isinstance(arg, torch.Tensor)}
        wanted = set(range(len(generators))) if in_use is None else in_use | given | {devices.current_index()}
        sources += [generators[at] for at in sorted(wanted - given if preserved else wanted) if at >= 0]
    name = GPU_GENERATOR if preserved else NOT_PRESERVED if is_torchs else DEFAULT_GENERATOR
    return [stream(source, Path(Root.OUTER, name)) for source in sources]


class Streams(Snapshot):
    def __init__(self, streams: list[Stream]) -> None:
        self.positions: list[tuple[Stream, Position]] = []
        self.add(streams)

    def add(self, streams: list[Stream]) -> None:
        for stream in streams:
            if not any(known.source is stream.source for known, _ in self.positions):
                self.positions.append((stream, Position(stream.read())))

    def keep_drawn(self) -> None:
        """Forget the streams that the forward did not draw from: they may be another thread's."""
        self.positions = [
            (stream, then) for stream, then in self.positions if Position(stream.read()) != then
        ]

    def changes(self) -> list[Change]:
        return [
            Change(
                stream.path,
                then,
                now,
                partial(_seek, stream, then),
                id(stream.source),
                partial(_mark, stream),
            )
            for stream, then in self.positions
            if (now := Position(stream.read())) != then
        ]

    def again(self) -> Streams:
        return Streams([stream for stream, _ in self.positions])


def _mark(one: Stream) -> str:
    value = Position(one.read()).value
    return repr(value.tolist() if isinstance(value, torch.Tensor) else value)


def _seek(one: Stream, position: Position, _: object) -> None:
    one.write(position.state)

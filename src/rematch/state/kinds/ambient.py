"""State that surrounds a region and belongs to no object: dispatch keys, backend switches, modes and autocast."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from rematch._torch import threadstate
from rematch._torch.settings import SETTINGS, read_settings
from rematch._torch.threadstate import DISPATCH_MODES, FUNCTION_MODES, Casting, DispatchKeys, ModeStack
from rematch.state.change import Aspect, Change, Path, Root, Scoped, Snapshot
from rematch.state.kinds.references import References

AUTOCAST = Path(Root.AMBIENT, "autocast", Aspect.MODE)


class Dispatch(Scoped):
    """The guards and the inference mode that a backward node may hold while it unpacks a saved tensor."""

    def __init__(self, keys: DispatchKeys) -> None:
        self.keys = keys

    def changes(self) -> list[Change]:
        if (now := threadstate.dispatch_keys()) == self.keys:
            return []
        restore = partial(threadstate.enter_dispatch_keys, wanted=self.keys)
        return [Change(Path(Root.DISPATCH, "dispatch keys"), self.keys, now, restore)]


class Settings(Snapshot):
    """Process-wide switches: SDPA backend, default dtype, matmul precision and backend flags."""

    def __init__(self, values: list[Any]) -> None:
        self.values = values

    def changes(self) -> list[Change]:
        if (present := read_settings()) == self.values:
            return []
        subjects: dict[str, list[tuple[str, Any, Any]]] = {}
        for setting, then, now in zip(SETTINGS, self.values, present, strict=True):
            if then != now:
                subjects.setdefault(setting.subject, []).append((setting.name, then, now))
        return [self._change(subject, rows[:3]) for subject, rows in subjects.items()]

    def _change(self, subject: str, rows: list[tuple[str, Any, Any]]) -> Change:
        def restore(_: object) -> None:
            for setting, value in zip(SETTINGS, self.values, strict=True):
                if setting.subject == subject and setting.read() != value:
                    setting.write(value)

        then, now = (", ".join(f"{row[0]}={row[at]}".removeprefix("=") for row in rows) for at in (1, 2))
        return Change(Path(Root.AMBIENT, subject, Aspect.SETTING), then, now, restore)

    def again(self) -> Settings:
        return Settings(read_settings())


class Modes(Scoped):
    """The stacks of torch function modes and of dispatch modes."""

    def __init__(self, with_default_device: bool, are_empty: bool = False) -> None:
        """torch's non-reentrant checkpoint sets the default device again by itself."""
        self.with_default_device = with_default_device
        stacks = (FUNCTION_MODES, DISPATCH_MODES)
        self.stacks = [(modes, [] if are_empty else self._acting(modes)) for modes in stacks]

    def _acting(self, modes: ModeStack) -> list[Any]:
        acting = [mode for mode in modes.read() if not threadstate.is_observer(mode)] if modes.size() else []
        return [mode for mode in acting if self.with_default_device or not threadstate.sets_device(mode)]

    def changes(self) -> list[Change]:
        found = []
        for modes, then in self.stacks:
            now = self._acting(modes)
            had, has = list(map(id, then)), list(map(id, now))
            for mode in (mode for mode in then + now if (id(mode) in had) != (id(mode) in has)):
                name = (
                    f'torch.device("{mode.device}")' if threadstate.sets_device(mode) else type(mode).__name__
                )
                before, after = ("active" if id(mode) in ids else "not active" for ids in (had, has))
                path = Path(Root.AMBIENT, name, Aspect.MODE)
                found.append(Change(path, before, after, partial(_toggle, modes, mode, had)))
        return found


def _toggle(modes: ModeStack, mode: Any, order: list[int], stack: ExitStack) -> None:
    """Add `mode` at the place that it had in `order`, or remove it if it had none."""
    present = modes.read()
    stack.callback(modes.write, present)
    wanted = [other for other in present if other is not mode]
    if id(mode) in order:
        above = order[order.index(id(mode)) + 1 :]
        wanted.insert(next((at for at, other in enumerate(wanted) if id(other) in above), len(wanted)), mode)
    modes.write(wanted)


class Autocast(Scoped):
    """torch's checkpoint enters autocast again by itself. Most other engines do not."""

    def __init__(self) -> None:
        self.castings = threadstate.autocast_by_device()

    def changes(self) -> list[Change]:
        then, now = _text(self.castings), _text(threadstate.autocast_by_device())
        return [] if then == now else [Change(AUTOCAST, then, now, self._enter)]

    def _enter(self, stack: ExitStack) -> None:
        for kind in threadstate.autocast_by_device().keys() - self.castings.keys():
            stack.enter_context(torch.autocast(kind, enabled=False))
        for kind, (dtype, keeps_casts) in self.castings.items():
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=keeps_casts))


def _text(castings: dict[str, Casting]) -> str:
    return ", ".join(f"{dtype} on {kind}" for kind, (dtype, _) in castings.items()) or "off"


_functional = References()


def functional() -> References:
    """The functions of `torch.nn.functional`, which programs patch. Regions share one snapshot until a patch."""
    global _functional
    if not (_functional.is_needed() and _functional.is_current()):
        fresh, scope = References(), vars(torch.nn.functional)
        for name, value in list(scope.items()):
            if callable(value):
                fresh.add_entry(scope, name, value, Path(Root.OUTER, f"torch.nn.functional.{name}"))
        _functional = fresh
    return _functional

"""The torch function modes and dispatch modes around a region."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from rematch._torch.threadstate import (
    DISPATCH_MODES,
    FUNCTION_MODES,
    ModeStack,
    is_observer,
    sets_default_device,
)
from rematch.state.change import Aspect, Change, Path, Root


class Modes:
    def __init__(self, with_default_device: bool) -> None:
        """torch's non-reentrant checkpoint sets the default device again by itself."""
        self.with_default_device = with_default_device
        self.stacks = [(modes, self._acting(modes)) for modes in (FUNCTION_MODES, DISPATCH_MODES)]

    def _acting(self, modes: ModeStack) -> list[Any]:
        acting = [mode for mode in modes.read() if not is_observer(mode)] if modes.size() else []
        return acting if self.with_default_device else [m for m in acting if not sets_default_device(m)]

    def changes(self) -> list[Change]:
        found = []
        for modes, then in self.stacks:
            now = self._acting(modes)
            if then or now:
                had, has = list(map(id, then)), list(map(id, now))
                for mode in [m for m in then if id(m) not in has] + [m for m in now if id(m) not in had]:
                    name = (
                        f'torch.device("{mode.device}")' if sets_default_device(mode) else type(mode).__name__
                    )
                    path = Path(Root.AMBIENT, name, Aspect.MODE)
                    states = ["active" if id(mode) in ids else "not active" for ids in (had, has)]
                    found.append(Change(path, *states, partial(_toggle, modes, mode, had)))  # type: ignore[call-arg,arg-type]
        return found

    def again(self) -> None:
        return None


def _toggle(modes: ModeStack, mode: Any, order: list[int], stack: ExitStack) -> None:
    """Add `mode` at the place that it had in `order`, or remove it if it had none."""
    present = modes.read()
    stack.callback(modes.write, present)
    wanted = [other for other in present if other is not mode]
    if id(mode) in order:
        above = order[order.index(id(mode)) + 1 :]
        wanted.insert(next((at for at, other in enumerate(wanted) if id(other) in above), len(wanted)), mode)
    modes.write(wanted)

"""Autocast, which torch's checkpoint enters again by itself and most other engines do not."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial

import torch

from rematch._torch.threadstate import Casting, autocast_by_device
from rematch.state.change import Aspect, Change, Path, Root

AUTOCAST = Path(Root.AMBIENT, "autocast", Aspect.MODE)


class Autocast:
    def __init__(self) -> None:
        self.then = autocast_by_device()

    def changes(self) -> list[Change]:
        now = autocast_by_device()
        if _text(now) == _text(self.then):
            return []
        return [Change(AUTOCAST, _text(self.then), _text(now), partial(_enter, self.then))]

    def again(self) -> None:
        return None


def _text(castings: dict[str, Casting]) -> str:
    return ", ".join(f"{dtype} on {kind}" for kind, (dtype, _) in castings.items()) or "off"


def _enter(wanted: dict[str, Casting], stack: ExitStack) -> None:
    for kind in autocast_by_device().keys() - wanted.keys():
        stack.enter_context(torch.autocast(kind, enabled=False))
    for kind, (dtype, keeps_casts) in wanted.items():
        stack.enter_context(torch.autocast(kind, dtype, cache_enabled=keeps_casts))

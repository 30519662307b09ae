"""What a site's snapshots must cover beyond the default, as its earlier calls have shown."""

from __future__ import annotations

import enum
import weakref
from dataclasses import dataclass, field
from typing import Any

from rematch.state.change import Label
from rematch.state.kinds.streams import Stream


class Depth(enum.IntEnum):
    """How closely a snapshot looks."""

    QUICK = 0  # references, versions, and what the watchlist names
    THOROUGH = 1  # also contents on a CPU, long containers, library functions and the global random streams
    WAITING = 2  # also contents on an accelerator, for which the host must wait


@dataclass(eq=False)
class Watchlist:
    least_depth: Depth = Depth.QUICK
    # Nonzero if the site reaches far more modules than it runs. Each module is then captured as it starts.
    idle_modules: int = 0
    streams: list[Stream] = field(default_factory=list)  # global random streams that the site draws from
    # Functions that a forward ran, though no search finds them.
    functions: list[weakref.ref[Any]] = field(default_factory=list)
    engine_names: set[str] = field(default_factory=set)  # attributes that a training engine's code assigns
    unannounced: set[Label] = field(default_factory=set)  # tensors that are written without a new version
    needed: frozenset[Label] = frozenset()  # tensors that are worth a copy whatever their size

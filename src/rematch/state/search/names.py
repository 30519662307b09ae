"""What the code that a region can run does with each name."""

from __future__ import annotations

from rematch.state.change import Path, Root
from rematch.state.search.code import Mentions

# Methods that run without being named.
_IMPLICIT = "call enter exit getattr getattribute setattr getitem setitem iter next len contains bool iadd"
ALWAYS = frozenset(
    {"forward", "__torch_function__", "__torch_dispatch__", *(f"__{name}__" for name in _IMPLICIT.split())}
)
ANY_NAME = "*"  # mentioned by code that reads attributes without naming them


class Names:
    def __init__(self, outer: Names | None = None) -> None:
        self.mentioned: set[str] = set(outer.mentioned if outer else ALWAYS)
        self.assigned: set[str] = set(outer.assigned if outer else ())
        self.read: set[str] = set(outer.read if outer else ())
        self.codes: set[int] = set()
        self._signature: frozenset[str] | None = None

    def signature(self) -> frozenset[str]:
        """Equal for two finished searches that mention the same names."""
        self._signature = self._signature or frozenset(self.mentioned)
        return self._signature

    def add(self, used: Mentions) -> None:
        self.mentioned |= used.names
        self.assigned |= used.assigns
        self.read |= used.reads
        self.codes.update(used.codes)

    def is_output(self, path: Path) -> bool:
        """Whether the region only ever writes to this place, so that no earlier value there can matter."""
        name = (path.parent or path).step if path.is_item else path.step
        return (
            path.root is not Root.ARGUMENT
            and type(name) is str
            and name in self.assigned
            and name not in self.read
        )

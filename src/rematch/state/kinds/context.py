"""Context variables and thread-locals. A GPU's backward runs in another thread, where none is set."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from rematch.state.change import MISSING, Change, Path, Root, Scoped, Snapshot, same

T = TypeVar("T")

# In the context that `isolated` makes, the token that unsets each variable.
_tokens: contextvars.ContextVar[dict[Any, Any]] = contextvars.ContextVar("rematch_tokens")


class ContextVariables(Scoped):
    def __init__(self) -> None:
        self.context = contextvars.copy_context()

    def changes(self) -> list[Change]:
        then, now = self.context, contextvars.copy_context()
        if not (then or now):
            return []
        return [
            Change(Path(Root.AMBIENT, variable.name), old, new, partial(_set, variable, old), variable)
            for variable in dict.fromkeys((*then, *now))
            if variable is not _tokens
            and not same(old := then.get(variable, MISSING), new := now.get(variable, MISSING))
        ]


class ThreadLocals(Snapshot):
    def __init__(self, found: list[tuple[Any, Path]]) -> None:
        self.found, self.attributes = found, [dict(vars(local)) for local, _ in found]

    def changes(self) -> list[Change]:
        return [
            Change(path.attribute(name), old, new, partial(_set_local, local, name, old))
            for (local, path), then in zip(self.found, self.attributes, strict=True)
            for name in {**then, **vars(local)}
            if not same(old := then.get(name, MISSING), new := vars(local).get(name, MISSING))
        ]

    def again(self) -> ThreadLocals:
        return ThreadLocals(self.found)


def _set_local(local: Any, name: str, value: Any, _: object) -> None:
    if value is MISSING:
        vars(local).pop(name, None)
    else:
        vars(local)[name] = value


def isolated(function: Callable[[], T]) -> T:
    """Call `function` with the present context variables, and discard whatever it does to them."""
    present = contextvars.copy_context()

    def run() -> T:
        _tokens.set(
            {variable: variable.set(value) for variable, value in present.items() if variable is not _tokens}
        )
        return function()

    return contextvars.Context().run(run)


def _set(variable: contextvars.ContextVar[Any], value: Any, _: object) -> None:
    if value is MISSING:
        variable.reset(_tokens.get().pop(variable))
    else:
        variable.set(value)

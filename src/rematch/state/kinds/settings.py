"""Process-wide switches: SDPA backend, default dtype, matmul precision and backend flags."""

from __future__ import annotations

from functools import partial
from typing import Any

from rematch._torch.settings import SETTINGS
from rematch.state.change import Aspect, Change, Path, Root

_READERS = [setting.read for setting in SETTINGS]


class Settings:
    def __init__(self) -> None:
        self.values = [read() for read in _READERS]

    def changes(self) -> list[Change]:
        present = [read() for read in _READERS]
        if present == self.values:
            return []
        subjects: dict[str, list[tuple[str, Any, Any]]] = {}
        for setting, then, now in zip(SETTINGS, self.values, present, strict=True):
            if then != now:
                subjects.setdefault(setting.subject, []).append((setting.name, then, now))
        return [
            Change(
                Path(Root.AMBIENT, subject, Aspect.SETTING),
                _text(rows, 1),
                _text(rows, 2),
                partial(self._set, subject),
            )
            for subject, rows in subjects.items()
        ]

    def again(self) -> Settings:
        return Settings()

    def _set(self, subject: str, _: object) -> None:
        for setting, value in zip(SETTINGS, self.values, strict=True):
            if setting.subject == subject and setting.read() != value:
                setting.write(value)


def _text(rows: list[tuple[str, Any, Any]], column: int) -> str:
    return ", ".join(f"{row[0]}={row[column]}" if row[0] else str(row[column]) for row in rows[:3])

"""What the processes of one `rematch run`, `explain` or `plan` share: settings, and a scratch folder.

Every Python that the script starts imports this, so it stays light.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

VARIABLE = "REMATCH_SESSION"
DEFAULT_CHECK_RATE = 0.01
STOP_GRACE_S = 15.0
TORCH_IMPORTED = "torch imported"  # claimed by the first process under `rematch explain` to do so
# Files in the folder of a sandboxed run: its result, and the first error of the script's.
ANSWER, FAILURE = "answer", "failure"


def checked_rate(rate: float) -> float:
    if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 <= rate <= 1:
        raise ValueError(f"the check rate is a share of the calls, from 0 to 1, not {rate!r}")
    return float(rate)


class Record(NamedTuple):
    """What one process under `rematch explain` has to tell so far."""

    pid: int
    rank: int
    world: int
    # "started" by a launcher, "running" once it trains, "done" with its steps and waiting to be killed;
    # or gone: "ended" normally, "failed" with an exception, "lost" without a word.
    state: str
    report: dict[str, Any] | None = None
    limit: str = ""  # the cap that made it stop short of its steps, if one did
    crash: Sequence[Any] | None = None  # a `Crash`


class Crash(NamedTuple):
    """The error that ended a process, where no finding explains it."""

    key: str  # from `origin.error_key`
    suspect: dict[str, Any] | None  # the finding, should the script get past the error without checkpointing
    has_own_engine: bool  # which a second run cannot turn off


def launched_as() -> tuple[int, int] | None:
    """The rank and the number of ranks that a launcher such as torchrun gave this process."""
    given = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    return (int(given[0]), int(given[1])) if all(map(str.isdecimal, given)) else None


def python_path(given: str) -> str:
    """`given`, led by the folder whose `sitecustomize` starts rematch."""
    boot = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "inject", "_boot")
    others = [entry for entry in given.split(os.pathsep) if entry != boot] if given else []
    return os.pathsep.join([boot, *others])


class Session(NamedTuple):
    command: str
    folder: str  # made when there is first something to put there
    launcher: int  # the command's process; under `run` it becomes the script's
    check_rate: float = DEFAULT_CHECK_RATE
    steps: int | None = None
    plan: str | None = None  # the file of `run --plan`
    options: dict[str, Any] | None = None  # those of `rematch plan`
    left_alone: Sequence[str] = ()  # the names of `run --leave`
    memory: str | None = None  # the size of `run --memory`

    @classmethod
    def inherited(cls) -> Session | None:
        return cls(*json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def variables(self) -> dict[str, str]:
        """What a process must have in its environment to be covered."""
        return {
            VARIABLE: json.dumps(self),
            "REMATCH_PYTHON": f"{sys.version_info[0]}.{sys.version_info[1]} {os.path.realpath(sys.prefix)}",
            "PYTHONPATH": python_path(os.environ.get("PYTHONPATH", "")),
        }

    def claim(self, key: str, text: str = "") -> bool:
        """True for the first process to ask with this key."""
        try:
            self._make_folder()
            with open(self._claim_path(key), "x", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
        except FileExistsError:
            return False
        except OSError:
            pass  # Saying a thing twice is better than not at all.
        return True

    def is_claimed(self, key: str) -> bool:
        return os.path.exists(self._claim_path(key))

    def _make_folder(self) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.folder, 0o700)
            from rematch._support.processes import clean_up_later

            clean_up_later(self.folder)

    def _claim_path(self, key: str) -> str:
        return os.path.join(self.folder, f"claim-{zlib.crc32(key.encode(errors='replace')):08x}")

    def stop(self, finding: str, other_ranks: bool) -> None:
        """Record that this run is stopped, and see to it that no rank is left waiting for this one."""
        self.claim(f"stopped {os.getpid()}")
        self.claim("stop", finding)
        if other_ranks and self.claim("deadline"):
            from rematch._support.processes import clean_up_later

            why = f"rematch stopped this run, and kills what is left of it after {STOP_GRACE_S:g} s"
            clean_up_later(self.folder, STOP_GRACE_S, f"{why}\n{finding}\n")

    def stopped_by(self) -> str | None:
        with contextlib.suppress(OSError), open(self._claim_path("stop"), encoding="utf-8") as file:
            return file.read()
        return None

    def is_stopped_here(self) -> bool:
        return self.is_claimed(f"stopped {os.getpid()}")

    def is_stopped_by_another_rank(self) -> bool:
        return self.is_claimed("deadline") and not self.is_stopped_here()

    def publish(self, record: Record) -> None:
        """Replace this process's record, in one step."""
        path = os.path.join(self.folder, f"{record.pid}.json")
        partial = f"{path}.{threading.get_ident()}"
        with contextlib.suppress(FileNotFoundError):  # The command has reported and gone.
            with open(partial, "w", encoding="utf-8") as file:
                file.write(json.dumps(record))
            os.replace(partial, path)

    def leave(self, name: str, message: dict[str, Any]) -> None:
        """Write `message` in one step, unless another process has left one under this name."""
        partial = os.path.join(self.folder, f"{name}.{os.getpid()}")
        with contextlib.suppress(OSError):
            with open(partial, "w", encoding="utf-8") as file:
                json.dump(message, file)
            os.link(partial, os.path.join(self.folder, name))

    def left(self, name: str) -> dict[str, Any] | None:
        with (
            contextlib.suppress(FileNotFoundError),
            open(os.path.join(self.folder, name), encoding="utf-8") as file,
        ):
            return dict(json.load(file))
        return None

    def records(self) -> list[Record]:
        found = []
        for name in sorted(name for name in os.listdir(self.folder) if name.endswith(".json")):
            with open(os.path.join(self.folder, name), encoding="utf-8") as file:
                found.append(Record(*json.load(file)))
        return sorted(found, key=lambda record: record.rank)

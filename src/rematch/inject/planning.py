"""One process under `rematch plan SCRIPT`: it is followed to its first step, and one such process plans."""

from __future__ import annotations

import atexit
import functools
import gc
import importlib
import multiprocessing.util
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from rematch._support import processes
from rematch._support.origin import last_user_line
from rematch._support.patching import after_import, replace
from rematch._support.session import ANSWER, FAILURE, TORCH_IMPORTED, Session, launched_as
from rematch.planner.machine.cards import table_name
from rematch.planner.question.options import OtherModel, Unplannable
from rematch.sandbox.inside import enter_sandbox

if TYPE_CHECKING:
    from rematch.planner.script.reading import ScriptJob

_LIBRARIES = (
    *(f"transformers.{name}" for name in ("modeling_utils", "generation.utils", "training_args", "trainer")),
    *("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric"),
    *("accelerate.accelerator", "deepspeed", "safetensors.torch"),
)
_WITHOUT_A_GPU = ("CUDA", "cuda", "NVIDIA", "NCCL", "nccl", "GPU")
_FACTORY = "describe the job with --model NAME or --model FILE.py:FACTORY"


class Planning:
    """Whatever it has to tell goes to the session's folder, and the command then ends every process."""

    def __init__(self, session: Session, forever: ExitStack) -> None:
        self.session, self.forever, self.undo = session, forever, ExitStack()
        self.options = dict(session.options or {})
        self.name = self.options.pop("name")
        self._fallback: Callable[[], ScriptJob] | None = None
        self._jobs = queue.SimpleQueue[Callable[[], "ScriptJob"]]()
        self._planner: threading.Thread | None = None

    def start(self) -> None:
        gc.set_threshold(200_000)  # Imports and traces make millions of objects, and next to no garbage.
        enter_sandbox(self.forever, self.session.folder, self.refuse)
        os.environ["WANDB_MODE"] = "disabled"  # No run is to appear in the user's tracker.
        for name in _LIBRARIES:  # now, since one of them may be half imported when it imports torch
            after_import(self.undo, name, functools.partial(self._follow_library, name))
        stock = sys.excepthook

        def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            self._fall_back(f"{last_user_line(traceback.extract_tb(trace))}{kind.__name__}: {error}")
            stock(kind, error, trace)
            self.session.leave(FAILURE, {"error": self._failure(error)})

        sys.excepthook = excepthook

    def follow(self, session: Session) -> None:
        """Once torch is imported."""
        import torch

        from rematch.planner.answer.entry import check_requirements

        session.claim(TORCH_IMPORTED)
        try:
            check_requirements()
        except ImportError as error:
            self.refuse(error, is_scripts=False)
        from rematch.planner.script.follower import follow
        from rematch.planner.script.reading import Seen

        gpu = self.options.get("gpu", "cuda" if torch.cuda.is_available() else "cpu")
        shows_card = table_name(gpu) is not None and not torch.cuda.is_available()
        self.seen = Seen(
            gpu.strip().lower() != "cpu", session.folder, shows_card, (launched_as() or (0, 1))[1]
        )
        self.followers = follow(self.undo, self.forever, self.seen, self, gpu)

    def _follow_library(self, name: str) -> None:
        importlib.import_module("torch")
        self.followers[name]()

    def _start_planner(self) -> None:
        """A thread of its own is outside the script's autocast, grad mode and modes. None can start at exit."""
        from rematch.planner.script.ranks import PLANNING

        if self._planner is None:
            self._planner = threading.Thread(
                target=lambda: self._plan(self._jobs.get()), name=PLANNING, daemon=True
            )
            self._planner.start()

    def settle_for(self, read: Callable[[], ScriptJob]) -> None:
        stock_exit = os._exit

        def leave(status: int) -> None:
            self._fall_back()
            stock_exit(status)

        self._fallback = read
        os.register_at_fork(after_in_child=lambda: setattr(self, "_fallback", None))  # a loader's worker
        replace(self.forever, os, "_exit", leave)
        self._start_planner()
        atexit.register(self._fall_back)
        multiprocessing.util.Finalize(
            None, self._fall_back, exitpriority=100
        )  # A forked worker skips `atexit`.

    def _fall_back(self, failure: str = "") -> None:
        if self._fallback is not None:
            if failure:
                words = " ".join(failure.split())[:200]
                self.seen.assume(
                    f"All that matters came before the script failed, on made-up values ({words})."
                )
            self.plan(self._fallback)

    def plan(self, read: Callable[[], ScriptJob]) -> NoReturn:
        processes.ignore_signals()
        self._fallback = None
        if self.session.claim("planning"):
            self.undo.close()
            self._start_planner()
            self._jobs.put(read)
        self._wait()

    def refuse(self, reason: Exception | str, is_scripts: bool = True) -> NoReturn:
        self._fall_back(str(reason))
        processes.ignore_signals()
        where = last_user_line(traceback.extract_stack()) if is_scripts else ""
        self.session.leave(ANSWER, {"error": f"{where}{reason}"})
        self._wait()

    def _plan(self, read: Callable[[], ScriptJob]) -> None:
        answer: dict[str, Any]
        try:
            from rematch.planner.display.html import render
            from rematch.planner.result import Plan
            from rematch.planner.script.planning import plan_script

            saved = Plan.load(file) if (file := self.options.pop("check", None)) else None
            found = plan_script(read(), self.seen, self.options, self.name, saved)
            if isinstance(found, Plan):
                answer = {
                    "text": str(found),
                    "json": found.to_json(),
                    "html": render(found),
                    "fits": found.chosen.fits,
                }
            else:
                answer = {"peak": found.peak_bytes, "micro_batch": found.micro_batch, "fits": found.fits}
        except OtherModel as error:
            answer = {"text": f"The plan no longer applies: {error}.", "fits": False}
        except BaseException as error:
            answer = {"error": _planning_failure(error)}
        processes.flush_files()
        self.session.leave(ANSWER, answer)

    def _wait(self) -> NoReturn:
        processes.wait_to_be_ended(self.session.folder, self.session.launcher)

    def _failure(self, error: BaseException) -> str:
        where, words = (
            last_user_line(traceback.extract_tb(error.__traceback__)),
            f"{type(error).__name__}: {error}",
        )
        words = words.strip().partition("\n")[0]
        torch = sys.modules.get("torch")
        if torch and any(name in words for name in _WITHOUT_A_GPU) and not torch.cuda.is_available():
            cure = "plan on a machine with a GPU" if self.seen.shows_card else "name a card, as in --gpu A100"
            where += f"this needs CUDA, and there is none here ({words})"
            return f"{where}.\nTo plan all the same, {cure}, or {_FACTORY}"
        return (
            f"{where}the script failed before its first training step ({words}).\nIf it runs without rematch, it may "
            f"need its model's weights or results, which planning leaves out: {_FACTORY}"
        )


def _planning_failure(error: BaseException) -> str:
    cause = error.__cause__
    if isinstance(error, Unplannable) and cause is not None:
        words, cure = error.problem, "give --optimizer" if error.in_optimizer else _FACTORY
        return f"{last_user_line(traceback.extract_tb(cause.__traceback__))}{words}\nTo plan all the same, {cure}"
    if isinstance(error, ValueError | ImportError | OSError):
        return str(error)
    return f"{''.join(traceback.format_exception(error))}The script's step could not be read: {_FACTORY}"

"""rematch inside a process of the user's script. It does nothing until that process imports torch."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from rematch._support.patching import after_import
from rematch._support.session import TORCH_IMPORTED, Record, Session, launched_as
from rematch.inject import subprocesses

_forever = ExitStack()


def start() -> None:
    session = Session.inherited()
    if session is None:
        return
    subprocesses.keep_covered(_forever, session)
    if session.command == "run":
        atexit.register(_finish_run, session)  # Registered first, so it runs last.
        after_import(_forever, "torch", lambda: _cover(_run, session))
    elif session.command == "plan":
        if not os.path.isdir(session.folder):  # Going on would train for real, and write the script's files.
            raise RuntimeError(
                "`rematch plan` has ended, or runs on another node: plan on one, with --devices"
            )
        from rematch.inject.planning import Planning

        planning = Planning(session, _forever)
        planning.start()
        after_import(_forever, "torch", lambda: _cover(planning.follow, session))
    elif session.command == "without checkpointing":
        if not os.path.isdir(session.folder):  # Going on would write the script's files.
            raise RuntimeError("the second run of `rematch explain` has ended, or runs on another node")
        from rematch.inject import without_checkpointing

        without_checkpointing.start(session, _forever)
    elif os.path.isdir(session.folder):  # It is not, on a node that only inherited the environment.
        # The command must know of a rank that is slow, or fails, before it trains.
        if (place := launched_as()) and session.claim(f"rank {place[0]}"):
            session.publish(Record(os.getpid(), *place, "started"))
        after_import(_forever, "torch", lambda: _cover(_explain, session))
        if "multiprocessing.resource_tracker" in sys.orig_argv[-1]:
            import warnings

            # It frees what killed processes held, which is no leak of the script's.
            warnings.filterwarnings("ignore", "resource_tracker: There appear to be")


def _cover(install: Callable[[Session], None], session: Session) -> None:
    """An error here would come out of `import torch`, where a script may catch it and go on uncovered."""
    try:
        install(session)
    except Exception as error:
        from rematch._support import processes

        try:
            print(
                f"error: rematch cannot cover this process: {type(error).__name__}: {error}", file=sys.stderr
            )
            processes.flush_files()
        finally:
            os._exit(2)


def _run(session: Session) -> None:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    from rematch import api
    from rematch._torch import compiler, devices, distributed
    from rematch.budget.keeper import Keeper
    from rematch.policies.notices import Notices
    from rematch.policies.short_path import Run
    from rematch.report.finding import attach

    def before_step(*_: object) -> None:
        """A rank that swallowed its stop may have shared half a backward pass with this one."""
        if compiler.is_dynamo_tracing() or not distributed.is_distributed():
            return
        if session.is_stopped_by_another_rank():
            raise RuntimeError("rematch stopped this run on another rank, so this one must not step either")

    def tell_of_unmatched() -> None:
        for name, has_matched in repair.examiner.judge.left.items():
            if repair.sites.count and not has_matched and session.claim(f"leave {name}"):
                print(f"rematch: warning: `--leave {name}` named no repeated write", file=sys.stderr)

    def excepthook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        with suppress(Exception):  # The script's own error must be printed whatever happens here.
            from rematch.diagnosis.causes import changed_model, out_of_memory

            if devices.is_out_of_memory(error):
                account = out_of_memory.account_of(error)
                account.has_budget = bool(session.memory)
                attach(error, out_of_memory.finding(error, account, is_short=True))
            elif finding := changed_model.in_engine(error):
                attach(error, finding)
        stock_hook(kind, error, trace)

    stock_hook, sys.excepthook = sys.excepthook, excepthook
    repair = Run(session.check_rate, Notices(session), session.left_alone)
    atexit.register(tell_of_unmatched)
    repair.install(_forever)
    api.adopt(repair)
    register_optimizer_step_pre_hook(before_step)
    if session.memory:
        Keeper(session.memory, repair, session.claim).install(_forever)
    if session.plan:
        from rematch.planner.script.takeover import Takeover

        Takeover(session, _forever).install()


def _explain(session: Session) -> None:
    from rematch.inject.step_limit import StepLimit

    session.claim(TORCH_IMPORTED)
    StepLimit(session).install(_forever)


def _finish_run(session: Session) -> None:
    """A script that swallowed the stop, or ignored a rank's exit status, must not look successful."""
    is_launcher = os.getpid() == session.launcher
    if not (os.path.isdir(session.folder) if is_launcher else session.is_stopped_here()):
        return
    import shutil

    from rematch._support import processes

    finding = session.stopped_by()
    if is_launcher and not processes.members(session.folder):
        shutil.rmtree(session.folder, ignore_errors=True)
    if finding is None:
        return
    processes.flush_files()  # Only `os._exit` can change the status now.
    try:
        if not hasattr(getattr(sys, "last_value", None), "finding"):
            print(f"rematch stopped this run\n{finding}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)

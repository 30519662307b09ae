"""Run by every Python that starts under `rematch run` or `rematch explain`, through PYTHONPATH.

Any Python may load this file, however old, so it uses nothing recent and leaves other Pythons alone.
"""

import os
import sys

_OTHER_PYTHON = str(sys.executable) + " is not the Python that runs rematch: install and start rematch there"


def _start():
    # type: () -> None
    ours = "{}.{} {}".format(sys.version_info[0], sys.version_info[1], os.path.realpath(sys.prefix))  # noqa: UP032
    if os.environ.get("REMATCH_PYTHON") == ours:
        try:
            os.environ["REMATCH_STARTED"] = "1"
            import rematch.inject.startup

            rematch.inject.startup.start()
        except Exception as error:
            _refuse("rematch could not start in this process: " + repr(error))
    elif os.environ.get("REMATCH_ROOT") in (str(os.getpid()), "child of " + str(os.getppid())):
        # This is the very process that the user asked rematch to cover.
        _refuse(_OTHER_PYTHON)
    elif "REMATCH_ROOT" in os.environ and "REMATCH_STARTED" not in os.environ:
        # A shell script started this one, which is either a mere tool or the job itself.
        sys.meta_path.insert(0, _WarnOfTorch())


class _WarnOfTorch:
    def find_spec(self, name, *_):
        # type: (str, object) -> None
        if name == "torch.nn":  # Libraries look `torch` itself up without importing it.
            sys.stderr.write("rematch: warning: this process is not covered, as " + _OTHER_PYTHON + "\n")

    def find_module(self, *_):
        # type: (object) -> None
        """Python 2 asks for this."""


def _refuse(reason):
    # type: (str) -> None
    """Going on uncovered would leave the user trusting a run that nobody watches."""
    sys.stderr.write("error: " + reason + "\n")
    sys.stderr.flush()
    os._exit(2)


def _run_the_next_sitecustomize():
    # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


try:
    _run_the_next_sitecustomize()  # first, since it may be what puts rematch or torch on the path
finally:
    _start()

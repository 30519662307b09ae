"""Running real processes and ranks from tests."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

TWO_RANKS = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
ROOT = Path(__file__).parent.parent
QUICK_START = ROOT / "tests" / "quick_start"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks):
    """Arguments for `python` that start `ranks` workers on loopback."""
    return [
        *("-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}"),
    ]


def start(*args, env=None, program=sys.executable, **options):
    """Start `python ARGS` in a session of its own, with stderr merged into stdout."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL, **options}
    command = [str(program), *map(str, args)]
    return subprocess.Popen(
        command, env={**os.environ, **(env or {})}, text=True, start_new_session=True, **options
    )


def finish(child, timeout=300, input=None):
    """Wait for a started process, then end whatever is left in its group."""
    try:
        output, errors = child.communicate(input, timeout=timeout)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(child.args, child.returncode, output, errors)


def python(*args, timeout=300, env=None, **options):
    """Run `python ARGS`; `.stdout` of the result holds all that it printed.

    Unless `env` sets PYTHONPATH, the process and its children collect garbage rarely.
    """
    path = os.pathsep.join(filter(None, [str(QUICK_START), os.environ.get("PYTHONPATH")]))
    return finish(start(*args, env={"PYTHONPATH": path, **(env or {})}, **options), timeout)


def chromium(page, *flags):
    """Load a page in headless Chromium and return the DOM that it built."""
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs Chromium on PATH")
    quiet = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    quiet += [
        "--disable-component-update",
        "--disable-sync",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        args = ["--headless", *quiet, f"--user-data-dir={profile}", "--dump-dom", *flags, Path(page).as_uri()]
        return python(*args, program=program, stderr=subprocess.DEVNULL, timeout=60).stdout

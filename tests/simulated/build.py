"""Compile device.cpp against the installed torch, once for each content."""

import hashlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("device.cpp")
OLDEST_TORCH = "2.11"


class Unavailable(Exception):
    """This machine cannot build the device. A compiler's complaint is an ordinary error instead."""


def compiler():
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise Unavailable("the simulated device needs a C++ compiler: install g++, or name one in CXX")


def library():
    """The built file. Processes that ask at the same time wait for the one that builds it."""
    if torch.__version__ < OLDEST_TORCH:
        raise Unavailable(f"the simulated device needs torch {OLDEST_TORCH}, and this is {torch.__version__}")
    if os.name != "posix":
        raise Unavailable("the simulated device needs Linux or macOS")
    import fcntl

    home = Path(torch.__file__).parent
    options = [
        *("-std=c++20", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"),
        *(f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-ltorch_cpu", "-lc10"),
    ]
    content = repr((SOURCE.read_bytes(), options, torch.__version__, torch.version.git_version))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rematch-tests")
    built = cache / f"sim-{hashlib.sha256(content.encode()).hexdigest()[:16]}.so"
    if built.exists():
        return built
    command = compiler()
    cache.mkdir(parents=True, exist_ok=True)
    with open(built.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            unfinished = built.with_suffix(".part")
            done = subprocess.run(
                [*command, SOURCE, *options, "-o", unfinished], capture_output=True, text=True
            )
            if done.returncode:
                raise RuntimeError(f"{SOURCE} does not compile:\n{done.stderr[-4000:]}")
            unfinished.replace(built)
    return built

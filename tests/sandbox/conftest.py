"""`rematch plan` on three kinds of system, and a folder of a user's files for it to leave alone."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from processes import python

OLD_SYSTEM = Path(__file__).with_name("old_system.py")
PROBES = {
    "supervised": "os.close(Listener().fileno())",
    "landlock": "deny_writes_outside([])",
    "nothing": "os",
}


@functools.cache
def has(system):
    probe = f"from rematch.sandbox.kernel import *; {PROBES[system]}; os._exit(7)"
    return sys.platform == "linux" and subprocess.run([sys.executable, "-c", probe]).returncode == 7


class Project:
    def __init__(self, root, system):
        self.folder, self.system = root / "project", system
        for name in "best.txt", "run/config.yaml", "run/logs/old.log", "home/.cache/mine/step9000.pt":
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(f"old {name}\n")
        (self.folder / "latest").symlink_to("run")
        self.env = {"HOME": str(self.folder / "home"), "XDG_CACHE_HOME": ""}
        self.env["HF_HOME"] = str(self.folder / "home/.cache/huggingface")
        self.env["HF_HUB_CACHE"] = self.env["HF_HOME"] + "/hub"
        self.rematch = ["-m", "rematch"] if system == "supervised" else [OLD_SYSTEM, system, "-m", "rematch"]

    def write(self, source):
        (self.folder / "train.py").write_text(source)

    def state(self):
        """Every name with its content, permissions and time."""
        found = {}
        for path in self.folder, *self.folder.rglob("*"):
            about = path.lstat()
            is_read = path.is_file() and about.st_size < 1 << 20
            content = os.readlink(path) if path.is_symlink() else is_read and path.read_bytes()
            found[str(path.relative_to(self.folder))] = (
                content,
                about.st_size,
                about.st_mode,
                about.st_mtime_ns,
            )
        return found

    def plan(self, *command):
        """Run `rematch plan`, and require that it changed nothing."""
        before = self.state()
        done = python(
            *self.rematch, "plan", "--gpu", "L4", *command or ["train.py"], cwd=self.folder, env=self.env
        )
        assert self.state() == before, done.stdout
        return done

    def control(self, *command):
        """Run plain Python, and require that it changed something."""
        before = self.state()
        done = python(*command or ["train.py"], cwd=self.folder, env=self.env)
        assert done.returncode == 0 and self.state() != before, done.stdout
        return done


@pytest.fixture(params=PROBES)
def project(request, tmp_path):
    if not has(request.param):
        pytest.skip(f"this system cannot be made to have just that: {request.param}")
    return Project(tmp_path, request.param)

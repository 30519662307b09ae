"""Reading the manual's examples, and running them."""

import contextlib
import json
import linecache
import re
import runpy

import rematch
from processes import ROOT, TWO_RANKS, python


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.S | re.M)


def page(name):
    return (ROOT / name).read_text()


def patched(script, diff):
    before, after = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
    assert script.count(before) == 1
    return script.replace(before, after)


def execute(script, folder):
    (folder / "train.py").write_text(script)
    linecache.clearcache()
    with contextlib.chdir(folder):
        return runpy.run_path(str(folder / "train.py"), run_name="__main__")


def diagnosis(script, folder):
    """How many calls were checked, and the findings as `rematch explain train.py` prints them."""
    has_ranks = "init_process_group" in script
    # Only the command starts ranks or a second run. In this process, other tests' tensors would be counted.
    if has_ranks or "checkpoint_wrapper" in script or "MemoryError" in script:
        (folder / "train.py").write_text(script + "torch.distributed.barrier()\n" * has_ranks)
        launcher = TWO_RANKS * has_ranks
        done = python("-m", "rematch", "explain", "--json", "report.json", *launcher, "train.py", cwd=folder)
        found = re.findall(r"^(?:error|note)\[.*\n(?:  .*\n)+", done.stdout, re.M)
        return json.loads((folder / "report.json").read_text())["regions_checked"], "".join(found)
    with contextlib.suppress(RuntimeError), rematch.explain() as report:
        execute(script, folder)
    with contextlib.chdir(folder):
        return report.regions_checked, "".join(f"{finding}\n" for finding in report.findings)

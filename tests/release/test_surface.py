"""Every name, argument, flag and cause id that a released manual showed is still offered. There may be more."""

import json
import pkgutil

import pytest
from forked import Job

from processes import ROOT, python
from release.pinned import COMMANDS, FILES, TOOLS, arguments, causes, describe, flags

RELEASED = json.loads((FILES / "surface.json").read_text())


def assert_takes_the_same_calls(now, released):
    by_name = {argument["name"]: argument for argument in now}
    for position, old in enumerate(released):
        new = by_name.pop(old["name"], {})
        assert old.items() <= new.items()  # An argument that was required may gain a default.
        if old["kind"].startswith("POSITIONAL"):
            assert now[position] is new, f"{old['name']} has moved"
    assert all("default" in new or new["kind"].startswith("VAR") for new in by_name.values()), by_name


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name(name):
    module, _, attribute = name.rpartition(".")
    assert attribute in pkgutil.resolve_name(module).__all__
    value = getattr(pkgutil.resolve_name(module), attribute)
    now, released = describe(value), RELEASED["names"][name]
    if "arguments" in released:
        assert_takes_the_same_calls(now["arguments"], released["arguments"])
    for part in ("bases", "attributes"):
        assert set(released.get(part, [])) <= set(now.get(part, []))
    for method, taken in released.get("methods", {}).items():
        assert_takes_the_same_calls(arguments(getattr(value, method)), taken)


@pytest.mark.parametrize("command", [*COMMANDS, *TOOLS])
def test_flags(command):
    if command in TOOLS:
        done = Job(ROOT / "pretrain" / command, "--help").finish()
    else:
        done = python("-m", *command.split(), "--help")
    assert done.returncode == 0, done.stdout
    assert set(RELEASED["flags"][command]) <= set(flags(done.stdout))


def test_each_cause_keeps_its_section_in_the_manual():
    assert set(RELEASED["causes"]) <= set(causes(ROOT))


def test_each_cause_keeps_its_id():
    from rematch.report.finding import Cause

    assert set(RELEASED["causes"]) <= {cause.value for cause in Cause}

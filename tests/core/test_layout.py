"""The package keeps its shape: imports run one way, and torch's private API stays in one place."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import rematch
from rematch.report.finding import Cause

PACKAGE = Path(rematch.__file__).parent
LAYERS = [
    *(
        "__main__",
        "cli",
        "inject",
        "__init__",
        "lightning",
        "planner",
        "api",
        "budget",
        "policies",
        "diagnosis",
        "engines",
    ),
    *("recompute", "state", "report", "sandbox", "_torch", "_support"),
]
SOURCES = {
    ".".join(("rematch", *path.relative_to(PACKAGE).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): path.read_text()
    for path in PACKAGE.rglob("*.py")
}


def imports_of(source):
    """Those inside functions and for type checking too."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            named = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in SOURCES else node.module for name in named}
    return found & SOURCES.keys()


IMPORTS = {name: imports_of(source) for name, source in SOURCES.items()}


def layer(name):
    return LAYERS.index([*name.split("."), "__init__"][1])


def test_imports_run_downwards():
    upwards = [
        (name, other) for name, others in IMPORTS.items() for other in others if layer(other) < layer(name)
    ]
    assert upwards == []


def test_no_imports_form_a_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(SOURCES)


def test_few_files_lie_loose():
    assert len([path for path in PACKAGE.iterdir() if path.is_file()]) <= 6


def test_only_the_list_of_engines_names_one():
    users = {name for name, others in IMPORTS.items() if any(".engines.torch" in other for other in others)}
    assert {name for name in users if ".policies." in name} == {"rematch.policies.active"}


@pytest.mark.parametrize("cause", Cause)
def test_each_cause_has_its_file(cause):
    assert f"rematch.diagnosis.causes.{cause.name.lower()}" in SOURCES


def test_a_class_name_means_one_thing():
    names = Counter(
        name for source in SOURCES.values() for name in re.findall(r"^class ([A-Z]\w*)", source, re.M)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_torchs_private_api_stays_in_its_shims():
    private = re.compile(r"\btorch(\.[a-z_]+)*\._[A-Za-z]")
    assert [
        name for name, source in SOURCES.items() if "._torch" not in name and private.search(source)
    ] == []


def test_the_commands_and_reports_load_without_torch():
    light = [
        name
        for name in SOURCES
        if re.match(r"rematch\.(cli|_support|report|sandbox|inject\.(startup|subprocesses))", name)
    ]
    code = f"import sys, {', '.join(light)}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

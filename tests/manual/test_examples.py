"""The manual's examples run, and print what the manual says."""

import re

import pytest

from manual.pages import blocks, diagnosis, execute, page, patched
from processes import ROOT, python
from rematch.report.finding import Cause

INTRODUCTION, *ENTRIES = page("docs/causes.md").split("\n## ")
CAUSES = {entry.partition("\n")[0].strip("`"): entry for entry in ENTRIES}
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def comparable(message):
    """Without decimals, which depend on the processor, and without the test's own frames."""
    return re.sub(r"\d+\.\d+", "#", re.sub(r"  --> (?!train\.py).*\n   \|.*\n", "", message))


def without_times(text):
    return re.sub(r"[\d.,]+ m?s$", "", text, flags=re.M)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("cause", Cause)
def test_a_cause_its_message_and_its_fix(cause, tmp_path):
    (example,), (message,), (fix,) = (
        blocks(CAUSES[cause.value], kind) for kind in ("python", "text", "diff")
    )
    assert len(example.splitlines()) <= 10 and len(message.splitlines()) <= 25
    script = blocks(INTRODUCTION, "python")[0] + example
    _, printed = diagnosis(script, tmp_path)
    assert re.findall(r"^\w+\[(.*?)\]", printed, re.M) == [cause]
    assert comparable(printed) == comparable(message)
    checked, printed = diagnosis(patched(script, fix), tmp_path)
    assert printed == "" and checked > 0


def test_the_tour_and_the_readmes_finding(tmp_path):
    tour = page("docs/tour.md")
    (tmp_path / "train.py").write_text(blocks(tour, "python")[0])
    for command, status in (("explain", 1), ("run", 0)):
        done = python("-m", "rematch", command, "train.py", cwd=tmp_path)
        assert done.returncode == status
        printed = f"$ rematch {command} train.py\n{done.stdout}"
        assert without_times(printed) in map(without_times, blocks(tour, "console"))
    assert blocks(tour, "console")[1] in blocks(page("README.md"), "console")


def test_the_example_for_ci(tmp_path):
    execute(blocks(page("docs/ci.md"), "python")[0], tmp_path)["test_checkpointing_changes_nothing"]()


def test_the_api_page(tmp_path):
    names = execute("".join(blocks(page("docs/api.md"), "python")), tmp_path)
    assert names["report"].regions_checked == 1


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    prose = re.sub(r"```.*?```", "", path.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = path.parent / file if file else path
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]

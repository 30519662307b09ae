"""The page that `rematch explain --html` writes, as a browser builds it."""

from html.parser import HTMLParser

import pytest

from processes import chromium
from rematch.report import files, html
from rematch.report.finding import Finding, Location, Row
from rematch.report.summary import Report

HOSTILE = "</code></td></pre><img src=x onerror=\"document.title='ran'\"><script>alert(1)</script>&lt;é"


class Page(HTMLParser):
    """`elements` holds the tag, the attributes and the text of each element, in order."""

    def __init__(self, dom):
        super().__init__()
        self.elements, self.open = [], []
        self.feed(dom)

    def handle_starttag(self, tag, attributes):
        self.elements.append([tag, dict(attributes), ""])
        if tag not in ("meta", "br"):
            self.open.append(self.elements[-1])

    def handle_endtag(self, tag):
        self.open.pop()

    def handle_data(self, data):
        for element in self.open:
            element[2] += data

    def texts(self, tag, kind=None):
        return [
            text
            for name, attributes, text in self.elements
            if name == tag and (kind is None or kind in attributes.get("class", "").split())
        ]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    source = folder / "<b>model.py"
    source.write_text(f"before = 1\nname = {HOSTILE}\nafter = 3\n", encoding="utf-8")
    rows = [
        Row("relu()", "relu()", "model.py:1", differs=False),
        Row("mul(1.0)", HOSTILE, HOSTILE, differs=True),
        Row("", "add()", "model.py:3", differs=True),
        Row("tanh()", "tanh()", "model.py:3", differs=True),
    ]
    places = [Location(str(source), 2, HOSTILE, HOSTILE), Location("gone-\udcff.py", 9, "changed here")]
    said = {"headline": f"`{HOSTILE}` differs", "fix": HOSTILE, "notes": [HOSTILE], "first_op": HOSTILE}
    findings = [
        Finding("module-state", HOSTILE, locations=places, forward_value=HOSTILE, _rows=rows, **said),
        Finding("nondeterministic-op", "sum", "rounds otherwise", "nothing", severity="note"),
    ]
    files.write_text(folder / "page.html", html.render(Report(findings, 4, 0, 2), [f"rematch: {HOSTILE}"]))
    return Page(chromium(folder / "page.html"))


def test_the_page_fetches_and_runs_nothing(page):
    assert not {"script", "img", "link", "iframe", "a"} & {tag for tag, _, _ in page.elements}
    assert not {"src", "href", "onerror"} & {
        name for _, attributes, _ in page.elements for name in attributes
    }
    (style,) = page.texts("style")
    assert "url(" not in style
    assert "@import" not in style


def test_names_and_source_stay_text(page):
    assert page.texts("title") == ["rematch explain"]
    assert page.texts("h2") == [
        f"error[module-state] {HOSTILE} differs",
        "note[nondeterministic-op] rounds otherwise",
    ]
    assert f"help: {HOSTILE}" in page.texts("li")
    assert page.texts("figcaption")[0].endswith(f"<b>model.py:2 in {HOSTILE}: {HOSTILE}")


def test_the_excerpt_marks_its_line_and_a_missing_file_has_none(page):
    assert [text.strip() for text in page.texts("span", "at")] == [f"2  name = {HOSTILE}"]
    (excerpt,) = page.texts("pre")
    assert "before = 1" in excerpt
    assert "after = 3" in excerpt
    assert page.texts("figcaption")[1].endswith(".py:9: changed here")


def test_the_passes_are_aligned_and_the_first_difference_is_marked(page):
    cells = page.texts("td")
    assert list(zip(cells[1::3], cells[2::3], strict=True)) == [
        ("relu()", "relu()"),
        ("mul(1.0)", HOSTILE),
        ("nothing", "add()"),
        ("tanh()", "tanh() other values"),
    ]
    assert page.texts("tr", "first") == [f"{HOSTILE}▶ first differencemul(1.0){HOSTILE}"]
    assert len(page.texts("tr", "differs")) == 3

"""The manual's examples run, and its links and names lead somewhere."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]


def read(page):
    return (ROOT / "docs" / page).read_text()


def test_the_custom_loop_example_learns():
    names = {}
    exec(re.search(r"```python\n(.*?)```", read("custom-loops.md"), re.DOTALL)[1], names)
    assert names["logs"]["loss"] < 0.1 * names["y"].var()


def test_the_explain_example_prints_what_is_shown(capsys):
    code, shown = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", read("planning.md"), re.DOTALL).groups()
    exec(code, {})
    assert capsys.readouterr().out == shown


def test_the_path_of_a_step_names_what_exists():
    path = re.findall(r"^\| \d+ \| `(\w+)` \| `(\S+)` \|", read("architecture.md"), re.MULTILINE)
    assert 10 < len(path) <= 15
    for name, file in path:
        assert re.search(rf"^(def|class) {name}\b", (ROOT / "tfpar" / file).read_text(), re.MULTILINE), (name, file)


def test_links():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        for target, heading in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
            titles = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE) if heading else []
            assert not heading or heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]

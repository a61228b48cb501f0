"""The manual's example runs, and its links lead somewhere."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_custom_loop_example_learns():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "custom-loops.md").read_text(), re.DOTALL)[1], names)
    assert names["logs"]["loss"] < 0.1 * names["y"].var()


def test_links():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        for target, heading in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
            titles = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE) if heading else []
            assert not heading or heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]

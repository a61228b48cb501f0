"""The manual's examples run, its links and paths lead somewhere, and its reference is complete."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tfpar
from tfpar.cli.main import main

ROOT = Path(__file__).parents[3]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (tfpar, tfpar.data)
    for name in module.__all__
    if name != "data"
}


def read(page):
    return (ROOT / "docs" / page).read_text()


def code_blocks(page):
    return re.findall(r"```python\n(.*?)```", read(page), re.DOTALL)


@pytest.mark.slow
def test_the_quick_tour_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(code_blocks("quick-tour.md")), names)
    assert names["accuracy"] > 0.8 and names["logs"]["loss"] < 1
    assert (tmp_path / "model.keras").exists() and list(tmp_path.glob("run1/checkpoint-*.zip"))


def test_the_custom_loop_example_learns():
    names = {}
    exec(code_blocks("guides/custom-loops.md")[0], names)
    assert names["logs"]["loss"] < 0.1 * names["y"].var()


def test_the_explain_example_prints_what_is_shown(capsys):
    page = read("guides/communication.md")
    code, shown = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", page, re.DOTALL).groups()
    exec(code, {})
    assert capsys.readouterr().out == shown


def test_links():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page, target)
            if anchor.startswith("tfpar."):  # mkdocstrings makes these; a member's is checked by the site's build
                assert any(f"{anchor}.".startswith(f"{name}.") for name in documented_in(file)), (page, anchor)
            elif anchor:
                titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], (page, anchor)


def test_the_files_that_the_manual_names_exist():
    for page in PAGES:
        for path in re.findall(r"`(?:python )?((?:tfpar|tests|tools|recipes|docs)/[\w./-]*)[` ]", page.read_text()):
            assert (ROOT / path).exists(), (page, path)


def documented_in(page):
    return re.findall(r"^::: (\S+)", page.read_text(), re.MULTILINE)


def test_the_reference_has_every_public_name_once():
    assert sorted(name for page in PAGES for name in documented_in(page)) == sorted(PUBLIC)


def public_functions():
    """By name, each function, and each public method and constructor that tfpar defines for users to call."""
    for name, value in PUBLIC.items():
        if not inspect.isclass(value):
            yield name, value
            continue
        if name in ("tfpar.Loop", "tfpar.PruningCallback"):  # tfpar makes the instances of the other classes
            yield name, value
        for method, function in vars(value).items():
            is_override = any(hasattr(base, method) for base in value.__bases__)
            if inspect.isfunction(function) and not method.startswith("_") and not is_override:
                yield f"{name}.{method}", function


def test_every_parameter_is_described_in_its_docstring():
    missing = []
    for name, function in public_functions():
        text = inspect.getdoc(function) or ""
        section = re.search(r"^Args:\n((?:    .*\n?|\n)*)", text, re.MULTILINE)
        described = re.findall(r"^    \*{0,2}(\w+): \S", section[1], re.MULTILINE) if section else []
        parameters = [each for each in inspect.signature(function).parameters if each != "self"]
        missing += [f"{name}({each})" for each in parameters if each not in described] if text else [name]
    assert not missing, "\n".join(missing)


@pytest.mark.parametrize("command", ["launch", "doctor", "explain", "plan", "install-horovod"])
def test_the_reference_has_every_option_of_a_command(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    options = set(re.findall(r"^  (?:(-\w)\b)?(?:.*?, )?(--[\w-]+)?", capsys.readouterr().out, re.MULTILINE))
    section = read("reference/command-line.md").split(f"## `tfpar {command}`\n")[1].split("\n## ")[0]
    listed = set(re.findall(r"`(--?[\w-]+)", section))
    assert {name for names in options for name in names} - {"", "-h", "--help"} <= listed


def test_the_site_builds_without_tensorflow_and_loads_nothing_from_other_hosts(tmp_path):
    pytest.importorskip("mkdocstrings")
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path / "site"]
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for page in (tmp_path / "site").rglob("*.html"):
        assert not re.search(r"<(script|link|img)\b[^>]*(src|href)=\"(https?:)?//", page.read_text()), page

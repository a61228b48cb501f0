"""What the pages for contributors show is what the code does."""

import re
import textwrap
from pathlib import Path

import pytest
import tensorflow as tf
from simulated import Simulation

from tfpar.compiler import pipeline
from tfpar.compiler.ir.verifier import Property

ROOT = Path(__file__).parents[3]


def read(page):
    return (ROOT / "docs" / "contributing" / page).read_text()


def blocks(page, language):
    return list(map(textwrap.dedent, re.findall(rf"```{language}\n(.*?) *```", read(page), re.DOTALL)))


def test_the_path_of_a_step_names_what_exists():
    path = re.findall(r"^\| \d+ \| `(\w+)` \| `(\S+)` \|", read("architecture.md"), re.MULTILINE)
    assert 10 < len(path) <= 15
    for name, file in path:
        assert re.search(rf"^(def|class) {name}\b", (ROOT / "tfpar" / file).read_text(), re.MULTILINE), (name, file)


def test_the_compilers_topics_name_files_that_exist():
    paths = re.findall(r"`(\w+/[\w/.]*)`", read("architecture.md").split("## How the compiler")[1].split("\n## ")[0])
    assert len(paths) > 20
    assert [each for each in paths[1:] if not (ROOT / "tfpar" / "compiler" / each).exists()] == []


def test_the_graphs_that_are_shown_come_from_a_dump(tmp_path, monkeypatch):
    monkeypatch.setenv("TFPAR_DUMP", str(tmp_path / "dump"))
    (script := tmp_path / "step.py").write_text(blocks("architecture.md", "python")[0])
    exec(compile(script.read_text(), script, "exec"), {})
    dumped = [next(tmp_path.glob(f"dump/????-step-{name}.txt")).read_text() for name in ("infer_shapes", "partition")]
    assert blocks("architecture.md", "text") == dumped


@pytest.mark.parametrize("counts", [[5], [2, 3]])
def test_the_example_of_a_rewrite_works(counts, monkeypatch):
    def twice(x):
        return tf.transpose(tf.transpose(x, [0, 2, 1, 3]), [0, 1, 3, 2])

    exec(blocks("passes.md", "python")[0], names := {})
    at = [each.name for each in pipeline.PASSES].index("hoist_invariants")
    added = pipeline._speedup(names["merge_transposes"])
    monkeypatch.setattr(pipeline, "PASSES", (*pipeline.PASSES[:at], added, *pipeline.PASSES[at:]))
    monkeypatch.setattr(pipeline, "_LOWERING", pipeline._LOWERING + 1)
    x = tf.reshape(tf.range(120.0), [5, 2, 3, 4]).numpy()
    simulation = Simulation(twice, [x], len(counts), autograph=False)
    simulation.check([x], counts)
    assert simulation.op_types.count("Transpose") == 1


def test_every_property_is_explained():
    assert re.findall(r"^\| `([A-Z_]+)` \|", read("passes.md"), re.MULTILINE) == [each.name for each in Property]

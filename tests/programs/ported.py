"""The scripts of docs/guides/moving-over.md. As a program, it runs those of the named sections in one job."""

import json
import re
import runpy
import sys
import tempfile
import traceback
from pathlib import Path

import keras
import numpy as np

import tfpar

PAGE = Path(__file__).parents[2] / "docs" / "guides" / "moving-over.md"
DIFFS = dict(re.findall(r"^## (\w+)\n[^#]*?```diff\n(.*?)```", PAGE.read_text(), re.DOTALL | re.MULTILINE))
X = np.random.default_rng(0).normal(size=(48, 4)).astype("float32")


def after(kind):
    return "".join(f"{line[1:]}\n" for line in DIFFS[kind].splitlines() if not line.startswith("-"))


def before(kind):
    """With only its `fit` line changed."""
    kept = [line for line in DIFFS[kind].splitlines() if not line.startswith("+") or line == "+import tfpar"]
    return "".join(f"{line[1:]}\n" for line in kept).replace("model.fit(", "tfpar.fit(model, ")


def build_model():
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="ones")])


def run(text):
    """The trained weights, or the error as Python shows it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(text)
        try:
            names = runpy.run_path(f"{folder}/train.py", {"x": X, "y": X[:, :1] ** 2, "build_model": build_model})
        except Exception as error:
            return "".join(traceback.format_exception_only(error))
    return np.concatenate([each.ravel() for each in names["model"].get_weights()]).tolist()


def horovod_by_steps():
    """The script as its user would mend it, one refusal after another."""
    text = before("Horovod").replace("optimizer = hvd.DistributedOptimizer(optimizer)\n", "")
    yield "shard", text
    text = text.replace("tfpar.fit(model, dataset,", "tfpar.fit(model, tfpar.data.per_worker(dataset),")
    yield "callbacks", text
    yield "per_worker", re.sub(r"    hvd.callbacks.*\n", "", text)
    yield "evaluate", re.sub(r"tfpar.fit.*", "tfpar.evaluate(model, dataset)", before("Horovod"))
    yield "tape", after("Horovod").replace("tfpar.fit(model, dataset, epochs=2)", TAPE)


TAPE = """import horovod.tensorflow as hvd
def step(batch):
    with tf.GradientTape() as tape:
        loss = model(batch[0])
    hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_weights)
tfpar.Loop(step, [model]).run(dataset)"""

if __name__ == "__main__":
    scripts = {f"{kind} {state.__name__}": state(kind) for kind in sys.argv[2:] for state in (before, after)}
    scripts |= dict(horovod_by_steps()) if "Horovod" in sys.argv else {}
    results = {name: run(text) for name, text in scripts.items()}
    Path(sys.argv[1], f"{tfpar.init().rank}.json").write_text(json.dumps(results))

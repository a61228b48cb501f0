"""Whole runs of the recipes in this process: rare classes, several labels, more epochs, the report and the exports."""

import csv
import html.parser
import json
import shutil
import sys

import keras
import numpy as np
import processes
import pytest
import tensorflow as tf
from absl import flags
from absl.testing import flagsaver
from keras import layers
from PIL import Image
from tfpar.recipes import custom_loop, image_classification
from tfpar.recipes.classifier import defaults, exporting, optimizing, training
from tfpar.recipes.classifier.scores import Scores

pytestmark = pytest.mark.slow
NAMES = ["<b>red</b>", "=green", 'blue & "co"']


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A class tints a colour channel. In rare.csv, the last test image has a wrong label."""
    root, generator = tmp_path_factory.mktemp("tints"), np.random.default_rng(0)
    rare = [([label], "train") for label in [0] * 90 + [1, 2] * 5] + [([label], "test") for label in [0, 1, 2] * 9]
    several = [(np.flatnonzero(generator.permutation([1, 0, n % 2])), "train") for n in range(100)]
    for name, rows in ("rare", rare), ("several", several):
        table = [["file", "label", "split"]]
        for number, (labels, split) in enumerate(rows):
            pixels = generator.integers(0, 120, (8, 8, 3)) + 90 * np.isin(range(3), labels)
            Image.fromarray(pixels.astype("uint8")).save(root / (file := f"<i>{name}{number}.png"))
            table.append([file, ";".join(NAMES[each] for each in labels), split])
        table[-1][1] = NAMES[0] if name == "rare" else table[-1][1]
        with open(root / f"{name}.csv", "w", newline="") as out:
            csv.writer(out).writerows(table)
    keras.utils.set_random_seed(0)
    body = [
        layers.Rescaling(1 / 20),
        layers.Conv2D(16, 1, activation="gelu"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(2),
    ]
    keras.Sequential([keras.Input((8, 8, 3)), *body]).save(root / "tiny.keras")
    return root


def run(main, folder, **values):
    flags.FLAGS.mark_as_parsed()
    with flagsaver.flagsaver(output_dir=str(folder), precision="float32", **values):
        main()
    return json.loads((folder / "metrics.json").read_text())


def tuning(root, name, **more):
    return {"dataset": str(root / f"{name}.csv"), "pretrained": str(root / "tiny.keras"), "learning_rate": 0.03} | more


@pytest.fixture(scope="module")
def frozen(root):
    return root / "frozen", run(image_classification.main, root / "frozen", **tuning(root, "rare", freeze=True))


def test_rare_classes_are_learned(frozen):
    _, metrics = frozen
    assert metrics["per_class"][NAMES[1]]["recall"] == 1 and metrics["balanced_accuracy"] == pytest.approx(2.9 / 3)


def test_the_report_needs_no_other_file_and_keeps_names_as_text(frozen):
    tags, texts = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attrs: tags.append((tag, dict(attrs))), texts.append
    parser.feed((frozen[0] / "report.html").read_text())
    assert {*NAMES, "<i>rare126.png"} <= set(texts) and not {"i", "script", "link"} & {tag for tag, _ in tags}
    assert [attrs["src"][:15] for tag, attrs in tags if tag == "img"] == ["data:image/png;"] * 2 + ["data:image/jpeg"]


def test_a_finished_run_is_exported_and_a_wrong_export_is_not_kept(frozen, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(frozen[0], tmp_path / "run")
    with pytest.raises(SystemExit):
        run(image_classification.main, folder, export=["savedmodel", "tflite", "onnx"])
    assert capsys.readouterr().out.count("of the Keras model") == 3 and (folder / "saved_model/saved_model.pb").exists()
    (folder / "model.onnx").unlink()
    monkeypatch.setitem(exporting._FORMATS, "onnx", exporting._FORMATS["onnx"]._replace(run=lambda *_: np.nan))
    with pytest.raises(ValueError, match=r"model\.onnx was not written: its probabilities differ"):
        run(image_classification.main, folder, export=["onnx"])
    assert (folder / "model.tflite").exists() and not (folder / "model.onnx").exists()


def test_more_epochs_for_a_head_compute_no_features_again(frozen, tmp_path, capsys):
    metrics = run(image_classification.main, shutil.copytree(frozen[0], tmp_path / "run"), epochs=21)
    assert "Computing" not in capsys.readouterr().out and metrics["per_class"] == frozen[1]["per_class"]


@pytest.mark.parametrize("recipe", [image_classification, custom_loop])
def test_a_run_stops_early_keeps_its_best_epoch_and_takes_more(root, recipe, tmp_path, monkeypatch):
    scores, kept, validate = iter([0.1, 0.8, 0.3, 0.2, 0.8, 0.1, 0.9, 0.2]), [], training.Training.validate

    def noting(self, epoch, logs):
        found = validate(self, epoch, logs)
        kept.append(self._twin.get_weights()[-2])
        assert not np.array_equal(kept[-1], self.model.get_weights()[-2])  # it is an average
        return found

    def saved():
        return keras.saving.load_model(tmp_path / "model.keras").get_weights()[-2]

    monkeypatch.setattr(
        Scores, "score", property(lambda self: vars(self).get("_") or vars(self).setdefault("_", next(scores)))
    )
    monkeypatch.setattr(training.Training, "validate", noting)
    first = run(recipe.main, tmp_path, **tuning(root, "rare", epochs=6, patience=2, batch_size=8))
    assert (first["best_epoch"], first["history"]["val_score"]) == (2, [0.1, 0.8, 0.3, 0.2])
    np.testing.assert_array_equal(saved(), kept[1])
    second = run(recipe.main, tmp_path, epochs=7)
    assert second["history"]["loss"][:4] == first["history"]["loss"] and second["best_epoch"] == 6
    assert {len(each) for each in second["history"].values()} == {7}
    np.testing.assert_array_equal(saved(), kept[5])
    with pytest.raises(SystemExit, match="0"):
        run(recipe.main, tmp_path)


def test_several_labels_are_learned_and_predicted(root, tmp_path):
    metrics = run(custom_loop.main, tmp_path / "run", **tuning(root, "several", batch_size=8))
    assert metrics["mean_average_precision"] == metrics["test_accuracy"] == 1
    arguments = [f"--run_dir={tmp_path}/run", f"--images={root}", f"--output={tmp_path}/out.csv"]
    code, output = processes.run([sys.executable, "-m", "tfpar.recipes.predict", *arguments])
    assert code == 0, output
    found = {row[0]: row[1] for row in csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())}
    for file, label, _ in list(csv.reader((root / "several.csv").read_text().splitlines()))[1:]:
        assert sorted(found[f"./{file}"].removeprefix("'").split("; ")) == sorted(label.split(";"))


@pytest.mark.parametrize("kind", ["adamw", "lamb"])
def test_earlier_layers_learn_and_decay_more_slowly(root, kind):
    def changes(layer_decay):
        flags.FLAGS.mark_as_parsed()
        given = tuning(root, "rare", layer_decay=layer_decay, optimizer=kind, warmup=0.0, precision="float32")
        dense = [layers.Dense(2, kernel_initializer="ones") for _ in range(4)]
        model = keras.Sequential([keras.Input([2]), *dense])
        optimizer = optimizing.make_optimizer(training.prepare(given)[1], model, 10)
        optimizer.apply([*map(tf.ones_like, model.trainable_weights)], model.trainable_weights)
        return np.array([1 - each.kernel.numpy()[0, 0] for each in dense])

    np.testing.assert_allclose(changes(0.01) / changes(1.0), [0.01, 0.1, 1, 1], rtol=2e-3)  # LAMB sees the decayed norm


def test_muon_steps_about_equally_far_in_every_direction():
    kernel = keras.Variable(np.zeros((2, 2, 4, 4), "float32"))
    gradient = np.random.default_rng(0).normal(size=kernel.shape) * [1, 1, 0.2, 0.05]
    optimizing.Muon(1.0, weight_decay=0.0).apply([tf.constant(gradient, "float32")], [kernel])
    sizes = np.linalg.svd(kernel.numpy().reshape(16, 4), compute_uv=False) / (0.2 * 16**0.5)
    assert sizes.min() > 0.6 and sizes.max() < 1.25 and np.sum(kernel.numpy() * gradient) < 0


@pytest.mark.parametrize(("offset", "expected"), [(0.0, "mixed_bfloat16"), (1e5, "float32")])
def test_a_backbone_that_rounding_would_ruin_stays_in_float32(root, tmp_path, monkeypatch, offset, expected):
    monkeypatch.setattr(defaults, "_fastest_precision", lambda: "mixed_bfloat16")
    stack = [layers.Rescaling(1.0, offset), layers.Rescaling(1.0, -offset), layers.Flatten(), layers.Dense(2)]
    keras.Sequential([keras.Input((8, 8, 3)), *stack]).save(tmp_path / "a.keras")
    flags.FLAGS.mark_as_parsed()
    assert training.prepare(tuning(root, "rare", pretrained=str(tmp_path / "a.keras")))[1].precision == expected


def test_a_size_that_the_backbone_refuses_leaves_the_folder_free(root, tmp_path):
    with pytest.raises(ValueError, match="takes only 8"):
        run(image_classification.main, tmp_path / "run", **tuning(root, "rare", image_size=16))
    assert not (tmp_path / "run").exists()

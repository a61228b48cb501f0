"""The recipes, run as their users run them."""

import csv
import gzip
import json
import shutil
import socket
import sys
import types
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import optuna
import pytest
import safetensors.numpy
from absl import flags
from absl.testing import flagsaver
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from processes import PROGRAMS, launch, run
from tfpar.recipes import command, custom_loop, idx, image_classification, locations
from tfpar.recipes.classifier import defaults, models, optimizing, results, settings, sweeping, training

import tfpar
from tfpar.data.pipelines import tfds

FIT = ["-m", "tfpar.recipes.image_classification"]
NAMES = ["=dark", "light"]
OLD_RUNS = Path(__file__).parents[1] / "fixtures" / "recipe_runs"


def photos(root, names=NAMES, count=24):
    generator = np.random.default_rng(0)
    for label, name in enumerate(names):
        (root / name).mkdir(parents=True)
        for number in range(count):
            pixels = generator.integers(0, 90, (16, 16, 3), np.uint8) + np.uint8(160 * bool(label))
            Image.fromarray(pixels).save(root / name / f"{number}.png")
    return root


def prepare(**values):
    flags.FLAGS.mark_as_parsed()
    values = {name: str(v) if isinstance(v, Path) else v for name, v in values.items()}
    with flagsaver.flagsaver(**values), mock.patch.object(models, "bears_mixed_precision", lambda *_: True):
        data, chosen, backbone = training.prepare(settings.requested())
        return data, chosen, backbone, "output_dir" in values and results.Run("fit", chosen, data, backbone)


def resolve(name, native_size, count):
    return defaults.resolve(settings.requested(), defaults.Facts(name, native_size, count, np.arange(2)), None)


def timm_weights(file, size):
    """Enough of them to choose the settings."""
    safetensors.numpy.save_file({"conv1.weight": np.float32([[[[-size, size]]]])}, file)
    return file


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("recipe")
    options = {"dataset": photos(root / "my photos"), "output_dir": root / "run", "epochs": 12, "batch_size": 8}
    options["precision"] = "float32"
    code, output = run(launch("multiworker", 2, *FIT, *(f"--{name}={value}" for name, value in options.items())))
    assert code == 0, output
    return options, output


def test_a_run_leaves_its_results_and_says_where(trained):
    options, output = trained
    folder = options["output_dir"]
    assert output.splitlines()[-1].endswith(f"The results are in {folder}") and "[1]" not in output
    metrics = json.loads((folder / "metrics.json").read_text())
    assert metrics["test_accuracy"] == metrics["balanced_accuracy"] == 1 and metrics["train_seconds"] > 0
    assert metrics["per_class"] == {name: {"images": 2, "recall": 1, "precision": 1, "f1": 1} for name in NAMES}
    assert json.loads((folder / "class_names.json").read_text()) == NAMES
    assert "--epochs=12\n" in (folder / "flags.txt").read_text() and list(folder.glob("tensorboard/events*"))
    assert all(Image.open(folder / f"{name}.png").width > 400 for name in ("curves", "confusion_matrix"))
    plain = (
        f"import sys, keras, numpy; sys.modules['tfpar'] = None\n"
        f"model = keras.saving.load_model('{folder}/model.keras')"
        "\nnoise = numpy.random.default_rng(0).integers(0, 90, (16, 16, 3))"
        "\nprint(model(numpy.stack([noise, noise + 160])).numpy().argmax(1))"
    )
    _, printed = run([sys.executable, "-c", plain])
    assert "[0 1]" in printed and "UserWarning" not in printed, printed


def test_a_finished_run_is_not_repeated_and_another_does_not_overwrite_it(trained):
    with pytest.raises(SystemExit, match="0"):
        prepare(**trained[0])
    with pytest.raises(ValueError, match=r"different run \(epochs was 12, and is now 2\)"):
        prepare(**trained[0] | {"epochs": 2})
    with pytest.raises(ValueError, match=r"batch_norm was 'global', and is now 'local'"):
        prepare(**trained[0] | {"batch_norm": "local"})


@pytest.fixture
def begun(tmp_path):
    for split in "train", "test":
        photos(tmp_path / "photos" / split, count=4)
    options = {"dataset": tmp_path / "photos", "output_dir": tmp_path / "run"}
    prepare(**options)
    return options


def swap_labels(folder):
    (folder / NAMES[0]).rename(folder / "spare")
    (folder / NAMES[1]).rename(folder / NAMES[0])
    (folder / "spare").rename(folder / NAMES[1])


@pytest.mark.parametrize(("split", "named"), [("train", "training"), ("test", "test")])
def test_a_folder_answers_for_the_same_images_only_wherever_they_are(begun, split, named):
    stored = (begun["output_dir"] / "run.json").read_bytes()
    moved = begun | {"dataset": shutil.copytree(begun["dataset"], begun["dataset"].with_name("copy"))}
    prepare(**moved)
    swap_labels(moved["dataset"] / split)
    with pytest.raises(ValueError, match=f"holds a run with other {named} images or labels.*left as it is"):
        prepare(**moved)
    assert (begun["output_dir"] / "run.json").read_bytes() == stored


def test_a_folder_answers_for_the_same_pretrained_weights_only(begun, tmp_path):
    options = begun | {"pretrained": tmp_path / "a.safetensors", "output_dir": tmp_path / "tuned"}
    timm_weights(options["pretrained"], 1)
    prepare(**options)
    timm_weights(options["pretrained"], 2)
    with pytest.raises(ValueError, match="other pretrained weights"):
        prepare(**options)


def test_a_sweep_answers_for_the_same_images_only(begun, tmp_path):
    begun["output_dir"].rename(tmp_path / "trial-0")
    sweeping._require_same_contents(tmp_path)
    swap_labels(begun["dataset"] / "train")
    with pytest.raises(ValueError, match="other training images"):
        sweeping._require_same_contents(tmp_path)


def test_a_run_without_a_record_of_its_images_still_opens(begun, capsys):
    file = begun["output_dir"] / "run.json"
    file.write_text(
        json.dumps({name: each for name, each in json.loads(file.read_text()).items() if name != "contents"})
    )
    assert prepare(**begun)[3]._resumed and "only its settings are compared" in capsys.readouterr().out


def test_a_run_that_cannot_be_read_is_not_taken_for_none(tmp_path, monkeypatch):
    def refusing(path, **options):
        raise OSError("refused")

    monkeypatch.setattr(Path, "read_text", refusing)
    with pytest.raises(OSError, match="refused"):
        locations.read_json(tmp_path / "metrics.json")


def test_a_result_is_written_through_a_link(tmp_path):
    (tmp_path / "kept.csv").write_text("old")
    (tmp_path / "link.csv").symlink_to(tmp_path / "kept.csv")
    locations.write(tmp_path / "link.csv", b"new")
    assert (tmp_path / "link.csv").is_symlink() and (tmp_path / "kept.csv").read_text() == "new"


@pytest.mark.parametrize(("recipe", "call"), [(image_classification, "fit"), (custom_loop, "Loop")])
def test_batch_norm_reaches_the_runtime(recipe, call, tmp_path, monkeypatch):
    monkeypatch.setattr(tfpar, call, lambda *_, batch_norm, **__: sys.exit(batch_norm), raising=False)
    flags.FLAGS.mark_as_parsed()
    values = {"dataset": str(photos(tmp_path / "photos")), "output_dir": str(tmp_path / "run"), "batch_norm": "local"}
    with flagsaver.flagsaver(**values), pytest.raises(SystemExit, match="local"):
        recipe.main()


def test_predictions_keep_file_names_as_text(trained, tmp_path):
    for name, label in ("=1+1.png", 1), ("0012", 0), ('a, "b" é.png', 1):
        shutil.copy(trained[0]["dataset"] / NAMES[label] / "0.png", tmp_path / name)
    arguments = [f"--run_dir={trained[0]['output_dir']}", f"--images={tmp_path}", f"--output={tmp_path}/out.csv"]
    code, output = run(launch("mirrored", 2, "-m", "tfpar.recipes.predict", *arguments))
    assert code == 0, output
    rows = [row[:2] for row in csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())]
    assert rows[1:] == [["./0012", "'=dark"], ["./=1+1.png", "light"], ['a, "b" é.png', "light"]]


def test_class_names_that_a_spreadsheet_would_change_are_quoted():
    names = "7 10 007 3-4 1e5 1.50 @a 3D cat"
    program = f"from tfpar.recipes.predict import class_as_text; print(*map(class_as_text, {names.split()}))"
    assert run([sys.executable, "-c", program])[1].splitlines()[-1] == "7 10 '007 '3-4 '1e5 '1.50 '@a 3D cat"


def test_the_custom_loop_on_a_tfds_data_set_that_two_workers_prepare_once(tmp_path):
    arguments = [
        "--dataset=shades",
        "--epochs=12",
        "--batch_size=8",
        "--precision=float32",
        f"--output_dir={tmp_path}/run",
    ]
    code, output = run(
        launch("multiworker", 2, PROGRAMS / "shades.py", *arguments), env={"TFDS_DATA_DIR": str(tmp_path)}
    )
    assert code == 0 and output.count("preparing the shades") == 1, output
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert (metrics["test_accuracy"], metrics["test_images"], len(metrics["history"]["val_loss"])) == (1, 10, 12)


def test_a_sweep_of_flags(trained, tmp_path):
    arguments = [f"--dataset={trained[0]['dataset']}", "--epochs=1", "--precision=float32", f"--output_dir={tmp_path}"]
    arguments += ["--sweep=learning_rate=1e-4:1e-3:log", "--sweep=flip=false", "--trials=1"]
    code, output = run([sys.executable, *FIT, *arguments])
    assert code == 0 and output.splitlines()[-1].endswith(f"is in {tmp_path}/trial-0"), output
    (trial,) = optuna.load_study(study_name="sweep", storage=f"sqlite:///{tmp_path}/sweep.db").trials
    used, metrics = (json.loads((tmp_path / "trial-0" / f"{name}.json").read_text()) for name in ("run", "metrics"))
    assert trial.params == {"learning_rate": used["learning_rate"], "flip": False} and not used["flip"]
    assert trial.value == trial.intermediate_values[0] == metrics["validation_score"]
    with pytest.raises(ValueError, match="holds the sweep of"):
        sweeping._claim(str(tmp_path), "another")


@given(
    st.sampled_from(["epochs", "warmup", "optimizer", "flip", "model", "trials"]),
    st.lists(st.sampled_from(["0", "2", " 0.5", "-1", "nan", "log", "lamb", "true", ""]), max_size=3),
    st.sampled_from(",:"),
)
def test_any_range_is_refused_or_gives_what_its_flag_takes(name, values, separator):
    try:
        _, suggest = sweeping.read_range(f"{name}={separator.join(values)}")
    except ValueError as error:
        assert str(error).startswith(f"--sweep={name}=")
        return
    with flagsaver.flagsaver():
        setattr(flags.FLAGS, name, suggest(optuna.create_study().ask()))  # which checks its bounds


def test_many_classes(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(40, 3, 3)).repeat(5, 1).repeat(5, 2)
    idx.write(tmp_path / "train-images-idx3-ubyte.gz", images)
    idx.write(tmp_path / "train-labels-idx1-ubyte.gz", np.zeros(40))
    options = [f"--dataset={tmp_path}", f"--output_dir={tmp_path}", "--batch_size=20", "--epochs=30"]
    code, output = run(launch("mirrored", 2, "-m", "tfpar.recipes.many_classes", *options))
    assert code == 0 and "among 40 classes" in output, output
    scores = keras.saving.load_model(tmp_path / "model.keras")(images[..., None])
    assert np.mean(np.argmax(scores, 1) == np.arange(40)) > 0.9


def test_tfds_without_a_network_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setattr("urllib.request.getproxies", dict)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        urls = {f"http://127.0.0.1:{closed.getsockname()[1]}/a.zip": types.SimpleNamespace(filename="a.zip")}
        with pytest.raises(ValueError, match=r"127\.0\.0\.1 cannot be reached.*TFDS_DATA_DIR"):
            tfds._require_network(types.SimpleNamespace(name="a", url_infos=urls, code_path="a.py"), tmp_path)


def test_a_mistake_gets_a_message_and_no_traceback():
    code, output = run([sys.executable, *FIT, "--model=resnet81"])
    assert code == 1 and output.startswith("Error: There is no model 'resnet81'. Did you mean resnet18")
    assert len(output.splitlines()) == 1


def test_the_sample_is_small_and_the_rate_follows_the_batch():
    assert sum(path.stat().st_size for path in (Path(idx.__file__).parent / "data").glob("*.gz")) < 3e6
    (data, small, *_), (_, large, *_) = prepare(batch_size=32), prepare(batch_size=512)
    assert (len(data.class_names), data.channels, small.image_size) == (10, 1, 28)
    assert large.learning_rate == pytest.approx(4 * small.learning_rate)
    assert isinstance(optimizing.make_optimizer(prepare(batch_size=2048)[1], None, 10), keras.optimizers.Lamb)


@pytest.mark.parametrize(
    ("begun", "given", "expected"),
    [
        (None, {}, (18, True)),
        ({"epochs": 9, "flip": False}, {}, (9, False)),
        ({"epochs": 12, "flip": True}, {}, (12, True)),
        ({"epochs": 3, "flip": True}, {"epochs": 3}, (3, True)),
        ({"epochs": 3, "flip": False}, {"epochs": 3}, (3, False)),
    ],
)
def test_a_run_keeps_the_defaults_that_it_was_begun_with(tmp_path, begun, given, expected):
    if begun:
        (tmp_path / "run.json").write_text(json.dumps({"format": 1} | begun))
    flags.FLAGS.mark_as_parsed()
    with flagsaver.flagsaver(output_dir=str(tmp_path), **given):
        chosen = resolve("fashion-mnist", 28, 60_000)
    assert (chosen.epochs, chosen.flip) == expected


@pytest.fixture
def many_small_images(tmp_path):
    """Enough for the defaults that have changed."""
    (folder := tmp_path / "shapes").mkdir()
    for split, count in ("train", 20_000), ("t10k", 10):
        idx.write(folder / f"{split}-images-idx3-ubyte.gz", np.zeros((count, 8, 8)))
        idx.write(folder / f"{split}-labels-idx1-ubyte.gz", np.arange(count) % 2)
    return folder


@pytest.mark.parametrize(("name", "expected"), [("bf99486", (12, True, "global")), ("d163c56", (9, False, "local"))])
def test_a_run_of_an_earlier_commit_resumes_with_its_own_settings(name, expected, many_small_images, tmp_path, capsys):
    """That commit's recipe wrote the file, for a data set in a folder whose path is replaced by DATASET."""
    text = (OLD_RUNS / f"{name}.json").read_text().replace("DATASET", str(many_small_images.resolve()))
    (folder := tmp_path / "run").mkdir()
    (folder / "run.json").write_text(text)
    for values in {}, {"dataset": many_small_images, "epochs": expected[0]}:
        _, chosen, _, opened = prepare(output_dir=folder, **values)
        assert (chosen.epochs, chosen.flip, chosen.batch_norm) == expected and opened._resumed
        assert "only its settings are compared" in capsys.readouterr().out
    with pytest.raises(ValueError, match=rf"different run \(flip was {expected[1]}, and is now"):
        prepare(output_dir=folder, flip=not expected[1])
    with pytest.raises(ValueError, match=r"different run \(dataset was"):  # without digests, it cannot move
        prepare(output_dir=folder, dataset=shutil.copytree(many_small_images, tmp_path / "copy"))
    assert (folder / "run.json").read_text() == text


def test_the_default_folder_keeps_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, chosen, *_ = prepare(precision="float32")
    assert results.Run("fit", chosen, data, None).folder == Path("runs/fashion_mnist_sample-small_cnn-2c92a9")


def test_a_resumed_run_needs_no_flag_but_its_folder(begun, tmp_path, monkeypatch):
    weights = timm_weights(tmp_path / "a.safetensors", 0.07)  # which doubles the default rate, but only once
    folder = tmp_path / "tuned"
    monkeypatch.setattr(defaults, "_fastest_precision", lambda: "mixed_bfloat16")
    first = prepare(dataset=begun["dataset"], output_dir=folder, pretrained=weights, seed=3, batch_norm="local")[1]
    monkeypatch.setattr(defaults, "_fastest_precision", lambda: "float32")  # on another machine
    assert prepare(output_dir=folder)[1] == prepare(output_dir=folder, precision="auto")[1] == first
    with flagsaver.flagsaver():
        command._parse(["recipe", f"--flagfile={folder}/flags.txt"])
        assert prepare(output_dir=folder)[1] == first
    for name, value in ("seed", 0), ("batch_norm", "global"), ("precision", "float32"), ("model", "small_cnn"):
        with pytest.raises(ValueError, match=rf"different run \({name} was .*, and is now {value!r}\)"):
            prepare(output_dir=folder, **{name: value})
    with pytest.raises(ValueError, match=r"different run \(pretrained was '', and is now"):
        prepare(**begun, pretrained=weights)


@pytest.mark.parametrize(
    ("text", "message"), [("[]", "other results"), ('{"epo', "other results"), ('{"format": 2}', "format was 2")]
)
def test_a_folder_with_another_kind_of_run_json_is_refused(begun, text, message):
    (begun["output_dir"] / "run.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        prepare(**begun)


def test_split_folders_are_used_and_must_agree(tmp_path):
    photos(tmp_path / "Train")
    photos(tmp_path / "val", count=3)
    data = prepare(dataset=tmp_path)[0]
    assert all("val" in Path(path).parts for path in data.test.batches.paths) and len(data.test.batches.paths) == 6
    assert len({*data.train.batches.paths, *data.validation.batches.paths}) == 48 > len(data.train.batches.paths)
    photos(tmp_path / "test", ["light", "other"], 2)
    with pytest.raises(ValueError, match=r"Only in test: \['other'\]. Only in train: \['=dark'\]"):
        prepare(dataset=tmp_path)
    with pytest.raises(ValueError, match="only one class"):
        prepare(dataset=photos(tmp_path / "one", ["light"]))
    with pytest.raises(ValueError, match=r"Did you mean .*Train"):
        prepare(dataset=tmp_path / "Trian")


@given(st.integers(0, 51), st.booleans())
def test_a_cut_off_idx_file_is_named(tmp_path_factory, length, zipped):
    path = tmp_path_factory.mktemp("idx") / "train-images-idx3-ubyte.gz"
    idx.write(path, np.arange(36).reshape(4, 3, 3))
    path.write_bytes(path.read_bytes() if zipped else gzip.decompress(path.read_bytes()))
    np.testing.assert_array_equal(idx.read(path).ravel(), np.arange(36))
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"ubyte\.gz is .*cut off"):
        idx.read(path)


@pytest.mark.parametrize("first", ["", "# größe\r\n"])
def test_a_flag_file_as_windows_saves_it(tmp_path, first):
    (tmp_path / "flags.txt").write_bytes(f"\ufeff{first}--epochs=3 \r\n\r\n--noflip".encode())
    with flagsaver.flagsaver():
        assert command._parse(["recipe", f"--flagfile={tmp_path}/flags.txt"]) == ["recipe"]
        chosen = resolve("photos", None, 100)
    assert (chosen.epochs, chosen.flip) == (3, False)


def test_one_and_three_workers_end_with_the_same_weights_under_strong_augmentation(tmp_path):
    options = [f"--dataset={photos(tmp_path / 'photos')}", "--augment=strong", "--epochs=1", "--batch_size=10"]
    options += ["--precision=float32", "--learning_rate=1e-4"]
    for name, program in ("one", [sys.executable, *FIT]), ("three", launch("multiworker", 3, *FIT)):
        code, output = run([*program, *options, f"--output_dir={tmp_path / name}"])
        assert code == 0 and "Warning" not in output, output
    one, three = (keras.saving.load_model(tmp_path / name / "model.keras") for name in ("one", "three"))
    for found, expected in zip(three.get_weights(), one.get_weights(), strict=True):
        assert np.mean(np.abs(found - expected)) < 1e-6 * max(1, np.abs(expected).mean())

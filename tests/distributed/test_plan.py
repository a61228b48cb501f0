import json
import types

import keras
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from PIL import Image
from processes import run

from tfpar.cli import main
from tfpar.diagnostics import capacities, footprint, model_files, plans, scaling
from tfpar.diagnostics.footprint import Samples
from tfpar.errors import SetupError


def test_the_command(tmp_path):
    stack = [*(layers.Dense(16, "tanh") for _ in range(12)), layers.BatchNormalization()]
    model = keras.Sequential([keras.Input((None, 16)), *stack])
    model.compile("adam", "mse")
    model.save(tmp_path / "$a b$.keras")
    command = "tfpar plan '$a b$.keras' --batch-size 8 --lengths 512 --device T4 --step-ms 2 --json > plan.json"
    code, output = run(["sh", "-c", command], cwd=tmp_path, timeout=240)
    assert (code, output) == (0, "")
    result = json.loads((tmp_path / "plan.json").read_text())
    plain, size = result["memory"]["plain"], 4 * (model.count_params() - 2 * 16)  # without the moving statistics
    assert plain["gradients"] == size < plain["weights"] and plain["optimizer"] == pytest.approx(2 * size, abs=100)
    assert plain["activations"] > 12 * 8 * 512 * 16 * 4  # the backward pass needs each layer's output
    assert plain["largest_batch"] < result["memory"]["recompute"]["largest_batch"]
    curve = next(each for each in result["scaling"] if each["link"] == "10 GbE")
    assert (curve["workers"][0], curve["workers"][-1], curve["step_seconds"][0]) == (1, 512, pytest.approx(0.002))
    sending = scaling.LINKS["10 GbE"].seconds(scaling.METHODS[0], 2, size)
    waiting = 2 * 2 * scaling.LINKS["10 GbE"].latency + 3 * scaling.HOST_WAIT  # BatchNorm's two, and the gradients'
    assert curve["step_seconds"][1] == pytest.approx(0.002 + sending + waiting)
    text = plans.as_text(result)
    assert 'batch_norm="local" would remove 2' in result["advice"] and result["advice"] in text
    assert all(words in text for words in ("predictions", "parameter server", "NVLink", "stop paying", "in 16.0 GB"))
    assert Image.open(tmp_path / "plan.png").format == "PNG"


def test_a_file_that_would_run_code_is_not_loaded(tmp_path):
    keras.Sequential([keras.Input((1,)), layers.Lambda(lambda x: x)]).save(tmp_path / "code.keras")
    with pytest.raises(SetupError, match=r"safe mode.*Lambda"):
        model_files.load(str(tmp_path / "code.keras"))


@pytest.mark.parametrize(
    ("name", "message"), [("resnet5", "mean ResNet50"), ("a.h5", "only format"), ("b.keras", "complete")]
)
def test_other_models_that_are_refused(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for each in "a.h5", "b.keras":
        (tmp_path / each).write_bytes(b"PK")
    with pytest.raises(SetupError, match=message):
        model_files.load(name)


def test_examples_follow_the_inputs():
    inputs = {"image": keras.Input((None, None, 3), name="image"), "ids": keras.Input((4,), dtype="int32", name="ids")}
    model = keras.Model(inputs, {name: layers.Identity()(each) for name, each in inputs.items()})
    example = model_files.example(model, [5, 6])
    assert (example["image"].shape, example["ids"].dtype) == ((1, 5, 6, 3), "int32")
    with pytest.raises(SetupError, match="--lengths"):
        model_files.example(model, [])


def test_device_sizes(capsys):
    assert [*map(capacities.parse, ["h100", "24", "24 GB", "512MiB"])] == [80e9, 24e9, 24e9, 2**29]
    with pytest.raises(SystemExit):
        main.main(["plan", "x", "--batch-size", "1", "--device", "large"])
    assert "H100" in capsys.readouterr().err


def test_a_ring_keeps_paying_where_a_parameter_server_stops():
    link = scaling.Link(latency=0.0, bandwidth=100.0)
    ring, server = (scaling.predict("", link, method, 10, [1] * 10, lambda _: 1.0) for method in scaling.METHODS)
    assert ring.step_seconds[:3] == pytest.approx([1, 1.1, 1.15]) and ring.pays_up_to == 512
    assert server.step_seconds[:3] == pytest.approx([1, 1.4, 1.8]) and server.pays_up_to == 32


@given(st.integers(2, 64), st.floats(1e-6, 1e-2), st.floats(1e6, 1e9))
def test_a_link_is_recovered_from_its_ring(workers, latency, bandwidth):
    empty, full = (scaling.Link(latency, bandwidth).seconds(scaling.METHODS[0], workers, size) for size in (0, 1e9))
    link = scaling.Link.from_ring(workers, empty, 1e9, full, 1.0)
    assert (link.latency, link.bandwidth) == pytest.approx((latency, bandwidth))


def test_samples_go_on_at_their_last_slope():
    samples = Samples([1, 4, 8], [100, 100, 140])
    assert (samples.at(6), samples.at(18), samples.most_rows_within(245), samples.most_rows_within(9)) == (
        120,
        240,
        18,
        0,
    )


def test_a_slow_machine_still_finds_how_activations_grow(monkeypatch):
    model = keras.Sequential([keras.Input((99,)), layers.Dense(100)])
    ran = []

    def peak(rows):  # the update's scratch space hides the activations of up to 300 rows
        return max(100_000 + rows, 40_000 + 200 * rows)

    def added_by(step, _):
        step()
        return peak(ran[-1])

    monkeypatch.setattr(footprint.Bench, "_runner", lambda *_, **__: lambda rows, _: ran.append(rows))
    monkeypatch.setattr(footprint.memory, "added_by", added_by)
    monkeypatch.setattr(footprint, "time", types.SimpleNamespace(perf_counter=lambda: sum(ran) / 150))
    step = footprint.Bench(model, None).footprint(4096).step
    assert max(ran) < 4096 and step.at(4096) == pytest.approx(peak(4096))

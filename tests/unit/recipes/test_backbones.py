"""The networks of `--model`, and what `--pretrained` loads without keras-hub."""

import json
import sys

import keras
import numpy as np
import pytest
import safetensors.numpy
from keras import layers
from tfpar.recipes.classifier import backbones, networks

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3)).astype("float32")


def features_of(backbone, pixels=PIXELS):
    images = keras.Input(pixels.shape[1:])
    return keras.Model(images, backbone.features(images))(pixels)


@pytest.mark.parametrize(
    ("name", "parameters"), [("resnet18", 11_176_512), ("resnet50", 23_508_032), ("MobileNetV2", 2_223_872)]
)
def test_models_have_their_published_size(name, parameters):
    model = keras.Model(images := keras.Input((96, 96, 1)), networks.untrained(images, name))
    assert sum(np.prod(weight.shape) for weight in model.trainable_weights) == parameters


@pytest.mark.slow
def test_timm_weights_load_from_a_file_or_folder_and_others_are_refused(tmp_path):
    source = keras.Model(images := keras.Input((32, 32, 3)), networks.resnet(images, "resnet18", is_pretrained=True))
    tensors, generator = {"fc.bias": np.zeros(9, "float32")}, np.random.default_rng(0)
    for layer in source.layers:
        for name, weight in zip(("weight", "bias", "running_mean", "running_var"), layer.weights, strict=False):
            weight.assign(weight if weight.ndim == 4 else generator.uniform(0.5, 1, weight.shape))
            tensors[f"{layer.name}.{name}"] = np.transpose(weight, (3, 2, 0, 1) if weight.ndim == 4 else None).copy()
    safetensors.numpy.save_file(tensors, file := tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18"}))
    np.testing.assert_allclose(features_of(backbones.find(str(tmp_path), "")), source(PIXELS), rtol=1e-5)
    with pytest.raises(ValueError, match=r"does not fit resnet50: it has no fitting layer1\.0\.conv1\.weight"):
        features_of(backbones.find(str(file), "resnet50"))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match="cannot be loaded"):
        backbones.find(str(file), "")


@pytest.mark.parametrize("name", ["VGG16", "MobileNet", "DenseNet121", "EfficientNetB0"])
def test_an_application_gets_its_own_preprocessing(name, monkeypatch):
    monkeypatch.setattr(networks, "size_of", lambda _: 32)
    monkeypatch.setattr(
        networks, "application", lambda *_: keras.Sequential([keras.Input((32, 32, 3)), layers.Flatten()])
    )
    expected = networks.preprocessing_of(name)(PIXELS.copy()).reshape(2, -1)
    np.testing.assert_allclose(features_of(backbones.find("imagenet", name)), expected, atol=1e-4)


@pytest.mark.slow
def test_an_application_loads_a_weights_file(tmp_path):
    source = keras.applications.MobileNet((32, 32, 3), include_top=False, weights=None, pooling="avg")
    source.layers[-3].beta.assign(np.arange(1024) / 1024)
    source.save_weights(file := str(tmp_path / "a.weights.h5"))
    backbone = backbones.find(file, "MobileNet")
    np.testing.assert_allclose(features_of(backbone), source(PIXELS / 127.5 - 1), atol=1e-5)
    assert backbone.size_near(999) == 224


@pytest.mark.parametrize("channels", [1, 3])
def test_a_saved_model_loses_its_head_and_keeps_its_size(tmp_path, channels):
    body = [keras.Input((32, 32, channels)), layers.Conv2D(2, 3), layers.Flatten(), layers.Dense(5)]
    keras.Sequential([*body, layers.Dense(7), layers.Softmax()]).save(tmp_path / "model.keras")
    backbone, grey = backbones.find(str(tmp_path), ""), PIXELS[..., :1]
    expected = keras.Sequential(body)(grey.repeat(channels, -1))
    for pixels in grey, grey.repeat(3, -1):
        np.testing.assert_allclose(features_of(backbone, pixels), expected, atol=0.1)
    with pytest.raises(ValueError, match="takes only 32"):
        features_of(backbone, PIXELS[:, :16, :16])


@pytest.mark.parametrize(
    ("source", "model", "message"),
    [
        ("runs/gone/model.keras", "", "There is no file"),
        ("imagenet", "small_cnn", "no ImageNet weights"),
        ("resnet_50_imagenet", "", "needs tfpar's `pretrained` extra"),
    ],
)
def test_what_cannot_be_loaded(source, model, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    with pytest.raises(ValueError, match=message):
        backbones.find(source, model)

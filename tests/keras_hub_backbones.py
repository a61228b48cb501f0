"""`--pretrained` on real models that keras-hub loads. tools/test_oldest_keras runs this file; the suite does not."""

import json
import shutil
import sys

import huggingface_hub
import keras
import numpy as np
import pytest
from processes import launch, run
from test_recipes import FIT, photos
from tfpar.recipes.classifier import backbones

PIXELS = (np.arange(2 * 28 * 28 * 3).reshape(2, 28, 28, 3) * 7 % 256).astype("float32")


def features_of(backbone, pixels):
    images = keras.Input(pixels.shape[1:])
    return keras.Model(images, backbone.features(images))(pixels).numpy()


def test_our_resnet_equals_keras_hubs_and_a_preset_folder_loads(tmp_path):
    import keras_hub

    name, pixels = "timm/resnet18.a1_in1k", PIXELS.repeat(2, 1).repeat(2, 2)
    keras_hub.models.ImageClassifier.from_preset(f"hf://{name}").save_to_preset(tmp_path)
    ours, theirs = backbones.find(name, ""), backbones.find(str(tmp_path), "")
    assert (ours.model, theirs.model) == ("resnet18", "resnet")
    assert theirs.learning_rate == pytest.approx(ours.learning_rate)
    np.testing.assert_allclose(features_of(ours, pixels), features_of(theirs, pixels), atol=1e-3)


def test_dinov2_gets_its_own_preprocessing_and_sizes():
    backbone = backbones.find("facebook/dinov2-small", "")
    assert [backbone.size_near(each) for each in (96, 999)] == [98, 224]
    np.testing.assert_allclose(backbone._offset, [-0.485 / 0.229, -0.456 / 0.224, -0.406 / 0.225])
    with pytest.raises(ValueError, match="takes multiples of 14"):
        features_of(backbone, PIXELS[:, :20, :20])


def test_a_model_that_keras_hub_cannot_convert_is_refused(tmp_path):
    shutil.copy(huggingface_hub.hf_hub_download("microsoft/resnet-50", "config.json"), tmp_path)
    with pytest.raises(ValueError, match=r"cannot be loaded: KerasHub has no converter .* `'resnet'`"):
        backbones.find(str(tmp_path), "")


def test_dinov2_is_fine_tuned_on_two_workers_and_its_saved_model_is_the_one_that_was_scored(tmp_path):
    options = [f"--dataset={photos(tmp_path / 'photos')}", "--pretrained=facebook/dinov2-small", "--image_size=28"]
    code, output = run(launch("multiworker", 2, *FIT, *options, "--epochs=1", f"--output_dir={tmp_path}/run"), 300)
    assert code == 0 and "Warning" not in output, output
    model = keras.saving.load_model(tmp_path / "run/model.keras")
    positions = [each for each in model.weights if "position_embeddings" in each.name]
    pretrained = backbones.find("facebook/dinov2-small", "").features(images := keras.Input((28, 28, 3)))
    for found, expected in zip(
        positions, (w for w in keras.Model(images, pretrained).weights if "position_" in w.name), strict=True
    ):
        np.testing.assert_array_equal(found, expected)
    options = [options[0], f"--pretrained={tmp_path}/run/model.keras", "--freeze", f"--output_dir={tmp_path}/again"]
    code, output = run([sys.executable, *FIT, *options], 300)
    assert code == 0 and json.loads((tmp_path / "again/metrics.json").read_text())["test_accuracy"] == 1, output

"""The settings that suit the data and the backbone, where no flag gives them."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from absl import flags
from tfpar.recipes.classifier.backbones import Backbone
from tfpar.recipes.classifier.networks import is_application
from tfpar.recipes.classifier.settings import IMPLIED, NAMES, Settings

_SYMBOLS = ("mnist", "svhn", "digit", "omniglot")
_LARGE_BATCH = 2048
_FEW, _MANY = 2000, 20_000  # images
_RATE_FACTORS = {"adamw": 1, "muon": 1.5, "lamb": 4}


@dataclasses.dataclass(frozen=True)
class Facts:
    """What the defaults need to know of a data set."""

    name: str
    native_size: int | None  # None for photos
    count: int
    labels: np.ndarray  # of the training images, or of a sample of them

    @property
    def is_like_imagenet(self) -> bool:
        return self.native_size is None and self.count >= 100_000

    @property
    def is_tiny(self) -> bool:
        return self.native_size is not None and self.native_size <= 28


def resolve(given: Mapping[str, Any], data: Facts, backbone: Backbone | None) -> Settings:
    """The `given` settings, and defaults for the rest."""
    name, count, is_multi_label = Path(data.name).name.lower(), data.count, data.labels.ndim == 2
    found = {each: flags.FLAGS[each].default for each in NAMES} | IMPLIED
    found |= {
        "pretrained": "",
        "batch_size": 256 if data.is_like_imagenet else 128 if count >= _MANY else 64 if count >= _FEW else 32,
        "optimizer": "adamw",
        "flip": "fashion" in name or not any(word in name for word in _SYMBOLS),
        "shift": 0.04 if data.is_tiny else 0.1,
        "erase": 0.25 if given.get("augment") == "strong" else 0.0,
        "label_smoothing": 0.0 if is_multi_label else 0.1,  # it would outweigh a rare one of several labels
        "balance": not is_multi_label and _is_uneven(data.labels),
        "validation_fraction": 0.05 if count >= _FEW else 0.1,
        "precision": _fastest_precision(),
    }
    if backbone:
        found |= {"model": backbone.model, "interpolation": "bicubic"}
        found |= _for_a_head(backbone) if given.get("freeze") else _for_fine_tuning(given, data, backbone)
    else:
        found |= _from_scratch(given.get("model"), data)
    batch_size = given.get("batch_size", found["batch_size"])
    found["optimizer"] = given.get("optimizer", "lamb" if batch_size >= _LARGE_BATCH else found["optimizer"])
    # Adam's gradient noise falls with the square root of the batch, and its rate may rise as much.
    rate = found["learning_rate"] * math.sqrt(batch_size / 128) * _RATE_FACTORS[found["optimizer"]]
    settings = Settings(**found | {"learning_rate": round(rate, 6)} | dict(given) | {"dataset": data.name})
    if (settings.freeze or settings.freeze_batch_norm) and not backbone:
        raise ValueError("There is nothing to freeze in a model that starts from scratch. Pass --pretrained.")
    if settings.freeze and settings.augment != "none":
        raise ValueError("--freeze computes each image's features once, so it cannot augment. Leave out --augment.")
    if settings.balance and is_multi_label:
        raise ValueError("--balance is for images with one label each. With several, each class is learned by itself.")
    return settings


def _from_scratch(model: str | None, data: Facts) -> dict[str, object]:
    is_like_mnist = data.is_tiny and data.count >= _MANY
    model = model or ("resnet50" if data.is_like_imagenet else "wide_cnn" if is_like_mnist else "small_cnn")
    if model.endswith("_cnn"):
        size = min(data.native_size or 64, 64)
    else:
        size = max(data.native_size or 224, 96 if is_application(model) else 0)
    return {
        "model": model,
        "image_size": size,
        "epochs": 90 if data.is_like_imagenet else 18 if is_like_mnist else 12 if data.is_tiny else 30,
        "learning_rate": 4e-3 if model.endswith("_cnn") else 2e-3,
    } | ({"optimizer": "muon", "erase": 0.5, "weight_decay": 0.1} if model == "wide_cnn" else {})


def _for_fine_tuning(given: Mapping[str, Any], data: Facts, backbone: Backbone) -> dict[str, object]:
    """The fewer the images, the less the backbone may change."""
    epochs = 10 if data.count < _FEW else 2 if backbone.is_transformer else 5
    return {
        "image_size": backbone.size_near(max(96, 3.5 * data.native_size) if data.native_size else math.inf),
        "epochs": epochs,
        "learning_rate": backbone.learning_rate * min(1.0, max(0.3, math.sqrt(data.count / 8000))),
        "freeze_batch_norm": data.count < _FEW,
        "layer_decay": 0.1,
        "ema": True,
        "patience": max(5, given.get("epochs", epochs) // 3),
    }


def _for_a_head(backbone: Backbone) -> dict[str, object]:
    return {"image_size": backbone.size_near(math.inf), "augment": "none", "epochs": 20, "learning_rate": 5e-4}


def _is_uneven(labels: np.ndarray) -> bool:
    _, counts = np.unique(labels, return_counts=True)
    return bool(counts.max() >= 2 * counts.min())


def _fastest_precision() -> str:
    if gpus := tf.config.get_visible_devices("GPU"):
        capability = tf.config.experimental.get_device_details(gpus[0]).get("compute_capability", (0, 0))
        return "mixed_bfloat16" if capability >= (8, 0) else "mixed_float16" if capability >= (7, 0) else "float32"
    cpu = Path("/proc/cpuinfo")
    return "mixed_bfloat16" if cpu.exists() and "avx512_bf16" in cpu.read_text() else "float32"

"""The training recipes' flags, and their defaults for each kind of data."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import tensorflow as tf
from absl import flags
from tfpar.recipes import locations

import tfpar

flags.DEFINE_string("dataset", None, "An image folder, an IDX folder or a TFDS name. Default: a Fashion-MNIST sample.")
flags.DEFINE_string("model", None, "small_cnn, resnet18, resnet50, or a keras.applications name.")
flags.DEFINE_string("pretrained", None, "timm ResNet weights: a Hugging Face name, or a .safetensors file.")
flags.DEFINE_string("output_dir", None, "A folder or URL for the results. Default: one in runs/ named after the flags.")
flags.DEFINE_integer("epochs", None, "Passes over the training images.", lower_bound=1)
flags.DEFINE_integer("image_size", None, "Height and width that images are resized to.", lower_bound=8)
flags.DEFINE_integer("batch_size", None, "The global batch, whatever the number of workers.", lower_bound=1)
flags.DEFINE_float("learning_rate", None, "The peak rate. By default it follows the batch size.", lower_bound=0)
flags.DEFINE_enum("optimizer", None, ["adamw", "lamb"], "By default lamb from a batch of 2048, else adamw.")
flags.DEFINE_float("weight_decay", 0.05, "Decoupled, on kernels only.", lower_bound=0)
flags.DEFINE_float("label_smoothing", 0.1, "The share of each label spread over all classes.", 0, 1)
flags.DEFINE_float("warmup", 0.15, "The share of the steps in which the rate rises, before its cosine decay.", 0, 0.99)
flags.DEFINE_boolean("flip", None, "Mirrors half of the training images. Default: by the data; never for digits.")
flags.DEFINE_float("shift", None, "Moves training images by up to this share of their size.", 0, 0.5)
flags.DEFINE_float(
    "validation_fraction", 0.05, "Held out of the training images, if there is no such split.", 0.001, 0.5
)
flags.DEFINE_enum("precision", "auto", ["auto", "float32", "mixed_float16", "mixed_bfloat16"], "For training.")
flags.DEFINE_enum("batch_norm", "global", ["global", "local"], "Statistics of the whole batch, or of each share.")
flags.DEFINE_integer("checkpoint_every", None, "Steps between checkpoints. Default: a minute.", lower_bound=1)
flags.DEFINE_integer("seed", 0, "For weights, splits, order and augmentation.", 0, 2**31 - 1)

_SYMBOLS = ("mnist", "svhn", "digit", "omniglot")
_LARGE_BATCH = 2048


@dataclasses.dataclass(frozen=True)
class Settings:
    """With the contents of the data and of the pretrained weights, everything that decides a run's result."""

    dataset: str
    model: str
    pretrained: str
    epochs: int
    image_size: int
    batch_size: int
    learning_rate: float
    optimizer: str
    weight_decay: float
    label_smoothing: float
    warmup: float
    flip: bool
    shift: float
    validation_fraction: float
    precision: str
    seed: int
    batch_norm: str


def resolve(dataset: str, native_size: int | None, count: int) -> Settings:
    """The flags, with defaults for `count` images of `native_size` pixels (None for photos)."""
    given = {field.name: flags.FLAGS[field.name].value for field in dataclasses.fields(Settings)}
    pretrained = given["pretrained"] or ""
    large = native_size is None and count >= 100_000  # like ImageNet
    guess = "resnet50" if "resnet50" in pretrained or (large and not pretrained) else "resnet18"
    model = given["model"] or (guess if pretrained or large else "small_cnn")
    batch_size = given["batch_size"] or (256 if large else 128 if count >= 20_000 else 64 if count >= 2000 else 32)
    optimizer = given["optimizer"] or ("lamb" if batch_size >= _LARGE_BATCH else "adamw")
    base_rate = (1e-3 if pretrained else 4e-3 if model == "small_cnn" else 2e-3) * (4 if optimizer == "lamb" else 1)
    name = Path(dataset).name.lower()
    defaults = {
        "model": model,
        "pretrained": pretrained,
        "epochs": 5 if pretrained else 90 if large else 12 if native_size and native_size <= 28 else 30,
        "image_size": _image_size(model, pretrained, native_size),
        "batch_size": batch_size,
        # Adam's gradient noise falls with the square root of the batch, and its rate may rise as much.
        "learning_rate": round(base_rate * math.sqrt(batch_size / 128), 6),
        "optimizer": optimizer,
        "flip": "fashion" in name or not any(word in name for word in _SYMBOLS),
        "shift": 0.04 if native_size and native_size <= 28 else 0.1,
    }
    if native_size and native_size <= 28 and count >= 20_000 and not pretrained and not _was_begun_with(defaults):
        defaults |= {"epochs": 9, "flip": False}  # too short a run to overfit, so flips would only slow learning
    chosen = defaults | {name: value for name, value in given.items() if value is not None}
    precision = _fastest_precision() if given["precision"] == "auto" else given["precision"]
    return Settings(**chosen | {"dataset": dataset, "precision": precision})


def _was_begun_with(defaults: dict[str, Any]) -> bool:
    """Whether --output_dir holds a run with these epochs and flips, or the flags' own, which it then keeps."""
    job, folder = tfpar.init(), flags.FLAGS.output_dir
    earlier = job.broadcast(read_json(locations.as_path(folder) / "run.json") if folder and job.is_chief else None)
    unset = [name for name in ("epochs", "flip") if flags.FLAGS[name].value is None]
    return earlier is not None and all(earlier.get(name) == defaults[name] for name in unset)


def read_json(path: Path) -> Any:
    """None if the file is missing or torn. Any other error is raised."""
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, json.JSONDecodeError, UnicodeError):
        return None


def _image_size(model: str, pretrained: str, native_size: int | None) -> int:
    if model == "small_cnn":
        return min(native_size or 64, 64)
    if native_size is None:
        return 224
    return native_size if model in ("resnet18", "resnet50") and not pretrained else max(native_size, 96)


def _fastest_precision() -> str:
    if gpus := tf.config.get_visible_devices("GPU"):
        capability = tf.config.experimental.get_device_details(gpus[0]).get("compute_capability", (0, 0))
        return "mixed_bfloat16" if capability >= (8, 0) else "mixed_float16" if capability >= (7, 0) else "float32"
    cpu = Path("/proc/cpuinfo")
    return "mixed_bfloat16" if cpu.exists() and "avx512_bf16" in cpu.read_text() else "float32"

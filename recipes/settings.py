"""The training recipes' settings: from the flags, else from the run's own run.json, else defaults for the data."""

import dataclasses
import math
from collections.abc import Mapping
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
flags.DEFINE_float("label_smoothing", 0.1, "The fraction of each label spread over all classes.", 0, 1)
flags.DEFINE_float("warmup", 0.15, "The fraction of the steps in which the rate rises, before it decays.", 0, 0.99)
flags.DEFINE_boolean("flip", None, "Mirrors half of the training images. Default: by the data; never for digits.")
flags.DEFINE_float("shift", None, "Moves training images by up to this fraction of their size.", 0, 0.5)
flags.DEFINE_float("validation_fraction", 0.05, "Held out of training, if there is no such split.", 0.001, 0.5)
flags.DEFINE_enum("precision", "auto", ["auto", "float32", "mixed_float16", "mixed_bfloat16"], "For training.")
flags.DEFINE_enum("batch_norm", "global", ["global", "local"], "Statistics of the global batch, or of each shard.")
flags.DEFINE_integer("checkpoint_every", None, "Steps between checkpoints. Default: a minute.", lower_bound=1)
flags.DEFINE_integer("seed", 0, "For weights, splits, order and augmentation.", 0, 2**31 - 1)

FORMAT = 1  # of run.json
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


NAMES = tuple(field.name for field in dataclasses.fields(Settings))


def requested() -> dict[str, object]:
    """The settings that flags give. If --output_dir holds a run, all others are that run's own."""
    given = {name: flags.FLAGS[name].value for name in NAMES if _is_given(flags.FLAGS[name])}
    if not flags.FLAGS.output_dir:  # the default folder is named after the settings, so its run has the same ones
        return given
    job, folder = tfpar.init(), locations.as_path(flags.FLAGS.output_dir)
    stored = job.broadcast(read_run(folder) if job.is_chief else None)
    if stored is None:
        return given
    comparable = {name: value for name, value in given.items() if name != "dataset"}  # its path is not resolved yet
    if problem := difference(stored, {"format": FORMAT} | comparable):
        raise refusal(folder, problem)
    return {name: stored[name] for name in NAMES if name in stored} | given


def resolve(given: Mapping[str, Any], dataset: str, native_size: int | None, count: int) -> Settings:
    """The `given` settings, with defaults for `count` images of `native_size` pixels (None for photos)."""
    pretrained, name = given.get("pretrained", ""), Path(dataset).name.lower()
    large = native_size is None and count >= 100_000  # like ImageNet
    tiny = native_size is not None and native_size <= 28
    brief = tiny and count >= 20_000 and not pretrained  # too short a run to overfit, so flips would only slow learning
    guess = "resnet50" if "resnet50" in pretrained or (large and not pretrained) else "resnet18"
    model = given.get("model") or (guess if pretrained or large else "small_cnn")
    batch_size = given.get("batch_size", 256 if large else 128 if count >= 20_000 else 64 if count >= 2000 else 32)
    optimizer = given.get("optimizer", "lamb" if batch_size >= _LARGE_BATCH else "adamw")
    base_rate = (1e-3 if pretrained else 4e-3 if model == "small_cnn" else 2e-3) * (4 if optimizer == "lamb" else 1)
    defaults = {name: flags.FLAGS[name].default for name in NAMES} | {
        "pretrained": pretrained,
        "epochs": 5 if pretrained else 90 if large else 9 if brief else 12 if tiny else 30,
        "image_size": _image_size(model, pretrained, native_size),
        "batch_size": batch_size,
        # Adam's gradient noise falls with the square root of the batch, and its rate may rise as much.
        "learning_rate": round(base_rate * math.sqrt(batch_size / 128), 6),
        "optimizer": optimizer,
        "flip": not brief and ("fashion" in name or not any(word in name for word in _SYMBOLS)),
        "shift": 0.04 if tiny else 0.1,
        "precision": _fastest_precision(),
    }
    return Settings(**{**defaults, **given, "dataset": dataset, "model": model})


def read_run(folder: Path) -> dict[str, object] | None:
    """The folder's run.json, migrated. This is all that the recipes know of older files."""
    stored = locations.read_json(folder / "run.json")
    # A file from before --batch_norm has no such key, and one from before the digests has no contents.
    return None if stored is None else {"batch_norm": "global", "contents": {}} | stored


def difference(stored: Mapping[str, object], now: Mapping[str, object]) -> str | None:
    """What to say of a stored run that differs from `now`. Files may move if the run has digests of their contents."""
    for name, value in now.items():
        may_move = name in ("dataset", "pretrained") and stored["contents"] and stored.get(name) and value
        if stored.get(name) != value and not may_move:
            return f"holds a different run ({name} was {stored.get(name)!r}, and is now {value!r})"
    return None


def refusal(folder: Path, problem: str) -> ValueError:
    return ValueError(f"{folder} {problem}, and is left as it is. Pass another --output_dir.")


def _is_given(flag: flags.Flag) -> bool:
    """--precision=auto leaves the choice open, so a resumed run keeps its precision on any machine."""
    return not flag.using_default_value and flag.value is not None and (flag.name, flag.value) != ("precision", "auto")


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

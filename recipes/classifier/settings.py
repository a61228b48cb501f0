"""The training recipes' settings: from the flags, else from the run's own run.json, else defaults for the data."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from absl import flags
from tfpar.recipes import locations

import tfpar

flags.DEFINE_string("dataset", None, "An image folder, a CSV or Parquet file of labels, an IDX folder or a TFDS name.")
flags.DEFINE_string("image_root", "", "For a label file: where its paths start. Default: its own folder.")
flags.DEFINE_string("file_column", "", "For a label file: the column of image files. By default it is recognised.")
flags.DEFINE_string("label_column", "", "For a label file: the column of labels, or columns of 0 and 1 as a,b,c.")
flags.DEFINE_string("label_separator", "auto", "For a label file: the characters between the labels in a cell.")
flags.DEFINE_string("model", None, "small_cnn, wide_cnn, resnet18, resnet50, or a keras.applications name.")
flags.DEFINE_string(
    "pretrained", None, "A Hugging Face name, a keras-hub preset, imagenet, or a weights or .keras file."
)
flags.DEFINE_boolean("freeze", False, "Trains only a new head, on features that are computed once.")
flags.DEFINE_boolean("freeze_batch_norm", None, "Keeps the pretrained BatchNorm layers. Default: for few images.")
flags.DEFINE_string("output_dir", None, "A folder or URL for the results. Default: one in runs/ named after the flags.")
flags.DEFINE_integer("epochs", None, "Passes over the training images. A finished run takes more.", lower_bound=1)
flags.DEFINE_integer("patience", None, "Stops after this many epochs without a new best; 0 never does.", lower_bound=0)
flags.DEFINE_integer("image_size", None, "Height and width that images are resized to.", lower_bound=8)
flags.DEFINE_enum("interpolation", None, ["bilinear", "bicubic"], "For resizing. By default bicubic if pretrained.")
flags.DEFINE_integer("batch_size", None, "The global batch, whatever the number of workers.", lower_bound=1)
flags.DEFINE_float("learning_rate", None, "The peak rate. By default it follows the batch size.", lower_bound=0)
flags.DEFINE_float("layer_decay", None, "The first layer's learning rate, as a fraction of the last one's.", 1e-6, 1)
flags.DEFINE_boolean("ema", None, "Validates and keeps a moving average of the weights. Default: if fine-tuning.")
flags.DEFINE_enum("optimizer", None, ["adamw", "lamb", "muon"], "By default it suits the model and the batch size.")
flags.DEFINE_float("weight_decay", 0.05, "Decoupled, on kernels only.", lower_bound=0)
flags.DEFINE_float("label_smoothing", 0.1, "The fraction of each label spread over all classes.", 0, 1)
flags.DEFINE_boolean("balance", None, "Makes all classes count alike. Default: if one has twice the images of another.")
flags.DEFINE_float("warmup", 0.15, "The fraction of the steps in which the rate rises, before it decays.", 0, 0.99)
flags.DEFINE_enum(
    "augment", None, ["none", "basic", "strong"], "basic flips and shifts; strong crops, distorts, mixes."
)
flags.DEFINE_boolean("flip", None, "Mirrors half of the training images. Default: by the data; never for digits.")
flags.DEFINE_float("shift", None, "With basic, moves images by up to this fraction of their size.", 0, 0.5)
flags.DEFINE_float("erase", None, "The fraction of the training images in which a box is painted over.", 0, 1)
flags.DEFINE_float("validation_fraction", 0.05, "Held out of training, if there is no such split.", 0.001, 0.5)
flags.DEFINE_enum("precision", "auto", ["auto", "float32", "mixed_float16", "mixed_bfloat16"], "For training.")
flags.DEFINE_enum("batch_norm", "global", ["global", "local"], "Statistics of the global batch, or of each shard.")
flags.DEFINE_integer("checkpoint_every", None, "Steps between checkpoints. Default: a minute.", lower_bound=1)
flags.DEFINE_integer("seed", 0, "For weights, splits, order and augmentation.", 0, 2**31 - 1)

FORMAT = 1  # of run.json


@dataclasses.dataclass(frozen=True)
class Settings:
    """With the contents of the data and of the pretrained weights, everything that decides a run's result.

    run.json leaves out a setting that has the value given here.
    """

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
    batch_norm: str = "global"
    augment: str = "basic"
    erase: float = 0.0
    interpolation: str = "bilinear"
    freeze: bool = False
    freeze_batch_norm: bool = False
    layer_decay: float = 1.0
    ema: bool = False
    patience: int = 0
    balance: bool = False
    image_root: str = ""
    file_column: str = ""
    label_column: str = ""
    label_separator: str = "auto"


NAMES = tuple(field.name for field in dataclasses.fields(Settings))
IMPLIED = {each.name: each.default for each in dataclasses.fields(Settings) if each.default is not dataclasses.MISSING}
_PATHS = ("dataset", "pretrained", "image_root")


def requested() -> dict[str, object]:
    """The settings that flags give. If --output_dir holds a run, all others are that run's own."""
    given = {name: flags.FLAGS[name].value for name in NAMES if _is_given(flags.FLAGS[name])}
    if not flags.FLAGS.output_dir:  # the default folder is named after the settings, so its run has the same ones
        return given
    job, folder = tfpar.init(), locations.as_path(flags.FLAGS.output_dir)
    stored = job.broadcast(read_run(folder) if job.is_chief else None)
    if stored is None:
        return given
    # The data set's path is not resolved yet, and the epochs depend on whether the run has finished.
    comparable = {name: value for name, value in given.items() if name not in ("dataset", "epochs")}
    if problem := difference(stored, {"format": FORMAT} | comparable):
        raise refusal(folder, problem)
    return {name: stored[name] for name in NAMES if name in stored} | given


def read_run(folder: Path) -> dict[str, object] | None:
    """The folder's run.json, with all that it leaves out."""
    stored = locations.read_json(folder / "run.json")
    return None if stored is None else IMPLIED | {"contents": {}} | stored


def as_stored(run: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in run.items() if name not in IMPLIED or value != IMPLIED[name]}


def difference(stored: Mapping[str, object], now: Mapping[str, object]) -> str | None:
    """What to say of a stored run that differs from `now`. Files may move if the run has digests of their contents."""
    for name, value in now.items():
        may_move = name in _PATHS and stored["contents"] and stored.get(name) and value
        if stored.get(name) != value and not may_move:
            return f"holds a different run ({name} was {stored.get(name)!r}, and is now {value!r})"
    return None


def refusal(folder: Path, problem: str) -> ValueError:
    return ValueError(f"{folder} {problem}, and is left as it is. Pass another --output_dir.")


def _is_given(flag: flags.Flag) -> bool:
    """--precision=auto leaves the choice open, so a resumed run keeps its precision on any machine."""
    return not flag.using_default_value and flag.value is not None and (flag.name, flag.value) != ("precision", "auto")

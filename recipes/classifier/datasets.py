"""Finds what `--dataset` names, and makes training, validation and test pipelines of it."""

import dataclasses
import difflib
import functools
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image
from tfpar.recipes import idx, locations
from tfpar.recipes.classifier import augmentation, defaults
from tfpar.recipes.classifier.backbones import Backbone
from tfpar.recipes.classifier.settings import Settings

import tfpar
from tfpar.data import ImageFolder, Pipeline

SAMPLE = "fashion_mnist_sample"
_FASHION = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}  # by a folder's name
_SPLITS |= dict.fromkeys(("val", "valid", "validation"), "validation")
_SAMPLED_LABELS = 50_000  # of a TFDS data set, whose images must be read to get at them
Resolve = Callable[[int | None, int, np.ndarray], Settings]  # takes the last three of `defaults.Facts`


@dataclasses.dataclass(frozen=True)
class Split:
    batches: Pipeline  # of (images, labels), with pixels from 0 to 255
    labels: np.ndarray  # in unshuffled order. For training on TFDS, only the first ones.

    def pictures(self, indices: np.ndarray, size: int) -> list[tuple[str, np.ndarray]]:
        """The name and pixels of some images of an unshuffled split."""
        if not len(indices):
            return []
        if isinstance(self.batches, ImageFolder):
            chosen = self.batches.subset(indices).with_options(image_size=size, cache=None, crop=True)
            names = [path.removeprefix(f"{chosen.root}/") for path in chosen.paths]
            return list(zip(names, np.concatenate([images for images, _ in chosen]), strict=True))
        wanted, every = set(indices), (image for images, _ in self.batches for image in images.numpy())
        found = {
            index: image.copy() for index, image in zip(range(max(wanted) + 1), every, strict=False) if index in wanted
        }
        return [(f"image {index}", found[index]) for index in indices]


@dataclasses.dataclass(frozen=True)
class Data:
    """Only `train` is shuffled and augmented."""

    train: Split
    validation: Split
    test: Split
    class_names: list[str]
    channels: int

    @property
    def is_multi_label(self) -> bool:
        return self.train.labels.ndim == 2

    def digests(self) -> dict[str, str]:
        """The digest of each split's images and labels, under the name to use in an error."""
        splits = {"training": self.train, "validation": self.validation, "test": self.test}
        return {f"{name} images or labels": split.batches.digest() for name, split in splits.items()}


def load(given: Mapping[str, object], backbone: Backbone | None) -> tuple[Data, Settings]:
    """The data that the `given` settings name, and those settings with the defaults that suit it."""
    name = str(given.get("dataset") or SAMPLE)
    path = Path(idx.__file__).with_name("data") if name == SAMPLE else locations.as_path(name)
    is_folder, is_file = path.is_dir(), path.is_file()
    if locations.is_url(name) and not (is_folder or is_file):
        raise ValueError(f"There is nothing in {name}. Check the URL and the credentials.")
    name = str(path.resolve()) if name != SAMPLE and (is_folder or is_file) else name

    def resolve(native_size: int | None, count: int, labels: np.ndarray) -> Settings:
        return defaults.resolve(given, defaults.Facts(name, native_size, count, labels), backbone)

    if is_file:
        data, chosen = _from_files(_in_table(path, given), resolve)
    elif is_folder:
        data, chosen = _from_idx(name, path, resolve) if idx.find(path) else _from_files(_in_folders(path), resolve)
    else:
        data, chosen = _from_tfds(name, resolve)
    if len(data.class_names) < 2:
        raise ValueError(f"{name} has only one class, {data.class_names}. A classifier needs at least two.")
    return data, chosen


def _from_idx(name: str, folder: Path, resolve: Resolve) -> tuple[Data, Settings]:
    (images, labels), test = idx.load(folder, "train"), idx.load(folder, "test")
    _require_in_training(set(labels.tolist()), {"test": set(test[1].tolist())})
    chosen = resolve(max(images.shape[1:3]), len(images), labels)
    order = np.random.default_rng(chosen.seed).permutation(len(images))
    held_out, kept = np.split(order, [max(1, round(chosen.validation_fraction * len(images)))])
    count = int(labels.max()) + 1 if len(np.unique(labels)) > 1 else 1
    names = _FASHION if "fashion" in name.lower() and count == 10 else [str(label) for label in range(count)]
    arrays = {"train": (images[kept], labels[kept]), "validation": (images[held_out], labels[held_out]), "test": test}
    splits = (Split(_resized(each, chosen, _options(chosen, use, count)), each[1]) for use, each in arrays.items())
    return Data(*splits, names, images.shape[-1]), chosen


def _from_tfds(name: str, resolve: Resolve) -> tuple[Data, Settings]:
    is_path = name.startswith(("/", ".", "~")) or name.endswith((".csv", ".parquet"))
    if is_path or Path(name).exists() or ("/" in name and Path(name).parent.is_dir()):
        parent = Path(name).expanduser().parent
        close = difflib.get_close_matches(name, [*map(str, parent.iterdir())] if parent.is_dir() else [])
        raise ValueError(f"{name} is no folder or file. " + (f"Did you mean {close[0]}?" if close else "Check it."))
    builder = tfpar.data.prepare_tfds(name)
    import tensorflow_datasets as tfds

    info = builder.info
    image, label = (info.features[key] for key in info.supervised_keys[:2]) if info.supervised_keys else (None, None)
    if not hasattr(label, "names") or len(getattr(image, "shape", ())) != 3 or "train" not in info.splits:
        raise ValueError(f"{name} is not an image-classification data set with a train split. Choose another.")
    assert image is not None and label is not None

    def labels_of(split: str, most: int = -1) -> np.ndarray:
        examples = builder.as_dataset(split, decoders={info.supervised_keys[0]: tfds.decode.SkipDecoding()})
        labels = examples.take(most).map(lambda example: example[info.supervised_keys[1]])
        return np.concatenate(list(labels.batch(1024)))

    size, sample = info.splits["train"].num_examples, labels_of("train", _SAMPLED_LABELS)
    chosen = resolve(image.shape[0] if (image.shape[0] or 999) <= 128 else None, size, sample)
    held = max(1, round(chosen.validation_fraction * size))
    others = [split for split in ("validation", "test") if split in info.splits]
    if "imagenet" in name:  # its test labels are not public
        others = others[:1]
    spare = [f"train[{index * held}:{(index + 1) * held}]" for index in range(2 - len(others))]
    splits = []
    for use, split in zip(
        ("train", "validation", "test"), [f"train[{len(spare) * held}:]", *spare, *others], strict=True
    ):
        batches = _resized(name, chosen, _options(chosen, use, label.num_classes) | {"split": split})
        splits.append(Split(batches, sample if use == "train" and not chosen.freeze else labels_of(split)))
    return Data(*splits, list(label.names), image.shape[-1] or 3), chosen


def _in_folders(folder: Path) -> dict[str, ImageFolder]:
    splits = {_SPLITS[each.name.lower()]: each for each in folder.iterdir() if each.name.lower() in _SPLITS}
    splits = splits if "train" in splits else {"train": folder}
    found = {split: tfpar.data.image_folder(path) for split, path in splits.items()}
    names = found["train"].class_names
    _require_in_training(set(names), {split: set(each.class_names) for split, each in found.items()})
    lacking = (split for split, each in found.items() if each.class_names != names)
    return found | {split: tfpar.data.image_folder(splits[split], class_names=names) for split in lacking}


def _in_table(file: Path, given: Mapping[str, object]) -> dict[str, ImageFolder]:
    options = {name: given[name] for name in ("image_root", "file_column") if given.get(name)}
    if given.get("label_column"):
        options["label_column"] = str(given["label_column"]).split(",")
    if given.get("label_separator", "auto") != "auto":
        options["label_separator"] = given["label_separator"]
    read = functools.partial(tfpar.data.image_table, file, **options)
    train = read()
    found = {split: train if split == "train" else read(split=split) for split in train.split_names}
    used = {split: each.labels.nonzero()[1] if each.labels.ndim == 2 else each.labels for split, each in found.items()}
    classes = {split: {train.class_names[index] for index in np.unique(each)} for split, each in used.items()}
    _require_in_training(classes["train"], classes)
    return found


def _from_files(found: dict[str, ImageFolder], resolve: Resolve) -> tuple[Data, Settings]:
    train, native_size = found["train"], _common_size(found["train"].paths)
    chosen = resolve(native_size, len(train.paths), train.labels)
    others = [found[split] for split in ("validation", "test") if split in found]
    while len(others) < 2:  # a lone validation split serves as the test set
        train, held_out = train.split(0.1 if not others else chosen.validation_fraction, chosen.seed)
        others.insert(0, held_out)
    splits = []
    for use, images in zip(("train", "validation", "test"), (train, *others), strict=True):
        is_cropped = use == "train" and chosen.augment == "strong" and not native_size
        size = round(1.15 * chosen.image_size) if is_cropped else chosen.image_size  # so that crops stay sharp
        options = _options(chosen, use, len(train.class_names)) | {"interpolation": chosen.interpolation}
        splits.append(Split(images.with_options(image_size=size, **options), images.labels))
    return Data(*splits, train.class_names, 3), chosen


def _options(chosen: Settings, use: str, classes: int) -> dict[str, object]:
    """Of a split's pipeline. Images that are read only once are not cached."""
    if use == "train" and not chosen.freeze:
        augment = augmentation.preset(chosen, classes)
        return {"batch_size": chosen.batch_size, "shuffle": True, "augment": augment, "seed": chosen.seed}
    batch_size = max(chosen.batch_size, 256 if chosen.image_size <= 64 else 32)
    return {"batch_size": batch_size, "shuffle": False, "cache": None if use == "test" or chosen.freeze else "auto"}


def _resized(source: object, chosen: Settings, options: Mapping[str, object]) -> Pipeline:
    size = chosen.image_size, chosen.image_size

    def resize(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if image.shape[:2] != size:
            image = tf.image.resize(image, size, chosen.interpolation, antialias=True)
            if chosen.interpolation == "bicubic":  # which overshoots
                image = tf.saturate_cast(tf.round(image), tf.uint8)
        return tf.cast(image, tf.float32), tf.cast(label, tf.int32)

    return tfpar.data.pipeline(source, preprocess=resize, **options)


def _common_size(paths: list[str]) -> int | None:
    """The size of small images that all have the same; None for photos."""
    sizes = set()
    for path in paths[:: max(1, len(paths) // 20)]:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            sizes.add(max(image.size))
    return max(8, *sizes) if len(sizes) == 1 and max(sizes) <= 128 else None


def _require_in_training(trained: set[str] | set[int], by_split: Mapping[str, set[str] | set[int]]) -> None:
    for split, names in by_split.items():
        if extra := sorted(names - trained):
            raise ValueError(
                f"The classes differ between train and {split}. Only in {split}: {extra}. Only in train: "
                f"{sorted(trained - names)}. Give each class some training images."
            )

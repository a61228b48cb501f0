"""Finds what `--dataset` names, and makes training, validation and test pipelines of it."""

import dataclasses
import difflib
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image
from tfpar.recipes import idx, locations, settings
from tfpar.recipes.settings import Settings

import tfpar

SAMPLE = "fashion_mnist_sample"
_FASHION = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}  # by a folder's name
_SPLITS |= dict.fromkeys(("val", "valid", "validation"), "validation")
_EVALUATION_BATCH = 256


@dataclasses.dataclass(frozen=True)
class Data:
    """Each pipeline gives (images, labels), with pixels from 0 to 255. Only `train` is shuffled."""

    train: tfpar.data.Pipeline
    validation: tfpar.data.Pipeline
    test: tfpar.data.Pipeline
    class_names: list[str]
    channels: int

    def digests(self) -> dict[str, str]:
        """The digest of each split's images and labels, under the name to use in an error."""
        splits = {"training": self.train, "validation": self.validation, "test": self.test}
        return {f"{name} images or labels": split.digest() for name, split in splits.items()}


def load(given: Mapping[str, object]) -> tuple[Data, Settings]:
    """The data that the `given` settings name, and those settings with the defaults that suit it."""
    name = str(given.get("dataset") or SAMPLE)
    folder = Path(__file__).parent / "data" if name == SAMPLE else locations.as_path(name)
    if locations.is_url(name) and not folder.is_dir():
        raise ValueError(f"There is nothing in {name}. Check the URL and the credentials.")
    if not folder.is_dir():
        data, chosen = _from_tfds(given, name)
    else:
        reader = _from_idx if idx.find(folder) else _from_images
        data, chosen = reader(given, name if name == SAMPLE else str(folder.resolve()), folder)
    if len(data.class_names) < 2:
        raise ValueError(f"{name} has only one class, {data.class_names}. A classifier needs at least two.")
    return data, chosen


def _from_idx(given: Mapping[str, object], name: str, folder: Path) -> tuple[Data, Settings]:
    (images, labels), test = idx.load(folder, "train"), idx.load(folder, "test")
    _require_same_classes({"train": np.unique(labels).tolist(), "test": np.unique(test[1]).tolist()})
    chosen = settings.resolve(given, name, max(images.shape[1:3]), len(images))
    order = np.random.default_rng(chosen.seed).permutation(len(images))
    held_out, kept = np.split(order, [max(1, round(chosen.validation_fraction * len(images)))])
    count = int(labels.max()) + 1 if len(np.unique(labels)) > 1 else 1
    names = _FASHION if "fashion" in name.lower() and count == 10 else [str(label) for label in range(count)]
    train = _pipeline(chosen, (images[kept], labels[kept]), True)
    validation = _pipeline(chosen, (images[held_out], labels[held_out]), False)
    return Data(train, validation, _pipeline(chosen, test, False), names, images.shape[-1]), chosen


def _from_tfds(given: Mapping[str, object], name: str) -> tuple[Data, Settings]:
    if name.startswith(("/", ".", "~")) or Path(name).exists() or ("/" in name and Path(name).parent.is_dir()):
        parent = Path(name).expanduser().parent
        folders = [str(each) for each in parent.iterdir() if each.is_dir()] if parent.is_dir() else []
        close = difflib.get_close_matches(name, folders)
        raise ValueError(f"{name} is not a folder. " + (f"Did you mean {close[0]}?" if close else "Check the path."))
    info = tfpar.data.prepare_tfds(name).info
    image, label = (info.features[key] for key in info.supervised_keys[:2]) if info.supervised_keys else (None, None)
    if not hasattr(label, "names") or len(getattr(image, "shape", ())) != 3 or "train" not in info.splits:
        raise ValueError(f"{name} is not an image-classification data set with a train split. Choose another.")
    assert image is not None and label is not None
    size = info.splits["train"].num_examples
    chosen = settings.resolve(given, name, image.shape[0] if (image.shape[0] or 999) <= 128 else None, size)
    held = max(1, round(chosen.validation_fraction * size))
    others = [split for split in ("validation", "test") if split in info.splits]
    if "imagenet" in name:  # its test labels are not public
        others = others[:1]
    spare = [f"train[{index * held}:{(index + 1) * held}]" for index in range(2 - len(others))]
    validation, test = (_pipeline(chosen, name, False, split=split) for split in spare + others)
    train = _pipeline(chosen, name, True, split=f"train[{len(spare) * held}:]")
    return Data(train, validation, test, list(label.names), image.shape[-1] or 3), chosen


def _from_images(given: Mapping[str, object], name: str, folder: Path) -> tuple[Data, Settings]:
    splits = {_SPLITS[each.name.lower()]: each for each in folder.iterdir() if each.name.lower() in _SPLITS}
    splits = splits if "train" in splits else {"train": folder}
    found = {split: tfpar.data.image_folder(path) for split, path in splits.items()}
    _require_same_classes({split: each.class_names for split, each in found.items()})
    chosen = settings.resolve(given, name, _common_size(found["train"].paths), len(found["train"].paths))
    size, batch_size = chosen.image_size, chosen.batch_size
    train = found.pop("train")
    others = [found[split] for split in ("validation", "test") if split in found]
    while len(others) < 2:  # a lone "val" folder serves as the test set
        train, held_out = train.split(0.1 if not others else chosen.validation_fraction, chosen.seed)
        others.insert(0, held_out)
    larger = max(batch_size, _EVALUATION_BATCH)
    validation, test = (each.with_options(image_size=size, batch_size=larger, shuffle=False) for each in others)
    train = train.with_options(image_size=size, batch_size=batch_size, augment=_augmenting(chosen), seed=chosen.seed)
    return Data(train, validation, test, train.class_names, 3), chosen


def _pipeline(chosen: Settings, source: object, training: bool, split: str = "train") -> tfpar.data.Pipeline:
    batch_size = chosen.batch_size if training else max(chosen.batch_size, _EVALUATION_BATCH)
    augment = _augmenting(chosen) if training else None
    resize = _resizing(chosen.image_size)
    return tfpar.data.pipeline(source, batch_size, resize, augment, shuffle=training, seed=chosen.seed, split=split)


def _resizing(size: int) -> Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]:
    def resize(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        fits = image.shape[:2] == (size, size)
        pixels = tf.cast(image, tf.float32) if fits else tf.image.resize(image, (size, size), antialias=True)
        return pixels, tf.cast(label, tf.int32)

    return resize


def _augmenting(chosen: Settings) -> Callable[..., tuple[tf.Tensor, tf.Tensor]]:
    """Random flips and shifts, different for each image but computed for a batch at once."""
    size, reach = chosen.image_size, round(chosen.shift * chosen.image_size)

    def augment(images: tf.Tensor, labels: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        count = tf.shape(images)[0]
        shift_seed, flip_seed = tf.unstack(tf.random.split(seed))
        offsets = tf.random.stateless_uniform([2, count, 1], shift_seed, -reach, reach + 1, tf.int32)
        rows, columns = tf.unstack(tf.clip_by_value(tf.range(size) + offsets, 0, size - 1))
        if chosen.flip:
            columns = tf.where(tf.random.stateless_uniform([count, 1], flip_seed) < 0.5, columns[:, ::-1], columns)
        moved = tf.gather(tf.gather(images, rows, axis=1, batch_dims=1), columns, axis=2, batch_dims=1)
        return tf.ensure_shape(moved, images.shape), labels

    return augment


def _common_size(paths: list[str]) -> int | None:
    """The size of small images that all have the same; None for photos."""
    sizes = set()
    for path in paths[:: max(1, len(paths) // 20)]:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            sizes.add(max(image.size))
    return max(8, *sizes) if len(sizes) == 1 and max(sizes) <= 128 else None


def _require_same_classes(by_split: Mapping[str, Sequence[str | int]]) -> None:
    for split, names in by_split.items():
        extra, missing = sorted(set(names) - set(by_split["train"])), sorted(set(by_split["train"]) - set(names))
        if extra or missing:
            raise ValueError(
                f"The classes differ between train and {split}. Only in {split}: {extra}. Only in train: "
                f"{missing}. Give both the same classes."
            )

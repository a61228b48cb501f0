"""`image_folder`: a pipeline over photos in class folders."""

import dataclasses
import hashlib
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import tensorflow as tf

from tfpar._digests import hashed
from tfpar.data.batch_shards import Batch
from tfpar.data.digests import file_digests
from tfpar.data.digests.contents import Contents, Digests
from tfpar.data.images import image_files
from tfpar.data.pipelines.pipeline import Cache, Pipeline
from tfpar.data.pipelines.records import Rows
from tfpar.options import require_count
from tfpar.storage import copies

MAX_PIXELS = 150_000_000
_CHUNK = 4096  # images


@dataclasses.dataclass(frozen=True)
class Listing:
    root: Path
    paths: list[Path]  # below the root
    labels: np.ndarray
    class_names: list[str]
    skipped: list[str]
    split_names: Sequence[str] = ()


class ImageFolder(Pipeline):
    """A `Pipeline` of `(images, labels)`, made by `image_folder` or `image_table`.

    Images are float32 RGB from 0 to 255.

    Attributes:
        class_names: The classes. A label is an index into this list.
        paths: The images' files, in unshuffled order.
        labels: The label of each of `paths`, as an int32 array. If an image can have several, each has a float32 row
            with a 0 or 1 for each class.
        split_names: Those of "train", "validation" and "test" that a table's split column has.
        skipped: The files that are left out because they cannot be read.
        root: The folder that holds the files. For a URL, it is the copy on this host.
    """

    _block = 16  # a call into Python for each image would cost a third as much as decoding it

    def __init__(
        self, listing: Listing, image_size: int | Sequence[int], crop: bool, interpolation: str, **options: Any
    ) -> None:
        if interpolation not in image_files.INTERPOLATIONS:
            raise ValueError(f"interpolation is {interpolation!r}. Choose one of {list(image_files.INTERPOLATIONS)}.")
        self.split_names, self._interpolation = list(listing.split_names), interpolation
        self.paths, self.labels = [str(listing.root / path) for path in listing.paths], listing.labels
        self.root, self.class_names, self.skipped = listing.root, listing.class_names, listing.skipped
        self._listing, self._shape = listing, (*_height_and_width(image_size), crop)
        self._options: dict[str, Any] = options | {
            "image_size": image_size,
            "crop": crop,
            "interpolation": interpolation,
        }
        self._names = [os.fsencode(image_files.normal(path.as_posix())) for path in listing.paths]
        # The names' checksums are a column so that workers with different files are found out.
        names = np.array([int.from_bytes(hashlib.sha256(name).digest()[:7]) for name in self._names], np.int64)
        super().__init__(Rows((np.arange(len(names)), self.labels, names)), preprocess=self._load, **options)

    def with_options(self, **options: Any) -> "ImageFolder":
        """Returns a pipeline over the same images with other options, without reading the folder again.

        Args:
            **options: New values for `image_size`, `batch_size`, `shuffle`, `augment`, `cache`, `seed`, `crop` or
                `interpolation`.
        """
        return ImageFolder(self._listing, **self._options | options)

    def split(self, fraction: float, seed: int = 0) -> tuple["ImageFolder", "ImageFolder"]:
        """Holds out a fraction of each class, for validation or testing.

        Args:
            fraction: How much to hold out, between 0 and 1. Each class keeps at least one image for training.
            seed: Decides which images are held out.

        Returns:
            The remaining images, and the held-out ones, which are neither shuffled nor augmented.
        """
        held_out = _stratified(self.labels, fraction, seed)
        kept, held = (self.subset(np.flatnonzero(each)) for each in (~held_out, held_out))
        return kept, held.with_options(shuffle=False, augment=None)

    def subset(self, indices: Sequence[int] | np.ndarray) -> "ImageFolder":
        """Returns a pipeline with the same options over some of the images.

        Args:
            indices: Their places in `paths`.
        """
        paths, labels = [self._listing.paths[index] for index in indices], self.labels[np.asarray(indices, int)]
        return ImageFolder(dataclasses.replace(self._listing, paths=paths, labels=labels), **self._options)

    def _load(self, indices: tf.Tensor, labels: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        images = tf.numpy_function(lambda own: np.stack([*map(self._read, own)]), [indices], tf.uint8, stateful=False)
        return tf.cast(tf.ensure_shape(images, [None, *self._shape[:2], 3]), tf.float32), labels

    def _read(self, index: int) -> np.ndarray:
        try:
            return image_files.read(Path(self.paths[index]), *self._shape, self._interpolation)
        except Exception as error:
            raise ValueError(f"{self.paths[index]!r} cannot be decoded ({error}). Replace or remove it.") from None

    def _of_examples(self, seen: Contents) -> Digests:
        files = file_digests.of_files([*map(os.fsencode, self.paths)])
        # Checkpoints have this digest without the default interpolation.
        reading = self._shape if self._interpolation == "bilinear" else (*self._shape, self._interpolation)
        return Digests(hashed((self._names, files, self.labels.tolist())), order="", functions=hashed(reading))

    def _cache_key(self) -> str:
        return hashed((self._of_examples(Contents()), PIL.__version__))


def image_folder(
    root: str | os.PathLike[str],
    image_size: int | Sequence[int] = 224,
    batch_size: int = 32,
    shuffle: bool = True,
    *,
    augment: Callable[..., Batch] | None = None,
    cache: Cache = "auto",
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str = "both",
    class_names: Sequence[str] | None = None,
    labelled: bool = True,
    crop: bool = False,
    interpolation: str = "bilinear",
    strict: bool = False,
    max_pixels: int = MAX_PIXELS,
) -> Any:
    """Builds an input pipeline over the images under `root`, which has one folder for each class.

    Args:
        root: A folder, or an s3:// or gs:// URL, whose images are copied to this host's disk.
        image_size: The size that every image is resized to: one number, or height and width.
        batch_size: The global batch.
        shuffle: Gives each pass a new order. `predict` ignores it.
        augment: Maps a batch's `(images, labels)`, anew in each pass. If it has a `seed` parameter, it gets a seed
            for stateless random ops. A Keras layer is applied to the images.
        cache: Where the resized images are kept: "memory", "disk" (the folder in `TFPAR_CACHE`), the path of
            another folder, None for nowhere, or "auto" for memory if they fit and else the disk.
        seed: Fixes order and augmentation. By default they follow from `keras.utils.set_random_seed`.
        validation_split: The fraction of each class to hold out, chosen by `seed` (0 if none is given).
        subset: With `validation_split`, "training" or "validation" returns only that one.
        class_names: The classes in the order of their labels. By default, the folders' names, sorted.
        labelled: False reads every image under `root`, in folders or not, with the label -1.
        crop: Cuts the centre out of each image instead of stretching it.
        interpolation: "bilinear", or "bicubic", which keeps enlarged images sharper.
        strict: Refuses unreadable images instead of leaving them out.
        max_pixels: A larger image counts as unreadable.

    Returns:
        An `ImageFolder`, or with `validation_split` the pair (training, validation). The validation images are
        neither shuffled nor augmented.

    Raises:
        ValueError: If `root` has no class folders or no readable images, or an option is invalid.
    """
    _height_and_width(image_size)
    if subset not in ("both", "training", "validation") or (subset != "both" and not validation_split):
        raise ValueError(f'subset is {subset!r}. Pass "training", "validation" or "both", with a validation_split.')
    root = _local_folder(root)
    found = image_files.by_class(root) if labelled else {"": list(image_files.files_under(root))}
    usable, skipped = image_files.sort_out([path for files in found.values() for path in files], max_pixels, strict)
    if not usable:
        cause = "".join(f" ({path}: {problem})" for path, problem in list(skipped.items())[:1])
        raise ValueError(f"{root} has no readable images{cause}. Check the path.")
    names = _class_names(root, found, usable | set(skipped), class_names) if labelled else []
    label_of = {name: label for label, name in enumerate(names)}
    labels = {path: label_of.get(name, -1) for name, files in found.items() for path in files if path in usable}
    paths = [path.relative_to(root) for path in labels]
    listing = Listing(root, paths, np.array([*labels.values()], np.int32), names, [*map(str, skipped)])
    options = {"batch_size": batch_size, "shuffle": shuffle, "augment": augment, "cache": cache, "seed": seed}
    images = ImageFolder(listing, image_size, crop, interpolation, **options)
    if not validation_split:
        return images
    training, validation = images.split(validation_split, seed or 0)
    return {"training": training, "validation": validation, "both": (training, validation)}[subset]


def image_chunks(
    root: str | os.PathLike[str],
    image_size: int | Sequence[int] = 224,
    batch_size: int = 32,
    *,
    augment: Callable[..., Batch] | None = None,
    crop: bool = False,
    interpolation: str = "bilinear",
    max_pixels: int = MAX_PIXELS,
) -> Iterator[ImageFolder]:
    """Yields the images under `root` a few thousand at a time, to predict on a folder of any size in fixed memory.

    Each chunk is an unshuffled, uncached `ImageFolder` whose labels are -1.

    Args:
        root: A folder with images at any depth, or an s3:// or gs:// URL.
        image_size: The size that every image is resized to: one number, or height and width.
        batch_size: The global batch.
        augment: Maps a batch's `(images, labels)`.
        crop: Cuts the centre out of each image instead of stretching it.
        interpolation: "bilinear" or "bicubic".
        max_pixels: A larger image counts as unreadable, and is left out with a warning.

    Raises:
        ValueError: If `root` is not a folder.
    """
    require_count("batch_size", batch_size)
    folder = _local_folder(root)
    files = image_files.files_under(folder)
    while chunk := list(itertools.islice(files, batch_size * math.ceil(_CHUNK / batch_size))):
        usable, skipped = image_files.sort_out(chunk, max_pixels, strict=False)
        if paths := [path.relative_to(folder) for path in chunk if path in usable]:
            listing = Listing(folder, paths, np.full(len(paths), -1, np.int32), [], [*map(str, skipped)])
            options = {"batch_size": batch_size, "shuffle": False, "augment": augment, "cache": None, "seed": 0}
            yield ImageFolder(listing, image_size, crop, interpolation, **options)


def _local_folder(root: str | os.PathLike[str]) -> Path:
    if not (folder := copies.local(root)).is_dir():
        raise ValueError(f"{root} is not a folder. Pass the folder that holds the images, or a folder for each class.")
    return folder


def _height_and_width(image_size: int | Sequence[int]) -> tuple[int, int]:
    sizes = tuple(image_size) if isinstance(image_size, Sequence) else (image_size, image_size)
    if len(sizes) != 2:
        raise ValueError(f"image_size is {image_size!r}. Pass one number, or height and width.")
    for size in sizes:
        require_count("image_size", size)
    return sizes[0], sizes[1]


def _stratified(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Which examples to hold out: `fraction` of each class, but never a class's last."""
    if not 0 < fraction < 1:
        raise ValueError(f"validation_split is {fraction}. Pass a fraction between 0 and 1.")
    if labels.ndim == 2:  # an image counts for its rarest class
        labels = np.where(labels.any(1), np.where(labels, labels.sum(0), np.inf).argmin(1), -1)
    held_out, generator = np.zeros(len(labels), bool), np.random.default_rng(seed)
    for label in np.unique(labels):
        members = generator.permutation(np.flatnonzero(labels == label))
        held_out[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
    if not held_out.any():
        raise ValueError("No class has two images, so none can be held out. Add images, or remove validation_split.")
    return held_out


def _class_names(root: Path, found: dict[str, list[Path]], images: set[Path], given: Sequence[str] | None) -> list[str]:
    names = [name for name, files in found.items() if not images.isdisjoint(files)]
    if given is None:
        if empty := sorted(found.keys() - set(names)):
            warnings.warn(f"These folders in {root} have no images, and are no classes: {empty}", stacklevel=3)
        return names
    given = [image_files.normal(name) for name in given]
    if unknown := [name for name in names if name not in given]:
        raise ValueError(f"{root} has classes that are not among {given}: {unknown}. Rename or remove those folders.")
    return given

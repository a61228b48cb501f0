"""TensorFlow Datasets by name, prepared once for all workers that share a file system."""

import difflib
import os
import re
import socket
import sys
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfpar.storage import locks

_PROBE_SECONDS = 5


def is_name(text: str) -> bool:
    """Whether `text` has the form name[/config][:version], and does not look like a path."""
    return bool(re.fullmatch(r"[a-z]\w*(/[\w.=-]+)?(:[\d.*]+)?", text, re.IGNORECASE)) and "tfrec" not in text.lower()


def load(name: str, split: str) -> tuple[tf.data.Dataset, Callable[[Any], Any], str, str, list[bytes]]:
    """A split's examples with their images still encoded, what finishes one, their name, split and files."""
    found = prepare_tfds(name)
    features, keys = found.info.features, found.info.supervised_keys
    library = sys.modules["tensorflow_datasets"]
    images = [key for key, feature in features.items() if isinstance(feature, library.features.Image)]
    try:
        dataset = found.as_dataset(split, decoders={key: library.decode.SkipDecoding() for key in images} or None)
    except (AssertionError, KeyError) as error:
        raise ValueError(f"{name} has no split {split!r} ({error}). It has {list(found.info.splits)}.") from None

    def decode(example: dict[str, Any]) -> Any:
        decoded = example | {key: features[key].decode_example(example[key]) for key in images}
        return decoded if keys is None else tf.nest.map_structure(decoded.__getitem__, keys)

    files = sorted(os.fsencode(path) for each in found.info.splits.values() for path in each.filepaths)
    return (
        dataset,
        decode,
        f"{found.info.full_name} {split} {found.info.dataset_size} {found.info.splits}",
        split,
        files,
    )


def prepare_tfds(name: str) -> Any:
    """The TFDS builder for `name`, with its files ready. Of the workers on a file system, one prepares them."""
    try:
        import tensorflow_datasets as library
    except ImportError as error:
        raise ValueError(
            f"{name!r} is no file or folder. If it is a TFDS data set, install tfpar with its `tfds` extra. ({error})"
        ) from None
    try:
        found = library.builder(name)
    except library.core.DatasetNotFoundError:
        known = library.list_builders(with_community_datasets=False)
        close = difflib.get_close_matches(name.lower(), known)
        hint = f"Did you mean {' or '.join(close)}?" if close else "Check the spelling."
        raise ValueError(f"{name!r} is no file, folder or TFDS data set. {hint}") from None
    if not found.is_prepared():
        root = Path(found.data_dir_root)
        root.mkdir(parents=True, exist_ok=True)
        with locks.holding(root / f".{found.name}.lock"):
            found = library.builder(name)  # another worker may have prepared it meanwhile
            if not found.is_prepared():
                _require_network(found, root)
                found.download_and_prepare()
    return found


def _require_network(found: Any, root: Path) -> None:
    """TFDS retries a download for minutes before it gives up."""
    listed = (found.url_infos if found.code_path else None) or {}  # None without a file of checksums
    wanted = [url for url, info in listed.items() if not _is_downloaded(root, info)]
    if not wanted:
        return
    url = urllib.parse.urlsplit(wanted[0])
    url = urllib.parse.urlsplit(urllib.request.getproxies().get(url.scheme) or wanted[0])
    try:
        socket.create_connection(
            (url.hostname, url.port or (80 if url.scheme == "http" else 443)), _PROBE_SECONDS
        ).close()
    except OSError as error:
        raise ValueError(
            f"The TFDS data set {found.name!r} is not in {root}, and {url.hostname} cannot be reached to download it "
            f"({error}). Prepare it on a machine with a network and copy it there, or set TFDS_DATA_DIR to a copy."
        ) from None


def _is_downloaded(root: Path, info: Any) -> bool:
    return bool(info.filename) and (root / "downloads" / "manual" / info.filename).exists()

"""TensorFlow Datasets by name, prepared once for all workers that share a file system."""

import difflib
import re
import socket
import urllib.parse
import urllib.request
from pathlib import Path
from typing import TYPE_CHECKING

from tfpar.storage import locks

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder

_PROBE_SECONDS = 5


def is_name(text: str) -> bool:
    """Whether `text` has the form name[/config][:version], and does not look like a path."""
    return bool(re.fullmatch(r"[a-z]\w*(/[\w.=-]+)?(:[\d.*]+)?", text, re.IGNORECASE)) and "tfrec" not in text.lower()


def prepare_tfds(name: str) -> "DatasetBuilder":
    """Downloads and prepares a TensorFlow Datasets (TFDS) data set, unless its files are there already.

    Of the workers on one file system, one does the work while the others wait. The files go to `TFDS_DATA_DIR`.

    Args:
        name: The data set, as `name[/config][:version]`, such as "mnist".

    Returns:
        Its TFDS builder, whose `info` lists the splits and features.

    Raises:
        ValueError: If the `tfds` extra is not installed, TFDS has no such name, or the download cannot be reached.
    """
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


def _require_network(found: "DatasetBuilder", root: Path) -> None:
    """TFDS retries a download for minutes before it gives up."""
    listed = (found.url_infos if found.code_path else None) or {}  # None without a file of checksums
    manual = root / "downloads" / "manual"
    wanted = [url for url, info in listed.items() if not (info.filename and (manual / info.filename).exists())]
    if not wanted:
        return
    url = urllib.parse.urlsplit(wanted[0])
    url = urllib.parse.urlsplit(urllib.request.getproxies().get(url.scheme) or wanted[0])
    port = url.port or (80 if url.scheme == "http" else 443)
    try:
        socket.create_connection((url.hostname, port), _PROBE_SECONDS).close()
    except OSError as error:
        raise ValueError(
            f"The TFDS data set {found.name!r} is not in {root}, and {url.hostname} cannot be reached to download it "
            f"({error}). Prepare it on a machine with a network and copy it there, or set TFDS_DATA_DIR to a copy."
        ) from None

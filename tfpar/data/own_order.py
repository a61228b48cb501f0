"""The order that a PyDataset keeps in its attributes, which its hooks may shuffle in another way after a restart."""

from typing import Any

import numpy as np

from tfpar.data.shares import checksum

_PROBED_ITEMS = 64


def collect(dataset: Any) -> dict[str, Any]:
    """Each permutation of indices, and the length and a checksum of every other array, list or table."""
    found: dict[str, Any] = {}
    for name, value in vars(dataset).items():
        value = np.asarray(value.index) if hasattr(value, "iloc") else value  # pandas moves the index with the rows
        if not isinstance(value, list | np.ndarray):
            continue
        if value is vars(dataset)[name] and _is_permutation(value):
            found[name] = np.array(value)
        elif getattr(value, "ndim", 1) and len(value):
            probed = value[:: -(-len(value) // _PROBED_ITEMS)]
            found[name] = len(value), checksum([each for each in probed if _is_plain(each)])
    return found


def restore(dataset: Any, saved: dict[str, Any]) -> bool:
    """Whether the order is the saved one now. Indices are put back only if all else is as it was."""
    now = collect(dataset)
    pairs = {name: (each, now[name]) for name, each in saved.items() if type(now.get(name)) is type(each)}
    # A list of another length is a log or a cache, and no order.
    if any(isinstance(old, tuple) and old[0] == new[0] and old != new for old, new in pairs.values()):
        return False
    for name, (old, new) in pairs.items():
        if isinstance(old, np.ndarray) and len(old) == len(new):
            getattr(dataset, name)[:] = old.tolist() if isinstance(getattr(dataset, name), list) else old
    return True


def _is_permutation(value: Any) -> bool:
    items = value if isinstance(value, list) else value[:1] if isinstance(value, np.ndarray) and value.ndim == 1 else []
    is_whole = len(items) > 0 and all(isinstance(each, int | np.integer) for each in items)
    return is_whole and np.array_equal(np.sort(value), np.arange(len(value)))


def _is_plain(item: Any) -> bool:
    return all(
        isinstance(each, str | bytes | int | float | np.ndarray | np.generic)
        for each in (item if isinstance(item, tuple) else [item])
    )

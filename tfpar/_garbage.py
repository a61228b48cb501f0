"""Keeps Python from searching for garbage, again and again, while many objects are made that stay."""

import contextlib
import gc
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """The block's objects go straight to the oldest generation, where only full collections look at them."""
    with without_collections():
        yield
        if not gc.get_freeze_count():  # what the program has frozen stays so
            gc.freeze()
            gc.unfreeze()


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name in ("keras", "tensorflow") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader.exec_module = importing()(spec.loader.exec_module)  # type: ignore[method-assign]
        return spec


def spare_imports() -> None:
    """Collections take a fifth of the time in which TensorFlow and Keras are imported."""
    if PathFinder in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)

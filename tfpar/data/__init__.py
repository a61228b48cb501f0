"""Input for `fit` and `Loop`."""

import importlib
from typing import TYPE_CHECKING

from tfpar.data.adapters.per_worker import PerWorker, per_worker
from tfpar.data.images.image_folder import ImageFolder, image_chunks, image_folder
from tfpar.data.pipelines.pipeline import Pipeline, pipeline
from tfpar.data.pipelines.tfds import prepare_tfds

if TYPE_CHECKING:  # it needs pandas, whose import would delay every job by half a second
    from tfpar.data.images.image_table import image_table

__all__ = [
    "ImageFolder",
    "PerWorker",
    "Pipeline",
    "image_chunks",
    "image_folder",
    "image_table",
    "per_worker",
    "pipeline",
    "prepare_tfds",
]


def __getattr__(name: str) -> object:
    if name != "image_table":
        raise AttributeError(f"module 'tfpar.data' has no attribute {name!r}")
    return importlib.import_module("tfpar.data.images.image_table").image_table

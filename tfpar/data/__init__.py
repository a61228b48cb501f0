"""Input for `fit` and `Loop`."""

from tfpar.data.adapters.per_worker import PerWorker, per_worker
from tfpar.data.images.image_folder import ImageFolder, image_chunks, image_folder
from tfpar.data.images.image_table import image_table
from tfpar.data.pipelines.pipeline import Pipeline, pipeline
from tfpar.data.pipelines.tfds import prepare_tfds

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

"""Input for `fit` and `Loop`."""

from tfpar.data.divided import PerWorker, per_worker
from tfpar.data.images import ImageFolder, image_folder
from tfpar.data.pipelines import Pipeline, pipeline
from tfpar.data.tfds import prepare_tfds

__all__ = ["ImageFolder", "PerWorker", "Pipeline", "image_folder", "per_worker", "pipeline", "prepare_tfds"]

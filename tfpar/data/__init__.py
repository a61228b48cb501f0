"""Input for `fit` and `Loop`."""

from tfpar.data.images import ImageFolder, image_folder
from tfpar.data.pipelines import Pipeline, pipeline
from tfpar.data.tfds import prepare_tfds

__all__ = ["ImageFolder", "Pipeline", "image_folder", "pipeline", "prepare_tfds"]

"""Example programs on the public interface. Importing them starts TensorFlow without its log lines."""

from tfpar._startup import import_tensorflow_quietly

import_tensorflow_quietly()

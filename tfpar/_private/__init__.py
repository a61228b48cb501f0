"""Every private name of Keras and TensorFlow that tfpar uses, each with its reason. Write `_private.name`.

tests/unit/project/test_private.py exercises each one, so an upgrade that moves a name fails there first.
"""

from tfpar._private.of_keras import *  # noqa: F403
from tfpar._private.of_tensorflow import *  # noqa: F403

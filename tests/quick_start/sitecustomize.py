"""On the path of every process that a test starts. It shortens TensorFlow's import and exit."""

import atexit
import gc
import sys
from importlib.machinery import PathFinder

gc.set_threshold(50_000)
atexit.register(gc.freeze)  # or Python searches all of TensorFlow for garbage as it ends
sys.modules["scipy.signal"] = None  # Keras imports it for audio, if it is there
# TensorFlow and Keras import JAX, if it is there. SciPy would stumble over a None in sys.modules.
_find = PathFinder.find_spec
PathFinder.find_spec = classmethod(
    lambda _, name, *args, **kwargs: None if name == "jax" else _find(name, *args, **kwargs)
)

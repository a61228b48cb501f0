"""On the path of every process that a test starts. It shortens TensorFlow's import and exit."""

import atexit
import gc
import sys

gc.set_threshold(50_000)
atexit.register(gc.freeze)  # or Python searches all of TensorFlow for garbage as it ends
sys.modules["scipy.signal"] = None  # Keras imports it for audio, if it is there

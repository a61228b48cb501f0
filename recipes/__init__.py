"""Example programs on the public interface. Importing them turns TensorFlow's log lines off."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

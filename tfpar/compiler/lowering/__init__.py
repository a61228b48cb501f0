"""Turns a replica's graph into TensorFlow's ops: XLA clusters, devices and kernels."""

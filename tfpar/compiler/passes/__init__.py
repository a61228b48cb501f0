"""Passes that take a graph and leave an equal one. `compiler/pipeline.py` has their order."""

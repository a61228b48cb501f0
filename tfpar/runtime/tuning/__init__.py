"""Measures a running step, and chooses how to compile it and how to shard its batch."""

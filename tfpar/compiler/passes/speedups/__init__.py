"""Rewrites patterns of ops in a replica's graph into equal ones that run faster. None needs a measurement."""

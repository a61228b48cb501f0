"""Runs a step on all replicas: traces it, compiles it, tunes it, and keeps its variables in sync."""

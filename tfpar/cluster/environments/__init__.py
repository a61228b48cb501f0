"""Reads a process's rank and peers from what its launcher has set."""

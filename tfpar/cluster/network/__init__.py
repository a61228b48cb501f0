"""Closes a job's ports to other hosts."""

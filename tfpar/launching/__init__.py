"""Runs a Python function as a job."""

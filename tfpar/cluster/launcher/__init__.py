"""Starts a job's workers, and watches over them."""

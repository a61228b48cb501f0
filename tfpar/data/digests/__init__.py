"""Tells whether two inputs hold the same data."""

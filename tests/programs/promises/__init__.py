"""Checks that run inside jobs, a module for each topic."""

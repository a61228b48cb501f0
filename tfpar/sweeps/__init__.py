"""Runs the trials of an Optuna study side by side, each as a job of its own."""

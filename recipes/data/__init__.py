"""Data that ships with the recipes."""

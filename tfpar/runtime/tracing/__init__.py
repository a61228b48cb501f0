"""Traces a step as it runs on one device."""

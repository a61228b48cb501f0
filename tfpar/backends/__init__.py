"""Devices and collectives, one module a backend."""

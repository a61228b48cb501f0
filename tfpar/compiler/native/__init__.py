"""Compiles a step for a CPU, with fixed shapes, to machine code that runs as one op. Start at `lowering.py`."""

"""The SPMD partitioner: turns one device's graph into the graph that every replica runs. Start at `placements.py`."""

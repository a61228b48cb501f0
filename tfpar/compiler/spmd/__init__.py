"""Turns one device's graph into the graph that every replica runs on its batch shard."""

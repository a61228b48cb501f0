"""A step's variables on all replicas: replicated, partial sums, or sharded."""

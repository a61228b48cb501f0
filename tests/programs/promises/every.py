"""All checks that run inside a job, by name: the function, and the fewest replicas and workers that it needs."""

from promises import base, batch_shards, bottlenecks, dali, edges, steps, verify, weight_shards, workers  # noqa: F401

ALL = base.CHECKS  # each module above adds its own

"""All checks that run inside a job, by name: the function, and the fewest replicas and workers that it needs."""

import bottlenecks  # noqa: F401 - each of these adds its own
import dali_promises  # noqa: F401
import edge_promises  # noqa: F401
import promises
import shard_promises  # noqa: F401
import share_promises  # noqa: F401
import step_promises  # noqa: F401
import verify_promises  # noqa: F401
import worker_promises  # noqa: F401

ALL = promises.CHECKS

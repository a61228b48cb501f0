"""Runs every case in one job, and saves each worker's outcomes in $RESULTS for the tests to judge."""

import os
import pickle
import sys
import time
import traceback
import warnings
from functools import partial
from pathlib import Path

import bottlenecks  # noqa: F401 - it adds checks
import loops
import methods
import parity
import promises
import shard_promises  # noqa: F401 - it adds checks
import share_promises  # noqa: F401 - it adds checks
import stand_in
import step_promises  # noqa: F401 - it adds checks
import worker_promises  # noqa: F401 - it adds checks

import tfpar

warnings.simplefilter("ignore")
stand_in.prepare_process()
job = tfpar.init()
cases = {name: partial(parity.outcome, name, tfpar.fit) for name in parity.CASES}
cases |= {name: partial(methods.outcome, name, tfpar.fit) for name in methods.CASES}
cases |= {name: partial(loops.outcome, name, distributed=True) for name in loops.CASES}
cases |= {
    name: partial(function, job)
    for name, (function, replicas, workers) in promises.CHECKS.items()
    if job.num_replicas >= replicas and job.num_workers >= workers
}
outcomes = {"job": (job.name, job.num_replicas)}
started = time.monotonic()
for name in sys.argv[1:] or cases:
    print(f"{time.monotonic() - started:.1f} s: {name}", flush=True)  # a job that times out shows where
    try:
        outcomes[name] = cases[name]()
    except BaseException:
        outcomes[name] = traceback.format_exc()
        print(name, outcomes[name])
Path(os.environ["RESULTS"], f"{job.rank}.pickle").write_bytes(pickle.dumps(outcomes))

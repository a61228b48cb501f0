"""Runs the named cases in one job, and saves each worker's outcomes in $RESULTS for the tests to judge."""

import faulthandler
import os
import pickle
import sys
import time
import traceback
import warnings
from functools import partial
from pathlib import Path

import added_ops
import keras
import loops
import methods
import parity
import stand_in
from promises import (
    every,
    gpu_faults,  # noqa: F401 - it adds to the checks of gpus
    gpus,
)

import tfpar

warnings.simplefilter("ignore")
added_ops.watch()
job = tfpar.init()
cases = {name: partial(parity.outcome, name, tfpar.fit) for name in parity.CASES}
cases |= {name: partial(methods.outcome, name, tfpar.fit) for name in methods.CASES}
cases |= {name: partial(loops.outcome, name, distributed=True) for name in loops.CASES}
cases |= {name: partial(function, job) for name, (function, *_) in every.ALL.items()}
cases |= {name: partial(function, job) for name, function in gpus.CHECKS.items()}
outcomes = {"job": (job.name, job.num_replicas), "keras": keras.__version__}
started, native = time.monotonic(), os.environ.get("TFPAR_NATIVE", "auto")
for name in sys.argv[1:]:
    print(f"{time.monotonic() - started:.1f} s: {name}", flush=True)  # a job that times out shows where
    faulthandler.dump_traceback_later(300)
    os.environ["TFPAR_NATIVE"] = "always" if name.endswith(stand_in.NATIVE) else native
    try:
        with stand_in.compiling_by_default(name.endswith(stand_in.COMPILED)):
            outcomes[name] = cases[name.removesuffix(stand_in.COMPILED).removesuffix(stand_in.NATIVE)]()
    except BaseException:
        outcomes[name] = traceback.format_exc()
        print(name, outcomes[name])
Path(os.environ["RESULTS"], f"{job.rank}.pickle").write_bytes(pickle.dumps(outcomes))

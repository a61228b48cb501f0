"""Plants each kind of bottleneck in a job, for the profile to name."""

import gc
import time

import tensorflow as tf
from keras import callbacks, layers
from parity import BATCH, batched, dense, table

import tfpar
from promises.base import check, everywhere_alike, shared_folder


def planted(job, bottleneck):
    """The report of a job in which one thing takes far longer than all else."""

    def pause(values, seconds=0.1):
        tf.numpy_function(lambda: time.sleep(seconds) or 0, [], tf.int64)
        return values

    class Slow(layers.Layer):
        def build(self, _):
            self.wide = self.add_weight(shape=(2**25 if bottleneck == "communication" else 1,), initializer="zeros")

        def call(self, x):
            is_slow = bottleneck == "compute" or (bottleneck == "straggler" and job.rank == 1)
            return (pause(x) if is_slow else x) + tf.reduce_sum(self.wide)

        def compute_output_shape(self, shape):
            return shape

    data = batched(*table(8 * BATCH))
    data = data.map(lambda *batch: pause(batch, 0.2)) if bottleneck == "input" else data
    hook = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: time.sleep(0.1 * job.is_chief))
    arguments = {"callbacks": [hook] * (bottleneck == "callbacks"), "verbose": 0, "profile": True, "xla": "off"}
    gc.disable()  # after many cases, a full collection stops one worker for longer than the planted pauses
    try:
        return tfpar.fit(dense(Slow()), data, **arguments).report
    finally:
        gc.enable()


@check()
def profile_names_what_was_planted(job):
    between_workers = ["communication", "straggler"] * (job.num_workers > 1)
    for bottleneck in "input", "compute", "callbacks", *between_workers:
        report = planted(job, bottleneck)
        assert report.bottleneck == bottleneck, f"planted {bottleneck}:\n{report}"
        assert (report.steps, report.examples, len(report.workers)) == (7, 7 * BATCH, job.num_workers)
        everywhere_alike(job, report.as_dict())
    assert not between_workers or "rank 1" in report.advice
    report.save(shared_folder("report"))
    job.barrier()
    assert len(list(shared_folder("report").glob("plugins/profile/*/*.xplane.pb"))) == job.num_workers

"""The core cases, in one job of two workers. tools/test_oldest_keras runs this file; the suite does not collect it."""

import os

import keras
import keras_cases
import pytest
from exactness import Job
from packaging.version import Version
from processes import launch

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = [
    # fit
    "arrays_with_validation_and_weights",
    "outputs_with_every_reduction",
    "clipping_decay_average_and_an_unused_weight",
    "fused_batch_norm",
    "built_by_its_first_step",
    "callbacks_that_steer",
    "evaluate_and_predict_match_keras",
    # Loop
    "decorated_step_with_metrics",
    "a_loop_shards_its_optimizer",
    # checkpoints
    "a_stored_checkpoint_of_two_workers_resumes_here",
    "a_sharded_run_goes_on_with_another_shard_after_a_crash",
    # sharded() and load(shard=True)
    "a_sharded_model_trains_and_is_saved_and_loaded",
    "layers_that_compute_as_they_save_and_load_are_sharded",
    "optimizers_that_copy_the_weights_are_sharded",
    "sharding_nothing_is_refused_and_sharded_weights_are_the_chiefs_and_are_freed",
]
JOB = Job("multiworker", 2, 2, launch("multiworker", 2), NAMES)


def test_the_tests_and_their_workers_have_the_oldest_keras():
    _, output, workers = JOB.result
    versions = [keras.__version__, *(each["keras"] for each in workers)]
    assert list(map(Version, versions)) == [Version(os.environ["OLDEST_KERAS"])] * 3, output[-6000:]


@pytest.mark.parametrize("name", NAMES)
def test_case(name):
    JOB.check(name)


def test_a_step_with_masks_and_dropout_is_partitioned():
    for name in "layers/Masking", "layers/Dropout":
        step = keras_cases.CASES[name]()
        step.partitioned().check(step.arrays, [keras_cases.ROWS - 2, 0, 2], 1e-4)

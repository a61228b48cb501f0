"""Jobs on the stand-in GPU of programs/stand_in_gpu/. on_gpus.py runs the same cases on real ones."""

import contextlib
import os
import signal
import sys

import pytest
import stand_in
from exactness import CASES, JOB_SECONDS, Job, compiled, each_name
from processes import PROGRAMS, Started, launch, run

from tfpar.cluster.launcher.probe import free_ports

pytestmark = [pytest.mark.timeout(JOB_SECONDS + 60), pytest.mark.filterwarnings("ignore")]
# They differ in how their data reaches a GPU, or in ops that a GPU's kernels want in the host's memory.
ON_FOUR = [
    "ragged_ids",
    "sparse_matrix",
    "loss_that_pairs_rows",
    "large_table_with_few_rows_used",
    "fused_batch_norm",
    "program_tabular_on_pandas",
    "ignored_class_in_less_memory",
    "gan_with_a_conditional_update_and_a_target_network",
]
ON_ONE = compiled(["large_table_with_few_rows_used"])
ON_TWO_MACHINES = [
    "filtered_dataset_and_a_map_that_mixes_rows",
    "generator_of_varying_shapes",
]
if os.environ.get("FULL"):
    ON_ONE = ON_FOUR = ON_TWO_MACHINES = CASES + compiled(CASES)
LINKS, ERROR = "each_link_carries_one_batch_shard_and_no_more_round_trips_than_keras", "on_nccl_an_error_ends_the_job"
GRADIENTS, COLLECTIVES = "convolutions_before_batch_norm_get_their_gradients", "every_collective_works_on_nccl"
RECIPE = "the_recipes_first_steps_equal_plain_keras"


def pods(*gpus, nccl=False):
    """As Kubeflow Trainer starts them. They share this host's GPUs, so each is shown twice its own."""
    variables = {"PET_NNODES": len(gpus), "PET_MASTER_ADDR": "localhost", "PET_MASTER_PORT": free_ports(1)[0] - 1}
    shown = [stand_in.environment(2 * count, nccl) for count in gpus]
    return [each | variables | {"PET_NODE_RANK": rank} for rank, each in enumerate(shown)]


JOBS = {
    "one GPU": Job(
        "single",
        1,
        1,
        [sys.executable],
        [
            *compiled([GRADIENTS, RECIPE, "a_step_with_dropout_is_one_launch_and_copies_nothing_back"]),
            "a_large_table_stays_on_the_gpu_under_determinism",
            *ON_ONE,
        ],
        lambda: [stand_in.environment(1)],
    ),
    "one process": Job(
        "mirrored",
        4,
        1,
        [sys.executable],
        [
            LINKS,
            "every_op_is_on_its_replicas_gpu_or_computes_an_index",
            "the_next_batch_shard_is_on_the_gpu_during_a_step",
            "batches_of_any_form_are_sent_ahead",
            "nccl_gets_only_its_own_types",
            COLLECTIVES,
            *compiled([RECIPE]),
            "local_batch_norm_is_the_same_with_xla",
            "batch_norm_trains_under_determinism",
            "a_replica_with_one_row_gives_no_nan",
            "recurrent_layers_are_partitioned",
            *ON_FOUR,
        ],
        lambda: [stand_in.environment(4, nccl=True)],
    ),
    "two of two GPUs": Job(
        "multiworker",
        4,
        2,
        [sys.executable],
        [
            *ON_TWO_MACHINES,
            "given_shares_apply_to_every_kind_of_input",
            "prints_summaries_and_assertions_may_differ_by_rank",
            "a_loop_shards_its_optimizer",
            ERROR,
        ],
        lambda: pods(2, 2),
    ),
    "two of two GPUs on NCCL": Job(
        "multiworker",
        4,
        2,
        [sys.executable],
        [
            COLLECTIVES,
            *compiled(["weights_are_sharded_over_nccl", "the_doctor_verifies_cudnn_xla_and_sharding"]),
            ERROR,
        ],
        lambda: pods(2, 2, nccl=True),
    ),
    "horovod": Job(
        "horovod", 2, 2, launch("horovod", 2), ["loss_that_pairs_rows", ERROR], lambda: [stand_in.environment(2)]
    ),
}


@pytest.mark.parametrize(("job", "name"), each_name(JOBS))
def test_case(job, name):
    JOBS[job].check(name)


def test_a_script_may_set_memory_growth_and_build_its_model_before_it_joins():
    command = [sys.executable, PROGRAMS / "claims_gpus.py"]
    environments = [stand_in.environment(4) | {"TFPAR_REPLICAS": 2}]
    shared = {"LOCAL_WORLD_SIZE": 2, "WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": free_ports(1)[0] - 1}
    environments += [stand_in.environment(4) | shared | {"RANK": r, "LOCAL_RANK": r, "SETS_GROWTH": 1} for r in (0, 1)]
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(Started(command, each)) for each in environments]
        for each, replicas in zip(started, (2, 4, 4), strict=True):
            assert each.finish() == 0 and f"{replicas} replicas, 2 visible, growth True" in each.output, each.output


def test_workers_with_and_without_a_gpu_are_refused():
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-c", "import tfpar; tfpar.init()"]
        for worker in [stack.enter_context(Started(command, each)) for each in pods(1, 0)]:
            assert worker.finish() == 1 and "rank 0: 1 GPU(s); rank 1: no GPU" in worker.output, worker.output


def test_a_worker_that_is_stuck_in_nccl_ends_when_another_fails():
    program, limit = PROGRAMS / "stuck.py", {"TFPAR_TIMEOUT": 12}
    first, second = pods(1, 1)
    with Started([sys.executable, program], first | limit) as stuck, Started([sys.executable, program], second | limit):
        assert stuck.finish() == 128 + signal.SIGALRM and "stuck in NCCL" in stuck.output, stuck.output
    code, output = run(["horovodrun", "--gloo", "-np", 2, sys.executable, program], env=stand_in.environment(2) | limit)
    assert code != 0 and "stuck in NCCL" in output, output

"""Checks a backend's collectives from inside a job. Each worker prints one line for each case.

    tfpar launch -n 3 collectives.py [CASE ...]
    python collectives.py --fork FOLDER "BACKEND REPLICAS [CASE ...]; ..." ...

Importing TensorFlow takes longer than most cases. So the second form imports it once, and forks all workers.
Each argument is a round of jobs that run side by side. A worker's output and exit code go to FOLDER/ROUND.JOB.RANK.
"""

import contextlib
import faulthandler
import gc
import importlib
import json
import os
import signal
import sys
import threading
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import tfpar  # isort: skip - before TensorFlow

import numpy as np
import psutil
import tensorflow as tf

from tfpar.backends import messages
from tfpar.backends.job import communicator
from tfpar.cluster import cores
from tfpar.cluster.launcher.probe import free_ports

KINDS = ("all_reduce", "short_sum", "all_gather", "reduce_scatter", "broadcast", "all_to_all")
CASES, WORKER_CASES = {}, {}
WORKER_SECONDS = 450  # then a forked worker prints where it hangs, and exits
LENGTHS = [2, 2, 2], [0, 0, 0], [5, 0, 1], [0, 1, 0], [70_001, 3, 69_000], [70_002, 3, 69_000], [2, 2, 2]


def case(cases):
    return lambda function: cases.setdefault(function.__name__, function)


def compiled(job, step, *specs):
    """A function that returns `step(collectives, *arguments)` of each local replica, by rank."""
    members = [job.backend.collectives(local) for local in range(len(job.backend.devices))]

    def on_all(*arguments):
        results = job.backend.run(lambda local: step(members[local], *arguments))
        return {member.rank: result for member, result in zip(members, results, strict=True)}

    return tf.function(on_all, input_signature=specs, autograph=False)


def numbers(rank, length, dtype="float32"):
    """Whole numbers of both signs, so that any order of addition gives the same sum."""
    cycle = (np.arange(11) * (rank + 2) % 11 - 4 - rank) * (2**31 + 1 if dtype in ("int64", "float64") else 1)
    cycle = cycle.astype(tf.as_dtype(dtype).as_numpy_dtype)
    if tf.is_tensor(length):
        return tf.gather(cycle, tf.raw_ops.FloorMod(x=tf.range(length), y=11))
    return np.tile(cycle, length // 11 + 1)[:length]


def call(member, kind, lengths, site, dtype="float32", after=None):
    """One collective, on an input that depends on `after`."""
    lengths = (tf.unstack(lengths) if tf.is_tensor(lengths) else lengths)[: member.size]
    if kind in ("all_gather", "all_to_all"):
        length = lengths[member.rank] if kind == "all_gather" else member.size * lengths[0]
    else:
        length = sum(lengths)
    values = numbers(member.rank, length, dtype)
    values = values if after is None else values + after
    if kind in ("all_gather", "reduce_scatter"):
        return getattr(member, kind)(values, lengths, site)
    if kind == "all_to_all":
        return member.all_to_all(values, site)
    if kind == "short_sum":
        return member.all_reduce(values, site, is_short=True)
    if kind == "broadcast":
        return member.broadcast(values, 1, site)
    return member.all_reduce(values, site, "sum" if kind == "all_reduce" else kind)


def expected(kind, rank, lengths, dtype="float32"):
    lengths = lengths[: communicator().num_replicas]
    if kind == "all_gather":
        return np.concatenate([numbers(each, length, dtype) for each, length in enumerate(lengths)])
    if kind == "all_to_all":
        inputs = [numbers(each, len(lengths) * lengths[0], dtype) for each in range(len(lengths))]
        return np.concatenate([np.split(each, len(lengths))[rank] for each in inputs])
    rows = np.stack([numbers(each, sum(lengths), dtype) for each in range(len(lengths))])
    if kind == "reduce_scatter":
        return np.split(rows.sum(0, rows.dtype), np.cumsum(lengths))[rank]
    total = rows.sum(0, rows.dtype)
    return {"all_reduce": total, "short_sum": total, "broadcast": rows[1], "max": rows.max(0), "min": rows.min(0)}[kind]


def same(actual, wanted):
    np.testing.assert_array_equal(actual, wanted, strict=True)


@contextlib.contextmanager
def raises(kind, text):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind}")


def every_length(job, calls):
    """The calls are independent, and so are in flight together."""

    def step(member, lengths):
        return [call(member, kind, lengths, f"{kind}/{dtype}", dtype) for kind, dtype in calls]

    function = compiled(job, step, tf.TensorSpec([3], tf.int32))
    for lengths in LENGTHS:
        for rank, results in function(lengths).items():
            for (kind, dtype), result in zip(calls, results, strict=True):
                same(result.numpy(), expected(kind, rank, lengths, dtype))


@case(CASES)
def lengths_that_change(job):
    every_length(job, [(kind, "float32") for kind in KINDS])


@case(CASES)
def static_lengths(job):
    calls = [(kind, lengths) for kind in KINDS for lengths in ([0, 0, 0], [5001, 0, 3])]

    def step(member):
        results = [call(member, kind, lengths, f"{kind}{lengths}") for kind, lengths in calls]
        assert all(result.shape.is_fully_defined() for result in results)
        return results

    for rank, results in compiled(job, step)().items():
        for (kind, lengths), result in zip(calls, results, strict=True):
            same(result.numpy(), expected(kind, rank, lengths))


@case(CASES)
def a_bucket_of_gradients_is_scattered(job):
    """Gloo's own reduce-scatter fails at this size."""
    lengths = [1_500_001, 1_500_000, 1_500_000]
    for rank, result in compiled(job, lambda member: call(member, "reduce_scatter", lengths, "bucket"))().items():
        same(result.numpy(), expected("reduce_scatter", rank, lengths))


@case(CASES)
def other_types_and_reductions(job):
    calls = [(kind, dtype) for kind in KINDS for dtype in ("float64", "int32", "int64")]
    calls += [("max", "float32"), ("min", "float64"), ("max", "int64"), ("min", "int32")]
    every_length(job, calls + [("all_reduce", dtype) for dtype in job.backend.compressed_types])


@case(CASES)
def loops_conditions_and_functions(job):
    def step(member):
        def totals(lengths):
            return tf.stack([tf.reduce_sum(call(member, kind, lengths, kind)) for kind in KINDS])

        def body(index, total):
            nested = tf.function(totals, autograph=False)
            lengths = tf.stack([index, 1, 100 * index])
            return index + 1, total + tf.cond(index != 2, lambda: nested(lengths), lambda: zeros)

        zeros = tf.zeros(len(KINDS))
        name = f"loop_{member.rank}"  # the replicas' graphs need not be named alike
        return tf.while_loop(lambda i, _: i < 5, body, (0, zeros), parallel_iterations=1, name=name)[1]

    for rank, total in compiled(job, step)().items():
        wanted = [sum(expected(kind, rank, [i, 1, 100 * i]).sum() for i in (0, 1, 3, 4)) for kind in KINDS]
        same(total.numpy(), np.float32(wanted))


@case(CASES)
def steps_in_one_graph_call(job):
    """As in training. The step is first large in a turn that fails, on some workers before they have seen that."""

    def step(member, index, culprits):
        zero = planted(member, culprits * tf.cast(index == 1, tf.float32))
        return sum(tf.reduce_sum(call(member, kind, [5000 * index, 1, 2], kind, after=zero)) for kind in KINDS)

    once = compiled(job, step, tf.TensorSpec([], tf.int32), tf.TensorSpec([3])).get_concrete_function()

    @tf.function(autograph=False)
    def loop(first, culprits):
        def body(index, totals):
            return index + 1, tf.nest.map_structure(tf.add, totals, once(index, culprits))

        zeros = dict.fromkeys(once.structured_outputs, 0.0)
        return tf.while_loop(lambda index, _: index < 4, body, (first, zeros), parallel_iterations=1)[1]

    with raises((tf.errors.InvalidArgumentError, tfpar.WorkerError), "planted"), job.together("a pass"):
        loop(tf.constant(0), tf.one_hot(1, 3))
    for first in 2, 0:
        for rank, total in loop(tf.constant(first), tf.zeros(3)).items():
            sums = [expected(kind, rank, [5000 * i, 1, 2]).sum() for kind in KINDS for i in range(first, 4)]
            same(total.numpy(), np.float32(sum(sums)))


@case(CASES)
def what_one_replica_knows_or_ignores(job):
    """Only rank 0 has no constant inputs, and only it uses the results. The others' must not be optimized away."""
    all_lengths = [200, 0, 3], [200, 0, 3], [5001, 0, 3], [0, 0, 0]

    def step(member, unknown):
        results = []
        for index, lengths in enumerate(all_lengths):
            lengths = tf.constant(lengths) + (unknown if member.rank == 0 else 0)
            results += [call(member, kind, lengths, f"{kind}{index}") for kind in KINDS]
        return results if member.rank == 0 else []

    function = compiled(job, step, tf.TensorSpec([], tf.int32))
    wanted = [expected(kind, 0, lengths) for lengths in all_lengths for kind in KINDS]
    for _ in range(2):  # what is folded into a constant still runs once
        for result, each in zip(function(0).get(0, []), wanted, strict=job.is_chief):
            same(result.numpy(), each)


def planted(member, culprits):
    """Zero, from a check that fails on the culprits."""
    return tf.debugging.check_numerics(0 / (1 - culprits[member.rank]), "planted")


def failing_step(member, kind, culprits):
    return call(member, kind, tf.constant([3, 1, 2]), f"failing {kind}", after=planted(member, culprits))


def failure_in(kind, job):
    """Backends treat a collective that has run before in another way, so it fails before and after that."""
    function = compiled(job, lambda member, culprits: failing_step(member, kind, culprits), tf.TensorSpec([3]))
    for culprit, in_graph in (job.num_replicas - 1, True), (0, False), (1, True):
        own = job.num_workers == 1 or job.rank == culprit
        error = tfpar.WorkerError if not own else tf.errors.InvalidArgumentError if in_graph else ValueError
        with raises(error, "planted"), job.together("a step"):
            if own and not in_graph:
                raise ValueError("planted")
            function(tf.one_hot(culprit, 3))
        with job.together("a step"):
            for rank, result in function(tf.zeros(3)).items():
                same(result.numpy(), expected(kind, rank, [3, 1, 2]))


CASES |= {f"failure_in_{kind}": partial(failure_in, kind) for kind in KINDS}


@case(WORKER_CASES)
def failures_before_different_collectives(job):
    def step(member, culprits):
        return [failing_step(member, kind, culprits[index]) for index, kind in enumerate(KINDS[:3])]

    function = compiled(job, step, tf.TensorSpec([3, 3]))
    with raises((tf.errors.InvalidArgumentError, tfpar.WorkerError), "planted"), job.together("a step"):
        function(tf.eye(3))
    with job.together("a step"):
        function(tf.zeros((3, 3)))


@case(WORKER_CASES)
def large_arrays_reduce_as_in_numpy(job):
    def nest(rank):
        values = np.random.default_rng(rank).normal(size=(3, 1667)) * 50
        arrays = {dtype: values.astype(dtype) for dtype in ("float16", "float32", "int8", "int32", "bool", "complex64")}
        others = [tf.constant(values), np.where(values > 99, np.nan, values).T, values.astype(["f4", "f8", "i2"][rank])]
        return arrays, others, rank

    nests = [nest(rank) for rank in range(job.num_workers)]
    for op in "sum", "mean", "max":
        wanted = tf.nest.map_structure(lambda *each, op=op: getattr(np, op)(np.stack(each), 0), *nests)
        tf.nest.map_structure(same, job.all_reduce(nest(job.rank), op), wanted)
    with raises(ValueError, "rank 1: (5001,)"):
        job.all_reduce(np.ones(5000 + job.rank))


@case(WORKER_CASES)
def large_values_travel_in_chunks(job):
    values = [bytes([rank + 1]) * size for rank, size in enumerate((50_001, 3, 9_000)[: job.num_workers])]
    with mock.patch.object(messages, "_CHUNK", 1024):
        assert job.all_gather(values[job.rank]) == values
        assert job.broadcast(values[0] if job.rank == 1 else None, 1) == values[0]
        same(job.all_reduce(np.arange(9_001, dtype="int16")), job.num_workers * np.arange(9_001))


@case(CASES)
def an_eager_step_refuses_the_jobs_calls(job):
    public = tfpar.init()
    for refused in public.barrier, partial(public.all_reduce, np.ones(5000)), partial(public.broadcast, 1):
        with job.inside_step(), raises(RuntimeError, "inside a compiled step"):
            refused()
    public.barrier()


def kill_in(job, kind, victim, runs):
    """The others wait in the collective when the victim dies. It has run `runs` times before."""
    function = compiled(job, lambda member: call(member, kind, tf.constant([3, 1, 2]), kind)).get_concrete_function()
    for _ in range(int(runs)):
        function()
    with raises(tfpar.WorkerError, "cannot go on"), job.together("a step"):
        if job.rank == int(victim):
            threading.Event().wait(1)
            os.kill(os.getpid(), signal.SIGKILL)
        function()


def traffic(job):
    """Prints the bytes that each call sends, over those it needs. Nothing else may use the loopback device."""

    def sent():
        job.barrier()
        return job.broadcast(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)

    values, others = np.ones(1_500_000, "float32"), job.num_workers - 1
    for name, copies in ("all_reduce", 2 * others), ("all_gather", job.num_workers * others), ("broadcast", others):
        before = sent()
        getattr(job, name)(values)
        print(f"job.{name} sent {(sent() - before) / (copies * values.nbytes):.3f} times what a ring needs")


def run_cases(names):
    """A name may be followed by arguments, as in kill_in,broadcast,1,0."""
    job = communicator()
    cases = CASES | (WORKER_CASES if job.num_workers > 1 else {})
    for name in names or cases:
        function, *arguments = name.split(",")
        try:
            (cases | {"kill_in": kill_in, "traffic": traffic})[function](job, *arguments)
            print(f"{name} passed", flush=True)
        except Exception:
            print(f"{name} failed: {traceback.format_exc()}", flush=True)


def environments(backend, replicas, stack):
    """What a launcher would set for each worker."""
    if backend == "mirrored":
        return [{"TFPAR_REPLICAS": replicas}]
    if backend == "multiworker":
        cluster = {"worker": [f"localhost:{port}" for port in free_ports(replicas)]}
        tasks = [{"type": "worker", "index": rank} for rank in range(replicas)]
        return [{"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})} for task in tasks]
    importlib.import_module("horovod.tensorflow")
    http = importlib.import_module("horovod.runner.http.http_server")
    server = http.RendezvousHTTPServer(("127.0.0.1", 0), http.RendezvousHandler, verbose=False)
    stack.callback(threading.Thread(target=server.serve_forever, daemon=True).start)  # no thread may be forked
    shared = {"GLOO_RENDEZVOUS_ADDR": "127.0.0.1", "GLOO_RENDEZVOUS_PORT": server.server_port, "GLOO_IFACE": "lo"}
    shared |= {"CONTROLLER": "gloo", "CPU_OPERATIONS": "gloo", "HOSTNAME": "localhost"}
    shared |= {"SIZE": replicas, "LOCAL_SIZE": replicas, "CROSS_RANK": 0, "CROSS_SIZE": 1}
    return [
        {f"HOROVOD_{name}": value for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        for rank in range(replicas)
    ]


def fork_rounds(folder, *rounds):
    importlib.import_module("keras")
    gc.freeze()  # or each worker would copy the heap as it exits
    for number, jobs in enumerate(rounds):
        if not os.fork():  # a round's rendezvous servers must not be forked into the next
            return fork_jobs(Path(folder, str(number)), jobs.split(";"))
        if os.wait()[1]:
            sys.exit(f"Round {number} failed.")


def fork_jobs(prefix, jobs):
    logs, after_forking = {}, contextlib.ExitStack()
    for number, job in enumerate(jobs):
        backend, replicas, *names = job.split()
        workers = environments(backend, int(replicas), after_forking)
        for rank, variables in enumerate(workers):
            log = Path(f"{prefix}.{number}.{rank}")
            if pid := os.fork():
                logs[pid] = log
                continue
            os.environ.update({name: str(value) for name, value in variables.items()}, TFPAR_BACKEND=backend)
            os.environ.update(cores.settings(len(workers)))
            with log.open("w") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
            faulthandler.dump_traceback_later(WORKER_SECONDS, exit=True)
            return run_cases(names)  # and exits as any program does
    after_forking.close()
    while logs:
        pid, status = os.wait()
        with logs.pop(pid).open("a") as file:
            print(f"exit code {os.waitstatus_to_exitcode(status)}", file=file)


if __name__ == "__main__":
    fork_rounds(*sys.argv[2:]) if sys.argv[1:2] == ["--fork"] else run_cases(sys.argv[1:])

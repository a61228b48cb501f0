"""`tfpar launch`, on programs small enough to start at once."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from processes import Started, launch, run

from tfpar.cluster import watchdog
from tfpar.cluster.launcher import probe, worker

PREAMBLE = """
import json, os, signal, subprocess, sys, time
rank = int(os.environ.get("HOROVOD_RANK") or json.loads(os.environ["TF_CONFIG"])["task"]["index"])
"""
STUBBORN = """
subprocess.Popen(["sleep", "600"], start_new_session=True)
print("ready")
"""


@pytest.fixture
def script(tmp_path):
    def write(body):
        path = tmp_path / "a script.py"
        path.write_text(PREAMBLE + body)
        return path

    return write


def test_help_does_not_import_tensorflow():
    cluster = {"cluster": {"worker": ["localhost:1", "localhost:2"]}, "task": {"type": "worker", "index": 0}}
    command = [sys.executable, "-X", "importtime", "-m", "tfpar", "--help"]
    code, output = run(command, env={"TF_CONFIG": json.dumps(cluster)})
    assert code == 0 and "install-horovod" in output
    assert "tensorflow" not in output and "numpy" not in output


@pytest.mark.parametrize("module", [probe, watchdog, worker])
def test_a_file_that_is_started_by_its_path_stands_alone(module):
    """Python puts its folder first on the path, and an import of tfpar would join the job."""
    path = Path(module.__file__)
    assert not {each.stem for each in path.parent.iterdir()} & {*sys.stdlib_module_names, "psutil"}
    code, output = run([sys.executable, "-c", f"import runpy, sys; runpy.run_path({str(path)!r}); print(*sys.modules)"])
    assert code == 0 and "tfpar" not in output.split(), output


@pytest.mark.parametrize("backend", ["multiworker", "horovod"])
def test_output_is_labelled_and_arguments_arrive_unchanged(script, backend):
    arguments = ["two words", 'it\'s "quoted" $HOME; `id`', "", "-n", "--backend=x", "ü"]
    path = script("print('a bar\\rdone'); print(json.dumps([__name__, *sys.argv[1:]]), end='')")
    code, output = run(launch(backend, 2, path, *arguments))
    assert code == 0, output
    for rank in 0, 1:
        assert f"[{rank}] done\n" in output
        assert f"[{rank}] {json.dumps(['__main__', *arguments])}\n" in output


def test_workers_divide_the_cores_unless_told_otherwise(script):
    path = script("print(os.environ.get('TF_NUM_INTRAOP_THREADS'), os.environ['OMP_NUM_THREADS'])")
    _, output = run(["tfpar", "launch", "-n", 2, path], env={"OMP_NUM_THREADS": "7"})
    assert f"[1] {max(1, len(os.sched_getaffinity(0)) // 2)} 7\n" in output


@pytest.mark.parametrize(
    ("backend", "failure", "code"),
    [
        ("multiworker", "sys.exit(7)", 7),
        ("multiworker", "os.kill(os.getpid(), signal.SIGKILL)", 137),
        ("horovod", "sys.exit(7)", 7),
        ("horovod", "os._exit(9)", 9),
    ],
)
def test_exit_code_is_passed_on_and_nothing_is_left(script, backend, failure, code):
    path = script(f"{STUBBORN}\nif rank == 1:\n    time.sleep(1); {failure}\ntime.sleep(600)")
    actual, output = run(launch(backend, 2, path))
    assert actual == code and f"rank 1 (on localhost) failed with exit code {code}" in output, output


def test_the_failing_workers_traceback_comes_first(script):
    path = script("""
import tensorflow, keras, numpy, tfpar
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
broken = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / (1 - rank))
tfpar.fit(model, numpy.ones((4, 1)), numpy.ones(4), callbacks=[broken], verbose=0)
""")
    code, output = run(launch("multiworker", 2, path))
    assert code == 1 and output.count("Traceback") == 1, output
    assert output.index("[1] ZeroDivisionError") < output.index("[0] tfpar.errors.WorkerError: The worker with rank 1")
    assert "runpy" not in output


def test_an_error_that_all_workers_share_is_shown_once_and_their_other_lines_each_time(script):
    path = script("print('a note', file=sys.stderr); time.sleep(3)\nprint('the same', file=sys.stderr); 1 / 0")
    code, output = run(launch("multiworker", 3, path))
    assert code == 1 and output.count("Traceback") == output.count("] the same") == 1, output
    assert output.count("] a note") == 3, output


@pytest.mark.parametrize(
    ("backend", "number"),
    [("multiworker", signal.SIGINT), ("horovod", signal.SIGINT), ("multiworker", signal.SIGTERM)],
)
def test_a_signal_ends_every_process(script, backend, number):
    with Started(launch(backend, 2, script(STUBBORN + "time.sleep(600)"))) as job:
        job.await_output("ready", 2)
        job.process.send_signal(number)
        assert job.finish() == 128 + number


@pytest.mark.parametrize("backend", ["multiworker", "horovod"])
def test_workers_end_when_the_launcher_is_killed(script, backend):
    body = "signal.signal(signal.SIGTERM, signal.SIG_IGN); print('ready'); time.sleep(600)"
    with Started(launch(backend, 2, script(body))) as job:
        job.await_output("ready", 2)
        job.process.kill()
        assert job.finish() == -signal.SIGKILL


CHATTY = """
for number in range(3000):
    print(number, "x" * 100)
open(sys.argv[1] + str(rank), "w").close()
"""


def in_shell(text, command, **options):
    return run(["bash", "-o", "pipefail", "-c", text, "bash", *command], timeout=60, **options)


@pytest.mark.parametrize(
    ("backend", "redirection", "complaint"),
    [
        ("multiworker", ">/dev/full", "No space left"),
        ("multiworker", ">/dev/full 2>&1", ""),
        ("multiworker", ">&-", ""),
        ("multiworker", "| head -1", "xxx"),
    ],
)
def test_output_that_cannot_be_written_does_not_stop_the_job(script, tmp_path, backend, redirection, complaint):
    code, output = in_shell(f'"$@" {redirection}', launch(backend, 2, script(CHATTY), tmp_path / "done"))
    assert code == 0 and len(list(tmp_path.glob("done?"))) == 2, output
    assert complaint in output and "Traceback" not in output


def test_output_that_is_read_after_the_workers_have_ended_is_complete(script, tmp_path):
    reader = "(until [ -e done0 -a -e done1 ]; do sleep 0.1; done; sleep 2.5; wc -l)"
    code, output = in_shell(f'"$@" 2>&1 | {reader}', launch("multiworker", 2, script(CHATTY), "done"), cwd=tmp_path)
    assert (code, output.strip()) == (0, "6000")


@pytest.mark.parametrize(("backend", "encoding"), [("horovod", "utf-8"), ("multiworker", "ascii")])
def test_output_may_be_any_bytes(script, tmp_path, backend, encoding):
    body = """
for descriptor in 1, 2:
    os.write(descriptor, b"caf\\xe9 \\xff caf\\xc3\\xa9\\n\\x1etfpar [1]\\n")
"""
    command = launch(backend, 2, script(body + CHATTY), tmp_path / "done")
    code, output = run(command, timeout=60, env={"PYTHONIOENCODING": encoding})
    assert code == 0 and output.count("] caf") == 4 and output.count("] 2999 x") == 2, output[:2000]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-n", "0", "x.py"], "whole number from 1"),
        (["-n", "2"], "Nothing to run"),
        (["-n", "2", "missing.py"], "no script 'missing.py'"),
        (["-n", "2", "python", "x.py"], "Leave out `python`"),
        (["-n", "2", "--backend", "nccl", "x.py"], "multiworker"),
        (["-n", "2", "--backend", "single", "-m", "this"], "one replica"),
    ],
)
def test_bad_arguments(arguments, message):
    code, output = run(["tfpar", "launch", *arguments])
    assert code == 2 and message in output and "Traceback" not in output

"""`tfpar.sweep`."""

import concurrent.futures
import os
import pickle
import re
import signal
import sys
from unittest import mock

import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parity import dense, table
from processes import PROGRAMS, Started, run

import tfpar
from tfpar.cluster import cores
from tfpar.cluster.launcher import slots
from tfpar.sweeps import failures, studies

CALLERS = [sys.executable, PROGRAMS / "callers.py"]


def test_trials_have_devices_of_their_own_and_fail_alone(tmp_path):
    code, output = run([*CALLERS, "mixed_trials", tmp_path])
    assert code == 0, output
    trials = pickle.loads((tmp_path / "trials").read_bytes())
    states = ["COMPLETE", "COMPLETE", "FAIL", "FAIL", "FAIL", "PRUNED", "FAIL", "COMPLETE"]
    assert [each.state.name for each in trials] == states
    for number, cause in (2, "MemoryError"), (3, "memory runs out"), (4, "SystemExit"), (6, "returned None"):
        assert cause in trials[number].user_attrs["error"] and f"Trial {number} failed: " in output
    (first_cores, first_gpu), (second_cores, second_gpu) = (each.user_attrs["devices"] for each in trials[:2])
    assert {first_gpu, second_gpu} == {"3", "5"}
    assert not set(first_cores) & set(second_cores) or len(os.sched_getaffinity(0)) == 1
    rows = re.findall(r"^ +(\d) +\S+ +\S+ +\d+$", output, re.MULTILINE)
    assert rows == [str(number) for number in sorted((0, 1, 7), key=lambda number: -trials[number].value)], output


def test_a_killed_sweep_resumes_and_repeats_no_finished_trial(tmp_path):
    command, outputs = [*CALLERS, "resumable_trials", tmp_path], []
    for hang_at, number in (1, signal.SIGKILL), (2, signal.SIGINT):
        with Started(command, {"HANG_AT": hang_at, "TMPDIR": tmp_path}) as sweep:
            sweep.await_output(f"began {hang_at}")
            if number == signal.SIGKILL:
                assert "Another sweep is running" in run(command)[1]
            sweep.process.send_signal(number)
            assert sweep.finish() == -number
            outputs.append(sweep.output)
    for _ in range(2):
        code, output = run(command)
        assert code == 0, output
        outputs.append(output)
    begun = [re.findall(r"began (\d) (\S+)", each) for each in outputs]
    assert [[int(number) for number, _ in each] for each in begun] == [[0, 1], [1, 2], [2, 3], []]
    everything = {pair for each in begun for pair in each}
    assert len(everything) == len({x for _, x in everything}) == 4  # each has kept its value, and none has another's


@pytest.mark.parametrize("is_object", [False, True])
def test_each_resumed_trial_is_claimed_once_and_by_one_sweep(tmp_path, is_object, monkeypatch):
    def opened():
        url = f"sqlite:///{tmp_path}/sweep.db"
        return studies.opened(optuna.storages.RDBStorage(url) if is_object else url, "sweep", "minimize", None, None)

    monkeypatch.setattr(studies, "_PATIENCE_SECONDS", 0.1)
    for _ in range(3):  # each leaves its trials unfinished
        with opened() as study, concurrent.futures.ThreadPoolExecutor(8) as pool:
            assert sorted(pool.map(lambda _: study.ask().number, range(8))) == list(range(8))
    with opened(), pytest.raises(tfpar.SetupError, match="Another sweep"), opened():
        pass


def test_a_sweep_whose_first_trials_fail_alike_stops_and_shows_the_error_once(tmp_path):
    code, output = run([*CALLERS, "broken_objective", tmp_path])
    assert code == 1 and "The first 3 trials all failed" in output and output.count("no such column") == 1, output
    assert len(list(tmp_path.glob("ran-*"))) == 3


@pytest.mark.parametrize(
    ("errors", "stops"),
    [
        ([KeyError(object()) for _ in range(3)], True),
        ([KeyError("a"), KeyError("a"), KeyError("b"), KeyError("a")], False),
        ([None, *[KeyError("a")] * 4], False),  # the first is still running
        ([FloatingPointError("nan")] * 3, False),
    ],
)
def test_failures_that_may_depend_on_the_parameters_stop_no_sweep(errors, stops):
    failed = failures.Failures(trials=20, at_once=2)
    for number, error in enumerate(errors):
        failed.began(number)
        if error:
            failed.failed(number, error)
    assert failed.are_all_alike == stops


def test_a_sampler_or_a_trial_can_end_the_sweep():
    code, output = run([*CALLERS, "grid"])
    assert code == 0, output


def test_the_callback_prunes_a_trial_of_two_workers(tmp_path):
    def objective(trial):
        job, rate = tfpar.init(), trial.suggest_float("rate", 0.01, 0.1)
        if job.is_chief:  # it needs no other worker for that
            trial.set_user_attr("workers", job.num_workers)
        trial.set_user_attr("rates", job.all_gather(rate))
        pruning = tfpar.PruningCallback(trial, "loss")
        tfpar.fit(dense(), *table(), epochs=9, callbacks=[pruning], verbose=0, checkpoint_dir=tmp_path)
        return 0

    pruner = optuna.pruners.ThresholdPruner(upper=-1, n_warmup_steps=2)
    (trial,) = tfpar.sweep(objective, trials=1, workers_per_trial=2, pruner=pruner).trials
    assert (trial.state.name, list(trial.intermediate_values)) == ("PRUNED", [0, 1, 2])
    assert trial.user_attrs == {"workers": 2, "rates": [trial.params["rate"]] * 2}


def test_the_callback_refuses_a_metric_that_would_mislead_the_pruner():
    trial = optuna.create_study().ask()
    with pytest.raises(ValueError, match="direction='maximize'"):
        tfpar.PruningCallback(trial, "val_accuracy")
    with pytest.raises(ValueError, match="the logs have only loss"):
        tfpar.fit(dense(), *table(), callbacks=[tfpar.PruningCallback(trial)], verbose=0)


def test_a_storage_that_does_not_fit_is_refused_and_left_as_it_is(tmp_path):
    (tmp_path / "notes.txt").write_text("my notes" * 100)
    optuna.create_study(storage=f"sqlite:///{tmp_path}/other.db", study_name="sweep", direction="maximize")
    for name, message in ("notes.txt", "not a database"), ("", "is a folder"), ("other.db", "is to maximize"):
        with pytest.raises(ValueError, match=message):
            tfpar.sweep(print, trials=1, storage=tmp_path / name)
    assert (tmp_path / "notes.txt").read_text() == "my notes" * 100


@given(st.sets(st.integers(0, 63), min_size=1), st.integers(1, 6), st.integers(1, 3), st.integers(0, 3))
def test_slots_share_no_gpu_and_no_core_that_they_need_not(allowed, jobs, workers, spare):
    gpus = [str(number) for number in range(jobs * workers + spare)]
    with (
        mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ",".join([*gpus, "-1", "99"])}, clear=True),
        mock.patch.object(os, "sched_getaffinity", lambda _: allowed),
        mock.patch.object(cores, "available", lambda: len(allowed)),
    ):
        divided = slots.partition(jobs, workers, workers)
    given_gpus = [gpu for slot in divided for gpu in slot.environment["CUDA_VISIBLE_DEVICES"].split(",")]
    assert given_gpus == gpus[: jobs * workers]
    given_cores = [core for slot in divided for core in slot.cores]
    assert set(given_cores) <= allowed and (len(set(given_cores)) == len(given_cores) or len(allowed) < jobs * workers)
    for slot in divided:
        assert 1 <= int(slot.environment["TF_NUM_INTRAOP_THREADS"]) <= max(1, len(slot.cores) // workers)

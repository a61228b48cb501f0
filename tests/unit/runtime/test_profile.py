"""The report and the warning on one device. test_backends.py plants each bottleneck in real jobs."""

import json
import time
import warnings

import pytest
import tensorflow as tf
from loops import descend
from parity import BATCH, batched, dense, table
from PIL import Image

import tfpar
from tfpar.runtime.stopwatch import CollectiveLog
from tfpar.training.report import Report, WorkerTimes


def slowly(dataset):
    def pause(*batch):
        tf.numpy_function(lambda: time.sleep(0.15) or 0, [], tf.int64)
        return batch

    return dataset.map(pause)


def slow_generator():
    for batch in batched(*table(12 * BATCH)).repeat().as_numpy_iterator():
        time.sleep(0.15)
        yield batch


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda data: slowly(data), 1),
        (lambda data: slow_generator(), 1),
        (lambda data: slowly(data).cache(), 0),
    ],
)
def test_an_input_bound_job_gets_one_warning(make, expected):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        history = tfpar.fit(dense(), make(batched(*table(12 * BATCH))), epochs=2, steps_per_epoch=12, verbose=0)
    assert sum("input-bound" in str(each.message) for each in caught) == expected
    assert history.report is None


@pytest.mark.filterwarnings("error:.*input-bound")
def test_evaluation_may_wait_for_input():
    assert tfpar.evaluate(dense(), slowly(batched(*table(12 * BATCH))), verbose=0) > 0


def test_fit_prints_and_saves_its_report(tmp_path, capsys):
    arguments = {"batch_size": BATCH, "epochs": 2, "validation_split": 0.5, "verbose": 2}
    report = tfpar.fit(dense(), *table(8 * BATCH), profile=True, **arguments).report
    assert str(report) in capsys.readouterr().out and "Expected gain" in report.advice
    assert (report.steps, report.retraces) == (7, 0) and report.workers[0].validation > 0 and report.peak_memory > 1e8
    report.save(tmp_path / "new")
    saved = json.loads((tmp_path / "new/report.json").read_text())
    assert (saved["format"], saved["bottleneck"], saved["examples"]) == (1, report.bottleneck, 70)
    assert Image.open(tmp_path / "new/report.png").format == "PNG"
    (trace,) = tmp_path.glob("new/plugins/profile/*/*.xplane.pb")
    assert b"MatMul" in trace.read_bytes()


def test_a_loops_report_covers_its_runs_and_counts_retraces():
    model = dense()
    loop = tfpar.Loop(
        lambda batch: descend(
            model.optimizer, model, lambda: tf.reduce_sum(model(batch[0])) / float(batch[0].shape[0])
        ),
        [model],
        profile=True,
    )
    assert loop.report is None
    for _ in range(2):
        loop.run(table(), BATCH)
    assert (loop.report.steps, loop.report.retraces) == (4, 1)  # each of two lengths had a first step


def times(rank, **seconds):
    parts = dict.fromkeys(("input", "compute", "communication", "callbacks", "waiting", "start_up", "validation"), 0)
    return WorkerTimes(rank, "host", **parts | {"compute": 1} | seconds, retraces=0, peak_memory=0)


@pytest.mark.parametrize(
    ("workers", "bottleneck", "gain"),
    [
        ([{"input": 3}], "input", 4),
        ([{"input": 0.25}], "compute", 1.25 / 0.75),
        ([{"communication": 4}] * 2, "communication", 2.5),
        ([{"callbacks": 2}, {"waiting": 2}], "callbacks", 3),
        ([{"waiting": 2}, {"callbacks": 2}], "straggler", 3),
        ([{"waiting": 1}, {"input": 1}], "straggler", 2),
    ],
)
def test_bottleneck_and_gain(workers, bottleneck, gain):
    report = Report("any", len(workers), 1, 1, tuple(times(r, **each) for r, each in enumerate(workers)), {}, 0)
    assert (report.bottleneck, report.expected_gain) == (bottleneck, pytest.approx(gain))


def test_the_log_of_collectives_keeps_its_count_when_it_runs_over():
    log = CollectiveLog()

    def step(index):
        return log.timed([index], lambda: [index + 1])

    tf.function(lambda: tf.while_loop(lambda index: index < 5000, step, [0]))()
    seconds = log.take()
    assert len(seconds) == 5000 and seconds.min() >= 0 < seconds.max() and not len(log.take())

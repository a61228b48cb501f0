"""A finished folder answers only for the same experiment, and a job holds its folder and its signals alone."""

import gc
import multiprocessing
import os
import random
import shutil
import signal
import time
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers, optimizers
from parity import table
from resumable import Crash, at_step, crash

import tfpar
from tfpar.checkpoints import files
from tfpar.compiler.analysis import digests
from tfpar.storage import locks

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X, Y = table(16)
SETTINGS = {"scale": 1.0}


class Scaled(layers.Layer):
    """Only its graph shows what it does."""

    def call(self, x):
        return x * SETTINGS["scale"]


@pytest.fixture(autouse=True)
def unseeded(monkeypatch):
    monkeypatch.setitem(SETTINGS, "scale", 1.0)
    tf.random.set_seed(None), random.seed()


def net(dropout=0.1, **optimizer):
    stack = [Scaled(), layers.Dropout(dropout), layers.BatchNormalization(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((5,)), *stack])
    model.compile(optimizers.SGD(**optimizer), "mse")
    return model


def train(folder, model=None, **options):
    arguments = {"x": X, "y": Y, "batch_size": 8, "verbose": 0, "epochs": 2, "xla": "off"} | options
    return tfpar.fit(model or net(), **arguments, checkpoint_dir=folder).history["loss"]


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    tf.random.set_seed(None)
    folder = tmp_path_factory.mktemp("finished")
    return folder, train(folder)


@pytest.fixture
def finished(first_run, tmp_path):
    return shutil.copytree(first_run[0], tmp_path / "run")


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        (lambda: {"model": net(dropout=0.8)}, r"rate=0.1 \(now 0.8\) in Dropout 1"),
        (lambda: {"model": net(clipnorm=1.0)}, r"clipnorm=None \(now 1.0\) in SGD 1"),
        (lambda: {"model": net(learning_rate=0.5)}, r"learning_rate=0.01 \(now 0.5\)"),
        (lambda: SETTINGS.update(scale=2.0) or {}, "a step with other ops or constants"),
        (lambda: {"batch_size": 4}, r"batch_size=8 \(now 4\)"),
        (lambda: {"epochs": 1}, r"2 epochs trained \(now epochs=1\)"),
        (lambda: {"shuffle": False}, "shuffle=True"),
        (lambda: {"steps_per_epoch": 1}, "steps_per_epoch=2"),
        (lambda: {"batch_norm": "local"}, "batch_norm=global"),
        (lambda: {"validation_data": (X, Y)}, "validation=False"),
        (lambda: {"callbacks": [callbacks.ReduceLROnPlateau("loss")]}, r"other callbacks \(ReduceLROnPlateau\)"),
    ],
)
def test_another_experiment_is_refused_and_keeps_its_weights(finished, change, difference):
    options = {"model": net()} | change()
    before = options["model"].get_weights()
    with pytest.raises(ValueError, match=f"no epoch left.*{difference}.*Pass another checkpoint_dir"):
        train(finished, **options)
    np.testing.assert_equal(options["model"].get_weights(), before)


def test_the_same_experiment_is_answered_without_a_seed(finished, first_run):
    assert train(finished, xla="auto", steps_per_call=1, recompute=False) == first_run[1]


def test_an_unfinished_run_goes_on_with_a_mended_step_and_says_so(finished, first_run):
    SETTINGS["scale"] = 2.0
    with pytest.warns(UserWarning, match="had a step with other ops or constants. This call goes on"):
        longer = train(finished, epochs=3)
    assert longer[:2] == first_run[1] and train(finished, epochs=3) == longer


def test_another_start_is_told(finished, first_run):
    keras.utils.set_random_seed(3)
    pretrained = net()
    pretrained.layers[-1].bias.assign([1.0])
    with pytest.warns(UserWarning, match="had another seed and other starting values, and only returns"):
        assert train(finished, pretrained) == first_run[1]


def rewrite(folder, change):
    newest = max(folder.glob("*.zip"))
    contents = files.read(newest)
    change(contents)
    files.write(folder / "checkpoint-000099.zip", contents)


def test_after_an_upgrade_the_settings_decide(finished, first_run):
    rewrite(finished, lambda saved: saved["experiment"]["step"].update({"traced with": "Keras 3.0", "digest": ""}))
    with pytest.warns(UserWarning, match="cannot tell whether it had this step"):
        assert train(finished) == first_run[1]
    with pytest.raises(ValueError, match="in Dropout 1"):
        train(finished, net(dropout=0.8))


def test_a_checkpoint_without_its_experiment_is_compared_as_far_as_it_goes(finished, first_run):
    rewrite(finished, lambda saved: saved.pop("experiment"))
    with pytest.warns(UserWarning, match="cannot tell whether it had this step"):
        assert train(finished) == first_run[1]
    with pytest.raises(ValueError, match="batch_size=8"):
        train(finished, batch_size=4)


def test_a_step_is_compared_as_it_was_traced_when_saved(finished, first_run):
    """Micro-batches trace BatchNormalization as several replicas do."""
    rewrite(finished, lambda saved: saved["experiment"]["arguments"].pop("micro_batch_size"))
    assert train(finished, micro_batch_size=4) == first_run[1]
    SETTINGS["scale"] = 2.0
    with pytest.raises(ValueError, match="a step with other ops"):
        train(finished, micro_batch_size=4)


def test_an_eager_step_is_known_by_its_settings(tmp_path):
    def schedule(steps):
        return net(learning_rate=optimizers.schedules.CosineDecay(0.1, steps))

    train(tmp_path, schedule(4), run_eagerly=True, epochs=1)
    with pytest.raises(ValueError, match=r"learning_rate.decay_steps=4 \(now 9\) in SGD 1"):
        train(tmp_path, schedule(9), run_eagerly=True, epochs=1)


def test_a_step_that_a_callback_changes_before_its_trace_still_resumes(tmp_path):
    def run():
        SETTINGS["scale"] = 1.0
        hook = callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: SETTINGS.update(scale=2.0))
        return train(tmp_path, callbacks=[hook])

    first = run()
    with pytest.warns(UserWarning, match="only returns its saved result"):
        assert run() == first


def test_a_program_that_goes_on_with_initial_epoch_restarts(tmp_path):
    def program(*more):
        train(tmp_path, model := net(), epochs=1)
        return train(tmp_path, model, initial_epoch=1, epochs=3, callbacks=more, checkpoint_every=1)

    with pytest.raises(Crash):
        program(at_step(3, crash))
    with pytest.warns(UserWarning, match="has gone on to epoch 2"):
        assert len(program()) == 3


def test_the_digest_sees_what_a_step_computes_and_nothing_else():
    first, second = tf.Variable(1.0), tf.Variable(2.0)

    def looped(x, factor=2.0):
        for _ in tf.range(3):
            if x > 0:
                first.assign_add(factor * x)

    def noisy(x):
        tf.print(time.time(), x)
        tf.debugging.assert_positive(x, message=str(random.random()))
        looped(x)

    def looked_up(words):
        lookup = layers.IntegerLookup(vocabulary=words)
        return lambda x: lookup(tf.cast(x, tf.int64))

    def digest(step):
        function = tf.function(step).get_concrete_function(tf.TensorSpec([]))
        return digests.of_step(function, {id(first.handle): 0, id(second.handle): 1})

    def spellings():
        captured = tf.constant([1.0, 2.0]), tf.constant([1.0, 3.0])
        return [
            looped,
            lambda x: looped(x, 3.0),
            lambda x: first.assign(x) + 0,
            lambda x: second.assign(x) + 0,
            lambda x: (first.value(), first.assign(x))[0],
            lambda x: (first.assign(x), first.value())[1],
            lambda x: tf.nn.leaky_relu(x, 0.1),
            lambda x: tf.nn.leaky_relu(x, 0.2),
            lambda x: x * captured[0] + tf.random.normal([]),
            lambda x: x * captured[1] + tf.random.normal([]),
            looked_up([1, 2]),
            looked_up([2, 1]),
        ]

    once = list(map(digest, spellings()))
    tf.random.set_seed(1)
    assert once == list(map(digest, spellings())) and len(set(once)) == len(once)
    assert digest(noisy) == once[0] and all(each.is_complete for each in once)
    assert not digest(lambda x: tf.numpy_function(np.sin, [x], x.dtype)).is_complete


def counting(folder, factor=1.0, limit=np.inf):
    total = tf.Variable(0.0)

    def step(x):
        tf.debugging.assert_less(total, limit)
        return {"total": total.assign_add(factor * tf.reduce_sum(tf.abs(x)))}

    return tfpar.Loop(step, [total], checkpoint_dir=folder, checkpoint_every=2, xla="off")


def runs(loop, count=2, **arguments):
    return [loop.run(X, **{"batch_size": 8} | arguments) for _ in range(count)]


def test_a_finished_loop_answers_only_for_the_same_experiment(tmp_path):
    first = runs(counting(tmp_path))
    assert runs(counting(tmp_path)) == first
    with pytest.raises(ValueError, match="a step with other ops or constants"):
        runs(counting(tmp_path, factor=2.0))
    with pytest.raises(ValueError, match=r"batch_size=8 \(now 4\)"):
        runs(counting(tmp_path), batch_size=4)
    with pytest.warns(UserWarning, match="1 run.s. fewer"):
        assert runs(counting(tmp_path), count=1) == first[:1]


def test_a_loop_tells_of_rates_that_its_program_now_sets_otherwise(tmp_path):
    def program(decay):
        weight, optimizer = keras.Variable(0.0), optimizers.SGD(1.0)
        loop = tfpar.Loop(
            lambda _: optimizer.apply([1.0], [weight]), [weight, optimizer], checkpoint_dir=tmp_path, checkpoint_every=1
        )
        for _ in range(3):
            loop.run(X)
            optimizer.learning_rate.assign(optimizer.learning_rate * decay)
        return float(weight)

    assert program(0.5) == program(0.5) == -1.75
    with pytest.warns(UserWarning, match="had other learning rates"):
        program(0.9)


def test_batches_from_python_are_known_by_their_size_and_so_is_the_validation(tmp_path):
    def run(rows=8, held_out=Y):
        x, validation = (iter([(X[:rows], y[:rows])]) for y in (Y, held_out))
        return train(tmp_path, x=x, y=None, batch_size=None, epochs=1, steps_per_epoch=1, validation_data=validation)

    assert run() == run()
    with pytest.raises(ValueError, match="another batch size"):
        run(rows=4)
    with pytest.warns(UserWarning, match="had other validation data"):
        run(held_out=-Y)


def test_a_loop_that_crashed_goes_on_with_a_mended_step(tmp_path):
    whole = np.abs(X).sum()
    with pytest.raises(tf.errors.InvalidArgumentError):
        runs(counting(tmp_path, limit=0.99 * whole))
    with pytest.warns(UserWarning, match="a step with other ops or constants. This call goes on"):
        assert runs(counting(tmp_path, factor=0.0))[1]["total"] == pytest.approx(whole)


def is_held(folder):
    try:
        with locks.holding(folder / "lock", patience=0.01):
            return False
    except locks.Taken:
        return True


def test_a_loop_holds_its_folder_until_it_is_deleted_or_replaced(tmp_path):
    old, new = counting(tmp_path), counting(tmp_path)
    runs(old, 1)
    assert is_held(tmp_path)
    runs(new, 2)
    with pytest.raises(ValueError, match="Another job or Loop has saved"):
        runs(old, 1)
    runs(new, 1)
    assert is_held(tmp_path)
    del new
    assert not is_held(tmp_path)


def test_a_deleted_loop_is_collected_although_its_step_refers_to_it(tmp_path):
    def program():
        weight = tf.Variable(0.0)
        loop = tfpar.Loop(lambda x: weight.assign_add(float(loop is not None)), [weight], checkpoint_dir=tmp_path)
        loop.run(X)
        return weakref.ref(loop)

    loop = program()
    gc.collect()
    assert loop() is None and not is_held(tmp_path)


def test_forked_children_have_the_programs_own_signal_handlers(finished):
    def child(number, delay):
        process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(5,), daemon=True)
        process.start(), time.sleep(delay), os.kill(process.pid, number), process.join(5)
        codes.append(process.exitcode)

    def fork(*_):
        child(signal.SIGTERM, 0), child(signal.SIGTERM, 0.2), child(signal.SIGINT, 0.2)

    codes, before = [], signal.signal(signal.SIGINT, lambda *_: os._exit(7))
    try:
        train(finished, epochs=3, callbacks=[callbacks.LambdaCallback(on_epoch_end=fork)])
    finally:
        signal.signal(signal.SIGINT, before)
    assert codes == [-signal.SIGTERM, -signal.SIGTERM, 7]
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_that_also_reaches_the_loaders_ends_in_a_checkpoint(tmp_path, number, recwarn):
    class Slow(keras.utils.PyDataset):
        num_batches = 30

        def __getitem__(self, index):
            time.sleep(0.1)
            return X, Y

    def signal_all():
        for pid in *(each.pid for each in multiprocessing.active_children() if each not in others), os.getpid():
            os.kill(pid, number)
        time.sleep(0.3)

    def step(batch):
        if count.assign_add(1) == 2:
            tf.numpy_function(signal_all, [], [])

    count, others = tf.Variable(0), multiprocessing.active_children()
    loop = tfpar.Loop(step, [count], checkpoint_dir=tmp_path, steps_per_call=20, xla="off")
    with pytest.raises(tfpar.Interrupted):
        loop.run(Slow(workers=2, use_multiprocessing=True, max_queue_size=2))
    assert files.Folder(tmp_path).newest()["steps"] >= 2

"""Checks of `shard=`, of sharded models and of their files, for every worker of a job."""

import contextlib
import gc
import warnings
import weakref
from unittest import mock

import keras
import numpy as np
import pytest
import resumable
import tensorflow as tf
from keras import callbacks, layers, ops, optimizers

import tfpar
from promises.base import check, shared_folder
from tfpar.runtime.variables import sharding

_generator = np.random.default_rng(0)
X, Y = _generator.integers(601, size=(11, 2), dtype="int32"), _generator.integers(503, size=11, dtype="int32")
FIT = {"x": X, "y": Y, "batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}


def classifier(seed=1, optimizer=None):
    keras.utils.set_random_seed(seed)
    stack = [layers.Embedding(601, 7, name="table"), layers.Flatten(), layers.Dense(13, "tanh")]
    model = keras.Sequential([keras.Input((2,), dtype="int32"), *stack, layers.Dense(503, name="head")])
    optimizer = optimizer or optimizers.SGD(0.5, 0.9, global_clipnorm=1, use_ema=True)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model


def assert_same(model, oracle):
    pairs = zip(*([*each.weights, *each.optimizer.variables] for each in (model, oracle)), strict=True)
    for got, wanted in pairs:
        np.testing.assert_allclose(got.numpy(), wanted.numpy(), rtol=0, atol=2e-5, err_msg=got.path)


@check(replicas=2)
def a_sharded_run_goes_on_with_another_shard_after_a_crash(job):
    oracle, model, folder = classifier(), classifier(), shared_folder("parts")
    seen, held = {id(oracle): [], id(model): []}, []

    def looking(model):
        return callbacks.LambdaCallback(on_epoch_end=lambda *_: seen[id(model)].append(model.get_weights()[-2]))

    class Schedule:  # Keras's scheduler is known not to look at the weights
        def __call__(self, epoch, rate):
            held.append([each.shape[1] for each in sharding.local_shards(crashing.layers[-1].kernel.value)])
            return resumable.crash() if epoch else rate

    expected = oracle.fit(**FIT | {"epochs": 3}, validation_data=(X, Y), callbacks=[looking(oracle)]).history
    crashing, scheduler = classifier(), callbacks.LearningRateScheduler(Schedule())
    options = {"checkpoint_dir": folder, "checkpoint_every": 2, "validation_data": (X, Y)}
    with pytest.raises(resumable.Crash):
        tfpar.fit(crashing, **FIT, **options, shard=["head", "table"], callbacks=[scheduler])
    assert sum(map(sum, job.all_gather(held[1]))) == 503
    np.testing.assert_allclose(crashing.get_weights()[-2], seen[id(oracle)][0], atol=2e-5)  # gathered again
    assert len(list(folder.glob("*.parts/*.zip"))) == job.num_workers
    actual = tfpar.fit(model, **FIT | {"epochs": 3}, **options, shard="all", callbacks=[looking(model)]).history
    assert_same(model, oracle)
    np.testing.assert_allclose(seen[id(model)], seen[id(oracle)], atol=2e-5)
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-4, err_msg=name)


@check(replicas=2)
def frozen_weights_are_written_once_and_resume_with_another_shard(job):
    def trained(*watching, offset=0, **options):
        keras.utils.set_random_seed(1)
        stack = [layers.Embedding(601, 512, trainable=False, name="table"), layers.Flatten(), layers.Dense(1)]
        model = keras.Sequential([keras.Input((2,), dtype="int32"), *stack])
        stack[0].embeddings.assign_add(ops.full((601, 512), float(offset)))  # which only the checkpoint undoes
        model.compile(optimizers.SGD(0.01), "mse")
        tfpar.fit(model, **FIT | {"y": Y / 503}, callbacks=list(watching), **options)
        return model

    options = {"checkpoint_dir": (folder := shared_folder("frozen")), "checkpoint_every": 1}
    for step, shard in (2, "all"), (3, None):
        with pytest.raises(resumable.Crash):
            trained(resumable.at_step(step, resumable.crash), offset=step - 2, shard=shard, **options)
    assert_same(trained(offset=1, shard=["table"], **options), trained())
    large = [each for each in folder.rglob("*.zip") if each.stat().st_size > 100_000]
    assert len(large) == job.num_workers and all("frozen" in each.parent.name for each in large)


@check(replicas=2)
def a_sharded_run_that_stops_within_an_epoch_ends_with_the_same_bits(job):
    x = np.random.default_rng(0).normal(size=(96, 64)).astype("float32")

    def trained(name, *watching):
        keras.utils.set_random_seed(1)
        model = keras.Sequential([keras.Input((64,)), layers.Dense(64)])
        model.compile("sgd", "mse", metrics=["mae", "mape", "msle", "cosine_similarity"])
        options = {"checkpoint_dir": shared_folder(name), "checkpoint_every": 5, "shard": "all", "xla": "off"}
        logs = tfpar.fit(model, x, x, 6, verbose=0, callbacks=list(watching), **options).history
        return logs, model.get_weights()

    expected = trained("undisturbed")
    crashing = callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: batch == 6 and resumable.crash())
    with pytest.raises(resumable.Crash):
        trained("stopped", crashing)
    np.testing.assert_equal(trained("stopped"), expected)


@check(replicas=2)
def a_sharded_model_trains_and_is_saved_and_loaded(job):
    oracle, path = classifier(), shared_folder("large/model.keras")
    with tfpar.sharded():
        model = classifier(seed=1 + job.rank)  # the chief's initial values count
    for use in model.get_weights, lambda: model(X), lambda: model.predict(X, verbose=0):
        with pytest.raises(ValueError, match="is sharded"):
            use()
    with pytest.raises(ValueError, match="EarlyStopping would gather all weights"):
        tfpar.fit(model, **FIT, callbacks=[callbacks.EarlyStopping("loss", restore_best_weights=True)])
    oracle.fit(**FIT)
    tfpar.fit(model, **FIT)
    with mock.patch("tfpar.runtime.variables.row_blocks.joined", side_effect=AssertionError("a weight was gathered")):
        tfpar.save(model, path)
        loaded = tfpar.load(path, shard=True)
    assert_same(tfpar.load(path), oracle)
    assert sharding.is_sharded(loaded.optimizer.variables[-2].value)
    for each in loaded, oracle:
        each.layers[0].set_weights([np.cos(np.arange(601 * 7, dtype="float32")).reshape(601, 7)])
    np.testing.assert_allclose(tfpar.predict(loaded, X, verbose=0), oracle(X), atol=2e-5)


@check(replicas=2)
def a_loop_shards_its_optimizer(job):
    def trained(run):
        model = classifier(optimizer=optimizers.Adam(0.01, epsilon=1e-3))

        def step(batch):
            with tf.GradientTape() as tape:
                loss = model.loss(batch[1], model(batch[0]))
            model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

        run(step, model)
        return model

    def in_a_loop(step, model):
        loop = tfpar.Loop(step, [model], shard="optimizer", micro_batch_size=2)
        for _ in range(2):
            loop.run((X, Y), 11)

    with warnings.catch_warnings(action="ignore"):
        assert_same(trained(in_a_loop), trained(lambda step, _: [step((X, Y)) for _ in range(2)]))


@keras.saving.register_keras_serializable("tests")
class Halved(layers.Dense):
    """Its file has the kernel transposed and halved, and saving rounds the kernel."""

    def save_own_variables(self, store):
        self.kernel.assign(ops.round(self.kernel * 1024) / 1024)
        store["kernel"], store["bias"] = self.kernel.numpy().T / 2, self.bias

    def load_own_variables(self, store):
        self.kernel.assign(store["kernel"].T)
        self.kernel.assign_add(self.kernel)
        self.bias.assign(store["bias"][...] * 1)


def computing_on_weights():
    """LoRA on each kind of layer, a quantized one, tied weights, an override, and statistics that become constants."""
    keras.utils.set_random_seed(1)
    table, tied = layers.Embedding(601, 8), layers.ReversibleEmbedding(503, 8)
    adapted = [layers.Conv1D(512, 1), layers.EinsumDense("abc,cd->abd", (2, 8)), layers.Dense(8), layers.Dense(8)]
    x = table(inputs := keras.Input((2,), dtype="int32")) + tied(inputs % 503)
    x = layers.Normalization((1, 2))(layers.RepeatVector(4)(layers.Flatten()(adapted[0](x))))
    x = adapted[3](adapted[2](adapted[1](x[:, :2])))
    model = keras.Model(inputs, tied(Halved(8)(layers.Flatten()(x)), reverse=True))
    adapted[3].quantize("int8")
    for layer in table, *adapted:
        layer.enable_lora(2, b_initializer="he_normal")
    return model


def assert_same_weights(model, oracle):
    for got, wanted in zip(model.get_weights(), oracle.get_weights(), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-5)


@check(replicas=2)
def layers_that_compute_as_they_save_and_load_are_sharded(job):
    oracle, path, own = (
        computing_on_weights(),
        shared_folder("computing/model.keras"),
        shared_folder(f"{job.rank}.keras"),
    )
    with tfpar.sharded():
        model = computing_on_weights()
    oracle.save(own)
    tfpar.save(model, path)
    tfpar.save(model, weights := path.with_name("model.weights.h5"))
    expected = keras.saving.load_model(own)
    assert_same_weights(keras.saving.load_model(path), expected)
    loaded = tfpar.load(path, shard=True)
    for each in model, loaded:
        assert all(sharding.is_sharded(weight.value) for weight in each.trainable_weights if weight.ndim > 1)
    with tfpar.sharded():
        assert_same_weights(model, oracle)
        assert_same_weights(loaded, expected)
        model.load_weights(weights)
        assert_same_weights(model, expected)


class Shrinking(optimizers.SGD):
    def finalize_variable_values(self, variables):
        variables[-1].assign(variables[-1] / 2)


@check(replicas=2)
def schedules_metrics_finishing_and_resuming_compute_on_sharded_weights(job):
    class Norm(keras.Metric):
        def update_state(self, *_, **__):
            pass

        def result(self):
            return ops.norm(self.weight())

    def trained(fit, epochs, scope=contextlib.nullcontext, **options):
        keras.utils.set_random_seed(1)
        with scope():
            model = keras.Sequential([keras.Input((2,)), Halved(64), layers.Dense(64, use_bias=False)])
        norm = Norm(name="norm")
        norm.weight = lambda: model.weights[-1]
        model.compile(Shrinking(), "mse", metrics=[norm])
        schedule = callbacks.LearningRateScheduler(lambda _: float(norm.result()) / 99)
        logs = fit(model, X / 601, np.ones((11, 64)), 11, epochs, 0, [schedule], shuffle=False, **options).history
        return model, logs["norm"]

    oracle, expected = trained(keras.Model.fit, 2)
    for name, options in {"ordinary": {"shard": "all"}, "built": {"scope": tfpar.sharded}}.items():
        for epochs in 1, 2:
            model, norms = trained(tfpar.fit, epochs, checkpoint_dir=shared_folder(name), xla="off", **options)
        np.testing.assert_allclose(norms, expected, rtol=1e-5)
        with options.get("scope", contextlib.nullcontext)():
            assert_same_weights(model, oracle)


class Anchored(optimizers.SGD):
    """Keeps the first weights, which it copies eagerly."""

    def build(self, variables):
        super().build(variables)
        self.anchors = self.add_optimizer_variables(variables, "anchor")
        with tf.init_scope():
            for anchor, variable in zip(self.anchors, variables, strict=True):
                anchor.assign(variable * 2)

    def update_step(self, gradient, variable, learning_rate):
        pull = variable - self.anchors[self._get_variable_index(variable)]
        super().update_step(ops.convert_to_tensor(gradient, sparse=False) + pull, variable, learning_rate)


@check(replicas=2)
def optimizers_that_copy_the_weights_are_sharded(job):
    def schedule_free():
        return classifier(optimizer=optimizers.ScheduleFreeAdamW(0.01, epsilon=1e-3, use_ema=True))

    oracle, path, once = schedule_free(), shared_folder("copying/model.keras"), FIT | {"epochs": 1, "batch_size": 11}
    oracle.optimizer.build(oracle.trainable_weights)
    with tfpar.sharded():
        model = schedule_free()
        model.optimizer.build(model.trainable_weights)
    tfpar.save(model, path)
    loaded = tfpar.load(path, shard=True)
    oracle.fit(**once)
    tfpar.fit(loaded, **once, xla="off")
    tfpar.save(loaded, path)
    assert_same(keras.saving.load_model(path), oracle)
    oracle, model = (classifier(optimizer=Anchored(0.1)) for _ in range(2))
    oracle.fit(**once)
    tfpar.fit(model, **once, shard="all", xla="off")
    assert_same(model, oracle)


@check(replicas=2)
def sharding_nothing_is_refused_and_sharded_weights_are_the_chiefs_and_are_freed(job):
    with pytest.raises(ValueError, match="has sharded nothing"), tfpar.sharded():
        keras.Sequential([layers.Dropout(0.1), layers.Dense(9)]).compile("adam", "mse")
    with pytest.warns(UserWarning, match="has sharded nothing"), tfpar.sharded():
        keras.Sequential([keras.Input((3,)), layers.LayerNormalization()])
    with tfpar.sharded():
        given = [keras.Variable(np.full((3, 2), job.rank + 1, "float32")), tf.Variable(lambda: tf.ones((3, 2)))]
        model = keras.Sequential([keras.Input((600,)), layers.Dense(600, use_bias=False)])
    for variable in given[0].value, given[1]:
        with pytest.raises(ValueError, match="is sharded"):
            tf.tanh(variable)
    given[1].assign(np.full((3, 2), job.rank + 1))
    with tfpar.sharded():
        np.testing.assert_array_equal([each.numpy() for each in given], np.ones((2, 3, 2)))
    model.compile("adam", "mse")  # the file has no state for it, so the loaded one's stays without memory
    tfpar.save(model, path := shared_folder("freed/model.keras"))
    loaded = tfpar.load(path, shard=True)
    watched = [
        weakref.ref(each.value) for each in (model.weights[0], loaded.weights[0], loaded.optimizer.variables[-1])
    ]
    del model, loaded
    gc.collect()
    assert [each() for each in watched] == [None] * 3

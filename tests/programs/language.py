"""Checks on keras-hub's models, for every worker of a job: language.py FOLDER NAME... Each prints that it passed."""

import contextlib
import functools
import sys
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import keras
import keras_hub
import numpy as np
import pytest
import resumable
import tensorflow as tf

import tfpar
from tfpar.runtime import compile_cache

job, folder = tfpar.init(), Path(sys.argv[1])
TEXTS = ["The sea is calm.", "Rain fell on the roof all night", "Naïve café", "One", "Two roads met in a wood."]
PROMPTS = ["The capital of France is", "Once", "He said that the"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "sea", "is", "calm", "rain", "one", "two", "."]
LABELS, QUIET = np.arange(len(TEXTS)) % 2, {"verbose": 0}


def assert_same(model, oracle, tolerance=2e-5):
    with tfpar.sharded() if model.is_built_sharded else contextlib.nullcontext():
        for got, wanted in zip(model.weights, oracle.weights, strict=True):
            np.testing.assert_allclose(got.numpy(), wanted.numpy(), rtol=0, atol=tolerance, err_msg=got.path)


def built(make, is_sharded):
    keras.utils.set_random_seed(1)
    with tfpar.sharded() if is_sharded else contextlib.nullcontext():
        model = make()
    model.is_built_sharded = is_sharded
    return model


def distilgpt2(is_sharded=False, preset="hf://distilbert/distilgpt2", rank=4):
    def make():
        model = keras_hub.models.CausalLM.from_preset(preset)
        rank and model.backbone.enable_lora(rank)
        return model

    model = built(make, is_sharded)
    model.preprocessor.sequence_length = 12
    model.compile(keras.optimizers.SGD(0.2), sampler="greedy", jit_compile=False)
    return model


@functools.cache
def fine_tuned_by_keras():
    model = distilgpt2()
    history = model.fit(TEXTS, batch_size=3, epochs=2, **QUIET).history
    assert all(np.abs(each).max() > 1e-4 for each in model.trainable_weights)
    return model, history["loss"], model.generate(PROMPTS, 12)


def distilgpt2_with_lora_trains_as_on_one_device_and_its_checkpoints_are_small():
    model, (oracle, losses, texts), run = distilgpt2(), fine_tuned_by_keras(), folder / "run"
    history = tfpar.fit(model, TEXTS, batch_size=3, epochs=2, checkpoint_dir=run, checkpoint_every=1, **QUIET).history
    np.testing.assert_allclose(history["loss"], losses, rtol=1e-4)
    assert_same(model, oracle)
    (frozen,), sizes = run.glob("*frozen*/*.zip"), [each.stat().st_size for each in run.glob("*.zip")]
    assert len(sizes) == 3 and max(sizes) < frozen.stat().st_size / 100
    assert tfpar.generate(model, PROMPTS, 12) == texts
    assert tfpar.generate(model, PROMPTS[0], 12) == texts[0]  # one worker has no prompt
    model.backbone.save_lora_weights(str(folder / "all.lora.h5"))  # by every worker
    model.backbone.load_lora_weights(str(folder / "all.lora.h5"))
    assert_same(model, oracle)


def a_sharded_distilgpt2_trains_generates_and_is_saved_as_a_preset():
    model, (oracle, losses, texts) = distilgpt2(is_sharded=True), fine_tuned_by_keras()
    np.testing.assert_allclose(tfpar.fit(model, TEXTS, batch_size=3, epochs=2, **QUIET).history["loss"], losses, 1e-4)
    assert tfpar.generate(model, PROMPTS, 12, batch_size=2) == texts
    tfpar.save(model, folder / "sharded.lora.h5")
    oracle.backbone.load_lora_weights(str(folder / "sharded.lora.h5"))
    assert_same(model, oracle)
    model.save_to_preset(folder / "preset")
    whole, again = (distilgpt2(is_sharded, str(folder / "preset"), rank=0) for is_sharded in (False, True))
    assert whole.generate(PROMPTS, 12) == texts
    assert_same(again, whole, tolerance=0)


def tiny_gpt(is_sharded=False, sampler="greedy"):
    model = built(lambda: keras_hub.models.GPT2CausalLM(keras_hub.models.GPT2Backbone(99, 2, 4, 32, 64)), is_sharded)
    model.compile(sampler=sampler, jit_compile=False)
    return model


def prompts_of(length, rows=3):
    ids = np.random.default_rng(length).integers(1, 99, (rows, length), dtype="int32")
    return {"token_ids": ids, "padding_mask": np.arange(length) <= np.arange(rows)[:, None]}


def every_sampler_gives_one_devices_tokens():
    samplers = keras_hub.samplers
    makers = (
        lambda: samplers.TopKSampler(9, seed=3),
        lambda: samplers.BeamSampler(2),
        lambda: samplers.TopPSampler(seed=3),
    )
    for make, is_sharded in zip(makers, (True, True, False), strict=True):
        model, oracle = tiny_gpt(is_sharded, make()), tiny_gpt(False, make())
        for _ in range(2):  # the seed goes on
            np.testing.assert_equal(
                tfpar.generate(model, prompts_of(8), None, [7]), oracle.generate(prompts_of(8), None, [7])
            )


def prompts_of_many_lengths_compile_twice():
    model, oracle = tiny_gpt(), tiny_gpt()
    with mock.patch.object(compile_cache, "DistributedStep", wraps=compile_cache.DistributedStep) as compiled:
        found = [tfpar.generate(model, prompts_of(length, length - 3), stop_token_ids=None) for length in range(5, 11)]
    assert compiled.call_count <= 2
    np.testing.assert_equal(found[-1], oracle.generate(prompts_of(10, 7), stop_token_ids=None))
    with pytest.raises(TypeError, match="cannot generate"):
        tfpar.generate(model.backbone, PROMPTS)


def gpus_generate_with_and_without_xla():
    """The stand-in runs Keras's own update of the cache only under XLA."""
    oracle = tiny_gpt()
    oracle.compile(sampler="greedy", jit_compile=True)
    wanted = oracle.generate(prompts_of(8), stop_token_ids=[7])
    for is_sharded, is_compiled in (False, False), (True, True):
        (model := tiny_gpt(is_sharded)).compile(sampler="greedy", jit_compile=is_compiled)
        np.testing.assert_equal(tfpar.generate(model, prompts_of(8), stop_token_ids=[7]), wanted)
    assert job.num_replicas == len(tf.config.get_visible_devices("GPU")) == 2


def text_classifier():
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(keras_hub.models.BertTokenizer(WORDS, True), 8)
    backbone = keras_hub.models.BertBackbone(len(WORDS), 1, 2, 8, 16, max_sequence_length=8)
    return keras_hub.models.BertTextClassifier(backbone, 2, preprocessor=preprocessor)


def image_classifier():
    converter = keras_hub.layers.ResNetImageConverter(image_size=(16, 16), scale=1 / 255)
    backbone = keras_hub.models.ResNetBackbone([64], [3], [64, 8], [1, 1], [1, 2], "basic_block")
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    return keras_hub.models.ResNetImageClassifier(backbone, 2, preprocessor=preprocessor)


def tasks_preprocess_a_pipeline_and_resume_from_it():
    images = np.random.default_rng(0).integers(0, 256, (len(TEXTS), 24, 24, 3)).astype("float32")
    for make, x in (text_classifier, np.array(TEXTS, object)), (image_classifier, images):
        oracle, crashing, model = (built(make, is_sharded=False) for _ in range(3))
        for each in oracle, crashing, model:
            each.compile(keras.optimizers.SGD(0.02), jit_compile=False)
        data, batches = (
            tfpar.data.pipeline((x, LABELS), 3, shuffle=False),
            tf.data.Dataset.from_tensor_slices((x, LABELS)),
        )
        wanted = oracle.fit(batches.batch(3), epochs=2, validation_data=batches.batch(3), **QUIET).history
        options = {
            "epochs": 2,
            "validation_data": data,
            "checkpoint_dir": folder / make.__name__,
            "checkpoint_every": 1,
        }
        with pytest.raises(resumable.Crash):
            tfpar.fit(crashing, data, callbacks=[resumable.at_step(3, resumable.crash)], **options, **QUIET)
        history = tfpar.fit(model, data, **options, **QUIET).history
        np.testing.assert_allclose(history["val_loss"], wanted["val_loss"], rtol=1e-4)
        assert_same(model, oracle)
        unlabelled = tfpar.data.pipeline(x, 2)
        np.testing.assert_allclose(tfpar.predict(model, unlabelled, **QUIET), oracle.predict(x, **QUIET), atol=1e-5)


warnings.filterwarnings("error", module="tfpar|__main__", category=UserWarning)
for name in sys.argv[2:]:
    started = time.monotonic()
    try:
        globals()[name]()
        print(f"{name} has passed in {time.monotonic() - started:.0f} s", flush=True)
    except Exception:
        print(f"{name} has failed:\n{traceback.format_exc()}", flush=True)

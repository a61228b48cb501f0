"""Trains keras-hub tasks with Keras and with tfpar, and compares their weights, History and predictions.

keras-hub 0.32 imports on Keras 3.15 and not on 3.16, so it needs packages of its own:

    pip install --target hub --no-deps keras-hub==0.32.0 "keras<3.16" tensorflow-text kagglehub kagglesdk \\
        regex sentencepiece tokenizers tqdm pyyaml
    PYTHONPATH=hub tfpar launch -n 2 tools/hub_check.py
"""

import sys

import keras
import keras_hub
import numpy as np

import tfpar

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "fox", "dog", "ran", "slept", "fast", "well"]
SIZE = 21


def text_classifier() -> tuple[keras.Model, np.ndarray]:
    tokenizer = keras_hub.models.BertTokenizer(vocabulary=WORDS)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=8)
    backbone = keras_hub.models.BertBackbone(len(WORDS), 1, 2, 8, 16, max_sequence_length=8)
    generator = np.random.default_rng(0)
    texts = [" ".join(generator.choice(WORDS[5:], 1 + index % 5)) for index in range(SIZE)]
    return keras_hub.models.BertTextClassifier(backbone, 3, preprocessor=preprocessor), np.array(texts, object)


def image_classifier() -> tuple[keras.Model, np.ndarray]:
    converter = keras_hub.layers.ResNetImageConverter(image_size=(16, 16), scale=1 / 255)
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    backbone = keras_hub.models.ResNetBackbone([64], [3], [64, 8], [1, 1], [1, 2], "basic_block")
    images = np.random.default_rng(0).integers(0, 256, (SIZE, 24, 24, 3)).astype("float32")
    return keras_hub.models.ResNetImageClassifier(backbone, 3, preprocessor=preprocessor), images


def main() -> None:
    job, labels, worst = tfpar.init(), np.arange(SIZE) % 3, 0.0
    for make in text_classifier, image_classifier:
        outcomes = []
        for is_distributed in False, True:
            keras.utils.set_random_seed(1)
            model, x = make()
            model.compile(keras.optimizers.SGD(0.02), jit_compile=False)
            fit, evaluate, predict = (
                getattr(tfpar if is_distributed else type(model), name) for name in ("fit", "evaluate", "predict")
            )
            options = {"batch_size": 8, "verbose": 0}
            history = fit(model, x, labels, epochs=2, shuffle=False, validation_data=(x, labels), **options).history
            results = [history, evaluate(model, x, labels, **options), predict(model, x, **options)]
            outcomes.append(
                [np.hstack([*map(np.ravel, keras.tree.flatten(each))]) for each in (model.get_weights(), results)]
            )
        weights, results = (np.abs(first - second).max() for first, second in zip(*outcomes, strict=True))
        job.print(
            f"{make.__name__} on {job.num_replicas} replicas: weights differ by {weights:.1e}, results by {results:.1e}"
        )
        worst = np.max([worst, weights, results])
    job.print(f"Keras {keras.__version__}, keras-hub {keras_hub.__version__}")
    sys.exit(0 if worst < 2e-5 else 1)


if __name__ == "__main__":
    main()

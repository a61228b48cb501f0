"""The benchmark's models in Keras, and random data for them. torch_twins.py makes PyTorch's from these."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:  # a contestant imports tfpar before Keras, and the driver needs neither
    import keras

Tensor: TypeAlias = "keras.KerasTensor"


class Workload(NamedTuple):
    batch: int  # of one worker
    steps: int  # in an epoch
    shape: tuple[int, ...]
    vocabulary: int = 0  # for inputs that are indices
    classes: int = 10
    labels: tuple[int, ...] = ()  # the shape of one example's


TUNED_ON = {
    "mlp": Workload(64, 600, (28, 28, 1)),
    "cnn": Workload(128, 40, (28, 28, 1)),
    "resnet18": Workload(32, 6, (64, 64, 3)),
    "mobilenet": Workload(32, 6, (96, 96, 3)),
    "unet": Workload(8, 6, (64, 64, 3), labels=(64, 64)),
    "vit": Workload(32, 6, (32, 32, 3)),
    "gpt": Workload(4, 5, (256,), 8000, 8000, (256,)),
    "gru": Workload(64, 150, (28, 28)),
    "lstm": Workload(64, 15, (64,), 8000),
    "recommender": Workload(512, 200, (2,), 200_000),
    "dlrm": Workload(256, 100, (26,), 100_000),
}
OTHERS = {
    "transformer": Workload(32, 20, (64,), 8000),
    "mixer": Workload(64, 15, (32, 32, 3)),
    "textcnn": Workload(50, 20, (119,), 30_011, 5),
    "bigru": Workload(27, 15, (75, 39), classes=29, labels=(75,)),
    "senet": Workload(21, 8, (75, 75, 3), classes=37),
    "vgg": Workload(48, 8, (37, 45, 3)),
    "densenet": Workload(30, 6, (33, 33, 3), classes=100),
    "convnext": Workload(18, 6, (68, 68, 3), classes=23),
    "tabular": Workload(333, 60, (117,), classes=7),
    "wavenet": Workload(6, 10, (1001, 1), classes=60, labels=(1001,)),
}
WORKLOADS = TUNED_ON | OTHERS | dict.fromkeys(["jpeg", "jpeg-light"], Workload(64, 157, (64, 64, 3)))


def make_arrays(name: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
    workload, generator = WORKLOADS[name], np.random.default_rng(0)
    shape, labels = (rows, *workload.shape), generator.integers(0, workload.classes, (rows, *workload.labels), np.int32)
    if workload.vocabulary:
        return generator.integers(workload.vocabulary, size=shape, dtype=np.int32), labels
    return generator.random(shape, np.float32), labels


def make_model(name: str) -> "keras.Model":
    import keras
    from contests import bodies

    workload = WORKLOADS[name]
    inputs = keras.Input(workload.shape, dtype="int32" if workload.vocabulary else "float32")
    body: Callable[..., Tensor] = getattr(bodies, name.replace("-", "_"))
    features = body(inputs, workload.vocabulary) if workload.vocabulary else body(inputs)
    return keras.Model(inputs, keras.layers.Dense(workload.classes)(features))

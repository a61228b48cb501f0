"""The networks of `--model`, in plain Keras layers. Each takes pixels from 0 to 255, and gives a vector of features."""

import difflib
import inspect
import sys
from collections.abc import Callable

import keras
import numpy as np
from keras import KerasTensor as Tensor
from keras import layers

_CNNS = {"small_cnn": (32, 64, 64, 128, 128), "wide_cnn": (16, 48, 64, 96, 128, 160)}  # their filters
RESNETS = {"resnet18": ((2, 2, 2, 2), False), "resnet50": ((3, 4, 6, 3), True)}  # blocks, and if they are bottlenecks
_IMAGENET_MEAN, _IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_APPLICATIONS = {name.lower(): each for name, each in vars(keras.applications).items() if inspect.isfunction(each)}


def require_known(name: str) -> None:
    known = [*_CNNS, *RESNETS, *(each.__name__ for each in _APPLICATIONS.values())]
    if name not in known and name.lower() not in _APPLICATIONS:
        spellings = {each.lower(): each for each in known[::-1]}
        close = [spellings[each] for each in difflib.get_close_matches(name.lower(), spellings, cutoff=0.5)]
        raise ValueError(f"There is no model {name!r}. Did you mean {' or '.join(close or known[:3])}?")


def untrained(x: Tensor, model: str) -> Tensor:
    if model in _CNNS:
        return _cnn(x, _CNNS[model])
    if model in RESNETS:
        return resnet(x, model, is_pretrained=False)
    white = np.full((1, 1, 1, 3), 255.0)
    scales_itself = np.array_equal(preprocessing_of(model)(white.copy()), white)
    x = in_colour(x) if scales_itself else layers.Rescaling(1 / 127.5, -1)(in_colour(x))
    return application(model, x.shape[1], weights=None)(x)


def in_colour(x: Tensor) -> Tensor:
    return layers.Concatenate()([x] * 3) if x.shape[-1] == 1 else x


def layers_in(layer: keras.Layer) -> list[keras.Layer]:
    """At any depth, also inside layers that are no models."""
    inner = layer.layers if isinstance(layer, keras.Model) else keras.tree.flatten([*vars(layer).values()])
    distinct = dict.fromkeys(each for each in inner if isinstance(each, keras.Layer))
    return [found for each in distinct for found in (each, *layers_in(each))]


def standardized(x: Tensor, mean: np.ndarray, deviation: np.ndarray) -> Tensor:
    return layers.Rescaling((1 / deviation).tolist(), (-mean / deviation).tolist())(x)


def is_application(model: str) -> bool:
    return model not in RESNETS and model.lower() in _APPLICATIONS


def application(model: str, size: int, weights: str | None) -> keras.Model:
    base = _APPLICATIONS[model.lower()](include_top=False, weights=weights, input_shape=(size, size, 3), pooling="avg")
    for layer in base.layers:  # their default suits runs of 100,000 steps, and lags behind in short ones
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.9
    return base


def size_of(model: str) -> int:
    """Of the images on which an application was trained."""
    return _APPLICATIONS[model.lower()](weights=None).input_shape[1]


def preprocessing_of(model: str) -> Callable[[np.ndarray], np.ndarray]:
    return sys.modules[_APPLICATIONS[model.lower()].__module__].preprocess_input


def _cnn(x: Tensor, widths: tuple[int, ...]) -> Tensor:
    def block(x: Tensor, filters: int, pool: bool) -> Tensor:
        x = layers.Conv2D(filters, 3, padding="same", use_bias=False)(x)
        x = layers.MaxPooling2D(padding="same")(x) if pool else x  # before the rest, which then has less to do
        return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))

    x = layers.Rescaling(1 / 127.5, -1)(x)
    for filters in widths[:-5]:
        x = block(x, filters, pool=False)
    x = block(x, widths[-5], pool=True)
    while x.shape[1] > 16:
        x = block(x, 48, pool=True)
    for first, second in widths[-4:-2], widths[-2:]:
        x = block(block(x, first, pool=False), second, pool=True)
    return layers.Dropout(0.25)(layers.Flatten()(x))


def resnet(x: Tensor, model: str, is_pretrained: bool) -> Tensor:
    """Layers are named as in timm, whose weights fit them."""

    def conv(x: Tensor, filters: int, size: int, stride: int, name: str, norm: str, gamma: str = "ones") -> Tensor:
        # PyTorch pads both sides alike, which Keras's "same" does not do under a stride.
        x = layers.ZeroPadding2D(size // 2)(x) if stride > 1 and size > 1 else x
        padding = "same" if stride == 1 else "valid"
        x = layers.Conv2D(filters, size, stride, padding, use_bias=False, kernel_initializer="he_normal", name=name)(x)
        return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, gamma_initializer=gamma, name=norm)(x)

    depths, bottleneck = RESNETS[model]
    x = standardized(in_colour(x), 255 * _IMAGENET_MEAN, 255 * _IMAGENET_STD)
    if is_pretrained or x.shape[1] > 64:
        x = layers.ReLU()(conv(x, 64, 7, 2, "conv1", "bn1"))
        x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    else:  # small images have no resolution to spare
        x = layers.ReLU()(conv(x, 64, 3, 1, "conv1", "bn1"))
    for stage, depth in enumerate(depths):
        for index in range(depth):
            name, width, stride = f"layer{stage + 1}.{index}", 64 * 2**stage, 2 if stage and not index else 1
            narrowed = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            plan = narrowed if bottleneck else [(width, 3, stride), (width, 3, 1)]  # filters, size and stride
            shortcut = x
            if stride > 1 or x.shape[-1] != plan[-1][0]:
                shortcut = conv(x, plan[-1][0], 1, stride, f"{name}.downsample.0", f"{name}.downsample.1")
            for number, shape in enumerate(plan, 1):
                last = number == len(plan)  # each block starts as the identity
                x = conv(x, *shape, f"{name}.conv{number}", f"{name}.bn{number}", "zeros" if last else "ones")
                x = layers.ReLU()(layers.Add()([x, shortcut]) if last else x)
    return layers.GlobalAveragePooling2D()(x)

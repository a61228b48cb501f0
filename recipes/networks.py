"""The models of `--model`, in plain Keras layers, and timm's weights for the ResNets among them."""

import difflib
import hashlib
import inspect
import sys
from pathlib import Path

import keras
import numpy as np
from keras import KerasTensor as Tensor
from keras import layers
from tfpar.recipes.settings import Settings

# Blocks in each stage, and whether they are bottlenecks.
RESNETS = {"resnet18": ((2, 2, 2, 2), False), "resnet50": ((3, 4, 6, 3), True)}
_IMAGENET_MEAN, _IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_APPLICATIONS = {name.lower(): each for name, each in vars(keras.applications).items() if inspect.isfunction(each)}


def require_known(name: str) -> None:
    known = ["small_cnn", *RESNETS, *(each.__name__ for each in _APPLICATIONS.values())]
    if name not in known and name.lower() not in _APPLICATIONS:
        spellings = {each.lower(): each for each in known[::-1]}
        close = [spellings[each] for each in difflib.get_close_matches(name.lower(), spellings, cutoff=0.5)]
        raise ValueError(f"There is no model {name!r}. Did you mean {' or '.join(close or known[:3])}?")


def build(settings: Settings, channels: int, classes: int) -> keras.Model:
    """A model that takes pixels from 0 to 255, and gives probabilities."""
    images = keras.Input((settings.image_size, settings.image_size, channels), name="image")
    if settings.model == "small_cnn":
        features = _small_cnn(layers.Rescaling(1 / 127.5, -1)(images))
    else:
        colour = layers.Concatenate()([images] * 3) if channels == 1 else images
        features = _resnet(colour, settings) if settings.model in RESNETS else _application(colour, settings.model)
    return keras.Model(images, layers.Dense(classes, "softmax", dtype="float32", name="classifier")(features))


def _small_cnn(x: Tensor) -> Tensor:
    def block(x: Tensor, filters: int, pool: bool) -> Tensor:
        x = layers.Conv2D(filters, 3, padding="same", use_bias=False)(x)
        x = layers.MaxPooling2D(padding="same")(x) if pool else x  # before the rest, which then has less to do
        return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))

    x = block(x, 32, pool=True)
    while x.shape[1] > 16:
        x = block(x, 48, pool=True)
    x = block(block(x, 64, pool=False), 64, pool=True)
    x = block(block(x, 128, pool=False), 128, pool=True)
    return layers.Dropout(0.25)(layers.Flatten()(x))


def _resnet(x: Tensor, settings: Settings) -> Tensor:
    """Layers are named as in timm, whose weights fit them."""

    def conv(x: Tensor, filters: int, size: int, stride: int, name: str, norm: str, gamma: str = "ones") -> Tensor:
        # PyTorch pads both sides alike, which Keras's "same" does not do under a stride.
        x = layers.ZeroPadding2D(size // 2)(x) if stride > 1 and size > 1 else x
        padding = "same" if stride == 1 else "valid"
        x = layers.Conv2D(filters, size, stride, padding, use_bias=False, kernel_initializer="he_normal", name=name)(x)
        return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, gamma_initializer=gamma, name=norm)(x)

    depths, bottleneck = RESNETS[settings.model]
    x = layers.Rescaling((1 / 255 / _IMAGENET_STD).tolist(), (-_IMAGENET_MEAN / _IMAGENET_STD).tolist())(x)
    if settings.pretrained or settings.image_size > 64:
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


def _application(x: Tensor, name: str) -> Tensor:
    make = _APPLICATIONS[name.lower()]
    base = make(include_top=False, weights=None, input_shape=x.shape[1:], pooling="avg")
    for layer in base.layers:  # their default suits runs of 100,000 steps, and lags behind in short ones
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.9
    white = np.full((1, 1, 1, 3), 255.0)
    scales_itself = np.array_equal(sys.modules[make.__module__].preprocess_input(white.copy()), white)
    return base(x if scales_itself else layers.Rescaling(1 / 127.5, -1)(x))


def load_pretrained(model: keras.Model, source: str) -> float:
    """Sets every layer but the classifier, from a .safetensors file, its folder, or a Hugging Face name.

    Returns the kernels' typical standard deviation.
    """
    tensors = _read_weights(source)
    used = set()
    for layer in model.layers:
        if isinstance(layer, layers.Conv2D):
            keys = [f"{layer.name}.weight"]
        elif isinstance(layer, layers.BatchNormalization):
            keys = [f"{layer.name}.{name}" for name in ("weight", "bias", "running_mean", "running_var")]
        else:
            continue
        values = [tensors[key] for key in keys if key in tensors]
        # PyTorch keeps a kernel as (out, in, height, width).
        values = [value.transpose(2, 3, 1, 0) if value.ndim == 4 else value for value in values]
        if [value.shape for value in values] != [tuple(weight.shape) for weight in layer.weights]:
            raise _mismatch(source, f"it has no fitting {keys[0]}")
        layer.set_weights(values)
        used.update(keys)
    if extra := sorted(key for key in tensors.keys() - used if not key.startswith("fc.") and "num_batches" not in key):
        raise _mismatch(source, f"the model has no place for its {extra[0]}")
    return float(np.median([tensor.std() for tensor in tensors.values() if tensor.ndim == 4]))


def _mismatch(source: str, cause: str) -> ValueError:
    fix = "Use timm's resnet18 or resnet50, and that name as --model."
    return ValueError(f"{source} does not fit --model: {cause}. {fix}")


def pretrained_digest(source: str) -> str:
    with _find_weights(source).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_weights(source: str) -> dict[str, np.ndarray]:
    path = _find_weights(source)
    import safetensors.numpy

    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a complete .safetensors file ({error}). Download it again.") from None


def _find_weights(source: str) -> Path:
    try:
        import huggingface_hub
        import safetensors  # noqa: F401
    except ImportError as error:
        raise ValueError(f"--pretrained needs tfpar's `pretrained` extra: {error}.") from None
    path = Path(source).expanduser()
    path = path / "model.safetensors" if path.is_dir() else path
    if not path.is_file():
        if source.endswith(".safetensors") or source.count("/") != 1:
            raise ValueError(f"There is no file {path}. Pass a .safetensors file or a name like timm/resnet18.a1_in1k.")
        try:
            path = Path(huggingface_hub.hf_hub_download(source, "model.safetensors"))
        except Exception as error:  # its types depend on the version's HTTP library
            raise ValueError(
                f"{source} could not be fetched from the Hugging Face hub ({str(error).splitlines()[0]}). Check the "
                "name, or download model.safetensors elsewhere and pass its path."
            ) from None
    return path

"""What `--pretrained` names: a network with its weights, its preprocessing and its image size."""

import abc
import contextlib
import hashlib
import io
import json
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
from keras import KerasTensor as Tensor
from keras import layers
from tfpar.recipes.classifier import networks

import tfpar

_IMAGENET = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
_FRESH_KERNEL = 0.035  # the standard deviation of one that has just been initialised
# keras-hub's DINOv2 does not restore the first from a saved model, and does not use the second.
_NEVER_TRAINED = ("interpolated_position_embeddings", "mask_token")


class Backbone(abc.ABC):
    model: str  # the value of --model
    digest: str  # of the weights
    learning_rate: float  # for fine-tuning with AdamW, in batches of 128
    is_transformer = False
    _size = 224  # of the images that it was trained on
    _size_step: int | None = 1  # it takes the multiples of this; or if None, only `_size`

    def size_near(self, wanted: float) -> int:
        """The size that it takes and that is nearest to `wanted`, up to its own."""
        if self._size_step is None or wanted >= self._size:
            return self._size
        return self._size_step * max(1, round(wanted / self._size_step))

    def features(self, images: Tensor) -> Tensor:
        """New layers with the pretrained weights, from pixels between 0 and 255 to a vector for each image."""
        size = images.shape[1]
        if size % self._size_step if self._size_step else size != self._size:
            sizes = f"multiples of {self._size_step}" if self._size_step else f"only {self._size}"
            raise ValueError(f"--image_size is {size}, and the pretrained {self.model} takes {sizes}.")
        x = self._apply(images)
        for weight in keras.Model(images, x).weights:
            weight.trainable &= weight.name not in _NEVER_TRAINED
        if len(x.shape) == 3:  # a transformer's class token, and the mean of all tokens
            return layers.Concatenate()([x[:, 0], layers.GlobalAveragePooling1D()(x)])
        return layers.GlobalAveragePooling2D()(x) if len(x.shape) == 4 else x

    @abc.abstractmethod
    def _apply(self, images: Tensor) -> Tensor: ...

    def _describe(self, network: keras.Model) -> None:
        digest = hashlib.sha256()
        for weight in network.weights:
            if weight.name not in _NEVER_TRAINED:  # the first is computed, with rounding that depends on the machine
                digest.update(weight.numpy().tobytes())
        self.digest = digest.hexdigest()
        kernels = [weight.numpy() for weight in network.weights if len(weight.shape) == 4 and weight.name == "kernel"]
        self.is_transformer = len(network.outputs[0].shape) == 3  # it gives a sequence of tokens
        has_batch_norm = any(weight.name == "moving_mean" for weight in network.weights)
        self.learning_rate = _rate_for(kernels) if has_batch_norm and kernels else 1e-4


def find(source: str, model: str) -> Backbone:
    """`model` is that of --model, or empty."""
    if source == "imagenet" and not networks.is_application(model):
        if (model := model or "resnet18") not in _IMAGENET:
            raise ValueError(f"{model} has no ImageNet weights. Pass a ResNet or a keras.applications name as --model.")
        source = _IMAGENET[model]
    path = Path(source).expanduser()
    path = path / "model.keras" if (path / "model.keras").is_file() else path
    if not path.exists() and (path.suffix in (".keras", ".h5", ".safetensors") or source.startswith(("/", ".", "~"))):
        raise ValueError(f"There is no file {path}. Check --pretrained.")
    with _explaining(source), contextlib.redirect_stdout(io.StringIO()):  # keras-hub prints each weight's name
        found = _of_its_kind(str(path) if path.exists() else source, model)
    if model and model != found.model:
        raise ValueError(f"{source} holds {found.model}, and --model is {model}. Leave out --model.")
    return found


def _of_its_kind(source: str, model: str) -> Backbone:
    if source.endswith(".keras"):
        return _SavedModel(source, model)
    if source == "imagenet" or source.endswith(".h5"):
        return _Application(source, model)
    if source.endswith(".safetensors"):
        return _TimmResNet(Path(source), model)
    is_on_disk, name = Path(source).is_dir(), source.removeprefix("hf://")
    if not is_on_disk and ("/" not in name or "://" in name):
        return _KerasHub(source)
    is_bare = is_on_disk and not Path(source, "config.json").exists()
    if is_bare or json.loads(_fetched(name, "config.json").read_bytes()).get("architecture") in networks.RESNETS:
        return _TimmResNet(_fetched(name, "model.safetensors"), model)
    return _KerasHub(source if is_on_disk else f"hf://{name}")


@contextlib.contextmanager
def _explaining(source: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ValueError(f"--pretrained={source} needs tfpar's `pretrained` extra ({error}).") from None
    except Exception as error:  # loaders and HTTP clients raise many types
        cause = " ".join(str(error).split())[:400]
        raise ValueError(
            f"--pretrained={source} cannot be loaded: {cause} Pass a name such as timm/resnet18.a1_in1k or "
            "facebook/dinov2-small, or download the model elsewhere and pass its path."
        ) from None


def _fetched(name: str, file: str) -> Path:
    """A file of a folder, or of a model on the Hugging Face hub."""
    if Path(name).is_dir():
        return Path(name, file)
    import huggingface_hub

    return Path(huggingface_hub.hf_hub_download(name, file))


def _rate_for(kernels: list[np.ndarray]) -> float:
    """Adam's steps ignore the size of a weight, and BatchNorm makes only their ratio count."""
    return 1e-3 * float(np.median([kernel.std() for kernel in kernels])) / _FRESH_KERNEL


class _TimmResNet(Backbone):
    """timm's weights in our ResNets. That needs no keras-hub, to train or to serve, and no config.json."""

    def __init__(self, file: Path, model: str) -> None:
        import safetensors.numpy

        self._tensors = safetensors.numpy.load_file(file)
        self.model = model or ("resnet50" if "layer1.0.conv3.weight" in self._tensors else "resnet18")
        if self.model not in networks.RESNETS:
            raise ValueError(f"It has ResNet weights, which {model} cannot use. Leave out --model.")
        self.digest = hashlib.sha256(file.read_bytes()).hexdigest()
        self.learning_rate = _rate_for([each for each in self._tensors.values() if each.ndim == 4])

    def _apply(self, images: Tensor) -> Tensor:
        x, unused = networks.resnet(images, self.model, is_pretrained=True), dict(self._tensors)
        for layer in (each for each in keras.Model(images, x).layers if each.weights):
            names = ("weight", "bias", "running_mean", "running_var")[: len(layer.weights)]
            values = [unused.pop(f"{layer.name}.{name}", np.zeros(0)) for name in names]
            # PyTorch keeps a kernel as (out, in, height, width).
            values = [value.transpose(2, 3, 1, 0) if value.ndim == 4 else value for value in values]
            if [value.shape for value in values] != [tuple(weight.shape) for weight in layer.weights]:
                raise self._mismatch(f"it has no fitting {layer.name}.weight")
            layer.set_weights(values)
        if extra := sorted(key for key in unused if not key.startswith("fc.") and "num_batches" not in key):
            raise self._mismatch(f"the model has no place for its {extra[0]}")
        return x

    def _mismatch(self, cause: str) -> ValueError:
        fix = "For any model but timm's resnet18 and resnet50, pass a folder that also has its config.json."
        return ValueError(f"The pretrained file does not fit {self.model}: {cause}. {fix}")


class _Application(Backbone):
    def __init__(self, weights: str, model: str) -> None:
        if not networks.is_application(model):
            raise ValueError("An .h5 file needs --model, with the keras.applications name whose weights it has.")
        self.model, self._weights, self._size = model, weights, networks.size_of(model)
        self._describe(networks.application(model, self._size, weights))

    def _apply(self, images: Tensor) -> Tensor:
        # Each `preprocess_input` is an affine map of a pixel, so black and the primary colours tell all of it.
        black, *primaries = networks.preprocessing_of(self.model)(255 * np.eye(4, 3, -1)[None, None])[0, 0]
        x = (preprocessing := layers.Dense(3, trainable=False, dtype="float32"))(networks.in_colour(images))
        preprocessing.set_weights([(primaries - black) / 255, black])
        return networks.application(self.model, images.shape[1], self._weights)(x)


class _SavedModel(Backbone):
    """A model that takes pixels from 0 to 255, without its last dense layer."""

    def __init__(self, file: str, model: str) -> None:
        self.model, self._file = model or "saved_model", file
        network = self._headless()
        _, height, width, self._channels = network.input_shape
        if height != width:
            raise ValueError(f"It takes images of {height} by {width} pixels, and the recipes make square ones.")
        self._size, self._size_step = (height, None) if height else (self._size, 1)
        self._describe(network)

    def _headless(self) -> keras.Model:
        loaded = tfpar.load(self._file, compile=False)
        if getattr(loaded, "preprocessor", None):
            raise ValueError("It is a keras-hub task, which does not take pixels itself. Save it as a preset.")
        last = next(each for each in loaded.layers[::-1] if not isinstance(each, layers.Activation | layers.Softmax))
        return keras.Model(loaded.inputs[0], last.input if isinstance(last, layers.Dense) else loaded.outputs[0])

    def _apply(self, images: Tensor) -> Tensor:
        network = self._headless()
        for layer in networks.layers_in(network):
            layer.dtype_policy = keras.config.dtype_policy()
        if self._channels == 1 and images.shape[-1] == 3:
            return network(keras.ops.image.rgb_to_grayscale(images))
        return network(images if self._channels == 1 else networks.in_colour(images))


class _KerasHub(Backbone):
    def __init__(self, preset: str) -> None:
        import keras_hub

        self._preset, self._load = preset, keras_hub.models.Backbone.from_preset
        network = self._load(preset)
        if [len(each.shape) for each in network.inputs] != [4] or len(network.outputs) != 1:
            raise ValueError(f"It is a {type(network).__name__}, which does not turn just an image into features.")
        self.model, config = type(network).__name__.removesuffix("Backbone").lower(), network.get_config()
        if converter := keras_hub.layers.ImageConverter.from_preset(preset):
            self._scale, self._offset = converter.scale or 1.0, converter.offset or 0.0
            self._size = (converter.image_size or [self._size])[0]
        else:  # keras-hub does not read the preprocessing of most models from the transformers library
            self._read_preprocessing()
        self._interpolates = "position_embedding_shape" in config
        if self._interpolates:
            self._size_step = config["patch_size"]
        elif fixed := network.inputs[0].shape[1]:
            self._size, self._size_step = fixed, None
        self._describe(network)

    def _read_preprocessing(self) -> None:
        config = json.loads(_fetched(self._preset.removeprefix("hf://"), "preprocessor_config.json").read_bytes())
        mean, deviation = np.array(config["image_mean"]), np.array(config["image_std"])
        self._scale = (config.get("rescale_factor", 1 / 255) / deviation).tolist()
        self._offset, size = (-mean / deviation).tolist(), config.get("crop_size") or config["size"]
        self._size = min(size.values()) if isinstance(size, dict) else size

    def _apply(self, images: Tensor) -> Tensor:
        shape = {"image_shape": (*images.shape[1:3], 3)} if self._interpolates else {}
        with contextlib.redirect_stdout(io.StringIO()):
            network = self._load(self._preset, dtype=keras.config.dtype_policy().name, **shape)
        x = layers.Rescaling(self._scale, self._offset)(networks.in_colour(images))
        return network(keras.tree.pack_sequence_as(network.input, [x]))

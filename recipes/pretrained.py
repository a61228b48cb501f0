"""Loads timm's ResNet weights into the ResNets of `networks`."""

import hashlib
from pathlib import Path

import keras
import numpy as np


def load(model: keras.Model, source: str) -> float:
    """Sets every layer but the classifier, from a .safetensors file, its folder, or a Hugging Face name.

    Returns the kernels' typical standard deviation.
    """
    tensors = _read(source)
    used = set()
    for layer in model.layers:
        if isinstance(layer, keras.layers.Conv2D):
            keys = [f"{layer.name}.weight"]
        elif isinstance(layer, keras.layers.BatchNormalization):
            keys = [f"{layer.name}.{name}" for name in ("weight", "bias", "running_mean", "running_var")]
        else:
            continue
        # PyTorch keeps a kernel as (out, in, height, width).
        values = [
            tensors[key].transpose(2, 3, 1, 0) if tensors[key].ndim == 4 else tensors[key]
            for key in keys
            if key in tensors
        ]
        if [value.shape for value in values] != [tuple(weight.shape) for weight in layer.weights]:
            raise _mismatch(source, f"it has no fitting {keys[0]}")
        layer.set_weights(values)
        used.update(keys)
    if extra := sorted(key for key in tensors.keys() - used if not key.startswith("fc.") and "num_batches" not in key):
        raise _mismatch(source, f"the model has no place for its {extra[0]}")
    return float(np.median([tensor.std() for tensor in tensors.values() if tensor.ndim == 4]))


def _mismatch(source: str, cause: str) -> ValueError:
    return ValueError(
        f"{source} does not fit --model: {cause}. Use timm's resnet18 or resnet50, and that name as --model."
    )


def digest(source: str) -> str:
    with _find(source).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read(source: str) -> dict[str, np.ndarray]:
    path = _find(source)
    import safetensors.numpy

    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole .safetensors file ({error}). Download it again.") from None


def _find(source: str) -> Path:
    try:
        import huggingface_hub
        import safetensors  # noqa: F401
    except ImportError as error:
        raise ValueError(f"--pretrained needs tfpar's `pretrained` extra: {error}.") from None
    path = Path(source).expanduser()
    path = path / "model.safetensors" if path.is_dir() else path
    if not path.is_file():
        if source.endswith(".safetensors") or source.count("/") != 1:
            raise ValueError(
                f"There is no file {path}. Pass a .safetensors file, or a name like timm/resnet18.a1_in1k."
            )
        try:
            path = Path(huggingface_hub.hf_hub_download(source, "model.safetensors"))
        except Exception as error:  # its types depend on the version's HTTP library
            raise ValueError(
                f"{source} could not be fetched from the Hugging Face hub ({str(error).splitlines()[0]}). Check the "
                "name, or download model.safetensors elsewhere and pass its path."
            ) from None
    return path

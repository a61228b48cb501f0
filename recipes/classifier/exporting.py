"""`--export`: writes a run's model in other formats, and checks each against the Keras model."""

import contextlib
import importlib.util
import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from absl import flags
from tfpar.recipes import locations

import tfpar

flags.DEFINE_list("export", [], "More formats for the model, also of a finished run: savedmodel, tflite, onnx.")

_CHECKED_IMAGES = 8
_TOLERANCE = 1e-3  # of a probability


def _run_saved_model(path: Path, images: np.ndarray) -> np.ndarray:
    loaded = tf.saved_model.load(str(path))  # which holds the variables
    return loaded.serve(images).numpy()


def _run_tflite(path: Path, images: np.ndarray) -> np.ndarray:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(str(path)).get_signature_runner()
    (name,) = runner.get_input_details()
    return np.concatenate([next(iter(runner(**{name: image[None]}).values())) for image in images])


def _run_onnx(path: Path, images: np.ndarray) -> np.ndarray:
    import onnxruntime

    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: images})[0]


def _teach_tf2onnx_gelu() -> None:
    """TensorFlow's GELU, which every transformer has, uses an op that tf2onnx does not know."""
    from tf2onnx import graph, handler

    @handler.tf_op("Erfc")
    class Erfc:
        @classmethod
        def version_9(cls, converted: graph.Graph, node: graph.Node, **_: object) -> None:
            one = converted.make_const(f"{node.name}/one", np.ones((), np.float32))
            node.type = "Sub"
            converted.replace_inputs(node, [one.output[0], converted.make_node("Erf", node.input).output[0]])


class _Format(NamedTuple):
    file: str
    keras_name: str
    run: Callable[[Path, np.ndarray], np.ndarray]
    modules: tuple[str, ...] = ()
    prepare: Callable[[], None] = lambda: None


_FORMATS = {
    "savedmodel": _Format("saved_model", "tf_saved_model", _run_saved_model),
    "tflite": _Format("model.tflite", "litert", _run_tflite, ("ai_edge_litert",)),
    "onnx": _Format("model.onnx", "onnx", _run_onnx, ("tf2onnx", "onnxruntime"), _teach_tf2onnx_gelu),
}


def require_tools() -> None:
    """Before the training, so that it is not in vain."""
    for name in flags.FLAGS.export:
        if name not in _FORMATS:
            raise ValueError(f"--export has {name!r}. Choose among {', '.join(_FORMATS)}.")
        if missing := [each for each in _FORMATS[name].modules if not importlib.util.find_spec(each)]:
            raise ValueError(f"--export={name} needs {missing[0]}. Install tfpar's `export` extra.")


def export(folder: Path, test: tfpar.data.Pipeline, renews: bool) -> None:
    """With `renews`, the model has changed, so the formats that the folder has are written again too."""
    stale = [name for name, kind in _FORMATS.items() if renews and (folder / kind.file).exists()]
    if not (kinds := [kind for name, kind in _FORMATS.items() if name in (*flags.FLAGS.export, *stale)]):
        return
    images, failures = next(iter(test))[0][:_CHECKED_IMAGES].numpy(), []
    with tf.device("CPU"):  # a GPU rounds more than the tolerance allows
        model = tfpar.load(folder / "model.keras", compile=False)
        expected = model(images).numpy()
        for kind in kinds:
            target = folder / kind.file
            try:
                error = _write(model, kind, target, images, expected)
                print(f"Wrote {target}. On {len(images)} test images, it is within {error:.0e} of the Keras model.")
            except Exception as error:  # the converters raise many types
                left = ", and is still the earlier model" if renews and target.exists() else ""
                failures.append(f"{target} was not written{left}: {' '.join(str(error).split())[:400]}")
    if failures:
        raise ValueError("\n".join([*failures, f"The run itself has finished. Its results are in {folder}"]))


def _write(model: keras.Model, kind: _Format, target: Path, images: np.ndarray, expected: np.ndarray) -> float:
    """Returns the largest difference from `expected`."""
    with locations.drafting(target) as draft, warnings.catch_warnings(action="ignore"):
        with contextlib.redirect_stdout(io.StringIO()):
            kind.prepare()
            model.export(str(draft), kind.keras_name, verbose=False)
        error = float(np.abs(kind.run(draft, images) - expected).max())
        if not error <= _TOLERANCE:
            raise ValueError(f"its probabilities differ from the Keras model's by up to {error:.2g}.")
    return error

"""A pipeline's `preprocess`: traced once, named by what it computes, and with its images as bytes."""

import hashlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar.data import inspection

# Ops that move or blend pixels, and so keep them within their range.
_PIXEL_OPS = re.compile(
    r"Cast|Identity|EnsureShape|Reshape|Squeeze|ExpandDims|(Strided)?Slice|Pad|ReverseV2|Transpose|Tile"
    r"|Resize.*|ScaleAndTranslate"
)


def call(function: Callable[..., Any], element: Any, **keywords: Any) -> Any:
    """Calls `function` as `Dataset.map` would: a tuple's parts are separate arguments."""
    result = function(*element, **keywords) if type(element) is tuple else function(element, **keywords)
    return tuple(result) if isinstance(result, list) else result


class Preprocessing:
    def __init__(self, function: Callable[..., Any], spec: Any, block: int | None = None) -> None:
        """With `block`, the function takes up to that many examples at once."""
        if block:
            spec = tf.nest.map_structure(lambda part: tf.TensorSpec([None, *part.shape], part.dtype), spec)
        self._spec, self._block = spec, block
        self._traced = tf.function(lambda example: call(function, example)).get_concrete_function(spec)
        self._outputs = tf.nest.flatten(self._traced.structured_outputs)
        self._scales = [_pixel_scale(output) for output in self._outputs]
        self.is_random = inspection.draws_randomly(self._traced)
        self.is_dense = all(isinstance(output, tf.Tensor) for output in self._outputs)
        self.reads_files = "ReadFile" in inspection.op_types(self._traced)

    def apply(self, examples: tf.data.Dataset, packed: bool = False) -> tf.data.Dataset:
        """With `packed`, images come out as uint8, for `unpack` to restore."""

        def apply(*example: Any) -> Any:
            result = self._traced(tf.nest.pack_sequence_as(self._spec, tf.nest.flatten(example)))
            if not packed:
                return result
            parts = zip(tf.nest.flatten(result), self._scales, strict=True)
            as_bytes = [tf.saturate_cast(tf.round(part / scale), tf.uint8) if scale else part for part, scale in parts]
            return tuple(as_bytes)

        inputs = examples.batch(self._block) if self._block else examples
        results = inputs.map(apply, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
        return results.unbatch() if self._block else results

    def unpack(self, *parts: tf.Tensor) -> Any:
        described = zip(parts, self._outputs, self._scales, strict=True)
        restored = [tf.cast(part, output.dtype) if scale else part for part, output, scale in described]
        restored = [
            part * scale if scale not in (None, 1) else part for part, scale in zip(restored, self._scales, strict=True)
        ]
        return tf.nest.pack_sequence_as(self._traced.structured_outputs, restored)

    def digest(self) -> str | None:
        """Equal for functions that compute the same; None if the result depends on more than can be seen."""
        traced = self._traced
        definition = traced.graph.as_graph_def()
        nested = [node.op for function in definition.library.function for node in function.node_def]
        reads = [op for op in traced.graph.get_operations() if op.type == "ReadFile"]
        if inspection.calls_python(traced) or "ReadFile" in nested:
            return None
        if any(op.inputs[0].op.type != "Placeholder" for op in reads):
            return None
        variables = {id(variable.handle): variable for variable in traced.variables}
        captured = [variables.get(id(tensor), tensor) for tensor in traced.captured_inputs]
        if any(each.dtype in (tf.resource, tf.variant) for each in captured):
            return None
        # Nested functions' names end in a counter that differs from run to run.
        names = [re.escape(function.signature.name) for function in definition.library.function]
        texts = [str(list(definition.node)), *map(str, definition.library.function)]
        texts = [
            re.sub("|".join(names), lambda name: name[0].rstrip("0123456789"), text) if names else text
            for text in texts
        ]
        values = [tf.io.serialize_tensor(tf.convert_to_tensor(each)).numpy() for each in captured]
        return hashlib.sha256(repr((sorted(texts), values)).encode()).hexdigest()


def _pixel_scale(output: Any) -> float | None:
    """If `output` is a uint8 image that was only moved, resized and multiplied: the factor."""
    if not isinstance(output, tf.Tensor) or not output.dtype.is_floating:
        return None
    scale, tensor = 1.0, output
    while tensor.dtype != tf.uint8:
        op = tensor.op
        if op.type in ("Mul", "RealDiv"):
            factor = tf.get_static_value(op.inputs[1])
            if factor is None or np.ndim(factor) or not factor:
                return None
            scale *= float(factor) if op.type == "Mul" else 1 / float(factor)
        elif not _PIXEL_OPS.fullmatch(op.type):
            return None
        tensor = op.inputs[0]
    return scale

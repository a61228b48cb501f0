"""The shapes that a step sees when it is traced. In Keras they depend on the batches that came before."""

import dataclasses
from typing import TypeAlias

import tensorflow as tf

from tfpar.data.batch_shards import with_shape

Spec: TypeAlias = object  # a nest of tf.TypeSpec and None
Shape: TypeAlias = tuple[int | None, ...] | None
Shapes: TypeAlias = tuple[Shape, ...]  # of a batch's leaves


@dataclasses.dataclass
class BatchTypes:
    """A Loop's step sees each batch's own shapes. With `relaxes`, as in Keras, that holds only for batches like the
    first: others see None wherever two batches have differed, as in `tf.function(reduce_retracing=True)`.
    """

    relaxes: bool = False
    is_declared: bool = False  # whether the batches come as the data's type, as with `steps_per_execution`
    is_general: bool = False  # whether even the first batch comes with any number of rows, which saves a trace
    traced: dict[str, list[Shapes]] = dataclasses.field(default_factory=dict)  # by the batch's structure, in order

    def shown(self, spec: Spec, batch: Shapes) -> Shapes:
        """The shapes that the step sees for a batch with the structure of `spec`."""
        earlier = self.traced.get(_structure(spec), []) if self.relaxes else []
        fitting = [each for each in earlier if fits(batch, each)]
        if fitting:
            return next(each for each in fitting if not any(other != each and fits(other, each) for other in fitting))
        return widest(batch, *earlier)

    def first(self, spec: Spec) -> Shapes | None:
        return next(iter(self.traced.get(_structure(spec), [])), None)

    def note(self, spec: Spec, shown: Shapes) -> None:
        earlier = self.traced.setdefault(_structure(spec), [])
        if shown not in earlier and (self.relaxes or not earlier):
            earlier.append(shown)


def shapes_of(spec: Spec) -> Shapes:
    leaves = (each for each in tf.nest.flatten(spec) if each is not None)
    return tuple(None if each.shape.rank is None else tuple(each.shape) for each in leaves)


def with_shapes(spec: Spec, shapes: Shapes) -> Spec:
    remaining = iter(shapes)
    return tf.nest.map_structure(lambda each: None if each is None else with_shape(each, next(remaining)), spec)


def fits(shapes: Shapes, general: Shapes) -> bool:
    return len(shapes) == len(general) and widest(shapes, general) == general


def widest(*several: Shapes) -> Shapes:
    """The lengths on which all of them agree, and None elsewhere."""

    def common(shapes: tuple[Shape, ...]) -> Shape:
        known = [each for each in shapes if each is not None]
        if len(known) < len(shapes) or len(set(map(len, known))) > 1:
            return None
        return tuple(lengths[0] if len(set(lengths)) == 1 else None for lengths in zip(*known, strict=True))

    return tuple(map(common, zip(*several, strict=True)))


def _structure(spec: Spec) -> str:
    types = [each and (type(each).__name__, each.dtype.name) for each in tf.nest.flatten(spec)]
    return repr((types, tf.nest.map_structure(lambda _: 0, spec)))

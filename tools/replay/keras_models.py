"""The models in Keras, on any of its backends. `torch_models.py` has their twins."""

import keras
from keras import KerasTensor, layers

from replay import cases


def make(case: cases.Case) -> keras.Model:
    """Compiled, with the optimizer's variables made."""
    keras.utils.clear_session()
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("mixed_bfloat16" if case.is_bfloat16 else "float32")
    x, _ = case.batch(0)
    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    features = {"resnet50": _resnet, "vit": _vit, "gpt": _gpt}[case.model](inputs, case.sizes)
    model = keras.Model(inputs, layers.Dense(case.sizes.classes)(features))
    optimizer = keras.optimizers.Adam(cases.LEARNING_RATE, epsilon=cases.EPSILON)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=True)
    optimizer.build(model.trainable_variables)
    return model


def _resnet(x: KerasTensor, sizes: cases.Sizes) -> KerasTensor:
    """Unlike keras.applications', it has no bias before a BatchNorm, whose gradient would be rounding alone."""

    def normalized(x: KerasTensor, filters: int, kernel: int, stride: int = 1, **start: float) -> KerasTensor:
        initializers = {f"{name}_initializer": keras.initializers.Constant(value) for name, value in start.items()}
        return layers.BatchNormalization(**initializers)(
            layers.Conv2D(filters, kernel, stride, "same", use_bias=False)(x)
        )

    # With a beta of 0 the ReLU would clip hardly any maximum, and the next BatchNorm would cancel beta's gradient.
    x = layers.MaxPooling2D(3, 2, "same")(layers.ReLU()(normalized(x, sizes.width, 7, 2, beta=-1.5)))
    for stage, blocks in enumerate(sizes.blocks):
        for block in range(blocks):
            width, stride = sizes.width << stage, 2 if stage and not block else 1
            branch = layers.ReLU()(normalized(layers.ReLU()(normalized(x, width, 1)), width, 3, stride))
            branch = normalized(branch, 4 * width, 1, gamma=0.1)  # with a gamma of 1, each block amplifies rounding
            x = layers.ReLU()(branch + (x if block else normalized(x, 4 * width, 1, stride)))
    return layers.GlobalAveragePooling2D()(x)


def _vit(x: KerasTensor, sizes: cases.Sizes) -> KerasTensor:
    patches = layers.Reshape((-1, sizes.width))(layers.Conv2D(sizes.width, sizes.patch, sizes.patch)(x))
    return layers.GlobalAveragePooling1D()(_transformer(patches, sizes, is_causal=False))


def _gpt(x: KerasTensor, sizes: cases.Sizes) -> KerasTensor:
    return _transformer(layers.Embedding(sizes.classes, sizes.width)(x), sizes, is_causal=True)


def _transformer(x: KerasTensor, sizes: cases.Sizes, is_causal: bool) -> KerasTensor:
    """Attention has no biases, since the gradient of the keys' would be rounding alone."""
    x = layers.Dropout(sizes.dropout)(_Positions()(x))
    for _ in range(sum(sizes.blocks)):
        attend = layers.MultiHeadAttention(
            sizes.heads, sizes.width // sizes.heads, dropout=sizes.dropout, use_bias=False
        )
        normal = layers.LayerNormalization()(x)
        x += layers.Dropout(sizes.dropout)(attend(normal, normal, use_causal_mask=is_causal))
        hidden = layers.Dense(4 * sizes.width, "gelu")(layers.LayerNormalization()(x))
        x += layers.Dropout(sizes.dropout)(layers.Dense(sizes.width)(hidden))
    return layers.LayerNormalization()(x)


class _Positions(keras.Layer):
    def build(self, input_shape: tuple[int, ...]) -> None:
        self.table = self.add_weight(input_shape[1:], "random_normal", name="table")

    def call(self, x: KerasTensor) -> KerasTensor:
        return x + self.table

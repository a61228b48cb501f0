"""A small training step for each of Keras's layers, losses, metrics, optimizers and applications."""

import dataclasses
import functools
import inspect

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from simulated import Simulation

from tfpar.options import Options
from tfpar.runtime.tracing.components import Components
from tfpar.runtime.tracing.trace import StepSpec, Trace

ROWS = 7


@dataclasses.dataclass
class Step:
    """A compiled model and a batch. `shapes` are those of the batch's arrays, with None for what may vary."""

    model: keras.Model
    batch: tuple
    shapes: list

    @property
    def arrays(self):
        return tf.nest.flatten(self.batch)

    def partitioned(self, fixed_rows=False, xla="off", **more):
        """Traces the step as `tfpar.fit` does."""
        arrays, shapes = self.arrays, [[ROWS if fixed_rows else None, *shape] for shape in self.shapes]
        specs = [tf.TensorSpec(shape, tf.constant(each).dtype) for shape, each in zip(shapes, arrays, strict=True)]
        components = Components(tf.nest.pack_sequence_as(self.batch, specs), (0,) * len(specs))
        step_spec = StepSpec(self.model.train_step, (self.model,), Options(), "logs")
        trace = Trace(step_spec, components, more.get("replicas", 3), more.get("is_on_cpu", True))
        settings = {"autograph": False, "keeps_partial": True, "returns": "logs"} | more
        return Simulation(trace.function, arrays, shapes=shapes, xla=xla, **settings)


class Scale(layers.Layer):
    """A weight, so that gradients flow through whatever follows."""

    def __init__(self):
        super().__init__()
        self.supports_masking = True
        self.factor = self.add_weight((), keras.initializers.Constant(0.9))

    def call(self, x):
        return x * self.factor


class Fixed(layers.Layer):
    """No gradient flows through a preprocessing layer."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def build(self, _):
        pass

    def call(self, inputs, training=None):
        more = {"training": training} if "training" in inspect.signature(self.layer.call).parameters else {}
        inputs = [tf.stop_gradient(each) if each.dtype == "float32" else each for each in inputs]
        return tf.cast(self.layer(inputs if len(inputs) > 1 else inputs[0], **more), "float32")


def numbers(*shape):
    return np.random.RandomState(len(shape)).uniform(0.05, 0.95, (ROWS, *shape)).astype("float32")


def tokens(*shape, limit=5):
    return np.random.RandomState(len(shape)).randint(0, limit, (ROWS, *shape)).astype("int32")


def padded(*shape):
    """Rows of different lengths."""
    return (tokens(*shape, limit=4) + 1) * (np.arange(shape[-1]) <= tokens(*shape[:-1], 1, limit=shape[-1]))


def step(apply, *inputs, free=(), y=None, weights=None, policy="float32", optimizer="sgd", loss=None, **compiled):
    """`apply` takes Keras tensors, whose axes in `free` have no fixed length."""

    def shape_of(array):
        return [None if axis in free else length for axis, length in enumerate(array.shape)][1:]

    keras.utils.set_random_seed(1)
    keras.config.set_dtype_policy(policy)
    try:
        taken = [keras.Input(shape_of(each), dtype=tf.constant(each).dtype.name) for each in inputs]
        given = apply(*(Scale()(each) if each.dtype == "float32" else each for each in taken))
        model = keras.Model(taken if len(taken) > 1 else taken[0], given)
        model.compile(optimizer, loss or _squares, **compiled)
    finally:
        keras.config.set_dtype_policy("float32")
    more = [numbers() if y is None else y, *([] if weights is None else [weights])]
    return Step(model, (inputs if len(inputs) > 1 else inputs[0], *more), list(map(shape_of, [*inputs, *more])))


def _squares(y, predictions):
    predictions = keras.ops.cast(predictions, "float32")
    return keras.ops.mean(predictions**2, list(range(1, len(predictions.shape)))) * y


def _layer(make, *inputs, **options):
    return lambda: step(lambda *x: make()(list(x) if len(x) > 1 else x[0]), *inputs, **options)


def _preprocessing(make, *inputs, **options):
    return lambda: step(lambda *x: Scale()(Fixed(make())(list(x))), *inputs, **options)


def _named(name, *args, **kwargs):
    return functools.partial(getattr(layers, name), *args, **kwargs)


def _spatial_layers():
    for rank in 1, 2, 3:
        x, free = numbers(*[4] * rank, 2), range(1, rank + 1)
        kinds = {"Conv_": (3, 2), "Conv_Transpose": (3, 2, 2), "Cropping_": (1,), "ZeroPadding_": (1,)}
        kinds |= {"UpSampling_": (2,), "SpatialDropout_": (0.3,), "MaxPooling_": (2,), "AveragePooling_": (2,)}
        kinds |= {"GlobalMaxPooling_": (), "GlobalAveragePooling_": ()}
        kinds |= {"DepthwiseConv_": (2,), "SeparableConv_": (3, 2)} if rank < 3 else {}
        for kind, args in kinds.items():
            name = kind.replace("_", f"{rank}D")
            yield name, _layer(_named(name, *args), x)
            yield f"{name}, any size", _layer(_named(name, *args), x, free=free)
        for name in f"AdaptiveAveragePooling{rank}D", f"AdaptiveMaxPooling{rank}D":
            yield name, _layer(_named(name, 3), x)
        yield f"ConvLSTM{rank}D", _layer(_named(f"ConvLSTM{rank}D", 2, 2), numbers(3, *x.shape[1:]))
    images, x = numbers(6, 6, 4), numbers(6, 4)
    yield "Conv1D, causal and dilated", _layer(_named("Conv1D", 3, 2, padding="causal", dilation_rate=2), x, free=[1])
    yield "Conv2D, dilated", _layer(_named("Conv2D", 3, 2, dilation_rate=2), images, free=[1, 2])
    yield "Conv2D, in groups", _layer(_named("Conv2D", 4, 2, groups=2), images)
    yield "DepthwiseConv2D, dilated", _layer(_named("DepthwiseConv2D", 2, dilation_rate=2), images)
    yield "UpSampling2D, bilinear", _layer(_named("UpSampling2D", interpolation="bilinear"), images, free=[1, 2])
    yield "MaxPooling2D, channels first", _layer(_named("MaxPooling2D", data_format="channels_first"), images)


def _plain_layers():
    x = numbers(3, 4)
    kinds = {"Dense": (3,), "Softmax": (), "ELU": (), "LeakyReLU": (), "ReLU": (0.5, 0.1, 0.2), "Identity": ()}
    kinds |= {"ActivityRegularization": (0.1, 0.1), "Permute": ((2, 1),), "Reshape": ((-1, 2),)}
    kinds |= dict.fromkeys(["Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise"], (0.3,))
    kinds |= dict.fromkeys([f"{kind}Normalization" for kind in ("Batch", "Layer", "RMS", "Unit")], ())
    kinds |= {"GroupNormalization": (2,), "EinsumDense": ("abc,cd->abd", (None, 2)), "Rescaling": (2.0,), "Flatten": ()}
    for name, args in kinds.items():
        yield name, _layer(_named(name, *args), x)
        yield f"{name}, any length", _layer(_named(name, *args), x, free=[1])
    yield (
        "Masking",
        lambda: step(lambda x: layers.GRU(2)(layers.Masking()(x)), np.float32(x * padded(3)[..., None]), free=[1]),
    )
    yield "PReLU", _layer(layers.PReLU, x)
    if hasattr(layers, "TernaryDense"):  # new in Keras 3.16
        yield "TernaryDense", _layer(_named("TernaryDense", 3), x)
    yield "RepeatVector", _layer(_named("RepeatVector", 3), numbers(4))
    yield "BatchNormalization, renorm", _layer(_named("BatchNormalization", renorm=True), x)
    yield "SpectralNormalization", _layer(lambda: layers.SpectralNormalization(layers.Dense(2)), x)
    yield "TimeDistributed", _layer(lambda: layers.TimeDistributed(layers.Dense(2)), x)
    for name in "Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate":
        yield name, _layer(_named(name), x, x[::-1], free=[1])
    yield "Dot", _layer(_named("Dot", -1, normalize=True), x, x[::-1], free=[1])
    for name, function in _public(keras.activations, inspect.isfunction, "get serialize deserialize threshold"):
        yield f"Activation, {name}", _layer(_named("Activation", function), x)


def _sequence_layers():
    def embedded(apply, **options):
        return lambda: step(lambda x: apply(layers.Embedding(5, 4, mask_zero=True)(x)), padded(6), **options)

    kinds = {name: lambda x, name=name: _named(name, 3)()(x) for name in ("SimpleRNN", "GRU", "LSTM")}
    kinds |= {
        "LSTM, with dropout": lambda x: layers.LSTM(3, dropout=0.2, recurrent_dropout=0.2, return_sequences=True)(x),
        "Bidirectional": lambda x: layers.Bidirectional(layers.GRU(3, return_sequences=True))(x),
        "StackedRNNCells": lambda x: layers.RNN([layers.LSTMCell(3), layers.GRUCell(2), layers.SimpleRNNCell(2)])(x),
        "LSTM, encoder and decoder": lambda x: layers.LSTM(3)(x, layers.LSTM(3, return_state=True)(x)[1:]),
        "Attention": lambda x: layers.Attention(True, dropout=0.2)([x, x], use_causal_mask=True),
        "AdditiveAttention": lambda x: layers.AdditiveAttention()([x, x]),
        "MultiHeadAttention": lambda x: layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True),
        "MultiHeadAttention, with dropout": lambda x: layers.MultiHeadAttention(2, 3, dropout=0.2)(x, x),
        "GroupedQueryAttention": lambda x: layers.GroupQueryAttention(2, 4, 2)(x, x, use_causal_mask=True),
    }
    for name, apply in kinds.items():
        yield name, functools.partial(step, apply, numbers(6, 4))
        yield f"{name}, masked, any length", embedded(lambda x, apply=apply: _unmasked(apply(x)), free=[1])
    for name in "GlobalAveragePooling1D", "BatchNormalization":
        yield f"{name}, masked", embedded(lambda x, name=name: _unmasked(_named(name)()(x)), free=[1])
    yield "Concatenate, masked", embedded(lambda x: layers.LSTM(2)(layers.Concatenate(1)([x, x + x])), free=[1])
    yield "TimeDistributed, masked", embedded(lambda x: _unmasked(layers.TimeDistributed(layers.Dense(2))(x)))
    yield "LSTM, unrolled and masked", embedded(lambda x: layers.LSTM(3, unroll=True)(x))
    yield "Embedding", _layer(_named("Embedding", 5, 4), tokens(6), free=[1])
    yield "Embedding, large", _layer(_named("Embedding", 5000, 4), tokens(6))

    def tied(x):
        table = layers.ReversibleEmbedding(5, 4)
        return table(table(x), reverse=True)

    yield "ReversibleEmbedding", functools.partial(step, tied, tokens(6), free=[1])


def _unmasked(x):
    return layers.Lambda(lambda x: x + 0)(x)


def _preprocessing_layers():
    images, words = numbers(8, 8, 3) * 255, np.array([b"a", b"b a", b"c", b"b", b"a c c", b"", b"d"], object)
    kinds = dict.fromkeys(["AugMix", "AutoContrast", "CutMix", "Equalization", "MixUp", "RandAugment"], ())
    kinds |= {"Mosaic": ()} if hasattr(layers, "Mosaic") else {}  # new in Keras 3.16
    kinds |= dict.fromkeys(["RandomFlip", "RandomElasticTransform", "RandomErasing", "RandomPerspective"], ())
    kinds |= {"ContrastLimitedAdaptiveHistogramEqualization": ((0, 255), 4.0, (2, 2)), "RandomPosterization": (4,)}
    kinds |= {"CenterCrop": (4, 4), "RandomCrop": (4, 4), "Resizing": (4, 4), "RandomTranslation": (0.2, 0.2)}
    kinds |= {"Solarization": (0.1, 0.1), "RandomColorJitter": ((0, 255), 0.2, 0.2, 0.2, 0.2)}
    for kind in "Brightness", "ColorDegeneration", "Contrast", "GaussianBlur", "Grayscale", "Hue", "Invert", "Rotation":
        kinds[f"Random{kind}"] = (0.3,)
    kinds |= dict.fromkeys(["RandomSaturation", "RandomSharpness", "RandomShear", "RandomZoom"], (0.3,))
    for name, args in kinds.items():
        yield name, _preprocessing(_named(name, *args), images)
    for name in "RandomFlip", "RandomRotation", "RandomZoom", "RandomTranslation", "RandomContrast", "Resizing":
        yield f"{name}, any size", _preprocessing(_named(name, *kinds[name]), images, free=[1, 2])
    yield "Normalization", _layer(_named("Normalization", mean=0.5, variance=2.0), numbers(4))
    yield "Discretization", _preprocessing(_named("Discretization", [0.3, 0.6], output_mode="one_hot"), numbers(4))
    for mode in "one_hot", "multi_hot", "count":
        yield f"CategoryEncoding, {mode}", _preprocessing(_named("CategoryEncoding", 5, mode), tokens(3))
        lookup = _named("IntegerLookup", vocabulary=[1, 3], output_mode=mode)
        yield f"IntegerLookup, {mode}", _preprocessing(lookup, tokens(3))

    def of_words(make, *more):
        return _preprocessing(make, words, *more)

    yield "Hashing", of_words(_named("Hashing", 4))
    yield "HashedCrossing", of_words(_named("HashedCrossing", 4), words[::-1])
    yield "StringLookup", of_words(_named("StringLookup", vocabulary=["a", "b"], num_oov_indices=2))
    for mode, length in ("int", 4), ("multi_hot", None):
        vectorize = _named("TextVectorization", vocabulary=["a", "b"], output_mode=mode, output_sequence_length=length)
        yield f"TextVectorization, {mode}", of_words(vectorize)
    yield "MelSpectrogram", _layer(_named("MelSpectrogram", 16, 8, num_mel_bins=4), numbers(64))
    yield "STFTSpectrogram", _layer(_named("STFTSpectrogram", "log", 16, 8), numbers(64, 1))


def _public(module, is_wanted, left_out):
    found = {each.__name__: each for each in vars(module).values() if is_wanted(each)}
    return [(name, each) for name, each in sorted(found.items()) if name not in left_out.split()]


def _classes(module, base, left_out=""):
    return _public(module, lambda each: inspect.isclass(each) and issubclass(each, base) and each is not base, left_out)


def classifier(name, is_sequence, **options):
    """For a sequence, with a mask, weights for its steps and any length."""
    labels = tokens(*[6] * is_sequence, limit=4)
    is_sparse = name.startswith("Sparse") or name in ("IoU", "MeanIoU", "Circle")
    y = labels if is_sparse else np.eye(4, dtype="float32")[labels]
    if name == "CategoricalGeneralizedCrossEntropy":
        y = labels

    def apply(x):
        return layers.Dense(4, "softmax")(layers.Embedding(5, 3, mask_zero=True)(x) if is_sequence else x)

    if is_sequence:
        return step(apply, padded(6), y=y, weights=numbers(6), free=[1], **options)
    return step(apply, numbers(3), y=y, **options)


def _losses():
    for name, kind in _classes(keras.losses, keras.Loss, "CTC"):
        yield name, lambda name=name, kind=kind: classifier(name, False, loss=kind())
        if name not in ("Circle", "Dice", "Tversky", "CategoricalGeneralizedCrossEntropy"):
            yield f"{name}, masked", lambda name=name, kind=kind: classifier(name, True, loss=kind())
    sparse = functools.partial(keras.losses.SparseCategoricalCrossentropy, from_logits=True)
    yield "ignore_class", lambda: classifier("Sparse", True, loss=sparse(ignore_class=1))
    for each in "sum", "mean", "mean_with_sample_weight":
        yield (
            f"reduction {each}",
            lambda each=each: classifier("Sparse", False, loss=sparse(reduction=each), weights=numbers()),
        )
    yield (
        "label_smoothing",
        lambda: classifier("", True, loss=keras.losses.CategoricalCrossentropy(label_smoothing=0.1)),
    )
    yield "CTC", lambda: step(layers.Dense(6), numbers(8, 3), y=padded(3), loss=keras.losses.CTC())


def _metrics():
    arguments = dict.fromkeys(["PrecisionAtRecall", "RecallAtPrecision"], (0.5,))
    arguments |= dict.fromkeys(["SensitivityAtSpecificity", "SpecificityAtSensitivity"], (0.5,))
    arguments |= {"IoU": (4, [0, 1]), "OneHotIoU": (4, [0, 1]), "MeanIoU": (4,), "OneHotMeanIoU": (4,)}
    arguments |= {"TopKCategoricalAccuracy": (2,), "SparseTopKCategoricalAccuracy": (2,)}

    def case(name, is_sequence, **options):
        options |= {"sparse_y_pred": False} if name in ("IoU", "MeanIoU") else {}
        metric = getattr(keras.metrics, name)(*arguments.get(name, ()), **options)
        is_sparse = name.startswith("Sparse") or name in ("IoU", "MeanIoU")
        loss = "sparse_categorical_crossentropy" if is_sparse else "mse"
        return classifier(name, is_sequence, loss=loss, **{"weighted_metrics" if is_sequence else "metrics": [metric]})

    for name, _ in _classes(keras.metrics, keras.Metric, "Mean Sum MeanMetricWrapper"):
        yield name, functools.partial(case, name, False)
        if name not in ("F1Score", "FBetaScore", "R2Score", "BinaryIoU"):
            yield f"{name}, masked", functools.partial(case, name, True)
    yield "AUC, for each label", functools.partial(case, "AUC", False, multi_label=True, num_labels=4)
    yield "Precision, top_k", functools.partial(case, "Precision", False, top_k=2)
    yield "Recall, one class", functools.partial(case, "Recall", False, class_id=1, thresholds=[0.1, 0.3, 0.4])


def _optimizers():
    def case(kind, is_sequence, policy="float32", **options):
        loss = "sparse_categorical_crossentropy"
        return classifier("Sparse", is_sequence, loss=loss, optimizer=kind(**options), policy=policy)

    for name, kind in _classes(keras.optimizers, keras.Optimizer, "LossScaleOptimizer MultiOptimizer"):
        yield name, functools.partial(case, kind, False)
        yield f"{name}, with an embedding", functools.partial(case, kind, True)
    options = {"clipnorm": 0.1, "clipvalue": 0.1, "global_clipnorm": 0.1, "use_ema": True, "amsgrad": True}
    options |= {"gradient_accumulation_steps": 2, "weight_decay": 0.1, "loss_scale_factor": 8.0}
    for name, value in [*options.items(), ("policy", "mixed_float16"), ("policy", "mixed_bfloat16")]:
        label = value if name == "policy" else name
        yield label, functools.partial(case, keras.optimizers.Adam, False, **{name: value})
        if name != "loss_scale_factor":  # Keras cannot divide slices by it
            yield f"{label}, with an embedding", functools.partial(case, keras.optimizers.Adam, True, **{name: value})
    yield (
        "momentum, with an embedding",
        functools.partial(case, keras.optimizers.SGD, True, momentum=0.9, nesterov=True),
    )


def _applications():
    def case(make, size, **options):
        x = numbers(75, 75, 3)
        return step(make(weights=None, include_top=False, input_shape=(size, size, 3)), x, **options)

    for name, make in _public(keras.applications, inspect.isfunction, ""):
        yield name, functools.partial(case, make, 75)
    for name in "MobileNetV3Small", "EfficientNetB0", "ConvNeXtTiny":
        yield f"{name}, any size", functools.partial(case, getattr(keras.applications, name), None, free=[1, 2])


GROUPS = {
    "layers": [_plain_layers, _spatial_layers, _sequence_layers],
    "preprocessing": [_preprocessing_layers],
    "losses": [_losses],
    "metrics": [_metrics],
    "optimizers": [_optimizers],
    "applications": [_applications],
}
CASES = {f"{group}/{name}": make for group, parts in GROUPS.items() for part in parts for name, make in part()}

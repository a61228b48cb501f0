"""Each workload's layers, up to the last dense one."""

from collections.abc import Callable

from keras import KerasTensor as Tensor
from keras import layers


class CausalAttention(layers.MultiHeadAttention):
    """Its class tells PyTorch's twin how it is called."""


def chain(x: Tensor, *stack: Callable[[Tensor], Tensor]) -> Tensor:
    for layer in stack:
        x = layer(x)
    return x


def residual(x: Tensor, *stack: Callable[[Tensor], Tensor]) -> Tensor:
    return layers.add([x, chain(x, *stack)])


def normalised(x: Tensor, filters: int | None, size: int, stride: int = 1, activation: str | None = None) -> Tensor:
    """Without `filters`, the convolution is depthwise."""
    options = {"kernel_size": size, "strides": stride, "padding": "same", "use_bias": False}
    convolution = layers.Conv2D(filters, **options) if filters else layers.DepthwiseConv2D(**options)
    x = chain(x, convolution, layers.BatchNormalization())
    return layers.Activation(activation)(x) if activation else x


def two_convolutions(x: Tensor, filters: int) -> Tensor:
    return chain(x, *(layers.Conv2D(filters, 3, padding="same", activation="relu") for _ in range(2)))


def widened(x: Tensor, factor: int = 4) -> Tensor:
    return chain(x, layers.Dense(factor * x.shape[-1], "gelu"), layers.Dense(x.shape[-1]))


def encoder(x: Tensor, heads: int, dropout: float = 0, is_causal: bool = False) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        kind = CausalAttention if is_causal else layers.MultiHeadAttention
        return kind(heads, x.shape[-1] // heads, dropout=dropout)(x, x, use_causal_mask=is_causal)

    for block in [attend, widened] * 4:
        x = residual(x, layers.LayerNormalization(), block, *[layers.Dropout(dropout)] * bool(dropout))
    return layers.LayerNormalization()(x)


def mlp(x: Tensor) -> Tensor:
    return chain(x, layers.Flatten(), layers.Dense(256, "relu"), layers.Dense(128, "relu"))


def cnn(x: Tensor) -> Tensor:
    for filters in 32, 64:
        x = chain(x, layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D())
    return chain(x, layers.Flatten(), layers.Dense(128, "relu"))


def resnet18(x: Tensor) -> Tensor:
    x = layers.MaxPooling2D()(normalised(x, 64, 7, 2, "relu"))
    for filters in sorted([64, 128, 256, 512] * 2):
        stride = filters // x.shape[-1]
        branch = normalised(normalised(x, filters, 3, stride, "relu"), filters, 3)
        x = layers.Activation("relu")(layers.add([branch, normalised(x, filters, 1, 2) if stride == 2 else x]))
    return layers.GlobalAveragePooling2D()(x)


def mobilenet(x: Tensor) -> Tensor:
    x = normalised(x, 16, 3, 2, "relu6")
    for filters in 24, 24, 32, 32, 64, 64, 96, 160, 160:
        stride = 1 if filters in (x.shape[-1], 96) else 2
        wide = normalised(normalised(x, 6 * x.shape[-1], 1, 1, "relu6"), None, 3, stride, "relu6")
        narrow = normalised(wide, filters, 1)
        x = layers.add([x, narrow]) if x.shape == narrow.shape else narrow
    return layers.GlobalAveragePooling2D()(x)


def unet(x: Tensor, filters: int = 32) -> Tensor:
    x = two_convolutions(x, filters)
    if filters == 128:
        return x
    below = layers.Conv2DTranspose(filters, 2, 2)(unet(layers.MaxPooling2D()(x), 2 * filters))
    return two_convolutions(layers.concatenate([below, x]), filters)


def vit(x: Tensor) -> Tensor:
    return layers.GlobalAveragePooling1D()(encoder(chain(x, layers.Conv2D(192, 4, 4), layers.Reshape((64, 192))), 3))


def gpt(x: Tensor, vocabulary: int) -> Tensor:
    return encoder(layers.Embedding(vocabulary, 256)(x), 4, 0.1, is_causal=True)


def gru(x: Tensor) -> Tensor:
    return layers.GRU(64)(x)


def lstm(x: Tensor, vocabulary: int) -> Tensor:
    return chain(x, layers.Embedding(vocabulary, 128), layers.LSTM(128))


def recommender(x: Tensor, vocabulary: int) -> Tensor:
    return chain(x, layers.Embedding(vocabulary, 32), layers.Flatten(), layers.Dense(64, "relu"))


def dlrm(x: Tensor, vocabulary: int) -> Tensor:
    x = layers.Embedding(vocabulary, 16)(x)
    return mlp(layers.dot([x, x], 2))


def transformer(x: Tensor, vocabulary: int) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        return layers.MultiHeadAttention(4, 32, dropout=0.1)(x, x)

    def feed_forward(x: Tensor) -> Tensor:
        return chain(x, layers.Dense(256, "gelu"), layers.Dropout(0.1), layers.Dense(128))

    x = layers.Embedding(vocabulary, 128)(x)
    for block in [attend, feed_forward] * 2:
        x = layers.LayerNormalization()(residual(x, block, layers.Dropout(0.1)))
    return layers.GlobalAveragePooling1D()(x)


def mixer(x: Tensor) -> Tensor:
    def mixed(x: Tensor) -> Tensor:
        return widened(x, 2)

    x = chain(x, layers.Conv2D(96, 4, 4), layers.Reshape((64, 96)))
    for _ in range(3):
        x = residual(x, layers.LayerNormalization(), layers.Permute((2, 1)), mixed, layers.Permute((2, 1)))
        x = residual(x, layers.LayerNormalization(), mixed)
    return layers.GlobalAveragePooling1D()(x)


def textcnn(x: Tensor, vocabulary: int) -> Tensor:
    x = layers.Embedding(vocabulary, 75)(x)
    found = [chain(x, layers.Conv1D(100, size, activation="relu"), layers.GlobalMaxPooling1D()) for size in (3, 4, 5)]
    return layers.Dropout(0.5)(layers.concatenate(found))


def bigru(x: Tensor) -> Tensor:
    return chain(x, *(layers.Bidirectional(layers.GRU(90, return_sequences=True)) for _ in range(2)))


def senet(x: Tensor) -> Tensor:
    x = normalised(x, 20, 3, 2, "silu")
    for filters, size, stride in (28, 3, 2), (28, 5, 1), (44, 5, 2), (44, 3, 1), (88, 5, 2), (88, 5, 1):
        wide = normalised(normalised(x, width := 4 * x.shape[-1], 1, 1, "silu"), None, size, stride, "silu")
        gates = layers.Dense(width // 16, "silu"), layers.Dense(width, "sigmoid"), layers.Reshape((1, 1, width))
        narrow = normalised(layers.multiply([wide, chain(wide, layers.GlobalAveragePooling2D(), *gates)]), filters, 1)
        x = layers.add([x, narrow]) if stride == 1 else narrow
    return layers.GlobalAveragePooling2D()(x)


def vgg(x: Tensor) -> Tensor:
    for filters in 36, 72:
        x = chain(two_convolutions(x, filters), layers.MaxPooling2D(), layers.Dropout(0.25))
    return chain(x, layers.Flatten(), layers.Dense(250, "relu"), layers.Dropout(0.5))


def densenet(x: Tensor) -> Tensor:
    def activated(x: Tensor, filters: int, size: int) -> Tensor:
        convolution = layers.Conv2D(filters, size, padding="same", use_bias=False)
        return chain(x, layers.BatchNormalization(), layers.Activation("relu"), convolution)

    x = layers.Conv2D(24, 3, padding="same")(x)
    for _ in range(3):
        for _ in range(4):
            x = layers.concatenate([x, activated(activated(x, 48, 1), 12, 3)])
        x = layers.AveragePooling2D(2)(activated(x, x.shape[-1] // 2, 1))
    return layers.GlobalAveragePooling2D()(x)


def convnext(x: Tensor) -> Tensor:
    for filters, stride in (56, 4), (112, 2), (224, 2):
        x = chain(x, layers.Conv2D(filters, stride, stride), layers.LayerNormalization())
        for _ in range(2):
            x = residual(x, layers.DepthwiseConv2D(7, padding="same"), layers.LayerNormalization(), widened)
    return layers.GlobalAveragePooling2D()(x)


def tabular(x: Tensor) -> Tensor:
    for units in 500, 300, 150:
        x = chain(x, layers.Dense(units), layers.BatchNormalization(), layers.Activation("elu"), layers.Dropout(0.2))
    return x


def wavenet(x: Tensor) -> Tensor:
    x = layers.Conv1D(44, 1)(x)
    for dilation in 1, 2, 4, 8, 16, 32, 64:
        gates = [layers.Conv1D(44, 3, 1, "same", dilation_rate=dilation, activation=f)(x) for f in ("tanh", "sigmoid")]
        x = layers.add([x, layers.Conv1D(44, 1)(layers.multiply(gates))])
    return x


def jpeg(x: Tensor) -> Tensor:
    return cnn(chain(x, layers.Rescaling(1 / 255), layers.Conv2D(16, 3, 2, activation="relu")))


def jpeg_light(x: Tensor) -> Tensor:
    strided = (layers.Conv2D(filters, 3, 2, activation="relu") for filters in (16, 32, 64))
    return chain(x, layers.Rescaling(1 / 255), *strided, layers.GlobalAveragePooling2D())

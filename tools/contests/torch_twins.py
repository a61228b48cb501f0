"""A Keras model as PyTorch's own modules, and the usual loops around it.

The channels stay last, which PyTorch sees without a copy as its faster format, `channels_last`.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import keras
import numpy as np
import torch
from contests.bodies import CausalAttention
from keras import layers
from torch import Tensor, nn
from torch.nn import functional

Function = Callable[..., Tensor]


class Twin(nn.Module):
    def __init__(self, model: keras.Model) -> None:
        super().__init__()
        self.parts, self._steps = nn.ModuleList(), list[tuple[Function, list[int], set[int]]]()
        places = {id(layer.output): place for place, layer in enumerate(model.layers)}
        sources = [[places[id(each)] for each in keras.tree.flatten(layer.input)] for layer in model.layers[1:]]
        for number, (layer, own) in enumerate(zip(model.layers[1:], sources, strict=True), 1):
            self._steps.append((self._function(layer), own, set(own).difference(*sources[number:])))
            if getattr(layer, "activation", None) and not isinstance(layer, layers.RNN):
                self._steps[-1] = _activated(self._steps[-1][0], layer.activation.__name__), *self._steps[-1][1:]

    def forward(self, x: Tensor) -> Tensor:
        values = {0: x}
        for number, (function, sources, ended) in enumerate(self._steps, 1):
            values[number] = x = function(*[values[each] for each in sources])
            for each in ended:
                del values[each]
        return x

    def _own(self, module: nn.Module) -> nn.Module:
        self.parts.append(module)
        return module

    def _on_channels(self, module: nn.Module) -> Function:
        self._own(module)
        return lambda x: module(x.movedim(-1, 1)).movedim(1, -1)

    def _function(self, layer: keras.Layer) -> Function:
        *inner, width = keras.tree.flatten(layer.input)[0].shape[1:]
        shape, axes = layer.output.shape[1:], tuple(range(1, len(inner) + 1))
        match layer:
            case layers.Dense():
                return self._own(nn.Linear(width, layer.units))
            case layers.Conv1D() | layers.Conv2D() | layers.DepthwiseConv2D():
                size, dilation, kind = (
                    layer.kernel_size[0],
                    layer.dilation_rate[0],
                    [nn.Conv1d, nn.Conv2d][len(inner) - 1],
                )
                padding, groups = (
                    dilation * (size // 2) * (layer.padding == "same"),
                    1 if hasattr(layer, "filters") else width,
                )
                return self._on_channels(
                    kind(width, shape[-1], size, layer.strides, padding, dilation, groups, layer.use_bias)
                )
            case layers.Conv2DTranspose():
                return self._on_channels(nn.ConvTranspose2d(width, layer.filters, layer.kernel_size, layer.strides))
            case layers.MaxPooling2D() | layers.AveragePooling2D():
                return self._on_channels((nn.MaxPool2d if layer.pool_mode == "max" else nn.AvgPool2d)(layer.pool_size))
            case layers.BatchNormalization():
                return self._on_channels((nn.BatchNorm2d if inner else nn.BatchNorm1d)(width))
            case layers.LayerNormalization():
                return self._own(nn.LayerNorm(width))
            case layers.Dropout():
                return self._own(nn.Dropout(layer.rate))
            case layers.Embedding():
                return self._own(nn.Embedding(layer.input_dim, layer.output_dim))
            case layers.MultiHeadAttention():
                return self._attention(layer, width)
            case layers.RNN() | layers.Bidirectional():
                one_way = getattr(layer, "forward_layer", layer)
                options = {"batch_first": True, "bidirectional": one_way is not layer}
                recurrent = self._own(getattr(nn, type(one_way).__name__)(width, one_way.units, **options))
                return lambda x: recurrent(x)[0] if len(shape) == 2 else recurrent(x)[0][:, -1]
        plain: dict[str, Function] = {
            "Activation": lambda x: x,
            "Add": operator.add,
            "Multiply": operator.mul,
            "Concatenate": lambda *parts: torch.cat(parts, -1),
            "Dot": lambda a, b: a @ b.mT,
            "Permute": lambda x: x.mT,
            "GlobalMaxPooling1D": lambda x: x.amax(1),
            **dict.fromkeys(["GlobalAveragePooling1D", "GlobalAveragePooling2D"], lambda x: x.mean(axes)),
            **dict.fromkeys(["Flatten", "Reshape"], lambda x: x.reshape(-1, *shape)),
        }
        return plain[type(layer).__name__]

    def _attention(self, layer: layers.MultiHeadAttention, width: int) -> Function:
        joint, last = self._own(nn.Linear(width, 3 * width)), self._own(nn.Linear(width, width))
        heads, dropout, is_causal = layer.num_heads, layer.dropout, isinstance(layer, CausalAttention)

        def attend(x: Tensor, _: Tensor) -> Tensor:
            parts = [each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in joint(x).chunk(3, -1)]
            mixed = functional.scaled_dot_product_attention(*parts, None, dropout * self.training, is_causal)
            return last(mixed.transpose(1, 2).flatten(2))

        return attend


def _activated(function: Function, name: str) -> Function:
    activation = None if name == "linear" else getattr(functional, name)
    return (lambda *inputs: activation(function(*inputs))) if activation else function


def one_pass(
    model: keras.Model,
    arrays: Sequence[np.ndarray],
    batch: int,
    topic: str,
    compiles: bool,
    group: tuple[str, int] | None,
) -> Callable[[], object]:
    """A function that trains for one epoch, or predicts. With the `group`'s meeting place and rank, under DDP."""
    x, y, predicts = torch.from_numpy(arrays[0]), torch.from_numpy(arrays[1]).long(), topic == "predict"
    twin: nn.Module = Twin(model).to(memory_format=torch.channels_last).train(not predicts)
    if group:
        torch.distributed.init_process_group("gloo", group[0], world_size=2, rank=group[1])
        twin = nn.parallel.DistributedDataParallel(twin, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(twin.parameters(), fused=True)

    @functools.partial(torch.compile, disable=not compiles, options={"freezing": predicts})
    def forward(x: Tensor, y: Tensor | None) -> list[Tensor]:
        with torch.autocast("cpu", enabled=topic == "bfloat16"):
            logits = twin(x)
            if y is None:
                return [logits]
            return [functional.cross_entropy(logits.flatten(0, -2), y.flatten()), logits.argmax(-1).eq(y).sum()]

    def train() -> None:
        for rows in torch.randperm(len(x)).split(batch):
            forward(x[rows], y[rows])[0].backward()
            optimizer.step()
            optimizer.zero_grad()

    def predict() -> Tensor:
        with torch.no_grad():
            return torch.cat([forward(rows, None)[0] for rows in x.split(batch)])

    return predict if predicts else train

"""Convolutions and pooling with the channels last. Each works on a view of its input's windows."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tfpar.compiler.ir.graph import Node
from tfpar.compiler.native import products, tensors
from tfpar.compiler.native.builder import Builder
from tfpar.compiler.native.machine.assembly import FLOAT, INT
from tfpar.compiler.native.products import Term
from tfpar.compiler.native.rules import reductions
from tfpar.compiler.native.rules.base import require, rule
from tfpar.compiler.native.tensors import Tensor

Taps = tuple[slice, ...]  # of a window, along each axis


class Slide(NamedTuple):
    """How a window moves along one axis. Output `o` has the inputs `o * stride + tap * dilation - before`."""

    length: int
    taps: int
    stride: int
    dilation: int
    before: int
    outputs: int

    @property
    def after(self) -> int:
        return (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1 - self.before - self.length


def _slides(node: Node, shape: Sequence[int], window: Sequence[int]) -> list[Slide]:
    strides, dilations = node.attr("strides"), node.attr("dilations") or [1] * len(shape)
    explicit, found = node.attr("explicit_paddings") or [0] * (2 * len(shape)), []
    require(node.attr("data_format", "NHWC")[-1] == "C" and len(shape) == len(strides) == len(window) + 2 and all(shape))
    require({strides[0], strides[-1], dilations[0], dilations[-1]} == {1} and node.output.dtype == FLOAT)
    for axis, taps in enumerate(window, 1):
        length, stride, extent = shape[axis], strides[axis], (taps - 1) * dilations[axis] + 1
        before, after = explicit[2 * axis : 2 * axis + 2]
        if node.attr("padding") == "SAME":
            total = max(0, (math.ceil(length / stride) - 1) * stride + extent - length)
            before, after = total // 2, total - total // 2
        outputs = (length + before + after - extent) // stride + 1
        require(outputs > 0 and taps > 0)
        found.append(Slide(length, taps, stride, dilations[axis], before, outputs))
    return found


def _windows(builder: Builder, x: Tensor, slides: Sequence[Slide], filler: float = 0, is_staged: bool = True) -> Tensor:
    """x[example, output..., tap..., channel]"""
    padded = builder.pad(x, [(0, 0), *((each.before, each.after) for each in slides), (0, 0)], filler)
    axes = [(each.outputs, {axis: each.stride}) for axis, each in enumerate(slides, 1)]
    axes += [(each.taps, {axis: each.dilation}) for axis, each in enumerate(slides, 1)]
    padded = builder.staged(padded) if is_staged else padded
    return padded.indexed([(x.shape[0], {0: 1}), *axes, (x.shape[-1], {x.rank - 1: 1})])


def _backwards(
    builder: Builder, result: Tensor, slides: Sequence[Slide], sources: Sequence[Tensor], gather: Callable[..., None]
) -> Tensor:
    """Fills the gradient of an input. Inputs that are a stride apart meet the same taps, and form a phase.

    `gather(part, taps, *windows)` gets a phase's part of the result, and the windows of the sources that reach it.
    """
    require(all(each.shape[:-1] == (result.shape[0], *(s.outputs for s in slides)) for each in sources))
    phases: list[list[tuple[int, range, Slide]]] = []
    for each in slides:
        phases.append([])
        for phase in range(min(each.stride, each.length)):
            taps = [tap for tap in range(each.taps) if (phase + each.before - tap * each.dilation) % each.stride == 0]
            step, last = each.stride // math.gcd(each.stride, each.dilation), taps[-1] if taps else 0
            before = (last * each.dilation - phase - each.before) // each.stride * bool(taps)
            inputs = len(range(phase, each.length, each.stride))
            slide = Slide(each.outputs, len(taps), 1, step * each.dilation // each.stride, before, inputs)
            phases[-1].append((phase, range(last, last - step * len(taps), -step), slide))
    widths = [(max(0, *(s.before for *_, s in own)), max(0, *(s.after for *_, s in own))) for own in phases]
    padded = [builder.staged(builder.pad(each, [(0, 0), *widths, (0, 0)])) for each in sources]
    for chosen in itertools.product(*phases):
        part = result[:, *(slice(phase, None, each.stride) for (phase, _, _), each in zip(chosen, slides, strict=True))]
        if not all(taps for _, taps, _ in chosen):
            builder.write(part, 0)
            continue
        own = [s._replace(length=s.length + sum(w), before=s.before - w[0]) for (*_, s), w in zip(chosen, widths, strict=True)]
        keys = tuple(slice(taps.start, taps.stop if taps.stop >= 0 else None, taps.step) for _, taps, _ in chosen)
        gather(part, keys, *(_windows(builder, each, own) for each in padded))
    return result


def _tap_axes(slides: Sequence[Slide]) -> list[int]:
    return list(range(len(slides) + 1, 2 * len(slides) + 1))


def _over_taps(builder: Builder, windows: Tensor, slides: Sequence[Slide], combine: reductions.Combine = "sum") -> Tensor:
    return builder.reduce(windows, _tap_axes(slides), combine)[..., *[0] * len(slides), :]


def _summed_into(builder: Builder, part: Tensor, windows: Tensor) -> None:
    count = part.rank - 2
    builder.reduce(windows, range(count + 1, 2 * count + 1), into=part[..., *[None] * count, :])


# Convolutions


@rule("Conv2D Conv3D")
def _convolution(builder: Builder, node: Node, x: Tensor, kernel: Tensor) -> Tensor:
    slides = _slides(node, x.shape, kernel.shape[:-2])
    return products.multiply(builder, [Term(_windows(builder, x, slides), kernel, 0, x.rank - 1)])


@rule("Conv2DBackpropInput Conv3DBackpropInputV2")
def _input_gradient(builder: Builder, node: Node, shape: Tensor, kernel: Tensor, gradient: Tensor) -> Tensor:
    result = tensors.empty(shape.integers, FLOAT)
    require(result.shape[-1] == kernel.shape[-2])

    def gather(part: Tensor, taps: Taps, windows: Tensor) -> None:
        products.multiply(builder, [Term(windows, kernel[taps].moved(-1, -2), 0, part.rank - 1)], part)

    return _backwards(builder, result, _slides(node, result.shape, kernel.shape[:-2]), [gradient], gather)


@rule("Conv2DBackpropFilter Conv3DBackpropFilterV2")
def _kernel_gradient(builder: Builder, node: Node, x: Tensor, shape: Tensor, gradient: Tensor) -> Tensor:
    *window, channels, filters = shape.integers
    require((channels, filters) == (x.shape[-1], gradient.shape[-1]))
    windows, count = _windows(builder, x, _slides(node, x.shape, window)), x.rank - 1
    by_tap = windows.transposed([*range(count, 2 * count), *range(count)])
    return products.multiply(builder, [Term(by_tap, gradient, 0, count)])


@rule("DepthwiseConv2dNative")
def _depthwise(builder: Builder, node: Node, x: Tensor, kernel: Tensor) -> Tensor:
    slides = _slides(node, x.shape, kernel.shape[:2])
    require(kernel.shape[2:] == (x.shape[-1], 1))
    return _over_taps(builder, _windows(builder, x, slides) * builder.store(kernel)[..., 0], slides)


@rule("DepthwiseConv2dNativeBackpropInput")
def _depthwise_input_gradient(builder: Builder, node: Node, shape: Tensor, kernel: Tensor, gradient: Tensor) -> Tensor:
    result, factors = tensors.empty(shape.integers, FLOAT), builder.store(kernel)[..., 0]
    require(kernel.shape[2:] == (result.shape[-1], 1) and gradient.shape[-1] == result.shape[-1])

    def gather(part: Tensor, taps: Taps, windows: Tensor) -> None:
        _summed_into(builder, part, windows * factors[taps])

    return _backwards(builder, result, _slides(node, result.shape, kernel.shape[:2]), [gradient], gather)


@rule("DepthwiseConv2dNativeBackpropFilter")
def _depthwise_kernel_gradient(builder: Builder, node: Node, x: Tensor, shape: Tensor, gradient: Tensor) -> Tensor:
    windows = _windows(builder, x, _slides(node, x.shape, shape.integers[:2]))
    require(shape.integers[2:] == [x.shape[-1], 1] and gradient.shape == (*windows.shape[:3], x.shape[-1]))
    terms = (windows * builder.staged(gradient)[:, :, :, None, None]).moved(2, 4)
    return builder.reduce(terms, [0, 1, 4])[0, 0, :, :, 0, :, None]


# Pooling


def _pool_slides(node: Node, shape: Sequence[int]) -> list[Slide]:
    require(node.attr("ksize")[0] == node.attr("ksize")[-1] == 1 and node.attr("padding") != "EXPLICIT")
    return _slides(node, shape, node.attr("ksize")[1:-1])


def _pool_windows(builder: Builder, x: Tensor, slides: list[Slide], filler: float) -> Tensor:
    return _windows(builder, x, slides, filler, is_staged=any(each.taps > each.stride for each in slides))


def _counts(slides: list[Slide]) -> Tensor:
    """The inputs in each window."""
    counts = np.ones((), FLOAT)
    for each in slides:
        starts = np.arange(each.outputs) * each.stride - each.before
        counts = np.multiply.outer(counts, np.minimum(starts + each.taps, each.length) - np.maximum(starts, 0))
    return tensors.constant(counts.astype(FLOAT)[..., None])


@rule("MaxPool MaxPool3D")
def _max_pool(builder: Builder, node: Node, x: Tensor) -> Tensor:
    slides = _pool_slides(node, x.shape)
    return _over_taps(builder, _pool_windows(builder, x, slides, -math.inf), slides, "max")


@rule("MaxPoolGrad")
def _max_pool_gradient(builder: Builder, node: Node, x: Tensor, pooled: Tensor, gradient: Tensor) -> Tensor:
    """The first of a window's largest inputs gets its gradient."""
    slides = _pool_slides(node, x.shape)
    windows = _pool_windows(builder, x, slides, -math.inf)
    chosen = reductions.first_extreme(builder, windows, _tap_axes(slides), "max")[..., 0, 0, :]
    numbers = builder.reshape(tensors.iota(slides[0].taps * slides[1].taps), [slides[0].taps, slides[1].taps, 1])
    require(gradient.shape == chosen.shape)

    def gather(part: Tensor, taps: Taps, gradients: Tensor, places: Tensor) -> None:
        _summed_into(builder, part, tensors.where(places.equals(numbers[taps].cast(INT)), gradients, 0))

    return _backwards(builder, tensors.empty(x.shape, FLOAT), slides, [gradient, chosen], gather)


@rule("AvgPool AvgPool3D")
def _average_pool(builder: Builder, node: Node, x: Tensor) -> Tensor:
    slides = _pool_slides(node, x.shape)
    return _over_taps(builder, _pool_windows(builder, x, slides, 0), slides) / _counts(slides)


@rule("AvgPoolGrad AvgPool3DGrad")
def _average_pool_gradient(builder: Builder, node: Node, shape: Tensor, gradient: Tensor) -> Tensor:
    result, slides = tensors.empty(shape.integers, FLOAT), _pool_slides(node, shape.integers)
    require(gradient.shape[-1] == result.shape[-1])

    def gather(part: Tensor, taps: Taps, windows: Tensor) -> None:
        _summed_into(builder, part, windows)

    return _backwards(builder, result, slides, [gradient / _counts(slides)], gather)

"""Convolutions and pooling with the channels last. Each works on a view of its input's windows."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfpar.compiler.ir.graph import Node
from tfpar.compiler.native import products, tensors, winograd
from tfpar.compiler.native.builder import Builder
from tfpar.compiler.native.machine.assembly import FLOAT, INT
from tfpar.compiler.native.products import Term
from tfpar.compiler.native.rules import reductions
from tfpar.compiler.native.rules.base import numpy_type, require, rule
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

    def reached(self, tap: int) -> tuple[int, int, int]:
        """The first input that a tap meets, the output that this goes to, and the number of such pairs."""
        shift = tap * self.dilation - self.before
        first = max(0, -(shift // self.stride))
        count = min(self.outputs, -((shift - self.length) // self.stride)) - first
        return first * self.stride + shift, first, max(0, count)


def _slides(node: Node, shape: Sequence[int], window: Sequence[int]) -> list[Slide]:
    strides, dilations = node.attr("strides"), node.attr("dilations") or [1] * len(shape)
    explicit, found = node.attr("explicit_paddings") or [0] * (2 * len(shape)), []
    require(
        node.attr("data_format", "NHWC")[-1] == "C" and len(shape) == len(strides) == len(window) + 2 and all(shape)
    )
    require({strides[0], strides[-1], dilations[0], dilations[-1]} == {1} and numpy_type(node.output.dtype) == FLOAT)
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
        own = [
            s._replace(length=s.length + sum(w), before=s.before - w[0])
            for (*_, s), w in zip(chosen, widths, strict=True)
        ]
        keys = tuple(slice(taps.start, taps.stop if taps.stop >= 0 else None, taps.step) for _, taps, _ in chosen)
        gather(part, keys, *(_windows(builder, each, own) for each in padded))
    return result


def _tap_axes(slides: Sequence[Slide]) -> list[int]:
    return list(range(len(slides) + 1, 2 * len(slides) + 1))


def _over_taps(
    builder: Builder, windows: Tensor, slides: Sequence[Slide], combine: reductions.Combine = "sum"
) -> Tensor:
    return builder.reduce(windows, _tap_axes(slides), combine)[..., *[0] * len(slides), :]


def _summed_into(builder: Builder, part: Tensor, windows: Tensor) -> None:
    count = part.rank - 2
    builder.reduce(windows, range(count + 1, 2 * count + 1), into=part[..., *[None] * count, :])


# Convolutions

_BY_WINDOWS, _BY_TAPS = 0, 1  # or else the size of Winograd's tiles
_FOR_EACH_VALUE, _FOR_EACH_WEIGHT = 6, 24  # multiplications that take as long as transforming one


def _method(builder: Builder, node: Node, slides: list[Slide], examples: int, channels: int, filters: int) -> int:
    """The one with the fewest multiplications. Going tap by tap skips the padding, which is most of a tiny image."""
    per_value = examples * (channels * filters + _FOR_EACH_VALUE * filters)
    costs = {
        _BY_WINDOWS: examples * channels * filters * math.prod(each.outputs * each.taps for each in slides),
        _BY_TAPS: 1.3 * per_value * math.prod(sum(each.reached(tap)[2] for tap in range(each.taps)) for each in slides),
    }
    if len(slides) == 2 and all((each.taps, each.stride, each.dilation) == (3, 1, 1) for each in slides):
        # In the forward pass a ReLU may follow, whose gradient tells an exact 0 from a rounding error.
        for tile in (2,) if builder.trains and not node.origin.is_backward else (2, 4):
            tiles = math.prod(math.ceil(each.outputs / tile) for each in slides)
            for_tiles = tiles * (per_value + _FOR_EACH_VALUE * examples * channels)
            costs[tile] = (tile + 2) ** 2 * (for_tiles + _FOR_EACH_WEIGHT * channels * filters)
    return min(costs, key=costs.__getitem__)


def _taps(slides: list[Slide]) -> Iterator[tuple[tuple[int, ...], Taps, Taps]]:
    """Each tap, with the inputs that it meets and the outputs that these go to."""
    for tap in itertools.product(*(range(each.taps) for each in slides)):
        reached = [(*each.reached(index), each.stride) for each, index in zip(slides, tap, strict=True)]
        inputs = (slice(first, first + count * stride, stride) for first, _, count, stride in reached)
        yield tap, (slice(None), *inputs), (slice(None), *(slice(first, first + n) for _, first, n, _ in reached))


@rule("Conv2D Conv3D")
def _convolution(builder: Builder, node: Node, x: Tensor, kernel: Tensor) -> Tensor:
    slides = _slides(node, x.shape, kernel.shape[:-2])
    method, outputs = _method(builder, node, slides, x.shape[0], *kernel.shape[-2:]), [each.outputs for each in slides]
    if method == _BY_WINDOWS:
        return products.multiply(builder, [Term(_windows(builder, x, slides), kernel, 0, x.rank - 1)])
    if method != _BY_TAPS:
        return winograd.convolve(builder, x, kernel, [each.before for each in slides], outputs, method)
    builder.write(result := tensors.empty([x.shape[0], *outputs, kernel.shape[-1]], FLOAT), 0)
    x = builder.staged(x)
    for tap, inputs, own in (each for each in _taps(slides) if result[each[2]].size):
        products.multiply(builder, [Term(x[inputs], kernel[tap], 0, x.rank - 1)], result[own], adds=True)
    return result


@rule("Conv2DBackpropInput Conv3DBackpropInputV2")
def _input_gradient(builder: Builder, node: Node, shape: Tensor, kernel: Tensor, gradient: Tensor) -> Tensor:
    result, kernel = tensors.empty(shape.integers, FLOAT), kernel.moved(-1, -2)
    slides = _slides(node, result.shape, kernel.shape[:-2])
    require(gradient.shape == (result.shape[0], *(each.outputs for each in slides), kernel.shape[-2]))
    require(result.shape[-1] == kernel.shape[-1])

    def gather(part: Tensor, taps: Taps, windows: Tensor) -> None:
        products.multiply(builder, [Term(windows, kernel[taps], 0, part.rank - 1)], part)

    if (method := _method(builder, node, slides, result.shape[0], *kernel.shape[-2:])) == _BY_WINDOWS:
        return _backwards(builder, result, slides, [gradient], gather)
    if method != _BY_TAPS:
        before = [2 - each.before for each in slides]
        return winograd.convolve(builder, gradient, kernel[::-1, ::-1], before, result.shape[1:3], method)
    builder.write(result, 0)
    gradient = builder.staged(gradient)
    for tap, inputs, own in (each for each in _taps(slides) if gradient[each[2]].size):
        products.multiply(builder, [Term(gradient[own], kernel[tap], 0, result.rank - 1)], result[inputs], adds=True)
    return result


@rule("Conv2DBackpropFilter Conv3DBackpropFilterV2")
def _kernel_gradient(builder: Builder, node: Node, x: Tensor, shape: Tensor, gradient: Tensor) -> Tensor:
    (*window, channels, filters), count = shape.integers, x.rank - 1
    slides = _slides(node, x.shape, window)
    require(channels == x.shape[-1] and gradient.shape == (x.shape[0], *(each.outputs for each in slides), filters))
    if (method := _method(builder, node, slides, x.shape[0], channels, filters)) == _BY_WINDOWS:
        by_tap = _windows(builder, x, slides).transposed([*range(count, 2 * count), *range(count)])
        return products.multiply(builder, [Term(by_tap, gradient, 0, count)])
    if method != _BY_TAPS:
        return winograd.kernel_gradient(builder, x, gradient, [each.before for each in slides], method)
    result, x, gradient = tensors.empty(shape.integers, FLOAT), builder.staged(x), builder.staged(gradient)
    for tap, inputs, own in _taps(slides):
        if gradient[own].size:
            products.multiply(builder, [Term(x[inputs].moved(-1, 0), gradient[own])], result[tap])
        else:
            builder.write(result[tap], 0)
    return result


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

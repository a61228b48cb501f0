"""Convolutions, pooling and other ops on images, which all have the batch first."""

from tfpar.graph.ir import Node
from tfpar.graph.rules.base import Rule, rule
from tfpar.graph.rules.signatures import ShapeOf, Signature, define, labels_of

define("Conv2D Conv3D DepthwiseConv2dNative Dilation2D", "b~ -> b~", is_heavy=True, needs_rows=True)
define(
    "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter Dilation2DBackpropFilter",
    "b~, ~, b~ -> ~",
    combine="sum",
    needs_rows=True,
)
define("Dilation2DBackpropInput", "bHWC, ~, b~ -> bHWC", needs_rows=True)
define(
    "AvgPool AvgPool3D MaxPool MaxPoolV2 MaxPool3D ExtractImagePatches ExtractVolumePatches DepthToSpace SpaceToDepth"
    " ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate",
    "b~ -> b~",
    needs_rows=True,
)
define("LRN", "bHWC -> bHWC", needs_rows=True)
define("LRNGrad", "bHWC, bHWC, bHWC -> bHWC", needs_rows=True)
define("MaxPoolGrad MaxPoolGradV2", "bHWC, b~, b~ -> bHWC", needs_rows=True)
define("MaxPool3DGrad", "bDHWC, b~, b~ -> bDHWC", needs_rows=True)
define("MaxPoolGradGrad MaxPoolGradGradV2", "b~, bHWC, b~ -> bHWC", needs_rows=True)
define("ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad", "b~, bHWC -> bHWC", needs_rows=True)
define("ResizeNearestNeighborGrad", "b__C, #HW -> bHWC", needs_rows=True)
define("ImageProjectiveTransformV2 ImageProjectiveTransformV3", "...__C, ..._, #HW -> ...HWC", needs_rows=True)


@rule("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput AvgPoolGrad AvgPool3DGrad")
def input_gradient(node: Node) -> Rule | None:
    """The first input is the shape of the output, and the last the gradient."""
    shape, gradient = node.inputs[0].lengths(), node.inputs[-1]
    if shape is None or len(shape) != gradient.rank:
        return None
    labels = labels_of(gradient.rank)
    inputs = [ShapeOf(labels), *[()] * (len(node.inputs) - 2), [0]]
    return Signature(inputs, [labels], whole=labels[1:], needs_rows=True, is_heavy="Conv" in node.type)

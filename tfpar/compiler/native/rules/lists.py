"""The lists of a loop that is unrolled."""

from tfpar.compiler.ir.graph import Node
from tfpar.compiler.native import tensors
from tfpar.compiler.native.builder import Builder
from tfpar.compiler.native.machine.assembly import INT
from tfpar.compiler.native.rules.base import Item, TensorList, numpy_type, require, rule
from tfpar.compiler.native.tensors import Tensor


@rule("EmptyTensorList TensorListReserve", computes=False)
def _new(builder: Builder, node: Node, shape: Tensor, length: Tensor) -> TensorList:
    return TensorList((None,) * length.integers[0] if node.type == "TensorListReserve" else ())


@rule("TensorListFromTensor", computes=False)
def _from_tensor(builder: Builder, node: Node, x: Tensor, shape: Tensor) -> TensorList:
    return TensorList(tuple(x[index] for index in range(x.shape[0])))


@rule("TensorListLength", computes=False)
def _length(builder: Builder, node: Node, held: TensorList) -> Tensor:
    return tensors.full((), len(held.items), INT)


@rule("TensorListPushBack", computes=False)
def _push(builder: Builder, node: Node, held: TensorList, item: Tensor) -> TensorList:
    return TensorList((*held.items, item))


@rule("TensorListPopBack", computes=False)
def _pop(builder: Builder, node: Node, held: TensorList, shape: Tensor) -> list[Item]:
    return [TensorList(held.items[:-1]), _item(node, held, len(held.items) - 1, shape)]


@rule("TensorListSetItem", computes=False)
def _set(builder: Builder, node: Node, held: TensorList, index: Tensor, item: Tensor) -> TensorList:
    (place,) = index.integers
    require(0 <= place < len(held.items))
    return TensorList((*held.items[:place], item, *held.items[place + 1 :]))


@rule("TensorListGetItem", computes=False)
def _get(builder: Builder, node: Node, held: TensorList, index: Tensor, shape: Tensor) -> Tensor:
    return _item(node, held, index.integers[0], shape)


@rule("TensorListStack", computes=False)
def _stack(builder: Builder, node: Node, held: TensorList, shape: Tensor) -> Tensor:
    """In memory the batch stays first, so that each thread keeps its rows."""
    items = [_item(node, held, index, shape) for index in range(len(held.items))]
    require(items and node.attr("num_elements", -1) in (-1, len(items)))
    axis = min(1, items[0].rank)
    stacked = [each[None].moved(0, axis) for each in items]
    return (builder.concatenate(stacked, axis) if stacked[1:] else stacked[0]).moved(axis, 0)


def _item(node: Node, held: TensorList, index: int, shape: Tensor) -> Tensor:
    require(0 <= index < len(held.items))
    if item := held.items[index]:
        return item
    lengths = next((each.shape for each in held.items if each), shape.integers)
    require(min(lengths, default=0) >= 0)
    return tensors.full(lengths, 0, numpy_type(node.outputs[-1].dtype))

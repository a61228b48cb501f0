"""Random programs on tensors of `[rows, 4]`. Each op leaves that shape and comes back to it."""

import tensorflow as tf
from hypothesis import strategies as st
from rule_cases import w


def _rows(x):
    return x.shape[0] or tf.shape(x)[0]


def _joined(x, y, weights):
    both = tf.tanh(tf.concat([x, y], 0) @ weights)
    return both[: _rows(x)] * both[_rows(x) :]


def _with_other_rows(x, y, weights):
    both = tf.concat([weights, x, y], 0)
    return (both - tf.reduce_mean(both, 0))[4 + _rows(x) :]


def _recurrent(x, y, weights):
    steps = tf.stack([x, y, x])
    return tf.reduce_sum(tf.scan(lambda state, each: tf.tanh(state @ weights + each), steps, tf.zeros_like(x)), 0)


def _batch_norm(x, y, weights):
    images = tf.reshape(tf.stack([x, y + w(4)], 1), [-1, 2, 2, 2])
    found = tf.raw_ops.FusedBatchNormV3(x=images, scale=weights[0, :2], offset=w(2), mean=[], variance=[], epsilon=0.1)
    return tf.reshape(found[0], [-1, 8])[:, 2:6]


def _convolution(x, y, weights):
    return tf.nn.conv1d(tf.stack([x, y], 1), tf.stack([weights, weights]), 1, "VALID")[:, 0]


def _masked_mean(x, y, _):
    mask = tf.cast(y > 0, tf.float32)
    return x * tf.math.divide_no_nan(tf.reduce_sum(x * mask), tf.reduce_sum(mask))


def _picks(x):
    return tf.argsort(tf.round(4 * tf.stop_gradient(x) + 0.123), stable=True)


OPS = {
    "dense": lambda x, y, weights: tf.tanh(x @ weights),
    "transposed dense": lambda x, y, weights: tf.transpose(tf.matmul(weights, x, transpose_b=True)),
    "einsum": lambda x, y, weights: tf.einsum("bi,bj,ij->bj", x, y, weights),
    "product": lambda x, y, weights: tf.sin(x * y + weights[0]),
    "softmax": lambda x, y, _: tf.nn.softmax(x),
    "softmax over rows": lambda x, y, _: tf.nn.softmax(x, 0),
    "centre": lambda x, y, _: x - tf.reduce_mean(y, 0),
    "peak": lambda x, y, _: x - tf.stop_gradient(tf.reduce_max(y, 0, keepdims=True)),
    "sums": lambda x, y, weights: x * (tf.reduce_sum(x, 0) / 3 - 2 * tf.reduce_mean(y) + weights[1]),
    "gram": lambda x, y, weights: x @ tf.tanh(tf.matmul(x, y, transpose_a=True) + weights),
    "similarities": lambda x, y, _: tf.nn.softmax(tf.matmul(x, y, transpose_b=True)) @ y,
    "masked mean": _masked_mean,
    "joined rows": _joined,
    "other rows": _with_other_rows,
    "split": lambda x, y, _: tf.subtract(*tf.split(tf.sin(tf.concat([x, y], 0)), 2)),
    "interleaved": lambda x, y, _: tf.reshape(tf.sin(tf.reshape(tf.stack([x, y], 1), [-1, 4])), [-1, 8])[:, 3:7],
    "stacked": lambda x, y, _: tf.reduce_sum(tf.reshape(tf.cos(tf.reshape(tf.stack([x, y]), [-1])), [2, -1, 4]), 0),
    "tiled": lambda x, y, _: tf.reduce_mean(tf.reshape(tf.tile(x, [2, 1]) * tf.repeat(y, 2, 0), [2, -1, 4]), 0),
    "scrambled": lambda x, y, _: tf.reshape(tf.transpose(x), [-1, 4]) + y,
    "flat": lambda x, y, _: tf.reshape(tf.reshape(x, [-1, 2]) @ w(2, 2), tf.shape(y)),
    "shifted": lambda x, y, _: tf.pad(x, [[1, 0], [0, 0]])[:-1] + tf.pad(y, [[0, 0], [0, 1]])[:, 1:],
    "reversed": lambda x, y, _: x[::-1] * y[:, ::-1],
    "running sum": lambda x, y, _: tf.cumsum(x, 0) / 4 + tf.cumsum(y, 1) / 4,
    "row numbers": lambda x, y, _: x * tf.cast(tf.range(_rows(x)), tf.float32)[:, None] / tf.cast(tf.size(y), x.dtype),
    "identity matrix": lambda x, y, _: (tf.eye(_rows(x)) + 0.1) @ x,
    "broadcast": lambda x, y, weights: tf.broadcast_to(weights[2], tf.shape(x)) * tf.fill(tf.shape(y), 0.5),
    "noise": lambda x, y, _: x * tf.random.stateless_normal(tf.shape(y), [1, 2]),
    "generated": lambda x, y, weights: tf.random.stateless_uniform([_rows(x), 4], [3, 4]) @ weights,
    "embedding": lambda x, y, weights: x + tf.gather(weights, _picks(y)[:, 0]),
    "along rows": lambda x, y, _: tf.gather(x, _picks(y), batch_dims=1),
    "diagonal": lambda x, y, _: y * tf.gather_nd(x, tf.stack([tf.range(_rows(x)), _picks(y)[:, 0]], 1))[:, None],
    "centroids": lambda x, y, _: tf.gather(tf.math.unsorted_segment_sum(x, _picks(y)[:, 0], 4), _picks(y)[:, 1]),
    "recurrent": _recurrent,
    "batch norm": _batch_norm,
    "convolution": _convolution,
}


def _loop(body, x, values, weights):
    def step(index, x, total):
        x = tf.tanh(_apply(body, [*values, x], weights)[-1])
        return index + 1, tf.ensure_shape(x, values[0].shape), total + tf.reduce_sum(x, 0)

    x = tf.ensure_shape(x, values[0].shape)
    _, x, total = tf.while_loop(lambda index, *_: index < 2, step, (0, x, tf.zeros(4)))
    return x + total / 8


def _condition(body, x, values, weights):
    return tf.cond(tf.reduce_sum(values[0]) > 0, lambda: _apply(body, [*values, x], weights)[-1], lambda: x * x)


CONTROL = {"loop": _loop, "condition": _condition}


def programs(depth=0, names=None):
    """Lists of an op or a control with its body, and the positions of earlier values, counted from the latest."""
    place = st.integers(0, 2)
    ops = st.tuples(st.sampled_from(names or list(OPS)), place, place)
    if depth < 2:
        ops = st.one_of(ops, ops, st.tuples(st.sampled_from(list(CONTROL)), programs(depth + 1, names), place))
    return st.lists(ops, min_size=1 if depth else 3, max_size=2 if depth else 4)


def _apply(program, values, weights):
    for name, first, second in program:
        y = values[-1 - second % len(values)]
        if name in CONTROL:
            result = CONTROL[name](first, y, values, weights)
        else:
            result = OPS[name](values[-1 - first % len(values)], y, weights)
        values = [*values, tf.ensure_shape(result, values[0].shape)]
    return values


def run(program, x, weights=None):
    """The last value, a loss of all values, and its gradients."""
    weights = w(4, 4) / 2 if weights is None else weights
    with tf.GradientTape() as tape:
        tape.watch([x, weights])
        values = _apply(program, [x], weights)
        loss = tf.add_n([tf.reduce_mean(tf.sin(each)) for each in values])
    gradients = tape.gradient(loss, [x, weights], unconnected_gradients="zero")
    return values[-1], loss, *map(tf.convert_to_tensor, gradients)

"""TensorFlow's all-reduce op, with keys that every worker derives alike.

A strategy numbers its collectives as they run. The numbers fall out of step after an error, and one
number cannot serve a loop whose tensor changes size.
"""

import zlib

import tensorflow as tf

from tfpar.backends import devices

_GROUP_KEYS = {"CPU": 7_000_001, "GPU": 7_000_002}  # clear of those that strategies hand out
_NCCL_TYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64)


class CollectiveGroup:
    """One replica's membership of a group of `size`."""

    def __init__(self, size: int, device: str) -> None:
        self._size = size
        self._device = device
        # Collectives that share a token start in program order, which NCCL needs on every replica.
        with tf.init_scope():
            with tf.device(device):
                self._token = tf.Variable(0.0, trainable=False)
            with tf.device(devices.CPU):
                self._host_token = tf.Variable(0.0, trainable=False)

    def sum(self, values: tf.Tensor, site: str, salt: tf.Tensor | int = 0, host_types: bool = True) -> tf.Tensor:
        """Sums a vector. Calls with different `salt` never meet.

        With `host_types`, integers are summed on the CPU, which needs one replica a process.
        """
        dtype, length = values.dtype, values.shape[0]
        on_gpu = "GPU" in self._device and (dtype in _NCCL_TYPES or not host_types)
        if on_gpu and dtype not in _NCCL_TYPES:
            values = tf.cast(values, tf.float64)
        key = zlib.crc32(f"{site} {dtype.name} {length}".encode()) % 2**30 + salt * 1009
        size = tf.size(values)
        if length is None:  # a key is bound to one shape, so pad to one of a few, each with its key
            step = tf.cast(tf.math.ceil(4 * tf.experimental.numpy.log2(tf.cast(size + 1, tf.float64))), tf.int32)
            padded = tf.cast(tf.math.ceil(2 ** (tf.cast(step, tf.float64) / 4)), tf.int32)
            values, key = tf.pad(values, [[0, padded - size]]), key + step
        on_host = "GPU" in self._device and not on_gpu
        with tf.device(devices.CPU if on_host else self._device):
            total = tf.raw_ops.CollectiveReduceV2(
                input=values,
                group_size=self._size,
                group_key=_GROUP_KEYS["GPU" if on_gpu else "CPU"],
                instance_key=key,
                ordering_token=[(self._host_token if on_host else self._token).handle],
                merge_op="Add",
                final_op="Id",
                communication_hint="nccl" if on_gpu else "ring",
            )
        return tf.cast(total[:size] if length is None else total, dtype)

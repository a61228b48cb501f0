"""Passes Python values between workers, over the backend's all-reduce."""

import pickle
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar.backends import devices
from tfpar.backends.base import Backend

# Every exchange opens with a slot of this many words for each worker. Most messages fit, and workers
# that are at different calls still meet and can say so.
_SLOT = 256


class Mailbox:
    """Gathers one picklable value from each worker."""

    def __init__(self, backend: Backend) -> None:
        self._rank, self._size = backend.place.rank, backend.place.size
        self._sum_slots, self._sum_rest = (
            tf.function(
                lambda words, site=site: backend.sum(words, site),
                input_signature=[tf.TensorSpec([length], tf.int32)],
                autograph=False,
            )
            for site, length in (("slots", self._size * _SLOT), ("rest", None))
        )

    def gather(self, value: Any) -> list[Any]:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        words = np.frombuffer(data + bytes(-len(data) % 4), np.int32)  # pickle ignores the padding
        head, rest = words[: _SLOT - 1], words[_SLOT - 1 :]
        slots = np.zeros((self._size, _SLOT), np.int32)
        slots[self._rank, : 1 + len(head)] = np.concatenate([[len(rest)], head])
        with tf.device(devices.CPU):
            slots = self._sum_slots(slots.ravel()).numpy().reshape(slots.shape)
            bounds = np.concatenate([[0], np.cumsum(slots[:, 0])])
            rests = np.zeros(bounds[-1], np.int32)
            if len(rests):
                rests[bounds[self._rank] : bounds[self._rank + 1]] = rest
                rests = self._sum_rest(rests).numpy()
        return [
            pickle.loads(slots[rank, 1:].tobytes() + rests[bounds[rank] : bounds[rank + 1]].tobytes())
            for rank in range(self._size)
        ]

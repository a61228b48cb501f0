"""Passes Python values and arrays between workers, over the backend's collectives."""

import itertools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar.backends import devices
from tfpar.backends.base import Backend

# Every exchange opens with an all-reduce of a slot of this many words for each worker. Most messages fit,
# and workers that are at different calls still meet and can say so.
_SLOT = 256
_FEW = 8  # workers, each of whom can send all slots to all others
_CHUNK = 2**24  # words that a worker passes to one collective; gRPC takes no message over 2 GB
_WORDS = tf.TensorSpec([None], tf.int32)


class Mailbox:
    """Each method is a collective: every worker calls it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._rank, self._size = backend.place.rank, backend.place.size
        self._functions: dict[str, Callable[..., tf.Tensor]] = {}

    def gather(self, value: object) -> list[Any]:
        """One picklable value from each worker."""
        words = _words(np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8))
        head, rest = words[: _SLOT - 1], words[_SLOT - 1 :]
        slots = np.zeros((self._size, _SLOT), np.int32)
        slots[self._rank, : 1 + len(head)] = np.concatenate([[len(rest)], head])
        all_reduce = self._backend.host_collectives().all_reduce
        slots = self._run("slots", all_reduce, slots.ravel(), is_short=self._size <= _FEW).reshape(slots.shape)
        tails = self._gather_words(rest, slots[:, 0])
        messages = (b"".join(each.data for each in (slot[1:], *tail)) for slot, tail in zip(slots, tails, strict=True))
        return [pickle.loads(message) for message in messages]  # pickle ignores the padding

    def reduce(self, vector: np.ndarray, reduction: Callable[..., np.ndarray]) -> np.ndarray:
        """`reduction(every worker's vector, axis=0)`, for vectors of one type and length.

        Each worker reduces a shard, which sends what a ring all-reduce does. Unlike one, it keeps NumPy's
        types, NaNs and order of addition.
        """
        step, results = 4 * _CHUNK // vector.itemsize, []
        for start in range(0, len(vector), step):
            chunk = vector[start : start + step]
            width = 4 * -(-len(chunk) // (4 * self._size))  # whole words, whatever the type
            padded = np.pad(chunk, (0, width * self._size - len(chunk)))
            shards = self._run("shards", self._backend.host_collectives().all_to_all, padded.view(np.int32))
            own = reduction(shards.view(vector.dtype).reshape(self._size, width), axis=0)
            gathered = self._gather_words(own.view(np.int32), np.full(self._size, own.nbytes // 4, np.int32))
            results.append(np.concatenate([*itertools.chain(*gathered)]).view(own.dtype)[: len(chunk)])
        return np.concatenate(results)

    def gather_bytes(self, data: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
        """Every worker's bytes, where all know how many those are. It saves `gather` its copies."""
        chunks = self._gather_words(_words(data), -(-np.array(sizes, np.int64) // 4))
        joined = (each[0] if len(each) == 1 else np.concatenate([np.zeros(0, np.int32), *each]) for each in chunks)
        return [words.view(np.uint8)[:size] for words, size in zip(joined, sizes, strict=True)]

    def _gather_words(self, words: np.ndarray, lengths: np.ndarray) -> list[list[np.ndarray]]:
        """Each worker's words, in chunks."""
        collectives = self._backend.host_collectives()
        chunks: list[list[np.ndarray]] = [[] for _ in lengths]
        for start in range(0, lengths.max(), _CHUNK):
            own, counts = words[start : start + _CHUNK], np.clip(lengths - start, 0, _CHUNK).astype(np.int32)
            root, *other_senders = map(int, np.flatnonzero(counts))
            if other_senders:
                joined = self._run("words", collectives.all_gather, own, counts)
            else:
                own = own if self._rank == root else np.zeros(counts[root], np.int32)
                joined = self._run(f"words of {root}", collectives.broadcast, own, root=root)
            for each, chunk in zip(chunks, np.split(joined, np.cumsum(counts)[:-1]), strict=True):
                each.append(chunk)
        return chunks

    def _run(self, site: str, collective: Callable[..., tf.Tensor], *vectors: np.ndarray, **options: int) -> np.ndarray:
        with tf.device(devices.CPU):
            if site not in self._functions:
                function = tf.function(lambda *each: collective(*each, site=f"job {site}", **options), autograph=False)
                self._functions[site] = function.get_concrete_function(*[_WORDS] * len(vectors))
            return self._functions[site](*map(tf.constant, vectors)).numpy()


def _words(data: np.ndarray) -> np.ndarray:
    return (np.pad(data, (0, -len(data) % 4)) if len(data) % 4 else data).view(np.int32)

"""The models' sizes, and the numbers that both halves make from a seed."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

STEPS = 2  # that are compared; the second one starts from the first one's optimizer state and seeds
LEARNING_RATE = 1e-4
EPSILON = 1e-3  # with Adam's default, an early update is the gradient's sign, which rounding can flip
_TEXTURES = 4  # the classes that occur in a batch of images


@dataclasses.dataclass(frozen=True)
class Sizes:
    batch: int
    length: int  # of an image's side, or of a sequence
    classes: int  # for the GPT, also the rows of its table
    width: int
    blocks: Sequence[int]  # of each stage
    heads: int = 0
    patch: int = 0
    dropout: float = 0.0


_FULL = {
    "resnet50": Sizes(32, 224, 1000, 64, (3, 4, 6, 3)),
    "vit": Sizes(32, 224, 1000, 768, (12,), heads=12, patch=16),
    "gpt": Sizes(8, 512, 50257, 768, (12,), heads=12, dropout=0.1),
}
_SMALL = {
    "resnet50": Sizes(8, 32, 10, 8, (1,)),
    "vit": Sizes(8, 16, 10, 32, (1,), heads=2, patch=4),
    "gpt": Sizes(8, 16, 5000, 32, (1,), heads=2, dropout=0.1),
}
NAMES = [f"{model}-{precision}" for model in _FULL for precision in ("float32", "bfloat16")]


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    is_small: bool

    @property
    def model(self) -> str:
        return self.name.split("-")[0]

    @property
    def is_bfloat16(self) -> bool:
        return self.name.endswith("bfloat16")

    @property
    def in_float32(self) -> "Case":
        return Case(f"{self.model}-float32", self.is_small)

    @property
    def sizes(self) -> Sizes:
        return (_SMALL if self.is_small else _FULL)[self.model]

    def batch(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """There is something to learn in it. On pure noise, a gradient is a small remainder that rounding swamps."""
        rows, length, classes = self.sizes.batch, self.sizes.length, self.sizes.classes
        if self.model == "gpt":  # as in a text, a few tokens are frequent
            any_token, halvings = _integers((2, rows, length + 1), classes, (1, step))
            tokens = any_token >> halvings % classes.bit_length()
            return tokens[:, :-1].copy(), tokens[:, 1:].copy()
        labels = _integers((rows,), _TEXTURES, (1, step))
        textures = np.tile(noise((_TEXTURES, 4, 4, 3), (2,)), (1, length // 4, length // 4, 1))
        return textures[labels] + noise((rows, length, length, 3), (4, step)) / 2, labels


def noise(shape: Sequence[int], seed: Sequence[int]) -> np.ndarray:
    """Uniform, with a mean of 0 and a variance of 1."""
    return _bits(shape, seed).view(np.int32).astype(np.float32) * np.float32(math.sqrt(3) / 2**31)


def _integers(shape: Sequence[int], limit: int, seed: Sequence[int]) -> np.ndarray:
    return (_bits(shape, seed) % limit).astype(np.int32)


def _bits(shape: Sequence[int], seed: Sequence[int]) -> np.ndarray:
    """NumPy keeps a bit generator's stream from version to version, but not that of a distribution."""
    size = math.prod(shape)
    return np.random.PCG64(seed).random_raw((size + 1) // 2).view(np.uint32)[:size].reshape(shape)

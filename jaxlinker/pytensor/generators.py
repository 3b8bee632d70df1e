"""Conversions between NumPy generators, which PyTensor stores, and JAX's raw key data."""

import hashlib
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.random.bit_generator import ISpawnableSeedSequence
from numpy.typing import ArrayLike, DTypeLike

from jaxlinker.pickles import Portable


def to_key(generator: Generator) -> np.ndarray:
    """Hash the whole state of `generator` into two uint32 words, without advancing it."""
    digest = hashlib.blake2b(_serialize(generator.bit_generator.state), digest_size=8).digest()
    return np.frombuffer(digest, "<u4").astype(np.uint32)


def from_key(key_data: ArrayLike, like: Generator | None = None) -> Generator:
    """A new generator seeded by `key_data`, with the bit generator of `like` or else PCG64."""
    kind: Any = np.random.PCG64 if like is None else type(like.bit_generator)
    return Generator(kind(_KeySeed(np.asarray(key_data, "<u4").tobytes())))


def _serialize(state: object) -> bytes:
    if isinstance(state, dict):
        return b",".join(map(_serialize, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else str(state).encode()


class _KeySeed(Portable, ISpawnableSeedSequence):
    """A seed sequence several times faster than `SeedSequence`, as every call needs a new one."""

    pickled_as = "seed of a key"

    def __init__(self, entropy: bytes) -> None:
        self.entropy = entropy
        self.spawned = 0

    def generate_state(self, n_words: int, dtype: DTypeLike = np.uint32) -> np.ndarray:
        size = n_words * np.dtype(dtype).itemsize
        return np.frombuffer(bytearray(hashlib.shake_128(self.entropy).digest(size)), dtype)

    def spawn(self, n_children: int) -> list["_KeySeed"]:
        numbers = range(self.spawned, self.spawned + n_children)
        self.spawned += n_children
        return [_KeySeed(self.entropy + number.to_bytes(8, "little")) for number in numbers]

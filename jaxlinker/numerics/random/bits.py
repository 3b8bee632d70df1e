"""Random bits, and the uniform, normal and exponential draws that every sampler starts from.

The generator is JAX's own, Threefry-2x32 with 20 rounds (Salmon et al. 2011). It is unrolled here
because on the CPU JAX lowers it to a loop over whole arrays, which takes five times as long to
run and twice as long to compile as this form, which XLA fuses.

A key is raw key data, two uint32 words. As in JAX it is used once: to split, or to draw.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlinker.numerics import varying

Shape = tuple[int, ...]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = np.uint32(0x1BD11BDA)
_STRIDE = np.uint32(0x9E3779B9), np.uint32(0x7F4A7C15)  # 2**64 over the golden ratio, made odd.


def widest(kind: type) -> np.dtype:
    """The 64-bit dtype of `float`, `int` or `np.uint64`, or the 32-bit one if JAX has no other."""
    return np.dtype(jax.dtypes.canonicalize_dtype(kind))


def computed_once(value: Array) -> Array:
    """Keep XLA from fusing `value`. It takes Threefry for cheap, and would repeat it."""
    return lax.optimization_barrier(value)


@jax.jit
def threefry(key: Array, first: ArrayLike, second: ArrayLike) -> tuple[Array, Array]:
    """The two random words that `key` gives to each pair of uint32 counters."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY)
    x, y = jnp.broadcast_arrays(first + schedule[0], second + schedule[1])
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            x = lax.add(x, y)
            left = lax.shift_left(y, np.uint32(distance))
            right = lax.shift_right_logical(y, np.uint32(32 - distance))
            y = lax.bitwise_xor(lax.bitwise_or(left, right), x)
        x = lax.add(x, schedule[group % 3])
        y = lax.add(y, schedule[(group + 1) % 3] + np.uint32(group))
    return x, y


def split(key: ArrayLike, count: int = 2) -> Array:
    """`count` independent keys, one to a row."""
    # Stacking the two words would compile the cipher once for each.
    position = positions((count, 2))
    high, low = threefry(key, np.uint32(0), position // 2)
    return computed_once(jnp.where(position % 2 == 0, high, low))


def sibling(key: Array) -> Array:
    """A key for a second draw, which must not ask for a sibling itself. See `advance`."""
    return key ^ _KEY_PARITY


def advance(key: Array) -> Array:
    """The next key of a sequence that visits all 2**64. It may follow a draw from `key`.

    Threefry is built to give unrelated draws for keys however close, so an addition is enough,
    and it spares each draw of a graph the compilation of a `split`.
    """
    low = key[1] + _STRIDE[1]
    return computed_once(jnp.stack([key[0] + _STRIDE[0] + (low < key[1]), low]))


def seeded(seed: Array) -> Array:
    """Return the key for a seed that is a vector of non-negative integers."""
    seed = seed.astype(widest(np.uint64))
    halves = (seed >> 16 >> 16).astype(np.uint32), seed.astype(np.uint32)
    start = jnp.zeros(2, np.uint32)
    return varying.scan(lambda key, pair: (jnp.stack(threefry(key, *pair)), None), start, halves)[0]


def positions(shape: Shape) -> Array:
    """The flat position of each element, which is its counter."""
    size = math.prod(shape)
    if not jax.export.is_symbolic_dim(size) and size >= 2**31:
        raise ValueError(f"Cannot draw {size} values at once: the limit is 2**31 - 1.")
    return lax.iota(np.uint32, size).reshape(shape)


def word_at(key: Array, position: Array, stream: ArrayLike) -> Array:
    """A random unsigned integer of the widest dtype for each position of a stream."""
    high, low = threefry(key, jnp.asarray(stream, np.uint32), position)
    if widest(np.uint64) == np.uint32:
        return high
    return (high.astype(np.uint64) << 32) | low.astype(np.uint64)


def uniform_at(key: Array, position: Array, stream: ArrayLike) -> Array:
    """A uniform draw for each position of a stream. It is never 0, 1/2 or 1."""
    info = np.finfo(widest(float))
    digits = info.nmant + 1
    odd = (word_at(key, position, stream) >> (info.bits - digits)) | 1
    return computed_once(odd.astype(widest(int)).astype(info.dtype) * 2.0**-digits)


def uniforms(key: Array, shape: Shape, stream: ArrayLike = 0) -> Array:
    """Uniform draws on (0, 1). The streams of one key are independent."""
    return uniform_at(key, positions(shape), stream)


def to_normal(uniform: Array) -> Array:
    """The standard normal quantile."""
    return math.sqrt(2) * lax.erf_inv(2 * uniform - 1)


def normals(key: Array, shape: Shape, stream: ArrayLike = 0) -> Array:
    """Standard normal draws."""
    return to_normal(uniforms(key, shape, stream))


def exponentials(key: Array, shape: Shape, stream: ArrayLike = 0) -> Array:
    """Standard exponential draws."""
    return -jnp.log(uniforms(key, shape, stream))

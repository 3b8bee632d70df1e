"""Cheap ways in and out of a compiled function, for small arrays.

JAX spends some four microseconds on each NumPy argument and as much on each result, which is more
than a small model computes for.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

_SMALL_BYTES = 1 << 15
ALIGNMENT = 64

# An argument's position, and the array to copy it into, and the view of that to pass in its place.
InputBuffer = tuple[int, np.ndarray, jax.Array | np.ndarray]


def is_cheap_to_copy(x: np.ndarray | jax.Array | jax.ShapeDtypeStruct) -> bool:
    """Whether copying an array costs less than handing it over."""
    return 0 < x.size * x.dtype.itemsize <= _SMALL_BYTES


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an array that XLA can read on the CPU without copying it."""
    memory = np.zeros(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


def input_buffers(
    layouts: Mapping[int, jax.ShapeDtypeStruct], sharding: Sharding | None
) -> list[InputBuffer]:
    """Return CPU arrays to copy arguments into. One call at a time may use them, until it ends."""
    buffers: list[InputBuffer] = []
    for position, layout in layouts.items():
        host = aligned_zeros(layout.shape, layout.dtype)
        with jax.core.eval_context():
            device = jax.device_put(host, sharding, may_alias=True)
        if len(device.devices()) == 1 and device.unsafe_buffer_pointer() == host.ctypes.data:
            buffers.append((position, host, device))
    return buffers


class Packing:
    """Joins small results of one item size into one buffer, and splits that again in NumPy."""

    def pack(self, results: Sequence[jax.Array]) -> list[jax.Array]:
        """Return the buffers for `results`, while they are traced."""
        groups = defaultdict(list)
        for i, x in enumerate(results):
            joins = x.dtype.kind in "biuf" and is_cheap_to_copy(x)
            groups[x.dtype.itemsize if joins else -1 - i].append(i)
        buffers, places = [], {}
        for number, members in enumerate(groups.values()):
            offset = 0
            for i in members:
                places[i] = results[i].shape, results[i].dtype, number, offset
                offset += results[i].size * results[i].dtype.itemsize
            buffers.append(_joined([results[i] for i in members]))
        self.places = [places[i] for i in range(len(results))]
        self.is_trivial = len(buffers) == len(results)
        return buffers

    def unpack(self, buffers: Sequence[jax.Array]) -> list[np.ndarray]:
        """Return the results as arrays that the caller owns and may write to."""
        copies = [*map(np.array, buffers)]
        if self.is_trivial:
            return copies
        return [np.ndarray(shape, dtype, copies[i], at) for shape, dtype, i, at in self.places]


def _joined(arrays: list[jax.Array]) -> jax.Array:
    if len(arrays) == 1:
        return arrays[0]
    word = np.dtype(f"uint{8 * arrays[0].dtype.itemsize}")
    # The barrier keeps XLA from computing the parts inside the concatenation, where it is slower.
    return jnp.concatenate([x.ravel().view(word) for x in jax.lax.optimization_barrier(arrays)])

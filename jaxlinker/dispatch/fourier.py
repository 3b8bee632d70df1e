"""Lowerings of discrete Fourier transforms."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.ops.fourier import Fourier


@jax_funcify.register(Fourier)
def lower_fourier(op: Fourier) -> Lowering:
    def transform(x: jax.Array, *length: np.ndarray) -> jax.Array:
        lengths = [x.shape[axis] for axis in op.axes]
        lengths[len(lengths) - len(length) :] = map(int, length)
        if not math.prod(lengths):
            raise RuntimeError(f"cannot transform {lengths} points")
        return getattr(jnp.fft, f"{op.kind}n")(x, lengths, op.axes, op.norm) if op.axes else x

    return Lowering(transform, static=[1])
